"""A full fleet: limits changed at run time, the waiting line, and who goes first."""

import asyncio
import contextlib
import json
import signal

import pytest

from duplexfleet.client import connect
from duplexfleet.errors import FleetError
from duplexfleet.plane.session import GatewayLink, SessionRequest
from duplexfleet.process.settings import PlaneSettings
from tests.support.duplex import MIRROR, call
from tests.support.realtime import plain_call
from tests.support.tenants import MUTE, bearing, outcome, scrape
from tests.support.video import ROUTE, SMALL
from tests.support.waiting import eventually
from tests.support.wire import dial, spoken, types


@pytest.fixture
def fleet(fleet_on_each):
    return fleet_on_each


async def in_line(stack, gateway, position, key=None, **query):
    dialling = dial(gateway, greet=False, options=bearing(key), **{"model": "echo"} | query)
    wire = await stack.enter_async_context(dialling)
    assert await wire.receive() == {"type": "session.waiting", "position": position}
    return wire


async def until_waiting(gateway, kind, count, who="callers"):
    async def holds():
        return (await scrape(gateway.url))[f"fleet_waiting_{who}", kind] == count

    await eventually(holds)


async def test_limits_change_at_run_time_on_every_gateway(fleet):
    fleet.worker("echo", wait=False)
    first, second = fleet.gateway("--max-sessions", 1), fleet.gateway("--max-sessions", 1)
    await eventually(first.models)

    def limits(*flags, **environment):
        return json.loads(fleet.command("limits", "--json", *flags, **environment).stdout)

    async with contextlib.AsyncExitStack() as stack:

        async def admitted():
            tries = (outcome(gateway, None, stack) for gateway in (first, second) * 4)
            return (await asyncio.gather(*tries)).count("admitted")

        assert await admitted() == 1
        assert limits("--max-sessions", 6, "--model", "echo=4")["models"] == {"echo": 4}
        assert await admitted() == 3
        limits("--model", "echo=none")
        assert await admitted() == 2
        unset = {"max_sessions": None, "max_waiting": None, "models": {}}
        assert limits("--max-sessions", "none", DUPLEXFLEET_MAX_WAITING="9") == unset
        assert (await admitted(), first.active_sessions()) == (0, 6)


async def test_callers_are_served_in_the_order_that_they_came(fleet):
    fleet.worker("echo", "--slots", 1, wait=False)
    gateways = [fleet.gateway("--max-waiting", 4) for _ in range(2)]
    await eventually(gateways[0].models)
    async with contextlib.AsyncExitStack() as stack:
        served = await stack.enter_async_context(dial(gateways[0], model="echo"))
        line = [await in_line(stack, gateways[n % 2], n + 1) for n in range(4)]
        for number, wire in enumerate(line):
            await wire.say(f"said while waiting {number}")
        assert await outcome(gateways[0]) == "at_capacity"
        await until_waiting(gateways[1], "echo", 4)
        await line.pop(1).socket.close()
        await until_waiting(gateways[1], "echo", 3)
        for wire, number in zip(line, (0, 2, 3), strict=True):
            await served.finish()
            positions = [e["position"] for e in (await wire.until("session.created"))[:-1]]
            assert positions == sorted(positions, reverse=True)
            assert spoken(await wire.until("response.delta")) == f"said while waiting {number}"
            served = wire
    metrics = [await scrape(gateway.url) for gateway in gateways]
    assert sum(of_one["wait_seconds_count",] for of_one in metrics) == 3


async def test_a_pool_starts_from_zero_and_each_route_reports_the_wait(fleet):
    gateway = fleet.gateway("--max-waiting", 9, "--idle-timeout", 1000)
    assert await outcome(gateway, model="typo") == "model_not_found"

    async def echoed():
        async with connect(gateway.url, model="echo") as session:
            await session.send_text("at last")
            await session.finish()
            return await session.reply()

    async with (
        asyncio.TaskGroup() as tasks,
        plain_call(gateway, model="gpt-realtime") as voice,
        call(gateway, "/v1/realtime", model="voice", duplex=0) as vllm,
        call(gateway, "/api/chat") as moshi,
        call(gateway, ROUTE) as video,
    ):
        ours = tasks.create_task(echoed())
        await video.send("session.start", **SMALL)
        assert (await video.receive())["type"] == voice.greeting["type"] == "session.waiting"
        assert (await moshi.receive())["data"] == b"\x06"
        for kind, count in {"echo": 1, "voice": 2, "lockstep": 1, "video": 1, "vision": 0}.items():
            await until_waiting(gateway, kind, count)
        for kind in (("echo",), MUTE, MIRROR):
            fleet.worker(*kind, wait=False)
        assert await ours == "at last"
        await voice.until("session.created")
        assert (await vllm.receive())["type"] == "session.created"
        while (await moshi.receive())["data"] != b"\x00":
            pass
        gateway.signal(signal.SIGTERM)
        assert (await video.rest())[-1]["code"] == "shutting_down"


async def test_a_job_gives_way_to_a_caller_and_waits_behind_it(fleet):
    fleet.worker("echo", "--slots", 2)
    gateway = fleet.gateway()
    link = GatewayLink(PlaneSettings(**dict(fleet.settings)))

    async def job(name, started):
        async with link.open(SessionRequest(name, "echo", is_job=True, max_wait_s=60)) as session:
            async for _ in session:
                started.set()

    started = {name: asyncio.Event() for name in ("old", "young", "next")}
    async with link.connected():
        jobs = {}
        for name in ("old", "young"):
            jobs[name] = asyncio.create_task(job(name, started[name]))
            await started[name].wait()
        jobs["next"] = asyncio.create_task(job("next", started["next"]))
        await until_waiting(gateway, "echo", 1, "jobs")
        async with dial(gateway, model="echo") as wire:  # This caller is told of no wait.
            with pytest.raises(FleetError, match="needed for a live caller"):
                await jobs.pop("young")
            assert not started["next"].is_set()
            assert types(await wire.finish()) == []
        await started["next"].wait()
        assert not jobs["old"].done()
        for task in jobs.values():
            task.cancel()
        await asyncio.wait(jobs.values())
