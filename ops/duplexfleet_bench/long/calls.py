"""How to open a call of each kind, and time its units: frames, turns, windows or chunks."""

import asyncio
import contextlib
import itertools
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from time import monotonic

from duplexfleet.client import connect
from duplexfleet.client.video import video_call
from duplexfleet.lockstep import FRAME_S
from duplexfleet_bench import video
from duplexfleet_bench.callers import admitted_callers, send_frames
from duplexfleet_bench.lockstep import LockstepBenchSettings
from duplexfleet_bench.protocols import EchoProtocol, LockstepProtocol, RouteProtocol
from duplexfleet_bench.vision.throughput import remark_on, scene
from duplexfleet_bench.voice.questions import LONG_ANSWERS, speaker_of
from duplexfleet_bench.voice.turns import live_call
from duplexfleet_workers.models.vision.settings import VisionSettings
from duplexfleet_workers.models.voice.settings import VoiceSettings

_TIMED_WINDOWS = 3
_SCENES = 10
_TURNS = 5
_UNPACED_CHUNKS = 1e9

Flags = Mapping[str, object]


@dataclass(frozen=True)
class TimedCall:
    """An open call. `time_units(n)` runs n more units, and returns each answered one's seconds."""

    usual_units: int  # About as many as the kind's own benchmark takes by default.
    time_units: Callable[[int], Awaitable[list[float]]]


@dataclass(frozen=True)
class CallKind:
    open: Callable[[str, Flags], AbstractAsyncContextManager[TimedCall]]
    latency: str  # What a unit's time measures, in the report's words.
    worker_defaults: Flags = field(default_factory=dict)


@contextlib.asynccontextmanager
async def _frames(url: str, protocol: RouteProtocol) -> AsyncIterator[TimedCall]:
    async with admitted_callers(url, 1, lambda _: protocol) as callers:

        async def time_frames(count: int) -> list[float]:
            await send_frames(callers, monotonic(), count, FRAME_S)
            return callers[0].times.round_trips_s()

        yield TimedCall(round(LockstepBenchSettings().seconds / FRAME_S), time_frames)


@contextlib.asynccontextmanager
async def _turns(url: str, flags: Flags) -> AsyncIterator[TimedCall]:
    speaker = await asyncio.to_thread(speaker_of, VoiceSettings.load(flags).tts_voice)
    async with live_call(url) as caller:

        async def time_turns(count: int) -> list[float]:
            questions = await asyncio.to_thread(speaker.ask, LONG_ANSWERS, count)
            return [(await caller.ask(question)).wait_s for question in questions]

        yield TimedCall(_TURNS, time_turns)


@contextlib.asynccontextmanager
async def _windows(url: str, flags: Flags) -> AsyncIterator[TimedCall]:
    scenes = itertools.cycle([scene(number) for number in range(_SCENES)])
    lead = [next(scenes)] * (VisionSettings.load(flags).window_size - 1) + [next(scenes)]
    async with connect(url) as session:
        await remark_on(session, lead)

        async def time_windows(count: int) -> list[float]:
            return [(await remark_on(session, [next(scenes)])).wait_s for _ in range(count)]

        yield TimedCall(_TIMED_WINDOWS, time_windows)


@contextlib.asynccontextmanager
async def _chunks(url: str, flags: Flags) -> AsyncIterator[TimedCall]:
    size, numbers, rng = video.SizeSettings.load(flags).size, itertools.count(), random.Random(0)
    async with video_call(url, None, prompt=video.PROMPT, size=size) as call:

        async def time_chunks(count: int) -> list[float]:
            times = [monotonic()]
            for _ in range(count):
                await video.interact(call, f"e{next(numbers)}", rng)
                while not (await call.receive()).num_frames:
                    pass
                times.append(monotonic())
            return [end - start for start, end in itertools.pairwise(times)]

        yield TimedCall(
            round(video.VideoBenchSettings().seconds / call.config.chunk_s), time_chunks
        )
        await video.stop(call)


CALL_KINDS = {
    "echo": CallKind(lambda url, _: _frames(url, EchoProtocol(0)), "a frame's round trip"),
    "lockstep": CallKind(
        lambda url, _: _frames(url, LockstepProtocol(0, "lockstep")),
        "a frame's round trip",
        {"model": "random-tiny"},
    ),
    "voice": CallKind(_turns, "from the end of a question to the first audio"),
    "vision": CallKind(_windows, "from a new scene to its remark's first word"),
    # With pacing, every chunk would take as long as it plays, which would hide a slowing model.
    "video": CallKind(_chunks, "from one chunk to the next", {"ahead_chunks": _UNPACED_CHUNKS}),
}
