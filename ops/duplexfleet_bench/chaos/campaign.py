"""A whole run: its settings, the order of the faults, and the report."""

import contextlib
import functools
import itertools
import logging
import random
from collections import Counter
from collections.abc import Iterable, Mapping
from time import monotonic
from typing import Annotated

from pydantic import AfterValidator, Field

from duplexfleet.errors import FleetError, MissingExtraError, SetupError, excerpt
from duplexfleet.plane.redis.connection import PipelinedConnection
from duplexfleet.process.settings import PlaneSettings, Settings
from duplexfleet_bench.chaos.audio_calls import FRAME_MS
from duplexfleet_bench.chaos.callers import Callers, count_stock
from duplexfleet_bench.chaos.calls import HARMS, ChaosCall
from duplexfleet_bench.chaos.cluster_setup import NODE_TIMEOUT_S, PRIMARIES, ClusterSetup
from duplexfleet_bench.chaos.faults import CLUSTER_FAULTS, FAULTS, Fault
from duplexfleet_bench.chaos.fleet import GATEWAYS, POOLS, STEP_TIMEOUT_S, chaos_fleet
from duplexfleet_bench.chaos.model import ChaosLockstep
from duplexfleet_bench.chaos.records import leftovers
from duplexfleet_bench.chaos.rounds import Rounds
from duplexfleet_bench.chaos.sentinel_setup import DOWN_AFTER_S, SentinelSetup
from duplexfleet_bench.harness import Report, machine, percentiles_ms
from duplexfleet_bench.waiting import RunError, until
from duplexfleet_workers.sdk.settings import ModelSettings

log = logging.getLogger(__name__)

_ALL_FAULTS = FAULTS | CLUSTER_FAULTS
_LOCKSTEP_SESSIONS = 2
# A killed gateway's stock calls keep their slots for 19 s. It may be killed this often meanwhile.
_KILLS_IN_A_GRACE = 10
_EXPIRY_S = 70.0  # Redis keeps a session for 60 s if no process was left to close it.
_FEWEST_FAULTS = 14  # Scripts ask for this many with `--kinds all`, whatever the number of kinds.


def _kinds_in(listed: str, faults: Mapping[str, Fault]) -> list[str]:
    kinds = list(dict.fromkeys(part.strip() for part in listed.split(",")))
    return list(faults) if kinds == ["all"] else kinds


def _check_kinds(listed: str) -> str:
    for kind in _kinds_in(listed, _ALL_FAULTS):
        if kind not in _ALL_FAULTS:
            raise ValueError(f"{excerpt(kind)!r} is none of {', '.join(_ALL_FAULTS)}")
    return listed


class ChaosBenchSettings(Settings):
    sessions: int = Field(default=50, ge=1, le=1000, description="simultaneous echo sessions")
    lockstep_sessions: int | None = Field(
        default=None,
        ge=0,
        le=16,
        description=f"lockstep sessions beside them; {_LOCKSTEP_SESSIONS} if its extra is there",
    )
    video_sessions: int = Field(default=2, ge=0, le=16, description="video sessions beside them")
    stock_share: float = Field(
        default=0.2, ge=0, le=1, description="share of each kind's sessions that cannot resume"
    )
    faults: int = Field(default=100, ge=1, le=10_000, description="faults, one after another")
    seed: int = Field(default=0, description="for the faults' order, moments and victims")
    kinds: Annotated[str, AfterValidator(_check_kinds)] = Field(
        default="all", description=f"comma-separated, among {', '.join(_ALL_FAULTS)}"
    )
    lease_ttl_s: Annotated[float, PlaneSettings.model_fields["lease_ttl_s"]] = (
        PlaneSettings().lease_ttl_s
    )
    cluster: bool = Field(
        default=False, description=f"on a cluster of {PRIMARIES} primaries, in place of Sentinel"
    )

    @property
    def possible_faults(self) -> Mapping[str, Fault]:
        return CLUSTER_FAULTS if self.cluster else FAULTS


def plan(settings: ChaosBenchSettings) -> list[str]:
    """Every kind equally often, as nearly as can be, in a shuffled order."""
    kinds = _kinds_in(settings.kinds, settings.possible_faults)
    for kind in kinds:
        if kind not in settings.possible_faults:
            where = "without" if settings.cluster else "with"
            raise SetupError(f"the fault {kind} is possible only {where} --cluster")
    if settings.kinds.strip() == "all" and _FEWEST_FAULTS <= settings.faults < len(kinds):
        log.warning("%d faults cover only some of the %d kinds", settings.faults, len(kinds))
    elif settings.faults < len(kinds):
        raise SetupError(f"{len(kinds)} kinds need as many --faults: raise it, or name --kinds")
    order = list(itertools.islice(itertools.cycle(kinds), settings.faults))
    random.Random(settings.seed).shuffle(order)
    return order


def _count_calls(settings: ChaosBenchSettings) -> dict[str, int]:
    """How many calls each kind has, if it has any."""
    lockstep_sessions = settings.lockstep_sessions
    try:
        if lockstep_sessions != 0:
            ChaosLockstep.check(ModelSettings())
    except MissingExtraError as error:
        if lockstep_sessions:
            raise
        log.warning("there will be no lockstep calls: %s", error)
        lockstep_sessions = 0
    counts = {
        "echo": settings.sessions,
        "lockstep": _LOCKSTEP_SESSIONS if lockstep_sessions is None else lockstep_sessions,
        "video": settings.video_sessions,
    }
    return {kind: count for kind, count in counts.items() if count}


async def run(flags: Mapping[str, object]) -> tuple[Report, bool]:
    settings = ChaosBenchSettings.load(flags)
    order, rng, began_at = plan(settings), random.Random(settings.seed), monotonic()
    counts = _count_calls(settings)
    # Any one worker has room for all the calls of its kind, and for the extra session of a fault.
    slots = {
        kind: count + 1 + _KILLS_IN_A_GRACE * count_stock(count, settings.stock_share)
        for kind, count in counts.items()
    }
    setup_type = functools.partial(ClusterSetup, rng=rng) if settings.cluster else SentinelSetup
    try:
        async with chaos_fleet(setup_type, settings.lease_ttl_s, slots) as fleet:
            callers = Callers(fleet, rng)
            async with callers.calling(counts, settings.stock_share):
                rounds = Rounds(fleet, callers, settings.possible_faults, rng)
                stopped_early = await _inject_all(rounds, order)
            keys_left = await _keys_left(fleet.connection)
    except RunError as error:
        raise SetupError(f"the fleet did not start: {error}") from None
    calls = callers.all
    calls_lost, events = sum(call.is_lost for call in calls), _count_events(calls)
    report: Report = {
        "machine": machine(),
        **settings.model_dump(),
        "lockstep_sessions": counts.get("lockstep", 0),
        "gateways": GATEWAYS,
        "workers": sum(POOLS[kind].count for kind in counts),
        "frame_ms": FRAME_MS,
        "step_timeout_s": STEP_TIMEOUT_S,
        **_describe_redis(settings),
        "seconds": round(monotonic() - began_at),
        "faults_injected": rounds.injected.total(),
        "stopped_early": stopped_early,
        "calls_lost": calls_lost,
        "stock_calls": {
            "opened": sum(call.is_stock for call in calls),
            "ended_with_their_socket": sum(call.is_doomed for call in calls),
        },
        "events": events,
        "events_by_kind_of_call": {
            kind: _count_events(call for call in calls if call.kind == kind) for kind in counts
        },
        "live_frames_reported_as_dropped": sum(call.dropped for call in calls),
        "keys_left": keys_left,
        **{f"longest_{kind}_delay_ms_per_touched_call": _pauses(rounds, kind) for kind in counts},
    }
    harm = calls_lost + sum(events[name] for name in HARMS)
    return report, not harm and keys_left == 0 and stopped_early is None


def _describe_redis(settings: ChaosBenchSettings) -> Report:
    if settings.cluster:
        return {"primaries": PRIMARIES, "cluster_node_timeout_s": NODE_TIMEOUT_S}
    return {"sentinel_down_after_s": DOWN_AFTER_S}


def _count_events(calls: Iterable[ChaosCall]) -> dict[str, int]:
    total = sum((call.counts() for call in calls), Counter[str]())
    return {name: total[name] for name in ("sent", *HARMS)}


def _pauses(rounds: Rounds, call_kind: str) -> dict[str, dict[str, float]]:
    pauses_s = rounds.pauses_s[call_kind]
    return {
        fault: {"faults": rounds.injected[fault], "calls": len(pauses_s[fault])}
        | percentiles_ms(pauses_s[fault])
        for fault in rounds.faults
        if rounds.injected[fault]
    }


async def _inject_all(rounds: Rounds, order: list[str]) -> str | None:
    """Return why the run stopped early, if it did."""
    for number, kind in enumerate(order, 1):
        log.info("fault %d of %d: %s", number, len(order), kind)
        try:
            await rounds.run(kind)
        except (RunError, FleetError) as error:
            return f"at fault {number}, {kind}: {error}"
    return None


async def _keys_left(connection: PipelinedConnection) -> int | None:
    """How many of the sessions' keys do not expire, or `None` if Redis cannot be asked."""
    left: list[str] | None = None

    async def none_is_left() -> bool:
        nonlocal left
        return not (left := await leftovers(connection))

    with contextlib.suppress(RunError):
        await until("the keys to expire", none_is_left, _EXPIRY_S)
    for key in left or ():
        log.error("left in Redis: %s", key)
    return None if left is None else len(left)
