"""`bench plane --cluster`: how the sessions' work spreads over a cluster's primaries.

The shared keys cost too little to be told apart on a primary that also has sessions. So their slot
is moved to one more primary, which has no other. Much of that node's CPU goes on its timers and the
cluster's bus, which a node with no slots at all shows beside it.
"""

import asyncio
import contextlib
import logging

from duplexfleet_bench.cluster import CONTROL_SLOT, PrivateCluster
from duplexfleet_bench.harness import Report, fleet_of, pids_of, spread_of
from duplexfleet_bench.plane.measure import (
    MeasuredServer,
    Measurement,
    PlaneBenchSettings,
    frames_of,
    measure,
    medians_of,
)
from duplexfleet_bench.redis_node import redis_folder
from duplexfleet_ops.launch import kinds
from duplexfleet_ops.launch.private_redis import find_redis_server

log = logging.getLogger(__name__)

_SHARED, _IDLE = "shared_keys_node", "idle_node"
_METHOD = (
    "the shared keys have a primary of their own, and cost its CPU less an idle node's; "
    "Redis's total is that and the sessions' primaries; the busiest is charged with it too"
)


async def run(settings: PlaneBenchSettings) -> tuple[Report, bool]:
    runs = {count: await _measure_on(count, settings) for count in settings.primary_counts}
    report, is_valid = frames_of([m for measurements in runs.values() for m in measurements])
    report["method"] = _METHOD
    for count, measurements in runs.items():
        rounds = [redis_figures(m.cpu_us_per_frame, count) for m in measurements]
        spreads = {name: spread_of(figures[name] for figures in rounds) for name in rounds[0]}
        report[f"{count}_primaries"] = medians_of(measurements) | spreads
    return report, is_valid


def redis_figures(cpu_us: dict[str, float], primaries: int) -> dict[str, float]:
    """The shared keys are usually on one of the primaries, so the busiest is charged with them."""
    primaries_us = [cpu_us[_label(number)] for number in range(primaries)]
    shared_us = max(cpu_us[_SHARED] - cpu_us[_IDLE], 0)
    total_us = sum(primaries_us) + shared_us
    whole_nodes_us = sum(primaries_us) + cpu_us[_SHARED]
    return {
        "redis_total_us_per_frame": total_us,
        "busiest_percent": 100 * (max(primaries_us) + shared_us) / (total_us or 1),
        "shared_keys_percent": 100 * shared_us / (total_us or 1),
        "shared_keys_with_idle_cost_percent": 100 * cpu_us[_SHARED] / (whole_nodes_us or 1),
    }


async def _measure_on(primaries: int, settings: PlaneBenchSettings) -> list[Measurement]:
    log.info("measuring on a cluster of %d", primaries)
    server = await asyncio.to_thread(find_redis_server)
    echo = kinds.resolve("echo", {"adapter": None})
    with redis_folder() as folder:
        async with contextlib.aclosing(PrivateCluster(server, folder)) as cluster:
            await cluster.start(primaries)
            url = cluster.url()
            nodes = {_label(number): node for number, node in enumerate(cluster.nodes)}
            nodes |= {_SHARED: await cluster.add_primary(), _IDLE: await cluster.add_primary()}
            await cluster.move_slot(CONTROL_SLOT, nodes[_SHARED])
            async with fleet_of(echo, 2 * settings.sessions, redis_url=url) as fleet:
                pids = pids_of(fleet) | {label: node.child.pid for label, node in nodes.items()}
                measured = MeasuredServer(fleet.url, pids)
                return [await measure(measured, settings) for _ in range(settings.rounds)]


def _label(number: int) -> str:
    return f"primary_{number + 1}"
