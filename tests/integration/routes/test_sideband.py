"""The sideband socket and the hang-up, each through another gateway than the call's."""

import asyncio
import contextlib
import signal

import httpx
import openai
import pytest
import websockets

from duplexfleet.plane.sideband.calls import MAX_SIDEBANDS
from duplexfleet_bench.webrtc.client import WebRtcCall
from tests.support.echoing_voice import ECHOING
from tests.support.openapi import Document
from tests.support.realtime import plain_call, said_in, sdk_call, sound_of
from tests.support.running import PLAIN_HTTP
from tests.support.sidebands import events_until, open_call, sideband_to, text_added, user_item
from tests.support.tenants import bearing, new_key
from tests.support.waiting import eventually
from tests.support.wire import types

TOKEN = "the-operators-token-for-this-test"


async def post(gateway, path, key=None, **body):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    async with httpx.AsyncClient(headers=headers, **PLAIN_HTTP) as client:
        return await client.post(gateway.url.replace("ws", "http") + path, **body)


@contextlib.asynccontextmanager
async def offer_sdp():
    """The offer of a client that never connects."""
    call = WebRtcCall()
    try:
        yield await call.offer()
    finally:
        await call.close()


def hang_up(gateway, call_id, key=None):
    return post(gateway, f"/v1/realtime/calls/{call_id}/hangup", key)


async def refusal(gateway, call_id, key=None):
    async with sideband_to(gateway, call_id, key) as wire:
        assert (await wire.rest(), wire.socket.close_code) == ([], 4429)
        return wire.greeting["error"]


async def test_openais_sdk_joins_a_call_steers_it_and_hangs_up(fleet_on_each):
    fleet = fleet_on_each
    fleet.worker(*ECHOING, "--slots", 1)
    other = fleet.gateway()
    async with open_call(fleet.gateway()) as call:
        call.send("session.update", session={"type": "realtime", "instructions": "Be brief."})
        session = (await events_until(call, "session.updated"))[-1]["session"]
        async with sdk_call(other, model=None, call_id=call.id) as sideband:
            assert sideband.greeting.session.instructions == "Be brief."
            assert sideband.greeting.session.id == session["id"]
            assert len(fleet.sessions()) == 1
            await sideband.write("hello there")
            events = await sideband.respond()
            events += await sideband.until("output_audio_buffer.stopped")
            assert said_in(events).split() == ["hello", "there"]
            heard = await events_until(call, "output_audio_buffer.stopped")
            await eventually(lambda: call.heard)
            assert not sound_of(events)
            assert [e["event_id"] for e in heard] == [e.event_id for e in events]

            base_url = other.url.replace("ws", "http") + "/v1"
            http = httpx.AsyncClient(**PLAIN_HTTP)
            async with openai.AsyncOpenAI(base_url=base_url, api_key="-", http_client=http) as sdk:
                await sdk.realtime.calls.hangup(call.id)
                with pytest.raises(websockets.ConnectionClosedOK):
                    await sideband.receive()
                await eventually(lambda: call.has_ended and not fleet.sessions())
                assert "error" not in types(call.events)
                with pytest.raises(openai.NotFoundError, match="no call in progress"):
                    await sdk.realtime.calls.hangup(call.id)
        assert not fleet.redis.client.hexists(fleet.key("session", call.id[4:]), "error")
    await eventually(lambda: not fleet.keys("*sideband*") + fleet.keys("*:call"))


async def test_only_the_calls_tenant_and_the_operator_reach_it(fleet):
    fleet.worker(*ECHOING)
    other = fleet.gateway("--auth-token", TOKEN)
    acme, colleague, rival = [await new_key(fleet, name) for name in ("acme", "acme", "rival")]
    document = Document(other)
    secret = (await post(other, "/v1/realtime/client_secrets", acme)).json()["value"]
    async with (
        open_call(fleet.gateway(), acme) as call,
        plain_call(other, bearing(acme), model="voice"),
    ):
        (plain,) = {key[-32:] for key in fleet.keys("session:" + "?" * 32)} - {call.id[4:]}
        unknown = ["rtc_" + "0" * 32, f"rtc_{plain}", call.id[4:], call.id + ":call", "{x}"]
        errors = []
        for call_id, key in [(call.id, rival), *((each, acme) for each in unknown)]:
            answer = await hang_up(other, call_id, key)
            assert answer.status_code == 404
            document.check(answer)
            errors += answer.json()["error"], await refusal(other, call_id, key)
        errors.append(await refusal(other, "", acme))
        assert {(e["code"], e["message"]) for e in errors} == {
            ("call_not_found", "there is no call in progress with this id")
        }
        for key in secret, None:
            assert (await hang_up(other, call.id, key)).status_code == 401
            with pytest.raises(websockets.InvalidStatus, match="403"):
                await refusal(other, call.id, key)
        for key in colleague, TOKEN:
            async with sideband_to(other, call.id, key) as sideband:
                assert sideband.greeting["type"] == "session.created"
        document.check((await hang_up(other, call.id, colleague)).raise_for_status())
        assert (await refusal(other, call.id, acme))["code"] == "call_not_found"


async def test_a_call_and_a_gateway_each_bound_their_sidebands(fleet):
    fleet.worker(*ECHOING)
    other, small = fleet.gateway(), fleet.gateway("--max-unadmitted", 1)
    async with open_call(fleet.gateway()) as call, contextlib.AsyncExitStack() as stack:
        sidebands = [await stack.enter_async_context(sideband_to(small, call.id))]
        assert (await refusal(small, call.id))["code"] == "at_capacity"
        for _ in range(MAX_SIDEBANDS - 1):
            sidebands.append(await stack.enter_async_context(sideband_to(other, call.id)))
        assert (await refusal(other, call.id))["code"] == "limit_exceeded"
        await sidebands[0].send("conversation.item.create", item=user_item("to all"))
        for wire in sidebands:
            assert text_added(await wire.until("conversation.item.done")) == "to all"


async def test_a_frame_that_the_call_must_not_get_is_refused_to_its_sender_alone(fleet):
    fleet.worker(*ECHOING)
    other = fleet.gateway("--max-message-bytes", 1000)
    async with open_call(fleet.gateway()) as call, sideband_to(other, call.id) as sideband:
        await sideband.socket.send(bytes(960))
        await sideband.send("conversation.item.create", item=user_item("long " * 200))
        await sideband.send("input_audio_buffer.clear")
        *errors, _ = await sideband.until("input_audio_buffer.cleared")
        assert [e["error"]["code"] for e in errors] == ["invalid_event", "message_too_large"]
        assert len(await events_until(call, "input_audio_buffer.cleared")) == 1


async def test_a_call_outlives_its_sidebands_and_gets_all_that_they_sent(fleet):
    fleet.worker(*ECHOING)
    other = fleet.gateway()
    async with open_call(fleet.gateway()) as call:
        async with sideband_to(other, call.id) as sideband:
            for number in range(10):
                await sideband.send("conversation.item.create", item=user_item(str(number)))
        for number in range(10):
            assert text_added(await events_until(call, "conversation.item.done")) == str(number)
        async with sideband_to(other, call.id) as sideband:
            other.signal(signal.SIGTERM)
            assert (await sideband.rest())[-1]["error"]["code"] == "shutting_down"
            assert sideband.socket.close_code == 1012
        assert await asyncio.to_thread(other.wait) == 0
        await eventually(lambda: not fleet.keys("*sideband*"))
        call.send("input_audio_buffer.clear")
        assert "error" not in types(await events_until(call, "input_audio_buffer.cleared"))


async def test_a_sideband_is_told_why_its_call_ended(fleet):
    fleet.worker(*ECHOING)
    other = fleet.gateway()
    async with open_call(fleet.gateway()) as call, sideband_to(other, call.id) as sideband:
        kicked = await asyncio.to_thread(fleet.command, "kick", call.id[4:])
        assert kicked.returncode == 0, kicked.stderr
        assert [event["error"]["code"] for event in await sideband.rest()] == ["kicked"]
        assert sideband.socket.close_code == 1008


async def test_a_sideband_joins_a_lockstep_call_on_its_own_gateway_until_the_client_leaves(fleet):
    fleet.worker("lockstep", "--adapter", "tests.support.duplex_mirror:Mirror")
    gateway = fleet.gateway()
    async with (
        open_call(gateway, model="lockstep") as call,
        sideband_to(gateway, call.id) as sideband,
    ):
        for field in "type", "session_id", "session":
            assert sideband.greeting[field] == call.events[0][field]
        await call.close()
        assert "error" not in types(await sideband.rest())
        assert sideband.socket.close_code == 1000


async def test_a_live_call_takes_no_sideband(fleet):
    """It has no `session.created` with which to greet one."""
    fleet.worker("lockstep", "--adapter", "tests.support.duplex_mirror:Mirror")
    gateway = fleet.gateway()
    async with offer_sdp() as sdp:
        body = {"session": {"model": "lockstep"}, "transport": {"type": "webrtc", "sdp": sdp}}
        (await post(gateway, "/v1/live/sessions", json=body)).raise_for_status()
        (key,) = fleet.keys("session:" + "?" * 32)
        assert (await refusal(gateway, f"rtc_{key[-32:]}"))["code"] == "call_not_found"


async def test_a_call_can_be_joined_and_hung_up_before_its_client_has_connected(fleet):
    fleet.worker(*ECHOING)
    gateway = fleet.gateway()
    async with offer_sdp() as sdp:
        answer = await post(gateway, "/v1/realtime/calls", content=sdp)
        call_id = answer.headers["location"].rpartition("/")[2]
        async with sideband_to(gateway, call_id) as sideband:
            assert sideband.greeting["type"] == "session.created"
            (await hang_up(gateway, call_id)).raise_for_status()
            assert (await sideband.rest(), sideband.socket.close_code) == ([], 1000)
