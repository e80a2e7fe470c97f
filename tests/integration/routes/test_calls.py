"""`POST /v1/realtime/calls`: WebRTC calls through a real gateway, Redis and worker."""

import asyncio
import contextlib

import httpx
import numpy as np
import openai
import pytest

from duplexfleet.errors import FleetError
from duplexfleet.media import audio
from duplexfleet.media.formats import PCM_24K
from duplexfleet.process.tasks import cancel_and_wait
from duplexfleet_bench.webrtc import opus
from duplexfleet_bench.webrtc.client import WebRtcCall, webrtc_call
from duplexfleet_gateway.transports.webrtc import transport
from tests.support import reciting_voice
from tests.support.openapi import Document
from tests.support.realtime import SCHEMAS
from tests.support.reciting_voice import AT_LENGTH, RECITING, WORD_S, WORDS
from tests.support.running import PLAIN_HTTP
from tests.support.tenants import new_key
from tests.support.waiting import eventually

TONE = audio.encode(0.5 * np.sin(2 * np.pi * 440 * np.arange(12_000) / 24_000), PCM_24K)
ANSWER_PACKETS = round(len(WORDS) * WORD_S * 50)


@pytest.fixture(scope="module")
def gateway(module_fleet):
    module_fleet.worker(*RECITING)
    module_fleet.worker("lockstep", "--adapter", "tests.support.duplex_mirror:Mirror")
    return module_fleet.gateway()


def http_client(gateway):
    return httpx.AsyncClient(base_url=gateway.url.replace("ws", "http"), **PLAIN_HTTP)


@contextlib.asynccontextmanager
async def unconnected_call():
    call = WebRtcCall()
    try:
        yield call, await call.offer()
    finally:
        await call.close()


async def test_an_answer_is_played_as_rtp_and_the_caller_can_cut_it(gateway):
    session = {"type": "realtime", "audio": {"output": {"format": {"type": "audio/pcmu"}}}}
    async with webrtc_call(gateway.url, session=session | {"instructions": "Count."}) as call:
        assert (await call.until("session.created"))["session"]["instructions"] == "Count."
        call.send("output_audio_buffer.clear")  # With nothing to clear, it is harmless.
        call.send("session.update", session=session)
        assert (await call.until("session.updated"))["warnings"][0]["param"] == "output_format"
        call.send("response.create")
        response_id = (await call.until("response.done"))["response"]["id"]
        assert (await call.until("output_audio_buffer.stopped"))["response_id"] == response_id
        await call.wait_heard(ANSWER_PACKETS)

        call.send("session.update", session={"type": "realtime", "instructions": AT_LENGTH})
        call.send("response.create")
        await call.until("output_audio_buffer.started")
        await call.play(TONE)
        await call.until("output_audio_buffer.cleared")
        cut = await call.until("conversation.item.truncated")
        await call.until("output_audio_buffer.started")  # The answer to the caller's turn.
        heard = reciting_voice.prompts[-1][1][1][1].split()
        assert heard == list((WORDS * 20)[: len(heard)])
        assert len(heard) <= cut["audio_end_ms"] / 1000 / WORD_S + 1 < len(WORDS) * 20

        call.send("output_audio_buffer.clear")
        await call.until("output_audio_buffer.cleared")
    for event in call.events:
        SCHEMAS["ga"].validate_python(event)
        assert event["type"] != "response.output_audio.delta"


async def test_a_lockstep_model_returns_the_callers_audio(gateway):
    session = {"instructions": "Be brief.", "audio": {"output": {"voice": "marin"}}}
    async with webrtc_call(gateway.url, "lockstep", session=session) as call:
        created = (await call.until("session.created"))["session"]
        assert (created["instructions"], created["voice"]) == ("Be brief.", "NATF2.pt")
        call.say(opus.encode(TONE) * 200)
        await eventually(lambda: call.heard and np.abs(opus.decode(call.heard[-9:])).max() > 0.3)
        call.send("session.close")
        await call.until("session.closed")
        await call.wait_ended()


async def test_the_python_sdk_posts_both_forms(gateway):
    base_url = gateway.url.replace("ws", "http") + "/v1"
    async with openai.AsyncOpenAI(base_url=base_url, api_key="none") as sdk:
        for options in {}, {"session": {"type": "realtime", "model": "gpt-realtime"}}:
            async with unconnected_call() as (call, offer):
                answer = await sdk.realtime.calls.create(sdp=offer, **options)
                assert answer.response.headers["location"].startswith("/v1/realtime/calls/rtc_")
                await call.connect(answer.text)
                assert (await call.until("session.created"))["session"]["type"] == "realtime"


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        ({"content": "hello"}, 400, "offer"),
        ({"files": {"session": (None, "{}")}}, 400, "sdp must be"),
        ({"files": {"sdp": (None, ""), "session": (None, '{"tools":3}')}}, 400, "session.tools"),
        ({"content": "", "params": {"model": "nobody"}}, 404, "nobody"),
        ({"content": "", "params": {"resume_token": "any"}}, 400, "cannot resume"),
        ({"content": "x" * 200_000}, 413, "limit"),
    ],
)
async def test_a_bad_request_is_told_why(gateway, request_, status, words):
    async with http_client(gateway) as http:
        response = await http.post("/v1/realtime/calls", **request_)
    Document(gateway).check(response)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]


async def test_a_workers_refusal_is_the_reply_to_the_offer(gateway):
    async with http_client(gateway) as http, unconnected_call() as (_, offer):
        form = {"sdp": (None, offer), "session": (None, '{"audio":{"output":{"voice":"nobody"}}}')}
        response = await http.post("/v1/realtime/calls?model=lockstep", files=form)
    Document(gateway).check(response)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "unknown_voice")


async def test_keys_secrets_and_limits_hold_and_any_page_may_call(fleet):
    fleet.worker(*RECITING)
    key, gateway = await new_key(fleet, "acme", max_sessions=1), fleet.gateway()
    page = {"Origin": "https://app.example"}
    async with http_client(gateway) as http:
        asking = page | {"Access-Control-Request-Method": "POST"}
        asking["Access-Control-Request-Headers"] = "authorization, x-openai-agents-sdk"
        assert (await http.options("/v1/realtime/calls", headers=asking)).status_code == 200
        assert (await http.options("/v1/jobs", headers=asking)).status_code == 405
        refused = await http.post("/v1/realtime", headers=page)
        assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, "*")
        minted = await http.post(
            "/v1/realtime/client_secrets",
            headers={"Authorization": f"Bearer {key}"},
            json={"session": {"instructions": "Preset.", "audio": {"output": {"voice": "low"}}}},
        )
    own = {"audio": {"output": {"voice": "high"}}}
    async with webrtc_call(gateway.url, token=minted.json()["value"], session=own) as call:
        session = (await call.until("session.created"))["session"]
        assert (session["instructions"], session["audio"]["output"]["voice"]) == ("Preset.", "high")
        with pytest.raises(FleetError) as refusal:
            async with webrtc_call(gateway.url, token=key):
                pass
        assert refusal.value.code == "too_many_sessions"
    await eventually(lambda: not fleet.sessions())


async def test_an_offer_waits_in_line_and_a_caller_who_leaves_gives_its_place_up(
    fleet, monkeypatch
):
    fleet.worker(*RECITING)
    gateway = fleet.gateway("--max-sessions", 1, "--max-waiting", 1)

    async with http_client(gateway) as http, unconnected_call() as (second, offer):
        async with webrtc_call(gateway.url):
            leaving = asyncio.create_task(http.post("/v1/realtime/calls", content=offer))
            await eventually(lambda: fleet.keys("line*"))
            await cancel_and_wait([leaving])
            await eventually(lambda: not fleet.keys("line*"))
            # If its time to connect ran while it waited, the call would end at once.
            with monkeypatch.context() as patch:
                patch.setattr(transport, "CONNECT_TIMEOUT_S", 0)
                waiting = asyncio.create_task(http.post("/v1/realtime/calls", content=offer))
                await eventually(lambda: fleet.keys("line*"))
        Document(gateway).check(answer := await waiting)
        await second.connect(answer.text)
        await second.until("session.created")
