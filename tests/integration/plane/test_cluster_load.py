"""How a process spreads its load over a cluster, and spares control."""

import contextlib

from duplexfleet.plane.admission.admit import SessionRequest, admit
from duplexfleet.plane.admission.scripts import advertise
from duplexfleet.plane.admission.status import WorkerDetails, WorkerStatus
from duplexfleet.plane.redis.keys import CONTROL, partition_of
from tests.support.cluster import Cluster
from tests.support.in_process import InProcessFleet
from tests.support.plane import linked
from tests.support.waiting import eventually

STATUS = WorkerStatus("kind", "model", 50, True, WorkerDetails())


async def admitted(links, count):
    worker = links.worker
    await advertise(worker.control, worker.owner, STATUS, lease_ms=50_000, owned_sessions=0)
    return [await admit(links.gateway, SessionRequest(f"n{n}", "model")) for n in range(count)]


async def test_newcomers_pass_over_a_primary_that_is_short_of_memory(tmp_path):
    with (
        Cluster(tmp_path, has_replicas=False) as cluster,
        InProcessFleet(cluster, tmp_path) as fleet,
    ):
        full = next(node for node in cluster.nodes if node is not cluster.owner(CONTROL))
        async with linked(fleet) as links:
            full.client.config_set("maxmemory", 1)
            leases = await admitted(links, 6)
        used = {cluster.owner(partition_of(lease.session_id)) for lease in leases}
        assert used == set(cluster.nodes) - {full}


async def test_a_process_renews_all_of_its_reservations_together(cluster, tmp_path):
    with InProcessFleet(cluster, tmp_path) as fleet:

        def expiries():
            key = fleet.key("fleet_reservations")
            return dict(cluster.client.zrange(key, 0, -1, withscores=True))

        async with linked(fleet, lease_ttl_s=10) as links, contextlib.AsyncExitStack() as stack:
            links.gateway.heartbeat_s = 3600  # No heartbeat syncs the other sessions.
            leases = await admitted(links, 6)
            at_admission = expiries()
            attached = [await stack.enter_async_context(links.gateway.attach(x)) for x in leases]
            await eventually(lambda: all(expiries()[id] > at for id, at in at_admission.items()))
            at_first_renewal = expiries()
            links.gateway.renewer._next_round_at = 0
            for endpoint in attached:
                endpoint.lease_tracker.capacity_due_at = 0
            attached[0].request_sync()
            await eventually(
                lambda: all(expiries()[id] > at for id, at in at_first_renewal.items())
            )
