"""How a process spreads its load over a cluster, and spares control."""

import contextlib
import time
from types import SimpleNamespace

from duplexfleet.plane.admission.admit import SessionRequest, admit
from duplexfleet.plane.admission.scripts import advertise
from duplexfleet.plane.admission.status import WorkerDetails, WorkerStatus
from duplexfleet.plane.channel import renewal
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


async def test_a_process_renews_all_of_its_reservations_together(cluster, tmp_path, monkeypatch):
    with InProcessFleet(cluster, tmp_path) as fleet:

        def expiries():
            key = fleet.key("fleet_reservations")
            return dict(cluster.client.zrange(key, 0, -1, withscores=True))

        async def all_are_renewed_since(earlier):
            await eventually(lambda: all(at > earlier[s] for s, at in expiries().items()))

        async with linked(fleet, lease_ttl_s=10) as links, contextlib.AsyncExitStack() as stack:
            links.gateway.heartbeat_s = 3600  # So no heartbeat syncs the sessions.
            leases = await admitted(links, 6)
            at_admission = expiries()
            attached = [await stack.enter_async_context(links.gateway.attach(x)) for x in leases]
            await all_are_renewed_since(at_admission)
            # A partition's subscription is followed by a sync of its sessions.
            await eventually(lambda: all(s._has_subscribed for s in links.gateway._shards.values()))
            at_first_renewal, later = expiries(), time.monotonic() + 60
            monkeypatch.setattr(renewal, "time", SimpleNamespace(monotonic=lambda: later))
            attached[0].request_sync()
            await all_are_renewed_since(at_first_renewal)
