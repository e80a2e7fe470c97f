"""A whole run: the order of the faults, the calls' beginning and end, and the report."""

import contextlib
import itertools
import logging
import math
import random
from collections.abc import AsyncIterator, Mapping
from time import monotonic
from typing import Annotated

from pydantic import AfterValidator, Field

from duplexfleet.client import connect
from duplexfleet.errors import SetupError, excerpt
from duplexfleet.plane.pipe import Pipe, RedisUnavailableError
from duplexfleet.process import settle_heap
from duplexfleet.settings import PlaneSettings, Settings
from duplexfleet.tasks import running
from duplexfleet_ops.bench.chaos.calls import FRAME_MS, Call
from duplexfleet_ops.bench.chaos.faults import FAULTS
from duplexfleet_ops.bench.chaos.fleet import (
    GATEWAYS,
    STEP_TIMEOUT_S,
    WORKERS,
    ChaosFleet,
    chaos_fleet,
)
from duplexfleet_ops.bench.chaos.records import leftovers
from duplexfleet_ops.bench.chaos.redis_trio import DOWN_AFTER_S
from duplexfleet_ops.bench.chaos.rounds import Rounds
from duplexfleet_ops.bench.harness import Report, machine, percentiles_ms
from duplexfleet_ops.bench.lines import noise
from duplexfleet_ops.bench.tracks import tally
from duplexfleet_ops.bench.waiting import PATIENCE_S, RunError, until

log = logging.getLogger(__name__)

_STRAGGLERS_S = 3.0  # For the last echoes of a run that has failed already.
_EXPIRY_S = 70.0  # A session that nobody was left to close is kept for 60 s.


def _kinds_in(listed: str) -> list[str]:
    kinds = list(dict.fromkeys(part.strip() for part in listed.split(",")))
    return list(FAULTS) if kinds == ["all"] else kinds


def _check_kinds(listed: str) -> str:
    for kind in _kinds_in(listed):
        if kind not in FAULTS:
            raise ValueError(f"{excerpt(kind)!r} is none of {', '.join(FAULTS)}")
    return listed


class ChaosBenchSettings(Settings):
    sessions: int = Field(default=50, ge=1, le=1000, description="simultaneous sessions")
    faults: int = Field(default=100, ge=1, le=10_000, description="faults, one after another")
    seed: int = Field(default=0, description="for the faults' order, moments and victims")
    kinds: Annotated[str, AfterValidator(_check_kinds)] = Field(
        default="all", description=f"comma-separated, among {', '.join(FAULTS)}"
    )
    lease_ttl_s: Annotated[float, PlaneSettings.model_fields["lease_ttl_s"]] = (
        PlaneSettings().lease_ttl_s
    )


def plan(settings: ChaosBenchSettings) -> list[str]:
    """Every kind equally often, as nearly as can be, in a shuffled order."""
    kinds = _kinds_in(settings.kinds)
    if settings.faults < len(kinds):
        raise SetupError(f"{len(kinds)} kinds need as many --faults: raise it, or name --kinds")
    order = list(itertools.islice(itertools.cycle(kinds), settings.faults))
    random.Random(settings.seed).shuffle(order)
    return order


async def run(flags: Mapping[str, object]) -> tuple[Report, bool]:
    settings = ChaosBenchSettings.load(flags)
    order, seeded, began_at = plan(settings), random.Random(settings.seed), monotonic()
    try:
        # Any one worker has room for every call, and for the extra session of a fault.
        async with chaos_fleet(settings.lease_ttl_s, settings.sessions + 1) as fleet:
            async with _calls(fleet, settings.sessions, seeded) as calls:
                rounds = Rounds(fleet, calls, seeded)
                stopped_early = await _play(rounds, order)
            keys_left = await _keys_left(fleet.pipe)
    except RunError as error:
        raise SetupError(f"the fleet did not start: {error}") from None
    calls_lost = sum(call.is_lost for call in calls)
    events = tally(calls) | {
        "from_replaced_workers": sum(call.stale for call in calls),
        "unexpected": sum(call.unexpected for call in calls),
    }
    report: Report = {
        "machine": machine(),
        **settings.model_dump(),
        "gateways": GATEWAYS,
        "workers": WORKERS,
        "frame_ms": FRAME_MS,
        "step_timeout_s": STEP_TIMEOUT_S,
        "sentinel_down_after_s": DOWN_AFTER_S,
        "seconds": round(monotonic() - began_at),
        "faults_injected": rounds.injected.total(),
        "stopped_early": stopped_early,
        "calls_lost": calls_lost,
        "events": events,
        "keys_left": keys_left,
        "longest_echo_delay_ms_per_touched_call": {
            kind: {"faults": rounds.injected[kind], "calls": len(pauses_s)}
            | percentiles_ms(pauses_s)
            for kind in FAULTS
            if (pauses_s := rounds.pauses_s.get(kind)) is not None
        },
    }
    harm = calls_lost + sum(count for name, count in events.items() if name != "sent")
    return report, not harm and keys_left == 0 and stopped_early is None


@contextlib.asynccontextmanager
async def _calls(fleet: ChaosFleet, count: int, seeded: random.Random) -> AsyncIterator[list[Call]]:
    """They talk while the block runs. Then each waits for its last echo, and closes properly."""
    async with contextlib.AsyncExitStack() as open_sessions:
        sessions = []
        for number in range(count):
            urls = fleet.urls[::-1] if number % 2 else fleet.urls
            opening = connect(urls, model="echo", session_id=f"call-{number}")
            sessions.append(await open_sessions.enter_async_context(opening))
        settle_heap()
        now, period_s = monotonic(), FRAME_MS / 1000
        calls = [
            Call([now + seeded.uniform(0, period_s)], session, noise(seeded, FRAME_MS))
            for session in sessions
        ]
        async with running(*(call.talk() for call in calls)):
            yield calls
            for call in calls:
                call.stop_sending()
            with contextlib.suppress(RunError):  # What has not come by then counts as lost.
                await until(
                    "the last echoes",
                    lambda: all(call.is_lost or call.has_caught_up(math.inf) for call in calls),
                    _STRAGGLERS_S if any(call.is_harmed for call in calls) else PATIENCE_S,
                )


async def _play(rounds: Rounds, order: list[str]) -> str | None:
    """Return why it stopped early, if it did."""
    for number, kind in enumerate(order, 1):
        log.info("fault %d of %d: %s", number, len(order), kind)
        try:
            await rounds.play(kind)
        except (RunError, RedisUnavailableError) as error:
            return f"at fault {number}, {kind}: {error}"
    return None


async def _keys_left(pipe: Pipe) -> int | None:
    """`None` if Redis cannot be asked."""
    left: list[str] | None = None

    async def none_is_left() -> bool:
        nonlocal left
        return not (left := await leftovers(pipe))

    with contextlib.suppress(RunError):
        await until("the keys to expire", none_is_left, _EXPIRY_S)
    for key in left or ():
        log.error("left in Redis: %s", key)
    return None if left is None else len(left)
