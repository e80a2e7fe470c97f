"""`/v1/live/sessions`, with OpenAI's SDK, through a real gateway, Redis and worker."""

import asyncio
import json
import re

import numpy as np
import openai
import pytest
import websockets

from duplexfleet.lockstep import RATE_HZ
from duplexfleet.media import audio
from duplexfleet.media.formats import PCM_16K, PCM_24K, AudioFormat
from duplexfleet.plane.fleet import connect
from tests.e2e.docs.pages import block
from tests.support.duplex import likeness, mirrored, sweep
from tests.support.duplex_mirror import LATE, SLOW, VOICES
from tests.support.in_process import environment_with
from tests.support.live import WORDS, LiveCaller, client_of, live_call, samples_of
from tests.support.realtime import of
from tests.support.waiting import eventually

FORMATS = [
    ("audio/pcm", PCM_24K),
    ("audio/pcm", PCM_16K),
    ("audio/pcmu", AudioFormat("mulaw", 8000)),
    ("audio/pcma", AudioFormat("alaw", 8000)),
]
SERVED = "by WebSocket or WebRTC at /v1/live/sessions"


@pytest.fixture(scope="module")
def limited_gateway(module_fleet):
    return mirrored(module_fleet, "--max-sessions", 1, "--max-waiting", 1, "--record")


@pytest.fixture
async def gateway(limited_gateway):
    await eventually(lambda: limited_gateway.active_sessions() == 0)
    return limited_gateway


@pytest.mark.parametrize(("name", "layout"), FORMATS)
async def test_a_call_in_each_format(gateway, name, layout):
    declared = {"type": name, "rate": layout.rate_hz}
    said = audio.resample(sweep(10), RATE_HZ, layout.rate_hz)
    async with live_call(gateway, seed=7) as caller:
        sound = {"format": declared, "output": {"voice": "marin"}}
        started = await caller.start(instructions=SLOW, audio=sound)
        await caller.say(said, layout)
        *events, closed = await caller.close()
        with pytest.raises(websockets.ConnectionClosedOK):
            await caller.receive()
    session = started.session
    assert (session.model, session.instructions, started.client_event_id) == (
        "mirror",
        SLOW,
        "start",
    )
    assert session.audio.to_dict() == {"format": declared, "output": {"voice": VOICES[0]}}
    heard, words = samples_of(events, layout), of(events, WORDS)
    assert len(heard) == len(said)
    assert likeness(heard, said) == (pytest.approx(1, abs=0.01), 0)
    setup = json.loads(words[0].delta)
    assert (setup["persona"], setup["text_seed"]) == (SLOW, 7)
    assert [(w.delta, w.start_ms) for w in words[1:]] == [(str(n), 80 * n) for n in range(1, 10)]
    assert (closed.reason, closed.client_event_id) == ("close_requested", "close")


async def test_a_muted_model_hears_silence_and_ticks_with_no_audio_from_the_client(gateway):
    async with live_call(gateway) as caller:
        await caller.start()
        await caller.sdk.session.input_audio.mute(event_id="mute")
        assert (await caller.receive()).client_event_id == "mute"
        await caller.say(sweep(2))
        events = [event for _ in range(4) for event in await caller.until(WORDS)]
        await caller.sdk.session.input_audio.unmute()
        await caller.say(sweep(2))
        events += await caller.close()
    assert len(of(events, "session.input_audio.unmuted")) == 1
    muted, unmuted = np.split(samples_of(events), [-len(sweep(2))])
    assert not muted.any()
    np.testing.assert_allclose(unmuted, sweep(2), atol=1e-3)


async def test_what_the_model_cannot_do_is_information_and_a_bad_event_ends_nothing(gateway):
    async with live_call(gateway) as caller:
        delegation = {"type": "responses", "responses": {"model": "gpt"}}
        await caller.start(instructions=LATE, delegation=delegation, store=False)
        await caller.sdk.session.update(session={"delegation": delegation}, event_id="update")
        await caller.sdk.session.commentary.append(content="Hi", delegation_id=None, event_id="say")
        await caller.sdk.session.input_audio.append(audio="?", event_id="bad")
        *events, error = await caller.until("error")
        await caller.say(sweep(1))
        dropped, _ = await caller.close()
    assert [(event.type, event.client_event_id) for event in events] == [
        ("info", "start"),
        ("session.updated", "update"),
        ("info", "update"),
        ("info", "say"),
    ]
    assert (events[0].code, events[0].param) == ("unsupported", "session.delegation")
    assert (error.error.code, error.error.client_event_id) == ("invalid_audio", "bad")
    assert (dropped.code, dropped.frames) == ("session.input_audio.dropped", 1)


@pytest.mark.parametrize(
    ("session", "code"),
    [
        ({"model": "nobody"}, "model_not_found"),
        ({"audio": {"output": {"voice": "nobody"}}}, "unknown_voice"),
    ],
)
async def test_a_refusal_is_an_error_and_a_close(gateway, session, code):
    async with live_call(gateway) as caller:
        assert (await caller.start(**session)).error.code == code
        with pytest.raises(websockets.ConnectionClosedError, match="4429"):
            await caller.receive()


async def test_a_caller_waits_in_line(gateway):
    async with live_call(gateway) as first, live_call(gateway) as second:
        await first.start()
        waiting = await second.start(instructions="Be kind.")
        await first.close()
        started = (await second.until("session.started"))[-1]
    assert (waiting.code, waiting.position) == ("session.waiting", 1)
    assert started.session.instructions == "Be kind."


async def test_a_fleet_with_a_token_needs_it(fleet):
    gateway = mirrored(fleet, "--auth-token", "the-operators-long-token")
    with pytest.raises(websockets.InvalidStatus, match="403"):
        async with live_call(gateway):
            pass
    async with live_call(gateway, "the-operators-long-token") as caller:
        assert (await caller.start()).type == "session.started"


async def test_a_call_resumes_on_another_gateway(module_fleet, gateway):
    other, said = module_fleet.gateway(), audio.resample(sweep(8), RATE_HZ, 16_000)
    async with live_call(gateway, resume="1") as caller:
        events = [await caller.start(audio={"format": {"type": "audio/pcm", "rate": 16_000}})]
        await caller.say(said[: len(said) // 2], PCM_16K)
        events += await caller.until(WORDS)
        query = {"resume_token": events[0].resume_token, "last_seq": events[-1].server_event_seq}
        async with live_call(other, **query) as resumed:
            greeting = await resumed.receive()
            await resumed.say(said[len(said) // 2 :], PCM_16K)
            events += await resumed.close()
        while getattr(await caller.receive(), "code", None) != "session.replaced":
            pass
    assert (greeting.code, greeting.inputs_received) == ("session.resumed", 2)
    assert likeness(samples_of(events, PCM_16K), said) == (pytest.approx(1, abs=0.01), 0)
    assert [words.start_ms for words in of(events, WORDS)] == list(range(0, 640, 80))


async def test_a_call_is_recorded_and_replays_exactly(module_fleet, gateway, tmp_path):
    async with live_call(gateway) as caller:
        started = await caller.start(instructions="Be kind.")
        await caller.say(sweep(3))
        await caller.close()
    async with connect(module_fleet.settings) as plane:

        async def closed():
            latest = (await plane.recordings.sessions())[-1]
            return latest.is_closed and latest

        recorded = await eventually(closed)
        (file := tmp_path / "call.zip").write_bytes(await plane.recordings.export(recorded.id))
    shown = await asyncio.to_thread(module_fleet.command, "tail", started.session.id)
    assert "session.output_audio.delta" in shown.stdout
    replayed = await asyncio.to_thread(module_fleet.command, "replay", file, "--exact")
    assert replayed.returncode == 0, replayed.stdout + replayed.stderr


async def test_the_manuals_example_runs(gateway, capsys):
    example = block("live", "import openai").text
    assert set(re.findall(r"://([^/\s\"']+)", example)) == {"127.0.0.1:8090"}
    example = example.replace("127.0.0.1:8090", gateway.url.removeprefix("ws://"))
    with environment_with(no_proxy="*"):
        await asyncio.to_thread(exec, example, {})
    assert capsys.readouterr().out.count("1920 samples") == 25


async def test_the_sdks_other_routes_say_what_is_served(gateway):
    async with client_of(gateway) as client:
        sessions = client.live.sessions
        for request in (
            lambda: sessions.accept("id", session={"model": "m", "type": "live"}),
            lambda: sessions.download_recording("id"),
            lambda: sessions.fork("id", transport={"type": "webrtc", "sdp": ""}),
            lambda: sessions.refer("id", target_uri="tel:1"),
            lambda: sessions.reject("id", status_code=603),
        ):
            with pytest.raises(openai.NotFoundError, match=SERVED):
                await request()
        options = {"session_id": "id", "websocket_connection_options": {"proxy": None}}
        for resource in client.live.forks, client.live.sideband:
            async with resource.connect(**options) as connection:
                assert SERVED in (await LiveCaller(connection).receive()).error.message
