"""The functions that the vision backends run in a decoder, which is why none of them uses torch."""

from dataclasses import dataclass

from PIL import Image

from duplexfleet.media.clips import open_clip
from duplexfleet.media.encoding import encode_mp4
from duplexfleet.media.pictures import decode_picture, shrunk

# Mage-VL's processor samples the rewritten clip at a rate of its own. So that it has frames to
# choose from, we limit only their number, and this rate is too high to limit anything.
_ANY_FPS = 1000


@dataclass(frozen=True)
class RewrittenClip:
    """Upright H.264 in an MP4 that we wrote, which has no other track."""

    mp4: bytes
    is_long: bool  # Whether it has `long_frames` or more.


def last_picture(file: bytes, modality: str) -> Image.Image:
    if modality == "image":
        return decode_picture(file)
    with open_clip(file) as clip:
        return next(clip.frames([len(clip) - 1]))


def square_frames(
    file: bytes, modality: str, side_px: int, max_frames: int, target_fps: float
) -> dict[int, Image.Image]:
    """Return the picture, or frames from all along the clip, each stretched to a square.

    The keys are the frames' times in the clip, in milliseconds.
    """

    def squared(picture: Image.Image) -> Image.Image:
        return picture.resize((side_px, side_px), Image.Resampling.LANCZOS)

    if modality == "image":
        return {0: squared(decode_picture(file))}
    with open_clip(file) as clip:
        indices = clip.sample(max_frames, target_fps)
        times_ms = (round(clip.time_s(index) * 1000) for index in indices)
        return dict(zip(times_ms, map(squared, clip.frames(indices)), strict=True))


def shrunk_picture(file: bytes, side_px: int) -> Image.Image:
    return decode_picture(file, side_px)


def check_first_frame(file: bytes) -> None:
    with open_clip(file) as clip:
        next(clip.frames([0]))


def rewrite_clip(file: bytes, side_px: int, max_frames: int, long_frames: float) -> RewrittenClip:
    """Make a clip that is safe for a reader which has no limits of its own.

    An upright H.264 MP4 within `side_px` keeps its video stream, as the original server would get
    it. Any other clip is transcoded: all its frames if it has `long_frames` or more, and
    otherwise only `max_frames` of them.
    """
    with open_clip(file) as clip:
        is_long = len(clip) >= long_frames
        if (mp4 := clip.remuxed(side_px)) is not None:
            return RewrittenClip(mp4, is_long)
    with open_clip(file) as clip:
        kept = range(len(clip)) if is_long else clip.sample(max_frames, _ANY_FPS)
        frames = (shrunk(frame, side_px) for frame in clip.frames(kept))
        fps = max(len(kept) - 1, 1) / (clip.duration_s or 1)
        return RewrittenClip(encode_mp4(frames, fps), is_long)
