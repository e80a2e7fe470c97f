"""What happens to a cluster pauses the calls on the shard concerned, and no other."""

import asyncio
import contextlib
import signal

import pytest

from duplexfleet.plane.redis.keys import CONTROL, partition_of
from tests.integration.plane.test_plane import session
from tests.support.cluster import NODE_TIMEOUT_MS, Cluster, ask
from tests.support.counting import counting
from tests.support.plane import linked
from tests.support.processes import QUICK, Fleet
from tests.support.waiting import eventually
from tests.support.wire import dial, refusal


@pytest.fixture
def fleet(tmp_path):
    with (
        Cluster(tmp_path, node_timeout_ms=NODE_TIMEOUT_MS) as cluster,
        Fleet(cluster, tmp_path) as fleet,
    ):
        yield fleet


@contextlib.asynccontextmanager
async def a_call_on_each_primary(fleet, *gateways):
    """Yields the calls by their partitions' tags."""
    async with contextlib.AsyncExitStack() as stack:
        calls = {}
        for _ in range(3):
            counter = await stack.enter_async_context(counting(*gateways))
            ids = (key[-32:] for key in fleet.keys("session:" + "?" * 32))
            (tag,) = set(map(partition_of, ids)) - calls.keys()
            calls[tag] = counter
        assert len(set(map(fleet.redis.owner, calls))) == 3
        yield calls


def away_from_control(cluster, calls):
    return next(tag for tag in calls if cluster.owner(tag) is not cluster.owner(CONTROL))


async def go_on(calls):
    await asyncio.gather(*(call.goes_on() for call in calls))


async def is_admitted(gateway):
    async with dial(gateway, greet=False, model="echo") as wire:
        return (await wire.receive())["type"] == "session.created"


async def test_calls_on_every_primary_outlive_their_worker_and_their_gateway(fleet):
    (first,) = fleet.workers(1, "echo", *QUICK)
    gateways = fleet.gateway(*QUICK), fleet.gateway(*QUICK, in_process=True)
    async with a_call_on_each_primary(fleet, *gateways) as calls:
        fleet.worker("echo", *QUICK, in_process=True)
        first.signal(signal.SIGKILL)
        gateways[0].signal(signal.SIGKILL)
        await go_on(calls.values())
    await eventually(lambda: not fleet.keys("leases") and not fleet.keys("worker:*:leases"))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_a_primary_is_lost(fleet, number):
    cluster = fleet.redis
    fleet.worker("echo", in_process=True)
    async with a_call_on_each_primary(fleet, fleet.gateway(in_process=True)) as calls:
        tag = away_from_control(cluster, calls)
        primary = cluster.owner(tag)
        replica = cluster.replica_of(primary)
        # The others must go on while it is away, so its replica may not take over yet.
        replica.client.config_set("cluster-replica-no-failover", "yes")
        primary.signal(number)
        while b"master,fail " not in ask(replica, "CLUSTER", "NODES"):
            await go_on(call for other, call in calls.items() if other != tag)
        replica.client.config_set("cluster-replica-no-failover", "no")
        await go_on(calls.values())


async def test_without_control_calls_go_on_newcomers_are_refused_and_limits_stay_exact(fleet):
    cluster = fleet.redis
    fleet.worker("echo", in_process=True)
    gateway = fleet.gateway("--max-sessions", 3, in_process=True)
    async with a_call_on_each_primary(fleet, gateway) as calls:
        # Half way through a move, control is away for as long as the test likes.
        with cluster.moving(CONTROL, cluster.owner(away_from_control(cluster, calls))):
            for _ in range(20):
                assert await refusal(gateway, model="echo") == "redis_unavailable"
                await go_on(calls.values())
        # Now its new primary loses everything, as if a replica that was far behind had taken over.
        primary = cluster.owner(CONTROL)
        primary.client.delete(*fleet.keys("*leases"), *fleet.keys("worker:*"))
        primary.client.delete(*fleet.keys("name:*"), *fleet.keys("sessions"))
        ask(primary, "CLIENT", "KILL", "TYPE", "pubsub")
        await eventually(lambda: primary.client.zcard(fleet.key("fleet_reservations")) == 3)
        assert len(fleet.keys("name:*")) == primary.client.zcard(fleet.key("sessions")) == 3
        while (code := await refusal(gateway, model="echo")) != "at_capacity":
            assert code == "redis_unavailable"
    await eventually(lambda: is_admitted(gateway))


async def test_a_call_that_ends_while_its_partition_is_away_frees_its_slot_afterwards(fleet):
    cluster = fleet.redis
    async with linked(fleet) as links:
        async with contextlib.AsyncExitStack() as call:
            front, _ = await call.enter_async_context(session(links))
            tag = partition_of(front.lease.session_id)
            other = next(node for node in cluster.primaries if node is not cluster.owner(tag))
            with cluster.moving(tag, other):
                await call.aclose()
        # Only leaving closes it. A lease that lapses does not.
        key = fleet.key("session", front.lease.session_id)
        await eventually(lambda: other.client.hget(key, "worker_until") == b"0")
        await eventually(lambda: not fleet.keys("*leases"))


async def test_a_planned_failover_of_every_primary(fleet):
    cluster = fleet.redis
    fleet.worker("echo", in_process=True)
    gateway = fleet.gateway(in_process=True)
    async with a_call_on_each_primary(fleet, gateway) as calls:
        for tag in calls:
            replica = cluster.replica_of(cluster.owner(tag))
            ask(replica, "CLUSTER", "FAILOVER")
            await eventually(lambda t=tag, r=replica: cluster.owner(t) is r)
            await go_on(calls.values())
        await eventually(lambda: is_admitted(gateway))
        assert {record.get("moves") for record in fleet.sessions().values()} == {None}


async def test_a_new_primary_takes_a_partition_with_its_call_and_gets_new_calls(fleet):
    cluster = fleet.redis
    fleet.worker("echo", in_process=True)
    gateway = fleet.gateway(in_process=True)
    async with a_call_on_each_primary(fleet, gateway) as calls:
        tag = away_from_control(cluster, calls)
        added = await asyncio.to_thread(cluster.add_primary)
        with cluster.moving(tag, added):
            for _ in range(10):
                await go_on(call for other, call in calls.items() if other != tag)
        await go_on(calls.values())

        def sessions_there():
            return len(added.client.keys("*:session:" + "?" * 32))

        while sessions_there() < 2:
            await is_admitted(gateway)
