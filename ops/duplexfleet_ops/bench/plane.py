"""`bench plane`: what the fleet itself costs, measured with echo sessions of audio frames."""

import asyncio
import contextlib
import os
import random
import struct
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import psutil
from pydantic import Field

from duplexfleet.client import ClientSession, ServerEvent, connect
from duplexfleet.errors import FleetError
from duplexfleet.events import Audio, Delta
from duplexfleet.process import settle_heap
from duplexfleet.settings import Settings
from duplexfleet_ops import kinds
from duplexfleet_ops.bench.harness import Report, fleet_of, machine, percentiles_ms

_BYTES_PER_MS = 48  # 24 kHz, 16 bits
_NUMBER = struct.Struct(">I")
_WARM_UP_S = 1.0
_STRAGGLERS_S = 10.0


class PlaneBenchSettings(Settings):
    sessions: int = Field(default=200, ge=1, le=10_000, description="simultaneous sessions")
    seconds: float = Field(default=10.0, ge=0.5, le=3600, description="length of the measurement")
    frame_ms: int = Field(default=80, ge=5, le=1000, description="audio in each frame")
    resume: bool = Field(
        default=False, description="sessions that can be resumed, unlike stock ones"
    )


@dataclass
class Caller:
    """Sends on a fixed schedule, whatever comes back. Latency counts from when a frame was due,
    so a stall anywhere, in this generator too, shows in the figures."""

    session: ClientSession
    due_at: list[float]
    samples: bytes
    lateness_s: list[float] = field(default_factory=list)
    arrivals: list[tuple[int, float]] = field(default_factory=list)  # Frame number and time.

    async def send(self) -> None:
        for number in range(len(self.due_at)):
            await self.send_frame(number)

    async def listen(self) -> None:
        async for event in self.session:
            if self.note(event) == len(self.due_at) - 1:
                return

    async def send_frame(self, number: int) -> None:
        await asyncio.sleep(self.due_at[number] - time.monotonic())
        self.lateness_s.append(max(time.monotonic() - self.due_at[number], 0))
        await self.session.send_audio(_NUMBER.pack(number) + self.samples)

    def note(self, event: ServerEvent) -> int | None:
        """If `event` is an intact echo, record it and return its frame's number."""
        match event:
            case Delta(content=Audio(data)) if data[_NUMBER.size :] == self.samples:
                number: int = _NUMBER.unpack_from(data)[0]
                self.arrivals.append((number, time.monotonic()))
                return number
        return None


def noise(seeded: random.Random, frame_ms: int) -> bytes:
    """A caller's `samples`: with its number in front, each frame has the size of real audio."""
    return seeded.randbytes(frame_ms * _BYTES_PER_MS - _NUMBER.size)


async def run(flags: Mapping[str, object]) -> tuple[Report, bool]:
    settings = PlaneBenchSettings.load(flags)
    async with (
        fleet_of(kinds.resolve("echo", {"adapter": None}), settings.sessions) as fleet,
        contextlib.AsyncExitStack() as open_sessions,
    ):
        sessions = [
            await open_sessions.enter_async_context(
                connect(fleet.url, model="echo", resume=settings.resume)
            )
            for _ in range(settings.sessions)
        ]
        settle_heap()
        measured_from = time.monotonic() + _WARM_UP_S
        callers = _schedule(sessions, settings, measured_from)
        pids = {child.label: child.pid for child in fleet.children} | {"generator": os.getpid()}
        cpu_s, _ = await asyncio.gather(
            _cpu_seconds(pids, measured_from, settings.seconds), _talk(callers)
        )
    frames = tally(callers)
    timed = settings.sessions * settings.seconds * 1000 / settings.frame_ms
    latencies_s = [
        at - caller.due_at[number]
        for caller in callers
        for number, at in caller.arrivals
        if caller.due_at[number] >= measured_from
    ]
    report: Report = {
        "machine": machine(),
        **settings.model_dump(),
        "frames": frames,
        "round_trip_ms": percentiles_ms(latencies_s),
        "generator_lateness_ms": percentiles_ms([s for c in callers for s in c.lateness_s]),
        "cpu_us_per_frame": {
            ("worker" if label == "echo" else label): round(spent_s / timed * 1e6)
            for label, spent_s in cpu_s.items()
        },
    }
    return report, not (frames["lost"] or frames["repeated"] or frames["reordered"])


def tally(callers: Sequence[Caller]) -> dict[str, int]:
    frames = dict.fromkeys(("sent", "lost", "repeated", "reordered"), 0)
    for caller in callers:
        numbers = [number for number, _ in caller.arrivals]
        frames["sent"] += len(caller.due_at)
        frames["lost"] += len(caller.due_at) - len(set(numbers))
        frames["repeated"] += len(numbers) - len(set(numbers))
        frames["reordered"] += int(np.count_nonzero(np.diff(numbers) < 0))
    return frames


def _schedule(
    sessions: list[ClientSession], settings: PlaneBenchSettings, measured_from: float
) -> list[Caller]:
    seeded, period_s = random.Random(0), settings.frame_ms / 1000
    count = round((_WARM_UP_S + settings.seconds) / period_s)
    callers = []
    for session in sessions:
        first_at = measured_from - _WARM_UP_S + seeded.uniform(0, period_s)
        samples = noise(seeded, settings.frame_ms)
        callers.append(Caller(session, [first_at + n * period_s for n in range(count)], samples))
    return callers


async def _talk(callers: list[Caller]) -> None:
    """A session that fails, or is still behind at the deadline, counts by its lost frames."""
    deadline_s = callers[0].due_at[-1] - time.monotonic() + _STRAGGLERS_S
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(deadline_s):
            work = (half for caller in callers for half in (caller.send(), caller.listen()))
            for outcome in await asyncio.gather(*work, return_exceptions=True):
                if isinstance(outcome, Exception) and not isinstance(outcome, FleetError):
                    raise outcome


async def _cpu_seconds(pids: dict[str, int], start_at: float, seconds: float) -> dict[str, float]:
    def read() -> dict[str, float]:
        return {label: sum(psutil.Process(pid).cpu_times()[:2]) for label, pid in pids.items()}

    await asyncio.sleep(start_at - time.monotonic())
    before = read()
    await asyncio.sleep(seconds)
    return {label: spent_s - before[label] for label, spent_s in read().items()}
