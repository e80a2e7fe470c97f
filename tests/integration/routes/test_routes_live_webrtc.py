"""`POST /v1/live/sessions`: OpenAI's SDK creates a session, and aiortc holds it as a browser."""

import contextlib
import json

import numpy as np
import openai
import pytest
from openai.types.live import LiveCreateResponse

from duplexfleet_bench.webrtc import opus
from tests.integration.routes.test_calls import TONE, unconnected_call
from tests.support.duplex import mirrored
from tests.support.live import SOUND, WORDS, client_of, validated
from tests.support.openapi import Document
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def gateway(module_fleet):
    return mirrored(module_fleet)


@contextlib.asynccontextmanager
async def live_webrtc_call(gateway, **session):
    async with client_of(gateway) as client, unconnected_call() as (call, offer):
        raw = await client.live.with_raw_response.create(
            session={"model": "gpt-live-1"} | session, transport={"type": "webrtc", "sdp": offer}
        )
        Document(gateway).check(raw.http_response)
        answer = LiveCreateResponse.model_validate(raw.http_response.json())
        call.id = answer.session.id
        await call.connect(answer.transport.sdp)
        yield call
    for event in call.events:
        validated(json.dumps(event))


def loudness(call):
    return np.abs(opus.decode(call.heard[-9:])).max(initial=0)


async def test_a_call_has_audio_in_its_track_and_events_on_its_channel(gateway):
    async with live_webrtc_call(gateway, instructions="Be kind.") as call:
        session = (await call.until("session.started"))["session"]
        assert (session["id"], session["instructions"]) == (call.id, "Be kind.")
        call.say(opus.encode(TONE) * 400)
        await eventually(lambda: loudness(call) > 0.3)
        call.send("session.input_audio.mute")
        await eventually(lambda: loudness(call) < 0.01)
        assert call.microphone.unsent  # The caller is still speaking.
        call.send("session.input_audio.append", audio="")
        assert "audio track" in (await call.until("error"))["error"]["message"]
        call.send("session.close")
        assert (await call.until("session.closed"))["reason"] == "close_requested"
        await call.wait_ended()
    kinds = {event["type"] for event in call.events}
    assert (WORDS in kinds, SOUND in kinds) == (True, False)


async def test_the_session_limits_what_its_browser_sends_and_sees(gateway):
    channel = {
        "allowed_client_events": ["session.update", "session.close"],
        "allowed_server_events": [{"type": "error"}, {"type": "session.closed"}],
    }
    session = {"instructions": "A secret.", "client": {"data_channel": channel}}
    async with live_webrtc_call(gateway, **session) as call:
        await call.wait_heard(5)
        call.send("session.input_audio.mute", event_id="mute")
        call.send("session.update", session={})
        call.send("session.close")
        await call.wait_ended()
    error, closed = call.events
    assert (error["client_event_id"], closed["type"]) == ("mute", "session.closed")
    assert "secret" not in json.dumps(call.events)


@pytest.mark.parametrize(
    ("session", "status", "words"),
    [
        ({"model": "nobody"}, 404, "nobody"),
        ({"audio": {"output": {"voice": "nobody"}}}, 400, "the voices are"),
        ({"audio": {"format": {"type": "audio/pcmu"}}}, 400, "session.audio.format"),
        ({"client": {"data_channel": {"allowed_client_events": "none"}}}, 400, "must be an array"),
    ],
)
async def test_a_refusal_is_an_http_error(gateway, session, status, words):
    with pytest.raises(openai.APIStatusError, match=words) as refusal:
        async with live_webrtc_call(gateway, **session):
            pass
    assert refusal.value.status_code == status
