"""A video or a picture described, and a clip rendered."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from duplexfleet import events
from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Delta, Text, VideoChunk, Visual
from duplexfleet.limits import MAX_CLIP_S
from duplexfleet.media.clips import ClipLimits, open_clip
from duplexfleet.media.encoding import encode_jpeg, encode_mp4
from duplexfleet.media.pictures import decode_picture, is_picture
from duplexfleet.plane.jobs.formats import Describe, Footage, Render, Segment
from duplexfleet.video import VideoSetup
from duplexfleet_workers.jobs.turn import Product, Turn, unanswered

_QUESTION = "Describe what you see."
_WINDOW_S = 10.0
_MAX_WINDOWS = 360
_FRAMES_PER_S, _MAX_FRAMES = 2, 32  # Of one window.
_SHRUNK_PX = 1280, 1280
_MAX_PHOTO_SIDE_PX = 16_384
# Wider than a live window's, since what a worker gets of the file is small.
_CLIP_LIMITS = ClipLimits(side_px=8192, duration_s=3600, packets=450_000, decoding_s=120)


@dataclass(frozen=True)
class _Span:
    start_s: float
    end_s: float
    is_last: bool


async def describe(turn: Turn, spec: Describe) -> Product:
    file, question = await turn.upload(), spec.question.strip()
    if await turn.run_blocking(is_picture, file):
        picture = Visual("image", await turn.run_blocking(_small_jpeg, file))
        return Product.of_text(await _ask(turn, question, picture), model=turn.model)
    window_s = spec.window_seconds or (_CLIP_LIMITS.duration_s if question else _WINDOW_S)
    spans, segments = await turn.run_blocking(_spans, file, window_s), []
    for span in spans:
        window = Visual("video", await turn.run_blocking(_cut, file, span))
        text = await _ask(turn, question, window)
        segments.append(Segment(round(span.start_s, 3), round(span.end_s, 3), text))
        turn.progress = len(segments) / len(spans)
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
    width, height = map(int, spec.size.split("x")) if spec.size else (None, None)
    setup = VideoSetup(
        prompt=spec.prompt,
        negative_prompt=spec.negative_prompt,
        image=await turn.run_blocking(_small_jpeg, file) if file else None,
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
        await turn.run_blocking(b"".join, chunks),
        "video/mp4",
        model=turn.model,
        video=Footage(*setup.size, setup.fps, frames, setup.seed),
        warnings=tuple(notice.message for notice in setup.notices),
    )


def _spans(file: bytes, window_s: float) -> list[_Span]:
    """The last takes up the remainder, which alone might be a single frame."""
    with open_clip(file, _CLIP_LIMITS) as clip:
        length_s = clip.duration_s
    if (count := max(round(length_s / window_s), 1)) > _MAX_WINDOWS:
        message = f"{count} windows are over the limit of {_MAX_WINDOWS}: make them longer"
        raise FleetError(Code.LIMIT_EXCEEDED, message, "window_seconds")
    spans = [_Span(n * window_s, (n + 1) * window_s, False) for n in range(count - 1)]
    return [*spans, _Span((count - 1) * window_s, length_s, True)]


def _cut(file: bytes, span: _Span) -> bytes:
    """By the clock, not by frames: a screen recording has none while nothing changes."""
    length_s = span.end_s - span.start_s
    count = min(int(length_s * _FRAMES_PER_S) + 1, _MAX_FRAMES)
    times_s = np.linspace(span.start_s, span.end_s, count, endpoint=span.is_last).tolist()
    fps = max(count - 1, 1) / (min(length_s, MAX_CLIP_S / 2) or 1)  # A long one is sped up.
    with open_clip(file, _CLIP_LIMITS) as clip:
        return encode_mp4(map(_shrunk, clip.frames(map(clip.index_at, times_s))), fps)


def _small_jpeg(file: bytes) -> bytes:
    return encode_jpeg(_shrunk(decode_picture(file, _MAX_PHOTO_SIDE_PX)))


def _shrunk(picture: Image.Image) -> Image.Image:
    picture.thumbnail(_SHRUNK_PX, Image.Resampling.LANCZOS)
    return picture
