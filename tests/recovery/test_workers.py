"""A call outlives its worker."""

import asyncio
import contextlib
import signal

from duplexfleet.client import connect
from tests.support.counting import counting
from tests.support.processes import PROBE, QUICK, run
from tests.support.waiting import eventually
from tests.support.wire import dial, spoken, types


async def test_a_call_goes_on_from_a_killed_worker_and_then_from_a_frozen_one(fleet):
    workers, gateway = fleet.workers(3, "echo", *QUICK), fleet.gateway()
    async with counting(gateway, resume=False) as counter:
        fleet.holder(workers).signal(signal.SIGKILL)
        await counter.goes_on()
        frozen = fleet.holder(workers)
        frozen.signal(signal.SIGSTOP)
        await counter.goes_on()
        frozen.signal(signal.SIGCONT)  # It has input queued, and answers it if it can.
        await eventually(lambda: gateway.models()["echo"]["workers"] == 2)
        assert fleet.holder(workers) is not frozen
        assert gateway.active_sessions() == 1


async def test_a_worker_stuck_in_a_step_loses_its_call_although_it_lives(fleet, tmp_path):
    workers = fleet.workers(2, *PROBE, "--step-timeout", 0.3, *QUICK)
    async with dial(fleet.gateway(), model="probe") as wire:
        stuck = fleet.holder(workers)
        await wire.say(f"hang {tmp_path}/go")
        events = await wire.until("response.cancelled")
        assert (types(events)[0], events[-1]["reason"]) == ("response.created", "moved")
        assert fleet.holder(workers) is not stuck
        assert stuck.popen.poll() is None
        (tmp_path / "go").touch()  # Its answer now would be a second end of that response.
        await wire.say("count 3")
        events = await wire.finish()
    assert spoken(events) == "0 1 2 "
    assert {event["response_index"] for event in events} == {2}


async def test_with_no_free_slot_a_call_waits_for_one(fleet):
    (doomed,), gateway = fleet.workers(1, "echo", *QUICK), fleet.gateway()
    async with counting(gateway):
        doomed.signal(signal.SIGKILL)
        await eventually(lambda: gateway.models() == {})
        fleet.worker("echo", wait=False)


async def test_a_frozen_worker_keeps_a_call_that_nobody_else_has_taken(fleet):
    (worker,), gateway = fleet.workers(1, "echo", *QUICK), fleet.gateway()
    async with counting(gateway):
        worker.signal(signal.SIGSTOP)
        await eventually(lambda: gateway.models() == {})
        worker.signal(signal.SIGCONT)


async def test_a_drain_moves_every_call_and_one_that_hangs_up_harms_no_other(fleet):
    (first,), gateway = fleet.workers(1, "echo", "--drain-timeout", 600), fleet.gateway()
    async with counting(gateway) as counter:
        async with dial(gateway, model="echo"):
            first.signal(signal.SIGTERM)
            await eventually(lambda: gateway.models() == {})
            await counter.goes_on()  # There is nowhere to go yet.
            starting = fleet.worker("echo", "--drain-timeout", 600, wait=False)
        assert await asyncio.to_thread(first.wait) == 0
        await asyncio.to_thread(fleet.workers, 1, "echo")
        where = "--redis-url", fleet.redis_url, "--redis-prefix", fleet.prefix
        mistaken = await asyncio.to_thread(run, "drain", "nobody", *where)
        assert f"pid {starting.pid}" in mistaken.stderr
        drained = await asyncio.to_thread(run, "drain", starting.pid, *where)
        assert "it had 1 sessions" in drained.stdout
        assert await asyncio.to_thread(starting.wait) == 0


async def test_a_worker_that_has_to_stop_at_once_leaves_its_call_to_another(fleet):
    workers = fleet.workers(2, "echo")
    async with counting(fleet.gateway(), resume=False):
        stopping = fleet.holder(workers)
        stopping.signal(signal.SIGINT)
        assert await asyncio.to_thread(stopping.wait) == 0


async def test_an_heir_that_cannot_restore_leaves_the_call_where_it_is(fleet):
    fleet.expects_tracebacks = True
    workers, gateway = fleet.workers(2, *PROBE, *QUICK), fleet.gateway()
    async with dial(gateway, model="probe", session_id="unrestorable") as wire:
        holder = fleet.holder(workers)
        holder.signal(signal.SIGTERM)
        await eventually(lambda: "no other worker could take it over" in holder.log)
        assert await wire.ask("count 2") == "0 1 "
        holder.signal(signal.SIGKILL)
        (error,) = await wire.rest()
    assert (error["code"], "restoring failed" in error["message"]) == ("model_error", True)


async def test_a_restore_that_never_ends_is_given_up(fleet):
    workers, gateway = fleet.workers(2, *PROBE, *QUICK, "--restore-limit", 0.1), fleet.gateway()
    async with dial(gateway, model="probe", session_id="slow-restore") as wire:
        await wire.ask("count 1")
        fleet.holder(workers).signal(signal.SIGKILL)
        (error,) = await wire.rest()
    assert (error["code"], error["message"]) == (
        "model_error",
        "restoring is over the limit of 0.1 s",
    )


async def test_a_session_that_kills_its_workers_is_ended_and_its_neighbours_survive(fleet):
    workers, gateway = fleet.workers(1, *PROBE, *QUICK), fleet.gateway()
    async with contextlib.AsyncExitStack() as stack:
        poison, *neighbours = [
            await stack.enter_async_context(dial(gateway, model="probe")) for _ in range(4)
        ]
        workers += await asyncio.to_thread(fleet.workers, 3, *PROBE, *QUICK)
        await poison.say("poison")
        (error,) = await poison.rest()
        assert (error["code"], poison.socket.close_code) == ("session_crashed", 1011)
        for wire in neighbours:
            assert await wire.ask("count 2") == "0 1 "
    assert [worker.popen.poll() for worker in workers].count(None) == 1


async def test_running_out_of_memory_fails_only_that_response(fleet):
    fleet.expects_tracebacks = True
    fleet.worker(*PROBE)
    gateway = fleet.gateway()
    async with dial(gateway, model="probe") as hog, dial(gateway, model="probe") as neighbour:
        await neighbour.say("count 100")
        await hog.say("starve")
        *_, error, done = await hog.until("response.done")
        assert ("MemoryError" in error["message"], done["status"]) == (True, "failed")
        assert len(spoken(await neighbour.until("response.done")).split()) == 100
        assert await hog.ask("count 1") == "0 "


async def test_redis_holds_no_more_for_a_long_call_than_for_a_short_one(fleet):
    fleet.worker("echo")
    client = fleet.redis.client

    def held():
        streams = sum(map(client.xlen, fleet.keys("session:*:in") + fleet.keys("session:*:out")))
        return streams + sum(map(client.hlen, fleet.keys("session:*:gateway")))

    async with connect(fleet.gateway().url, model="echo") as session:
        for _ in range(600):
            await session.send_audio(bytes(4000))
            await anext(session)
        await eventually(lambda: held() < 300)  # Of 1,800. Each trails its reader by up to 100.
    await eventually(lambda: not fleet.keys("session:*:gateway") + fleet.keys("session:*:worker"))
