"""A dead worker is noticed before its lease lapses, and a live one is not taken for dead."""

import asyncio
import signal

from tests.support.counting import counting
from tests.support.processes import PROBE, QUICK
from tests.support.proxy import redis_proxy
from tests.support.waiting import eventually
from tests.support.wire import dial

LONG_LEASE = "--lease-ttl", 20


def record_of(fleet):
    (record,) = fleet.sessions().values()
    return record


def now_ms(fleet):
    return fleet.redis.client.time()[0] * 1000


async def polled_twice(fleet):
    """Wait until the gateway has listed the workers' subscriptions, and judged them, twice more.

    Each listing renews its lease as a watcher, and begins only when the last has been judged.
    """

    def lease():
        return fleet.redis.client.zrange(fleet.key("watchers"), 0, -1, withscores=True)

    for _ in range(3):
        earlier = lease()
        await eventually(lambda earlier=earlier: lease() != earlier)


async def test_a_killed_workers_call_moves_before_its_lease_would_lapse(disposable_fleet):
    fleet = disposable_fleet
    workers = fleet.workers(3, "echo", *LONG_LEASE)
    gateway = fleet.gateway(*LONG_LEASE, in_process=True)
    async with counting(gateway, resume=False) as counter:
        for is_after_outage in (False, True):
            if is_after_outage:  # For two leases, a lapse is now put down to the outage.
                fleet.redis.client.flushall()
                await eventually(lambda: gateway.models().get("echo", {}).get("workers") == 2)
                await counter.goes_on()
                await eventually(lambda: int(record_of(fleet).get("worker_saved", -1)) > 0)
            await polled_twice(fleet)
            lease_until_ms = int(record_of(fleet)["worker_until"])
            fleet.holder(workers).signal(signal.SIGKILL)
            await counter.goes_on()
            await counter.goes_on()
            assert now_ms(fleet) < lease_until_ms
        assert gateway.models()["echo"]["workers"] == 1
    assert gateway.log.count("has died") == 2


async def test_cutting_every_connection_moves_no_call(disposable_fleet):
    fleet = disposable_fleet
    fleet.workers(2, "echo", *LONG_LEASE, in_process=True)
    gateway = fleet.gateway(*LONG_LEASE, in_process=True)
    async with counting(gateway, resume=False) as counter:
        for _ in range(3):
            await polled_twice(fleet)
            for sort in ("pubsub", "normal"):
                fleet.redis.client.client_kill_filter(_type=sort)
            await counter.goes_on()
        await polled_twice(fleet)
        assert record_of(fleet)["worker_fence"] == "1"
    assert "has died" not in gateway.log


async def test_nor_does_cutting_off_all_of_the_workers_and_not_the_gateway(disposable_fleet):
    fleet = disposable_fleet
    gateway = fleet.gateway(*LONG_LEASE, in_process=True)
    async with redis_proxy(fleet.redis) as proxy:
        fleet.redis_url = proxy.url
        await asyncio.to_thread(fleet.workers, 3, "echo", *LONG_LEASE, in_process=True)
        async with counting(gateway, resume=False) as counter:
            await polled_twice(fleet)
            await proxy.cut_off()
            for _ in range(3):
                await polled_twice(fleet)
            proxy.target_port = fleet.redis.port
            await counter.goes_on()
            assert record_of(fleet)["worker_fence"] == "1"
    assert "has died" not in gateway.log


async def test_workers_that_stall_in_turn_under_a_quiet_call_are_not_its_fault(fleet):
    workers, gateway = fleet.workers(4, *PROBE, "--lease-ttl", 1), fleet.gateway(*QUICK)
    async with dial(gateway, model="probe") as wire:
        for moves in range(1, 4):
            fleet.holder(workers).signal(signal.SIGSTOP)
            await eventually(lambda moves=moves: record_of(fleet).get("moves") == str(moves))
        assert await wire.ask("count 2") == "0 1 "


async def test_a_session_that_blocks_each_of_its_workers_is_still_ended(fleet):
    workers, gateway = fleet.workers(5, *PROBE, "--lease-ttl", 1), fleet.gateway(*QUICK)
    async with dial(gateway, model="probe") as wire:
        await wire.say("freeze")
        (error,) = await wire.rest()
    assert error["code"] == "session_crashed"
    await eventually(lambda: gateway.models()["probe"]["workers"] == 2)
    assert not any(worker.has_exited for worker in workers)


async def test_so_is_one_whose_workers_go_on_freezing_after_they_got_past_its_input(fleet):
    workers, gateway = fleet.workers(7, *PROBE, "--lease-ttl", 1), fleet.gateway(*QUICK)
    async with dial(gateway, model="probe") as wire:
        for moves in range(6):
            await eventually(lambda moves=moves: record_of(fleet).get("moves", "0") == str(moves))
            fleet.holder(workers).signal(signal.SIGSTOP)
        (error,) = await wire.rest()
    assert error["code"] == "session_crashed"


async def test_a_drain_leaves_its_call_to_a_late_worker_only_when_it_must_stop(fleet):
    gateway = fleet.gateway(in_process=True)
    fleet.worker(*PROBE, in_process=True)
    async with dial(gateway, model="probe") as resident:
        await resident.ask("overload")
        await eventually(lambda: gateway.models()["probe"]["slots"] == 1)
        draining = await asyncio.to_thread(fleet.worker, *PROBE, "--drain-timeout", 600)
        await eventually(lambda: gateway.models()["probe"]["workers"] == 2)
        async with dial(gateway, model="probe", session_id="moving") as wire:
            draining.signal(signal.SIGTERM)
            await eventually(lambda: fleet.keys("waiting"))
            assert "heir" not in fleet.sessions()["moving"]
            draining.signal(signal.SIGINT)
            assert await asyncio.to_thread(draining.wait) == 0
            assert await wire.ask("count 2") == "0 1 "


async def test_a_worker_that_runs_late_takes_a_recovering_call_but_no_newcomer(fleet):
    gateway = fleet.gateway(in_process=True)
    fleet.worker(*PROBE, in_process=True)
    async with dial(gateway, model="probe") as resident:
        await resident.ask("overload")
        await eventually(lambda: gateway.models()["probe"]["slots"] == 1)
        doomed = await asyncio.to_thread(fleet.worker, *PROBE, "--slots", 1)
        await eventually(lambda: gateway.models()["probe"]["workers"] == 2)
        async with dial(gateway, model="probe") as wire:
            doomed.signal(signal.SIGKILL)
            assert await wire.ask("count 2") == "0 1 "
            async with dial(gateway, model="probe", greet=False) as newcomer:
                assert (await newcomer.receive())["code"] == "at_capacity"
