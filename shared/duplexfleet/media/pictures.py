"""Still pictures, as a person would see them: upright, opaque and in RGB."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from duplexfleet.errors import Code, FleetError
from duplexfleet.limits import MAX_FRAME_SIDE_PX

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")


def check_frame_size(width: int, height: int, max_side_px: int = MAX_FRAME_SIDE_PX) -> None:
    if max(width, height) > max_side_px:
        message = f"a frame of {width}x{height} is over the limit of {max_side_px}x{max_side_px}"
        raise FleetError(Code.LIMIT_EXCEEDED, message)


def is_picture(data: bytes) -> bool:
    try:
        Image.open(io.BytesIO(data), formats=FORMATS).close()
    except (OSError, ValueError):
        return False
    except Image.DecompressionBombError:
        pass
    return True


def decode_picture(data: bytes, max_side_px: int = MAX_FRAME_SIDE_PX) -> Image.Image:
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as stored:
            check_frame_size(*stored.size, max_side_px)  # From the header, before any decoding.
            return _opaque_rgb(ImageOps.exif_transpose(stored))
    except UnidentifiedImageError:
        message = f"the image is not in an allowed format ({', '.join(FORMATS)})"
        raise FleetError(Code.INVALID_MEDIA, message) from None
    except Image.DecompressionBombError:
        message = f"the image is over the limit of {max_side_px}x{max_side_px}"
        raise FleetError(Code.LIMIT_EXCEEDED, message) from None
    except (OSError, SyntaxError, ValueError, EOFError):
        raise FleetError(Code.INVALID_MEDIA, "the image is cut short or damaged") from None


def _opaque_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    page = Image.new("RGBA", picture.size, "white")
    return Image.alpha_composite(page, picture.convert("RGBA")).convert("RGB")
