"""A video or a picture described, and a clip rendered."""

import asyncio
import itertools
from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from duplexfleet import events
from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Delta, Text, VideoChunk, Visual
from duplexfleet.limits import MAX_CLIP_S
from duplexfleet.media.clips import CONTAINERS, ClipLimits, UnknownContainerError, open_clip
from duplexfleet.media.encoding import encode_jpeg, encode_mp4
from duplexfleet.media.pictures import FORMATS, decode_photo, is_picture
from duplexfleet.plane.jobs.formats import Describe, Footage, Render, Segment
from duplexfleet.video import VideoSetup
from duplexfleet_workers.jobs.turn import Product, Turn, unanswered

_QUESTION = "Describe what you see."
_WINDOW_S = 10.0
_MAX_WINDOWS = 360
_FRAMES_PER_S, _MAX_FRAMES = 2, 32  # Of one window.
_SHRUNK_PX = 1280
_ANIMATED = "The picture is animated, and only its first frame was used."
# Wider than a live window's, since what a worker gets of the file is small.
_CLIP_LIMITS = ClipLimits(side_px=8192, duration_s=3600, packets=450_000, decoding_s=120)


@dataclass(frozen=True)
class _Span:
    start_s: float
    end_s: float
    is_last: bool

    @property
    def times_s(self) -> list[float]:
        """By the clock, not by frames: a screen recording has none while nothing changes."""
        count = min(int((self.end_s - self.start_s) * _FRAMES_PER_S) + 1, _MAX_FRAMES)
        return list(map(float, np.linspace(self.start_s, self.end_s, count, endpoint=self.is_last)))

    @property
    def fps(self) -> float:
        length_s = min(self.end_s - self.start_s, MAX_CLIP_S / 2)  # A long one is sped up.
        return max(len(self.times_s) - 1, 1) / (length_s or 1)


@dataclass(frozen=True)
class _Window:
    span: _Span
    mp4: bytes
    progress: float


async def describe(turn: Turn, spec: Describe) -> Product:
    file, question = await turn.upload(), spec.question.strip()
    if await turn.decoding.run("photos", is_picture, file):
        image, warnings = await _photo(turn, file)
        text = await _ask(turn, question, Visual("image", image))
        return Product.of_text(text, model=turn.model, warnings=warnings)
    window_s = spec.window_seconds or (_CLIP_LIMITS.duration_s if question else _WINDOW_S)
    windows, segments = _windows(file, window_s, turn.decoding.check), []
    try:
        while window := await turn.decoding.run("video", lambda: next(windows, None)):
            span, text = window.span, await _ask(turn, question, Visual("video", window.mp4))
            segments.append(Segment(round(span.start_s, 3), round(span.end_s, 3), text))
            turn.progress = window.progress
    except UnknownContainerError:
        message = f"the file is not a picture ({', '.join(FORMATS)}) or a video ({CONTAINERS})"
        raise FleetError(Code.INVALID_MEDIA, message) from None
    finally:
        await asyncio.to_thread(windows.close)
    text = "\n".join(segment.text for segment in segments)
    return Product.of_text(text, model=turn.model, segments=tuple(segments))


async def _ask(turn: Turn, question: str, window: Visual) -> str:
    """Each window has a session of its own. In a shared one, the live rules would skip windows,
    blend them, and put remarks between the answers."""
    # Asked first, so that the answer comes before any remark.
    inputs: list[events.Input] = [Text(question or _QUESTION), window, events.Finish()]
    text = ""
    async with turn.session(None, inputs) as outputs:
        async for event in outputs:
            match event:
                case events.ResponseStarted():  # After a move, the next worker begins it again.
                    text = ""
                case Delta(content=Text(addition)):
                    text += addition
                    turn.check_size(len(text))
                case events.ResponseEnded(status="completed"):
                    return text.strip()
    raise unanswered()


async def render(turn: Turn, spec: Render) -> Product:
    file = await turn.upload()
    image, warnings = await _photo(turn, file) if file else (None, ())
    width, height = map(int, spec.size.split("x")) if spec.size else (None, None)
    setup = VideoSetup(
        prompt=spec.prompt,
        negative_prompt=spec.negative_prompt,
        image=image,
        width=width,
        height=height,
        fps=spec.fps,
        seconds=spec.seconds,
        seed=spec.seed,
        steps=spec.steps,
    )
    chunks, frames, size_bytes, is_whole = [], 0, 0, False
    async with turn.session(setup, []) as outputs:
        async for event in outputs:
            match event:
                case events.Opened(setup=VideoSetup() as settled):
                    setup = settled
                case Delta(content=VideoChunk() as chunk):
                    chunks.append(chunk.data)
                    frames, size_bytes = frames + chunk.frames, size_bytes + len(chunk.data)
                    turn.check_size(size_bytes)
                    turn.progress = frames / setup.num_frames if setup.num_frames else 0
                case events.ResponseEnded():
                    is_whole = event.status == "completed"
    if not is_whole:
        raise unanswered()
    return Product.of(
        await asyncio.to_thread(b"".join, chunks),
        "video/mp4",
        model=turn.model,
        video=Footage(*setup.size, setup.fps, frames, setup.seed),
        warnings=(*(notice.message for notice in setup.notices), *warnings),
    )


def _spans(length_s: float, window_s: float) -> list[_Span]:
    """The last takes up the remainder, which alone might be a single frame."""
    if (count := max(round(length_s / window_s), 1)) > _MAX_WINDOWS:
        message = f"{count} windows are over the limit of {_MAX_WINDOWS}: make them longer"
        raise FleetError(Code.LIMIT_EXCEEDED, message, "window_seconds")
    spans = [_Span(n * window_s, (n + 1) * window_s, False) for n in range(count - 1)]
    return [*spans, _Span((count - 1) * window_s, length_s, True)]


def _windows(
    file: bytes, window_s: float, check: Callable[[], None]
) -> Generator[_Window, None, None]:
    """All in one pass through the file."""
    with open_clip(file, _CLIP_LIMITS, check) as clip:
        spans = _spans(clip.duration_s, window_s)
        frames = clip.frames(clip.index_at(time_s) for span in spans for time_s in span.times_s)
        for number, span in enumerate(spans, 1):
            clip.restart_deadline()  # The model's time is not the decoder's.
            mp4 = encode_mp4(map(_shrunk, itertools.islice(frames, len(span.times_s))), span.fps)
            yield _Window(span, mp4, number / len(spans))


async def _photo(turn: Turn, file: bytes) -> tuple[bytes, tuple[str, ...]]:
    """A small JPEG, and warnings."""

    def shrink() -> tuple[bytes, tuple[str, ...]]:
        photo = decode_photo(file, _SHRUNK_PX)
        return encode_jpeg(photo.picture), (_ANIMATED,) if photo.is_animated else ()

    return await turn.decoding.run("photos", shrink)


def _shrunk(picture: Image.Image) -> Image.Image:
    picture.thumbnail((_SHRUNK_PX, _SHRUNK_PX), Image.Resampling.LANCZOS)
    return picture
