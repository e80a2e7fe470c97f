"""`bench load`: how many callers a running fleet holds, at a stated share of late frames."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from time import monotonic

from pydantic import Field

from duplexfleet.errors import Code, SetupError
from duplexfleet.lockstep import FRAME_S
from duplexfleet.process import allow_many_sockets
from duplexfleet_ops.bench.callers import callers_at, talk
from duplexfleet_ops.bench.harness import Report, percentiles_ms
from duplexfleet_ops.bench.lines import EchoLines, Lines, LockstepLines
from duplexfleet_ops.file_client import ClientSettings, kind_of

log = logging.getLogger(__name__)

_UNTIMED_FRAMES = 12
_PAUSE_S = 1.5  # For the last step's slots to come free.
_PRECISION = 0.1
_FULL = Code.AT_CAPACITY, Code.TOO_MANY_SESSIONS, Code.RATE_LIMITED, "resource_exhausted"


class LoadBenchSettings(ClientSettings):
    model: str = Field(default="echo", description="echo, for the fleet alone, or a lockstep model")
    late_ms: float = Field(default=160.0, gt=0, description="round trip over which a frame is late")
    late_share: float = Field(default=0.01, ge=0, lt=1, description="of frames that may be late")
    callers: int = Field(default=4, ge=1, description="in the first step")
    max_callers: int = Field(default=4096, ge=1, le=50_000, description="in any step")
    seconds: float = Field(default=10.0, ge=0.5, le=3600, description="length of each step")


@dataclass(frozen=True)
class Step:
    callers: int
    refused: int
    late_share: float  # A frame that never came back is late too.
    late_share_if_sent_on_time: float
    round_trip_ms: Mapping[str, float]

    def limit(self, allowed_share: float) -> str | None:
        """What kept it from holding."""
        if self.refused:
            return "admission"
        if self.late_share <= allowed_share:
            return None
        return "latency" if self.late_share_if_sent_on_time > allowed_share else "generator"


async def run(flags: Mapping[str, object]) -> tuple[Report, bool]:
    """It doubles the callers until a step fails, and then halves the gap."""
    settings = LoadBenchSettings.load(flags)
    kind = await asyncio.to_thread(kind_of, settings.model, settings.url)
    if kind not in ("echo", "lockstep"):
        raise SetupError("--model must be echo or a lockstep model, which answer every frame")
    allow_many_sockets()
    steps: list[Step] = []
    held, failed, limit = 0, None, "--max-callers"
    count: int | None = min(settings.callers, settings.max_callers)
    while count is not None:
        await asyncio.sleep(_PAUSE_S * bool(steps))
        steps.append(step := await _step(count, kind, settings))
        log.info("%d callers: %d refused, %.2f%% late", count, step.refused, 100 * step.late_share)
        if cause := step.limit(settings.late_share):
            failed, limit = count, cause
        else:
            held = count
        count = next_count(held, failed, settings.max_callers)
    report: Report = {
        "model": settings.model,
        "late_ms": settings.late_ms,
        "late_share": settings.late_share,
        "steps": {
            f"{s.callers} callers": {"refused": s.refused, "late_share": round(s.late_share, 4)}
            | dict(s.round_trip_ms)
            for s in sorted(steps, key=lambda step: step.callers)
        },
        "callers_held": held,
        "limited_by": limit,
    }
    if limit == "generator":
        log.warning("this process could not keep its schedule: the fleet may hold more")
    return report, limit != "generator"


def next_count(held: int, failed: int | None, max_callers: int) -> int | None:
    if failed is None:
        return min(2 * held, max_callers) if held < max_callers else None
    return (held + failed) // 2 if failed - held > max(held * _PRECISION, 1) else None


async def _step(count: int, kind: str, settings: LoadBenchSettings) -> Step:
    def lines_of(number: int) -> Lines:
        return EchoLines(number) if kind == "echo" else LockstepLines(number, settings.model)

    timed = round(settings.seconds / FRAME_S)
    async with callers_at(settings.url, count, lines_of, settings.token) as callers:
        refusals = [caller.refusal for caller in callers if caller.refusal]
        for refusal in refusals:
            if refusal.code not in _FULL:
                raise refusal
        if refusals:
            return Step(count, len(refusals), 0, 0, {})
        await talk(callers, monotonic(), _UNTIMED_FRAMES + timed, FRAME_S)
    tracks, late_s = [caller.track for caller in callers], settings.late_ms / 1000
    trips_s = [s for track in tracks for s in track.round_trips_s(_UNTIMED_FRAMES)]
    # A generator that sends late also reads late, by about as much.
    behind_s = 2 * percentiles_ms([s for t in tracks for s in t.lateness_s]).get("p99", 0) / 1000

    def share_over(limit_s: float) -> float:
        return 1 - sum(s <= limit_s for s in trips_s) / (timed * count)

    return Step(
        count, 0, share_over(late_s), share_over(late_s + behind_s), percentiles_ms(trips_s)
    )
