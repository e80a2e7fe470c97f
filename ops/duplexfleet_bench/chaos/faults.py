"""The tables of faults, and the ways in which they overlap."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager

from duplexfleet_bench.chaos import cluster_faults as cluster
from duplexfleet_bench.chaos import lasting_faults as lasting
from duplexfleet_bench.chaos import sudden_faults as sudden
from duplexfleet_bench.chaos.snapshot import FleetSnapshot

log = logging.getLogger(__name__)

Fault = Callable[[FleetSnapshot], Awaitable[None]]
LastingFault = Callable[[FleetSnapshot], AbstractAsyncContextManager[None]]

_OVERLAP_WITHIN_S = 0.3  # Short enough that a drain's calls may still be on their way.

# Any overlap of one from each list is promised to be survived. None of them loses Redis's data, and
# with one fault of a gateway at most, a call always has a gateway to resume on.
_LOADS: list[LastingFault] = [lasting.crowd, lasting.redis_filled, lasting.redis_over_limit]
_STALLS: list[LastingFault] = [lasting.gateway_stall, lasting.gateway_cut_off]
_GATEWAY_FAULTS: list[LastingFault] = [lasting.gateway_drain, *_STALLS]
_SUDDEN_FAULTS: list[Fault] = [
    sudden.worker_killed,
    sudden.worker_sigterm,
    sudden.clients_dropped,
    sudden.redis_cut,
]


def _overlap(*choices: Sequence[LastingFault], then: Sequence[Fault] = ()) -> Fault:
    """Begin one lasting fault from each of `choices`, and add one of `then` while they all last."""

    async def inject(snapshot: FleetSnapshot) -> None:
        rng = snapshot.rng
        async with contextlib.AsyncExitStack() as under_way:
            for fault in map(rng.choice, choices):
                log.info("beginning %s", fault.__name__)
                await under_way.enter_async_context(fault(snapshot))
            if then:
                await asyncio.sleep(rng.uniform(0, _OVERLAP_WITHIN_S))
                log.info("adding %s", (last := rng.choice(then)).__name__)
                await last(snapshot)

    return inject


FAULTS: dict[str, Fault] = {
    "worker_killed": sudden.worker_killed,
    "worker_frozen": sudden.worker_frozen,
    "worker_stuck": sudden.worker_stuck,
    "worker_sigterm": sudden.worker_sigterm,
    "worker_drain_request": sudden.worker_drain_request,
    "gateway_killed": sudden.gateway_killed,
    "gateway_sigterm": _overlap([lasting.gateway_drain]),
    "gateway_stalled": _overlap([lasting.gateway_stall]),
    "gateway_cut_off": _overlap([lasting.gateway_cut_off]),
    "clients_dropped": sudden.clients_dropped,
    "crowd": _overlap([lasting.crowd]),
    "redis_cut": sudden.redis_cut,
    "redis_restarted": sudden.redis_restarted,
    "redis_outage": sudden.redis_outage,
    "redis_failover": sudden.redis_failover,
    "redis_planned_failover": sudden.redis_planned_failover,
    "redis_address_moved": sudden.redis_address_moved,
    "redis_filled": _overlap([lasting.redis_filled]),
    "redis_over_limit": _overlap([lasting.redis_over_limit]),
    "poison_session": sudden.poison_session,
    "model_error": sudden.model_error,
    "two_workers_killed": sudden.two_workers_killed,
    "worker_killed_in_drain": _overlap([lasting.gateway_drain], then=[sudden.worker_killed]),
    "worker_killed_in_stall": _overlap(_STALLS, then=[sudden.worker_killed]),
    "worker_killed_under_load": _overlap(_LOADS, then=[sudden.worker_killed]),
    "gateway_killed_under_load": _overlap(_LOADS, then=[sudden.gateway_killed]),
    "three_at_once": _overlap(_LOADS, _GATEWAY_FAULTS, then=_SUDDEN_FAULTS),
}

CLUSTER_FAULTS: dict[str, Fault] = {
    "redis_frozen": cluster.redis_frozen,
    "node_added": cluster.node_added,
    "slots_moved": cluster.slots_moved,
    "slot_half_moved": _overlap([cluster.slot_half_moved]),
    "worker_killed_in_move": _overlap([cluster.slot_half_moved], then=[sudden.worker_killed]),
    "gateway_killed_in_move": _overlap([cluster.slot_half_moved], then=[sudden.gateway_killed]),
    **{kind: fault for kind, fault in FAULTS.items() if fault is not sudden.redis_address_moved},
}
