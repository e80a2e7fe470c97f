"""What goes wrong with one session, or one request, touches no other."""

import asyncio
import threading

import pytest

from duplexfleet.limits import KIB, MIB
from duplexfleet.plane.channel import scripts
from duplexfleet.plane.channel.shard_link import ShardLink
from tests.support.counting import counting
from tests.support.processes import PROBE
from tests.support.waiting import eventually
from tests.support.wire import b64, dial, refusal, spoken


@pytest.mark.parametrize("damaged", ["in", "out", "worker"])
async def test_a_session_whose_keys_are_damaged_fails_alone(fleet_on_each, damaged):
    fleet = fleet_on_each
    worker, gateway = fleet.worker("echo"), fleet.gateway()
    async with counting(gateway) as neighbour, dial(gateway, model="echo", session_id="x") as wire:
        session = fleet.redis.client.get(fleet.key("name", "x")).decode()
        fleet.redis.client.set(f"{fleet.key('session', session)}:{damaged}", "text", ex=60)
        await wire.say("hello")
        error = (await wire.until("error"))[-1]
        await neighbour.goes_on()
        await eventually(lambda: gateway.active_sessions() == 1)
        (slots,) = fleet.keys("worker:*:leases")
        await eventually(lambda: fleet.redis.client.zcard(slots) == 1)
    assert (error["code"], "is damaged" in error["message"]) == ("internal_error", True)
    assert f"session {session} failed in Redis: WRONGTYPE" in gateway.log + worker.log


async def test_a_resume_from_the_wrong_place_leaves_the_healthy_socket_alone(fleet):
    fleet.worker("echo")
    gateway = fleet.gateway()
    async with dial(gateway, model="echo", resume=1, greet=False) as wire:
        token = (await wire.receive())["resume_token"]
        await wire.until("session.created")
        await wire.send("session.event_ack", server_event_seq=2)
        await wire.say("one")
        await wire.until("response.delta")
        for last_seq, code in ((99, "invalid_session_resume"), (0, "session_resume_expired")):
            assert await refusal(gateway, resume_token=token, last_seq=last_seq) == code
        await wire.say("two")
        assert spoken(await wire.finish()) == "two"


@pytest.fixture
def write_sizes(monkeypatch):
    """The size of each session's share of each call of `append.lua`."""
    sizes, append = [], scripts.append

    async def measured(connection, owner, writes):
        writes = list(writes)
        sizes.extend(write.size_bytes for _, write in writes)
        return await append(connection, owner, writes)

    monkeypatch.setattr(scripts, "append", measured)
    return sizes


async def test_a_large_delta_right_after_a_responses_start_goes_in_slices(fleet, write_sizes):
    fleet.worker("echo")
    async with dial(fleet.gateway(), model="echo") as wire:
        await wire.append("audio", b64(bytes(5 * MIB)))
        assert len((await wire.until("response.delta"))[-1]["data"]) > 5 * MIB
    assert max(write_sizes) < 256 * KIB


async def test_so_does_a_resumable_clients_large_frame_behind_a_small_one(fleet, write_sizes):
    fleet.worker(*PROBE)
    async with dial(fleet.gateway(), model="probe", resume=1, greet=False) as wire:
        await wire.until("session.created")
        for _ in range(5):
            await asyncio.gather(*(wire.append("audio", b64(bytes(n))) for n in (2, 2, 400 * KIB)))
        assert await wire.ask("count 1") == "0 "
    assert max(write_sizes) < 256 * KIB


async def test_a_worker_whose_link_fails_exits_and_says_why(fleet, monkeypatch):
    fleet.expects_tracebacks = True
    write, is_broken = ShardLink._write, False

    async def fail_in_a_worker(link, endpoints):
        if is_broken and threading.current_thread().service is worker:
            raise ZeroDivisionError
        await write(link, endpoints)

    monkeypatch.setattr(ShardLink, "_write", fail_in_a_worker)
    worker, gateway = fleet.worker("echo"), fleet.gateway()
    async with dial(gateway, model="echo") as wire:
        is_broken = True
        await wire.send("response.cancel")
        await eventually(lambda: worker.has_exited)
    assert "ZeroDivisionError" in worker.log
