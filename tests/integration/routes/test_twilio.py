"""Phone calls from a mock of Twilio, through a real gateway, Redis and worker."""

import asyncio
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
import websockets

from duplexfleet.media import audio
from duplexfleet.plane.fleet import connect
from tests.support import carrier, reciting_voice
from tests.support.carrier import MU_LAW, ask, phone_call, start_message, webhook_url
from tests.support.openapi import Document
from tests.support.reciting_voice import AT_LENGTH, RECITING, WORD_S, WORDS, words_at
from tests.support.tenants import new_key
from tests.support.waiting import eventually

WORD_BYTES = round(WORD_S * MU_LAW.rate_hz)
LOUD = audio.encode(np.full(4000, 0.5, np.float32), MU_LAW)
FORM = {"CallSid": "CA1"}


@pytest.fixture(scope="module")
def gateway(module_fleet):
    module_fleet.worker(*RECITING)
    module_fleet.worker("lockstep", "--adapter", "tests.support.duplex_mirror:Mirror")
    return module_fleet.gateway(*carrier.FLAGS, "--phone-instructions", "Be brief.")


@pytest.fixture
def prompts():
    reciting_voice.prompts.clear()
    return reciting_voice.prompts


async def session_of(fleet, call):
    async with connect(fleet.settings) as plane:
        (session,) = await eventually(lambda: plane.sessions.matching(call.id))
        return session


async def test_the_caller_is_greeted_and_an_interrupted_answer_is_cut_to_what_was_heard(
    gateway, module_fleet, prompts
):
    async with phone_call(gateway, greeting="Hello & <welcome>", voice="high") as call:
        call.plays_up_to = 2 * WORD_BYTES
        await call.hear(2 * WORD_BYTES)
        await eventually(lambda: call.buffered)  # Twilio has more, which the caller will not hear.
        call.say(LOUD)
        await eventually(lambda: len(prompts) == 2)
        (_, [(_, request)], cuts_before), (setup, history, cuts) = prompts
        assert (setup.instructions, setup.voice) == ("Be brief.", "high")
        assert request.endswith("Hello & <welcome>")
        await eventually(lambda: call.clears == 1)
        assert (history[0], cuts_before, cuts) == (("assistant", "one two"), 0, 1)
        assert words_at(audio.decode(bytes(call.heard), MU_LAW))[WORD_BYTES // 2 :: WORD_BYTES] == [
            "one",
            "two",
        ]
        assert (await session_of(module_fleet, call)).protocol == "twilio"
        await call.hang_up()
    await eventually(lambda: call.id not in module_fleet.sessions())


@pytest.mark.parametrize("keys", ["42#", "7"])
async def test_keys_reach_the_model_together(gateway, prompts, keys):
    async with phone_call(gateway, greeting="Hello", instructions=AT_LENGTH) as call:
        await call.hear(1)
        await call.press(keys)
        await eventually(lambda: len(prompts) == 2)
        setup, history, _ = prompts[1]
        assert setup.instructions == AT_LENGTH
        assert history[1:] == [("user", f"I pressed {keys} on my phone's keypad.")]
        await eventually(lambda: call.clears == 1)
        await call.hang_up()


async def test_a_lockstep_model_answers_the_phone(gateway):
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(80_000) / 8000).astype(np.float32)
    async with phone_call(gateway, model="lockstep", voice="alloy") as call:
        call.say(audio.encode(tone, MU_LAW) * 6)
        await call.hear(8000)
        spectrum = np.abs(np.fft.rfft(audio.decode(bytes(call.heard[:8000]), MU_LAW)))
        assert abs(spectrum.argmax() - 440) < 10
        await call.hang_up()


async def test_a_kicked_call_is_hung_up(gateway, module_fleet):
    async with phone_call(gateway, greeting="Hello") as call:
        await call.hear(1)
        await asyncio.to_thread(module_fleet.command, "kick", call.id)
        await eventually(lambda: call.has_ended)
    assert not call.apologies


async def test_a_call_counts_towards_its_key_and_one_too_many_gets_an_apology(fleet):
    fleet.worker(*RECITING)
    key = await new_key(fleet, "phones", max_sessions=1)
    gateway = fleet.gateway(*carrier.FLAGS, "--twilio-api-key", key, "--phone-greeting", "Hi")
    async with phone_call(gateway) as first:
        await first.hear(1)
        assert (await session_of(fleet, first)).tenant == "phones"
        async with phone_call(gateway) as second:
            await eventually(lambda: second.has_ended)
        assert len(second.apologies) == 1
        assert not second.heard
        await first.hang_up()


async def test_what_a_caller_says_in_line_is_dropped(fleet, prompts):
    fleet.worker(*RECITING)
    limits = "--max-sessions", 1, "--max-waiting", 1, "--max-message-rate", 200
    gateway = fleet.gateway(*carrier.FLAGS, *limits, "--phone-greeting", "Hi")
    async with phone_call(gateway) as first:
        await first.hear(1)
        async with phone_call(gateway) as second:
            await eventually(lambda: fleet.keys("line*"))
            await second.say_at_once(LOUD * 14 + carrier.SILENCE * 8000)
            await first.hang_up()
            await second.hear(1)
            await second.press("1#")
            await eventually(lambda: "1#" in prompts[-1][1][-1][1])
            assert all("pressed" in text for role, text in prompts[-1][1] if role == "user")
            await second.hang_up()


def following(response, earlier_ms):
    """The URL that Twilio asks next, as if the stream had lasted that much longer."""
    url = ElementTree.fromstring(response.content).find("Redirect").text
    return re.sub(r"(?<=&at=)\d+", lambda at: str(int(at[0]) - earlier_ms), url)


def verbs_in(response):
    return [verb.tag for verb in ElementTree.fromstring(response.content)]


async def test_a_caller_whose_gateway_left_it_in_line_tries_again_but_not_for_ever(
    gateway, module_fleet
):
    response = first = await ask(gateway, webhook_url(), FORM)
    for is_connected in True, True, False:
        response = await ask(gateway, following(response, 10_000), FORM)
        assert ("Connect" in verbs_in(response)) == is_connected
    assert verbs_in(await ask(gateway, following(first, 120_000), FORM)) == ["Say", "Hangup"]
    forgetful = module_fleet.gateway(*carrier.FLAGS, "--retention", 0)
    assert "Hangup" in verbs_in(await ask(forgetful, following(first, 10_000), FORM))


async def test_a_kicked_call_gets_no_apology_while_its_worker_has_yet_to_leave(
    gateway, module_fleet
):
    url = following(await ask(gateway, webhook_url(), FORM), 10_000)
    key = module_fleet.key("session", re.search(r"session=(\w+)", url)[1])
    record = {"closed_at": 1, "gateway_until": 0, "worker_until": 2**50, "error": "kicked"}
    module_fleet.redis.client.hset(key, mapping=record)
    response = await ask(gateway, url, FORM)
    module_fleet.redis.client.delete(key)
    assert verbs_in(response) == ["Hangup"]


async def test_a_call_that_twilio_has_stopped_is_not_held_however_its_socket_ends(fleet):
    fleet.worker(*RECITING)
    gateway = fleet.gateway(*carrier.FLAGS, "--resume-hold", 60)
    async with phone_call(gateway, greeting="Hi") as call:
        await call.hear(1)
        await call.hang_up(closes_cleanly=False)
    await eventually(lambda: not fleet.sessions())
    async with connect(fleet.settings) as plane:
        assert [session.error for session in await plane.sessions.all()] == [None]


async def test_a_call_passes_to_another_gateway_in_a_drain(fleet_on_each, prompts):
    fleet_on_each.worker(*RECITING)
    old, new = (fleet_on_each.gateway(*carrier.FLAGS) for _ in range(2))
    async with phone_call(old, greeting="Hello") as call:
        await call.hear(1)
        call.gateway = new
        old.signal(15)
        await eventually(lambda: call.streams == 2)
        await call.press("#")
        await eventually(lambda: len(prompts) == 2)
        assert [role for role, _ in prompts[1][1]] == ["assistant", "user"]
        assert " ".join(WORDS).startswith(prompts[1][1][0][1])
        await call.hang_up()


@pytest.mark.parametrize(
    ("signed_url", "auth_token", "status"),
    [
        (webhook_url(voice="low"), carrier.AUTH_TOKEN, 200),
        (webhook_url(voice="low").replace("/v1", ":443/v1"), carrier.AUTH_TOKEN, 200),
        (webhook_url(voice="low"), "another token", 403),
        (webhook_url(voice="high"), carrier.AUTH_TOKEN, 403),
        (webhook_url(voice="low").replace("fleet.", "other."), carrier.AUTH_TOKEN, 403),
    ],
)
async def test_the_webhook_checks_the_signature(gateway, signed_url, auth_token, status):
    response = await ask(gateway, webhook_url(voice="low"), FORM, auth_token, signed_url)
    Document(gateway).check(response)
    assert response.status_code == status
    assert status == 200 or "--twilio-auth-token" in response.json()["error"]["message"]


async def test_mistakes_in_the_set_up_are_named(gateway, module_fleet):
    unknown = await ask(gateway, webhook_url(model="nobody"), FORM)
    assert unknown.json()["error"]["code"] == "model_not_found"
    without_token = await ask(module_fleet.gateway(), webhook_url(), FORM)
    assert "--twilio-auth-token" in without_token.json()["error"]["message"]


async def test_a_public_url_stands_for_a_proxy_that_changes_the_path(module_fleet, gateway):
    behind = module_fleet.gateway(*carrier.FLAGS, "--twilio-public-url", "https://a.example/ai/")
    response = await ask(behind, "https://a.example/ai/v1/twilio/voice", FORM)
    stream = ElementTree.fromstring(response.content).find("Connect/Stream")
    assert stream.get("url") == "wss://a.example/ai/v1/twilio/stream"


@pytest.mark.parametrize("change", [{"call": "CA2"}, {"token": ""}, {"secret": "ek_" + "0" * 48}])
async def test_a_stream_needs_the_webhooks_parameters_for_its_own_call(gateway, change):
    twiml = ElementTree.fromstring((await ask(gateway, webhook_url(), FORM)).content)
    given = {"call": "CA1"} | {p.get("name"): p.get("value") for p in twiml.iter("Parameter")}
    given |= change
    async with websockets.connect(f"{gateway.url}/v1/twilio/stream", proxy=None) as socket:
        await socket.send(json.dumps(start_message(given.pop("call"), "MZ1", given)))
        await socket.wait_closed()
    assert (socket.close_code, socket.close_reason) == (4429, "unauthorized")
