"""Admission and the waiting line while processes die, freeze and drain."""

import contextlib
import signal

from tests.integration.tenants.test_line import in_line, until_waiting
from tests.support.processes import PROBE, QUICK
from tests.support.tenants import new_key, outcome, scrape
from tests.support.waiting import eventually
from tests.support.wire import dial, spoken


async def test_a_dead_gateways_capacity_and_ids_come_back(fleet):
    fleet.worker("echo", "--slots", 1, in_process=True)
    doomed, other = fleet.gateway(), fleet.gateway("--max-sessions", 1, in_process=True)
    async with dial(doomed, model="echo", session_id="same"):
        doomed.signal(signal.SIGKILL)
        await eventually(lambda: other.active_sessions() == 0)
    async with dial(other, model="echo", session_id="same") as wire:
        assert wire.greeting["model"] == "echo"


async def test_a_wait_has_an_end_and_counts_against_the_key(fleet):
    key = await new_key(fleet, "waiting", max_sessions=1)
    long_wait = fleet.gateway("--max-waiting", 9, "--max-wait", 600)
    short_wait = fleet.gateway("--max-waiting", 9, "--max-wait", 0.2, in_process=True)
    async with contextlib.AsyncExitStack() as stack:
        wire = await in_line(stack, short_wait, 1, key)
        assert (await wire.rest())[-1]["code"] == "no_worker"
        await in_line(stack, long_wait, 1, key)
        assert await outcome(short_wait, key) == "too_many_sessions"
        long_wait.signal(signal.SIGKILL)
        await until_waiting(short_wait, "echo", 0)
        await in_line(stack, short_wait, 1, key)


async def test_a_call_that_lost_its_worker_goes_before_the_line(fleet):
    gateway = fleet.gateway("--max-waiting", 9, in_process=True)
    async with contextlib.AsyncExitStack() as stack:
        orphan, waiter = [await in_line(stack, gateway, position) for position in (1, 2)]
        first = fleet.worker("echo", "--slots", 1, *QUICK)
        await orphan.until("session.created")
        first.signal(signal.SIGKILL)
        await until_waiting(gateway, "echo", 2)
        fleet.worker("echo", "--slots", 1, wait=False, in_process=True)
        await orphan.say("still here")
        assert spoken(await orphan.finish()) == "still here"
        await waiter.until("session.created")
    assert (await scrape(gateway.url))["failovers_total", "echo"] == 1


async def test_a_drained_call_keeps_its_new_slot_while_its_reply_ends(fleet):
    first = fleet.worker(*PROBE, "--slots", 1)
    gateway = fleet.gateway("--max-waiting", 9, in_process=True)
    async with contextlib.AsyncExitStack() as stack:
        caller = await stack.enter_async_context(dial(gateway, model="probe"))
        await caller.say("pause")
        await caller.until("response.delta")
        await in_line(stack, gateway, 1, model="probe")
        first.signal(signal.SIGTERM)
        await until_waiting(gateway, "probe", 2)
        fleet.worker(*PROBE, "--slots", 1, wait=False, in_process=True)
        assert (await caller.until("response.cancelled"))[-1]["reason"] == "moved"
        assert await caller.ask("count 1") == "0 "


async def test_a_raised_limit_that_redis_loses_ends_no_older_call(fleet):
    fleet.worker("echo", in_process=True)
    flags = "--max-sessions", 1, "--lease-ttl", 20
    old, new = fleet.gateway(*flags), fleet.gateway(*flags, in_process=True)
    async with dial(old, model="echo") as older:
        fleet.redis.client.hset(fleet.key("limits"), "max_sessions", 5)
        async with dial(new, model="echo"):
            old.signal(signal.SIGSTOP)
            fleet.redis.client.delete(*fleet.keys())
            await eventually(lambda: fleet.keys("leases"))
            old.signal(signal.SIGCONT)
            await older.say("still here")
            assert spoken(await older.finish()) == "still here"
