"""Cutting a user's file into windows that a gateway takes, however large the file is."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from PIL import Image

from duplexfleet.limits import MAX_CLIP_S, MAX_MESSAGE_BYTES
from duplexfleet.media.clips import Clip, ClipLimits, open_clip
from duplexfleet.media.encoding import encode_jpeg, encode_mp4
from duplexfleet.media.pictures import decode_picture, is_picture

_MAX_SIDE_PX = 1280
_MAX_FILE_BYTES = MAX_MESSAGE_BYTES // 2  # It grows by a third as base64.
_SUMMARY_FRAMES = 32
_FRAMES_PER_WINDOW = 8
_WINDOWS_TO_START_A_GATE = 4  # A shorter clip's last frame is held for that long.
# The file is the user's own, and what is sent of it is small.
_OWN_FILE = ClipLimits(side_px=16_384, duration_s=math.inf, packets=math.inf, decoding_s=math.inf)


@dataclass(frozen=True)
class Cut:
    file: bytes
    end_s: float


def as_picture(data: bytes) -> bytes | None:
    if not is_picture(data):
        return None
    return encode_jpeg(_shrunk(decode_picture(data, _OWN_FILE.side_px)))


def summary(data: bytes) -> bytes:
    """One window that spans the whole clip. A long one is sped up to fit the server's limit."""
    with open_clip(data, _OWN_FILE) as clip:
        indices = clip.sample(_SUMMARY_FRAMES, target_fps=2)
        fps = max(len(indices) - 1, 1) / (min(clip.duration_s, MAX_CLIP_S / 2) or 1)
        return _fitted([_shrunk(frame) for frame in clip.frames(indices)], fps)


@contextlib.contextmanager
def live_windows(data: bytes, window_s: float) -> Iterator[tuple[float, Iterator[Cut]]]:
    """The clip's length, and its windows as a camera would send them."""
    with open_clip(data, _OWN_FILE) as clip:
        yield clip.duration_s, _cuts(clip, window_s)


def _cuts(clip: Clip, window_s: float) -> Iterator[Cut]:
    # By the clock, not by frames: a screen recording has none while nothing changes.
    windows = max(math.floor(clip.duration_s / window_s) + 1, _WINDOWS_TO_START_A_GATE)
    step_s = window_s / _FRAMES_PER_WINDOW
    ticks = range(1, windows * _FRAMES_PER_WINDOW + 1)
    pictures = map(_shrunk, clip.frames(clip.index_at((tick - 0.01) * step_s) for tick in ticks))
    for number in range(1, windows + 1):
        frames = list(itertools.islice(pictures, _FRAMES_PER_WINDOW))
        yield Cut(_fitted(frames, 1 / step_s), min(number * window_s, clip.duration_s))


def _fitted(frames: list[Image.Image], fps: float) -> bytes:
    while len(file := encode_mp4(frames, fps)) > _MAX_FILE_BYTES:
        frames = [_shrunk(frame, max(frame.size) * 2 // 3) for frame in frames]
    return file


def _shrunk(picture: Image.Image, side_px: int = _MAX_SIDE_PX) -> Image.Image:
    picture.thumbnail((side_px, side_px), Image.Resampling.LANCZOS)
    return picture
