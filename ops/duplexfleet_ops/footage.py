"""Cutting a user's file into windows that a gateway takes, however large the file is."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from duplexfleet.errors import SetupError
from duplexfleet.media.clips import Clip, ClipLimits, open_clip
from duplexfleet.media.encoding import encode_jpeg, encode_mp4
from duplexfleet.media.pictures import decode_picture, is_picture

_MAX_SIDE_PX = 1280
_SUMMARY_FRAMES = 32
_LIVE_FPS = 8
# The file is the user's own, and what is sent of it is small.
_OWN_FILE = ClipLimits(side_px=16_384, duration_s=math.inf, packets=math.inf, decoding_s=math.inf)


@dataclass(frozen=True)
class Cut:
    file: bytes
    end_s: float


def read_file(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    if not data:
        raise SetupError(f"{path} is empty")
    return data


def as_picture(data: bytes) -> bytes | None:
    if not is_picture(data):
        return None
    return encode_jpeg(_shrunk(decode_picture(data, _OWN_FILE.side_px)))


def summary(data: bytes) -> bytes:
    """One window that spans the whole clip."""
    with open_clip(data, _OWN_FILE) as clip:
        indices = clip.sample(_SUMMARY_FRAMES, target_fps=2)
        fps = (len(indices) - 1) / clip.duration_s if len(indices) > 1 else 1.0
        return encode_mp4(map(_shrunk, clip.frames(indices)), fps)


@contextlib.contextmanager
def live_windows(data: bytes, window_s: float) -> Iterator[tuple[float, Iterator[Cut]]]:
    """The clip's length, and its windows as a camera would send them."""
    with open_clip(data, _OWN_FILE) as clip:
        yield clip.duration_s, _cuts(clip, window_s)


def _cuts(clip: Clip, window_s: float) -> Iterator[Cut]:
    indices = clip.sample(len(clip), _LIVE_FPS)
    pictures = zip(indices, clip.frames(indices), strict=True)
    for _, window in itertools.groupby(pictures, lambda p: clip.time_s(p[0]) // window_s):
        shown = [(index, _shrunk(picture)) for index, picture in window]
        yield Cut(encode_mp4((p for _, p in shown), _LIVE_FPS), clip.time_s(shown[-1][0]))


def _shrunk(picture: Image.Image) -> Image.Image:
    picture.thumbnail((_MAX_SIDE_PX, _MAX_SIDE_PX), Image.Resampling.LANCZOS)
    return picture
