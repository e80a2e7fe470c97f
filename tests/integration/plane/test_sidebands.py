"""A sideband's frames between two gateways' links, while Redis and the other end fail."""

import asyncio
import contextlib
import json
import types
from pathlib import Path

import pytest

from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Error
from duplexfleet.plane.fleet import OPERATOR
from duplexfleet.plane.session import GatewayLink, SessionRequest, SidebandEndedError
from duplexfleet.plane.sideband import calls
from duplexfleet.plane.sideband.channel import MAX_BACKLOG_BYTES
from duplexfleet.process.settings import PlaneSettings
from duplexfleet_gateway.session.sideband import SharedTransport
from tests.support.proxy import redis_proxy
from tests.support.waiting import PATIENCE_S, eventually

SAMPLE = Path(__file__).parents[2] / "samples" / "sideband-v1.json"
GREETING = '{"type":"session.created","session":{"id":"sess_1"}}'


class Client:
    """A transport whose client only listens."""

    def __init__(self):
        self.frames = []

    async def receive(self):
        await asyncio.Future()

    async def send(self, frame):
        self.frames.append(frame)


@pytest.fixture(autouse=True)
def no_timers(monkeypatch):
    """A call learns of a sideband by pub/sub or not at all, and has time for its last frames."""
    monkeypatch.setattr(calls, "_CLOSE_TIMEOUT_S", PATIENCE_S)
    monkeypatch.setattr(calls, "_RENEW_S", 3600)


def linked(fleet, url=None, **options):
    settings = PlaneSettings(redis_url=url or fleet.redis_url, redis_prefix=fleet.prefix, **options)
    return GatewayLink(settings).connected()


@contextlib.asynccontextmanager
async def hosted(fleet, url=None):
    await asyncio.to_thread(fleet.worker, "echo")
    async with linked(fleet, url) as link, link.open(SessionRequest("one", "echo")) as session:
        client = Client()
        shared = SharedTransport(client, link)
        async with shared.open_to_sidebands(session):
            await shared.send(GREETING)
            yield types.SimpleNamespace(
                id=session.id, status=session.status, shared=shared, client=client
            )


async def take(source, count):
    async with asyncio.timeout(PATIENCE_S):
        return [await source.receive() for _ in range(count)]


async def ending_of(sideband):
    with pytest.raises(SidebandEndedError) as ended:
        await take(sideband, 10**6)
    return ended.value.error


def sideband_keys(fleet):
    return fleet.keys("sideband:*") + fleet.keys("*:sidebands") + fleet.keys("*:call")


async def test_frames_of_any_size_go_both_ways_and_audio_does_not(fleet):
    frames = ["", "é" * 600_000, *map(str, range(100))]
    async with linked(fleet) as other, contextlib.AsyncExitStack() as later:
        async with hosted(fleet) as call:
            sideband = await later.enter_async_context(other.calls.attach(call.id, OPERATOR))
            assert json.loads(*await take(sideband, 1))["session"] == {"id": "sess_1"}
            for frame in frames:
                sideband.post(frame)
            assert await take(call.shared, len(frames)) == frames
            for frame in frames:
                await call.shared.send(b"audio")
                await call.shared.send(frame)
            assert await take(sideband, len(frames)) == frames
            await call.shared.send("the last")
            call.status.error = Error(Code.KICKED, "why")
        assert await take(sideband, 1) == ["the last"]
        assert await ending_of(sideband) == Error(Code.KICKED, "why")
    assert sideband_keys(fleet) == []


async def test_what_is_posted_just_before_leaving_arrives_and_frees_the_place(fleet):
    async with hosted(fleet) as call, linked(fleet) as other:
        for turn in range(calls.MAX_SIDEBANDS + 1):
            async with other.calls.attach(call.id, OPERATOR) as sideband:
                sideband.post(f"result {turn}")
            assert await take(call.shared, 1) == [f"result {turn}"]
            await eventually(lambda: not fleet.redis.client.exists(fleet.key("sidebands", call.id)))
        assert fleet.keys("sideband:*") == []


async def test_a_sideband_that_does_not_read_is_closed_and_holds_nothing_up(in_process_fleet):
    fleet, frame = in_process_fleet, "x" * 65_536
    async with (
        hosted(fleet) as call,
        linked(fleet) as other,
        other.calls.attach(call.id, OPERATOR) as slow,
        other.calls.attach(call.id, OPERATOR) as quick,
    ):
        await take(slow, 1), await take(quick, 1)
        for _ in range(count := 2 * MAX_BACKLOG_BYTES // len(frame)):
            await call.shared.send(frame)
            assert await take(quick, 1) == [frame]
        assert call.client.frames[1:] == [frame] * count
        assert (await ending_of(slow)).code == Code.SLOW_CLIENT


async def test_nothing_is_lost_or_repeated_when_connections_are_cut(in_process_fleet):
    fleet, frames = in_process_fleet, [f"frame {number}" for number in range(40)]
    async with (
        redis_proxy(fleet.redis) as proxy,
        hosted(fleet, proxy.url) as call,
        linked(fleet, proxy.url) as other,
        other.calls.attach(call.id, OPERATOR) as sideband,
    ):
        await take(sideband, 1)
        for number, frame in enumerate(frames):
            sideband.post(frame)
            await call.shared.send(frame)
            for _ in range(number):  # So that the cuts come at each stage of a command.
                await asyncio.sleep(0)
            await proxy.cut_off()
            proxy.target_port = fleet.redis.port
            if number % 4 == 3:
                expected = frames[number - 3 : number + 1]
                assert await take(call.shared, 4) == await take(sideband, 4) == expected


async def test_a_sideband_that_has_lost_redis_ends_and_the_call_frees_its_place(in_process_fleet):
    fleet = in_process_fleet
    async with (
        redis_proxy(fleet.redis) as proxy,
        hosted(fleet) as call,
        linked(fleet, proxy.url, outage_timeout_s=0.5) as other,
    ):
        async with other.calls.attach(call.id, OPERATOR) as sideband:
            await take(sideband, 1)
            await proxy.cut_off()
            assert (await ending_of(sideband)).code == Code.REDIS_UNAVAILABLE
        await eventually(lambda: not fleet.keys("*sideband*"))
        await call.shared.send("the call goes on")


async def test_what_redis_loses_is_written_again(fleet):
    async with (
        hosted(fleet) as call,
        linked(fleet) as other,
        other.calls.attach(call.id, OPERATOR) as sideband,
    ):
        # The call takes no frame meanwhile, so most of these wait in Redis.
        for frame in (frames := [f"frame {number}" for number in range(200)]):
            sideband.post(frame)
        (key,) = fleet.keys("sideband:" + "?" * 32)
        await eventually(lambda: fleet.redis.client.hget(key, "socket_wrote") == b"200")
        assert fleet.redis.client.delete(key, f"{key}:in", f"{key}:out") >= 2
        sideband.post("one more")
        assert await take(call.shared, 201) == [*frames, "one more"]


async def test_a_call_stored_in_version_1_is_served(in_process_fleet):
    """Its sideband has sent one frame, in two entries, and has left."""
    fleet, client = in_process_fleet, in_process_fleet.redis.client
    async with hosted(fleet) as call, linked(fleet) as other:
        for command, key, *args in json.loads(SAMPLE.read_text()):
            client.execute_command(command, f"{fleet.prefix}:{key.format(call.id)}", *args)
        async with other.calls.attach(call.id, OPERATOR):  # This has the call look for sidebands.
            assert await take(call.shared, 1) == ['{"type":"response.create"}']
        client.hset(fleet.key("call", call.id), "version", 2)
        with pytest.raises(FleetError, match="no call in progress"):
            await other.calls.hang_up(call.id, OPERATOR)
