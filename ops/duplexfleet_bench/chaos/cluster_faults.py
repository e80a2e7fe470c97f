"""Faults that only a cluster can have."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from duplexfleet_bench.chaos.cluster_setup import ClusterSetup
from duplexfleet_bench.chaos.snapshot import FleetSnapshot

# A replaced primary wakes before the fleet has all left it, or after.
_WAKES_WITHIN_S = 3.0
# A move may pause for less than a lease, or for so long that leases lapse.
_HALF_MOVED_LEASES = 0.2, 2.0
_LONGEST_HALF_MOVED_S = 20.0  # Sessions outlast an outage of 30 s, and a lease may be up to 20 s.


async def redis_frozen(snapshot: FleetSnapshot) -> None:
    async with _touched_cluster(snapshot).frozen():
        await asyncio.sleep(snapshot.rng.uniform(0, _WAKES_WITHIN_S))


async def slots_moved(snapshot: FleetSnapshot) -> None:
    await _touched_cluster(snapshot).reshard()


async def node_added(snapshot: FleetSnapshot) -> None:
    async with _touched_cluster(snapshot).with_another_primary():
        await snapshot.callers.caught_up()


@contextlib.asynccontextmanager
async def slot_half_moved(snapshot: FleetSnapshot) -> AsyncIterator[None]:
    async with _touched_cluster(snapshot).half_moved():
        yield
        pause_s = snapshot.fleet.lease_ttl_s * snapshot.rng.uniform(*_HALF_MOVED_LEASES)
        await asyncio.sleep(min(pause_s, _LONGEST_HALF_MOVED_S))


def _touched_cluster(snapshot: FleetSnapshot) -> ClusterSetup:
    snapshot.touch()
    assert isinstance(snapshot.fleet.redis, ClusterSetup)
    return snapshot.fleet.redis
