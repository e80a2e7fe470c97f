"""One measurement of echo sessions, against whatever serves them."""

import asyncio
import dataclasses
import math
import os
import statistics
from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from time import monotonic
from typing import Annotated, Literal

import psutil
from pydantic import AfterValidator, Field

from duplexfleet.limits import MIB
from duplexfleet.process.lifecycle import freeze_heap
from duplexfleet.process.settings import Settings
from duplexfleet_bench.callers import ScheduledCaller, admitted_callers, send_frames
from duplexfleet_bench.frame_times import count_frames
from duplexfleet_bench.harness import Report, percentiles_ms
from duplexfleet_bench.protocols import EchoProtocol
from duplexfleet_bench.release import LAST_RELEASE

_WARM_UP_S = 1.0
_MAX_PRIMARIES = 32


def _check_counts(listed: str) -> str:
    if not all(n.strip().isdecimal() and 1 <= int(n) <= _MAX_PRIMARIES for n in listed.split(",")):
        raise ValueError(f"give numbers from 1 to {_MAX_PRIMARIES}, as in 1,3,6")
    return listed


class PlaneBenchSettings(Settings):
    transport: Literal["websocket", "webrtc"] = Field(
        default="websocket", description="webrtc has calls with Opus of human speech"
    )
    sessions: int = Field(
        default=200, ge=1, le=10_000, description="simultaneous sessions; 25 over WebRTC"
    )
    seconds: float = Field(
        default=10.0, ge=0.5, le=3600, description="length of a measurement; 30 with --cluster"
    )
    frame_ms: int = Field(default=80, ge=5, le=1000, description="audio in each frame")
    resume: bool = Field(
        default=False, description="sessions that can be resumed, unlike stock ones"
    )
    beside: Literal["nothing", "peer", "release", "flood", "idle"] = Field(
        default="nothing",
        description="vLLM-Omni's server; --release; a caller of 8 MiB a second; "
        "or, all idle, a tenth as many",
    )
    release: str = Field(
        default=LAST_RELEASE[:7], min_length=1, description="git revision for --beside release"
    )
    cluster: bool = Field(default=False, description="on Redis Cluster, with each node's CPU")
    primaries: Annotated[str, AfterValidator(_check_counts)] = Field(
        default="1,3,6", description="comma-separated sizes of the clusters"
    )
    rounds: int = Field(default=1, ge=1, le=100, description="measurements, for their spread")

    @property
    def primary_counts(self) -> list[int]:
        return list(dict.fromkeys(map(int, self.primaries.split(","))))


@dataclass(frozen=True)
class MeasuredServer:
    url: str
    pids: Mapping[str, int]


@dataclass(frozen=True)
class Measurement:
    frames: dict[str, int]
    round_trip_ms: dict[str, float]
    generator_lateness_ms: dict[str, float]
    cpu_us_per_frame: dict[str, float]
    memory_growth_mib: dict[str, float]
    # Buffers fill during the first seconds, so it is this figure that shows if memory is flat.
    second_half_memory_growth_mib: dict[str, float]

    def cpu_us_of(self, labels: Iterable[str]) -> float:
        return sum(self.cpu_us_per_frame[label] for label in labels)


def medians_of(measurements: list[Measurement]) -> Report:
    rounds = [dataclasses.asdict(measurement) for measurement in measurements]
    return {
        figure: {
            name: round(statistics.median(r[figure].get(name, math.inf) for r in rounds), 2)
            for name in parts
        }
        for figure, parts in rounds[0].items()
        if figure != "frames"
    }


def frames_of(measurements: list[Measurement]) -> tuple[Report, bool]:
    """Return the summed frame counts, and whether each came back once and in order."""
    frames = {name: sum(m.frames[name] for m in measurements) for name in measurements[0].frames}
    return {"frames": frames}, not (frames["lost"] or frames["repeated"] or frames["reordered"])


def sessions_on(
    server: MeasuredServer, count: int, settings: PlaneBenchSettings
) -> AbstractAsyncContextManager[list[ScheduledCaller]]:
    return admitted_callers(
        server.url, count, lambda number: EchoProtocol(number, settings.frame_ms, settings.resume)
    )


async def measure(server: MeasuredServer, settings: PlaneBenchSettings) -> Measurement:
    period_s = settings.frame_ms / 1000
    untimed, timed = round(_WARM_UP_S / period_s), round(settings.seconds / period_s)
    async with sessions_on(server, settings.sessions, settings) as callers:
        freeze_heap()
        now, pids = monotonic(), {**server.pids, "generator": os.getpid()}
        cpu_s, (first_mib, middle_mib, last_mib), _ = await asyncio.gather(
            cpu_seconds(pids, untimed * period_s, timed * period_s),
            _memory_mib(server.pids, untimed * period_s, timed * period_s),
            send_frames(callers, now, untimed + timed, period_s),
        )
    frame_times = [caller.times for caller in callers]
    return Measurement(
        count_frames(frame_times),
        percentiles_ms([s for times in frame_times for s in times.round_trips_s(untimed)]),
        percentiles_ms([s for times in frame_times for s in times.lateness_s[untimed:]]),
        {name: round(1e6 * s / timed / len(frame_times), 1) for name, s in cpu_s.items()},
        {name: round(mib - first_mib[name], 1) for name, mib in last_mib.items()},
        {name: round(mib - middle_mib[name], 1) for name, mib in last_mib.items()},
    )


async def _memory_mib(
    pids: Mapping[str, int], after_s: float, for_s: float
) -> list[dict[str, float]]:
    """Resident memory at the start, the middle and the end."""
    samples = []
    for pause_s in (after_s, for_s / 2, for_s / 2):
        await asyncio.sleep(pause_s)
        samples.append({n: psutil.Process(pid).memory_info().rss / MIB for n, pid in pids.items()})
    return samples


async def cpu_seconds(pids: Mapping[str, int], after_s: float, for_s: float) -> dict[str, float]:
    def read() -> dict[str, float]:
        return {label: sum(psutil.Process(pid).cpu_times()[:2]) for label, pid in pids.items()}

    await asyncio.sleep(after_s)
    before = read()
    await asyncio.sleep(for_s)
    return {label: spent_s - before[label] for label, spent_s in read().items()}
