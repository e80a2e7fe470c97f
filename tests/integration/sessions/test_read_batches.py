"""A read that waits for its batch is neither lost nor overtaken."""

import pytest
from websockets.frames import Close, Frame, Opcode

from duplexfleet_gateway.transports import read_batcher
from duplexfleet_gateway.transports.read_batcher import ReadBatcher
from tests.support.waiting import eventually
from tests.support.wire import dial, spoken


@pytest.fixture
def reads(monkeypatch):
    """The reads that were given to the batcher, which here never ends its first wait."""
    handlers, add = [], ReadBatcher.add
    monkeypatch.setattr(read_batcher, "_WAIT_S_PER_SESSION", 3600)
    monkeypatch.setattr(read_batcher, "_MAX_WAIT_S", 3600)
    monkeypatch.setattr(ReadBatcher, "add", lambda *args: (add(*args), handlers.append(args[1])))
    return handlers


async def begin_the_wait(wire):
    await wire.say("first")
    assert spoken(await wire.until("response.delta")) == "first"


async def test_a_second_read_takes_the_waiting_one_along(fleet, reads):
    fleet.worker("echo")
    async with dial(fleet.gateway(), model="echo") as wire:
        await begin_the_wait(wire)
        await wire.say("second")
        await eventually(lambda: len(reads) == 2)
        await wire.say("third")
        assert [(await wire.receive())["data"] for _ in range(2)] == ["second", "third"]
        wire.abort()


@pytest.mark.parametrize("leave", ["write_eof", "abort"])
async def test_a_close_that_waits_still_ends_a_resumable_call(fleet, reads, leave):
    fleet.worker("echo")
    async with dial(fleet.gateway(), model="echo", resume=1, session_id="x", greet=False) as wire:
        await wire.until("session.created")
        await begin_the_wait(wire)
        session = fleet.key("session", fleet.redis.client.get(fleet.key("name", "x")).decode())
        close = Frame(Opcode.CLOSE, Close(1000, "").serialize())
        wire.socket.transport.write(close.serialize(mask=True))
        await eventually(lambda: len(reads) == 2)
        getattr(wire.socket.transport, leave)()
        # A gateway that had missed the close would hold the session, and never mark it closed.
        await eventually(lambda: fleet.redis.client.hget(session, "gateway_until") == b"0")


async def test_a_waiting_read_that_cannot_be_handled_cuts_only_its_connection(fleet):
    fleet.worker("echo")
    gateway = fleet.gateway()
    async with dial(gateway, model="echo") as neighbour, dial(gateway, model="echo") as wire:
        await begin_the_wait(wire)
        frames = Frame(Opcode.TEXT, b"\xff"), Frame(Opcode.CLOSE, Close(1000, "").serialize())
        wire.socket.transport.write(b"".join(frame.serialize(mask=True) for frame in frames))
        await wire.rest()
        await eventually(lambda: gateway.active_sessions() == 1)
        await begin_the_wait(neighbour)
