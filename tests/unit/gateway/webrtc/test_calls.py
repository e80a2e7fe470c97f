"""Whole calls between an aiortc client and a `MediaServer`, over real sockets."""

import asyncio
import json

import pytest
from aiortc import RTCBundlePolicy, RTCConfiguration, RTCPeerConnection, RTCSessionDescription

from duplexfleet_bench.webrtc import opus
from duplexfleet_bench.webrtc.client import Microphone, WebRtcCall
from duplexfleet_gateway.transports.base import ClientGoneError
from duplexfleet_gateway.transports.webrtc import inbox
from duplexfleet_gateway.transports.webrtc import transport as transport_module
from duplexfleet_gateway.transports.webrtc.aiortc_internals import gather_only
from tests.support.media_server import (
    connected,
    loud_audio,
    media_server,
    next_text,
    pitch_hz,
    tone,
    until_gone,
)
from tests.support.waiting import PATIENCE_S, eventually


def event(kind, **fields):
    return json.dumps({"type": kind, **fields})


@pytest.fixture(autouse=True)
def patient_deadlines(monkeypatch):
    for name in "CONNECT_TIMEOUT_S", "SILENCE_TIMEOUT_S", "CLOSE_TIMEOUT_S":
        monkeypatch.setattr(transport_module, name, PATIENCE_S)


async def test_calls_share_one_port_and_each_has_its_own_events_and_audio():
    async def talk(server, hz):
        async with connected(server) as (call, transport):
            call.send("hello", hz=hz)
            assert json.loads(await next_text(transport))["hz"] == hz
            await transport.send(event("welcome", hz=hz))
            assert (await call.until("welcome"))["hz"] == hz
            call.say(opus.encode(tone(1, hz)) * 60)
            assert pitch_hz(await loud_audio(transport, 0.4)) == pytest.approx(hz, abs=20)
            await transport.send(tone(0.4, 2 * hz))
            await call.wait_heard(20)
            assert pitch_hz(opus.decode(call.heard[:20])) == pytest.approx(2 * hz, abs=20)
            assert f" 127.0.0.1 {server.port} typ host" in transport.answer_sdp

    async with media_server() as server:
        await asyncio.gather(*(talk(server, hz) for hz in (300, 500, 700)))


async def test_what_is_sent_before_the_client_connects_reaches_it():
    call = WebRtcCall()
    async with media_server() as server, server.connection(await call.offer()) as transport:
        await transport.send(event("first"))
        greeting = asyncio.create_task(transport.send(tone(0.1)))
        await call.connect(transport.answer_sdp)
        await greeting
        await transport.send(event("second"))
        assert [(await call.receive())["type"] for _ in range(2)] == ["first", "second"]
        await call.wait_heard(5)
        await call.close()


async def test_an_event_that_is_too_large_becomes_an_error_and_the_call_goes_on():
    async with media_server() as server, connected(server) as (call, transport):
        await transport.send(event("large", text="é" * 300_000))
        await transport.send(event("fits", text="x" * 200_000))
        error = (await call.receive())["error"]
        assert error["code"] == "message_too_large"
        assert "262144" in error["message"]
        assert len((await call.until("fits"))["text"]) == 200_000


async def test_a_retrieved_turn_comes_without_its_audio_however_long_it_is():
    kind, part = "conversation.item.retrieved", {"type": "input_audio", "transcript": "Hello."}
    async with media_server() as server, connected(server) as (call, transport):
        await transport.send(event(kind, item={"content": [part | {"audio": "A" * 640_000}]}))
        await transport.send(event(kind, item={"type": "function_call"}))
        await transport.send(event("other", text=kind))
        assert (await call.receive())["item"] == {"content": [part]}
        assert (await call.receive())["item"] == {"type": "function_call"}
        assert (await call.receive())["text"] == kind


async def test_a_binary_message_is_never_taken_for_audio():
    async with media_server() as server, connected(server) as (call, transport):
        call.channel.send(b"{\xff}")
        assert await next_text(transport) == "{\ufffd}"


async def test_closing_lets_the_last_events_leave_first():
    async with media_server() as server, connected(server) as (call, transport):
        for number in range(20):
            await transport.send(event("last", number=number, text="x" * 10_000))
        await transport.close(1000, "")
        await call.wait_ended()
        assert [each["number"] for each in call.events] == list(range(20))
        assert await transport.closed_cleanly()
        assert transport.ending == "gateway_closed"


async def test_closing_waits_for_a_channel_that_is_about_to_open_and_only_early_events_are_kept():
    call = WebRtcCall()
    async with media_server() as server, server.connection(await call.offer()) as transport:
        for number in range(4):
            await transport.send(event("early", number=number, text="x" * 100_000))
        await call.peer.setRemoteDescription(RTCSessionDescription(transport.answer_sdp, "answer"))
        await transport.wait_connected()
        await transport.close(1000, "")
        assert [each["number"] for each in call.events] == [0, 1]
    await call.close()


async def test_closing_does_not_wait_for_a_client_that_never_got_the_answer():
    call = WebRtcCall()
    async with media_server() as server, server.connection(await call.offer()) as transport:
        await transport.send(event("error"))
        await transport.close(4429, "")
        assert not await transport.closed_cleanly()
    await call.close()


@pytest.mark.parametrize("what", ["peer", "channel", "dtls"])
async def test_a_client_that_closes_is_gone(what):
    async with media_server() as server, connected(server) as (call, transport):
        if what == "peer":
            await call.close()
        elif what == "channel":
            call.channel.close()
        else:
            await call.channel.transport.transport.stop()
        await until_gone(transport)
        assert transport.ending == "client_closed"
        for frame in "{}", tone(0.02):
            with pytest.raises(ClientGoneError):
                await transport.send(frame)


async def test_a_client_that_falls_silent_is_gone(monkeypatch):
    async def lose(*_):
        pass

    async with media_server() as server, connected(server) as (call, transport):
        ice = call.channel.transport.transport.transport
        monkeypatch.setattr(ice, "_send", lose)
        monkeypatch.setattr(transport_module, "SILENCE_TIMEOUT_S", 0.3)
        await until_gone(transport)
        assert transport.ending == "silent"


async def test_a_client_that_never_connects_is_gone_and_the_log_says_why(monkeypatch, caplog):
    monkeypatch.setattr(transport_module, "CONNECT_TIMEOUT_S", 0.05)
    call = WebRtcCall()
    async with media_server() as server, server.connection(await call.offer()) as transport:
        await until_gone(transport)
    await call.close()
    assert transport.ending == "unreachable"
    assert "--webrtc-address" in caplog.text


async def test_a_client_with_another_certificate_than_the_offers_is_refused():
    call, other = WebRtcCall(), WebRtcCall()
    offer, theirs = await call.offer(), (await other.offer()).splitlines()
    lines = [line for line in offer.splitlines() if not line.startswith("a=fingerprint")]
    lines[1:1] = [line for line in theirs if line.startswith("a=fingerprint")]
    async with media_server() as server, server.connection("\n".join(lines)) as transport:
        await call.peer.setRemoteDescription(RTCSessionDescription(transport.answer_sdp, "answer"))
        await until_gone(transport)
        assert transport.ending == "handshake_failed"
    await asyncio.gather(call.close(), other.close())


async def test_the_gateway_can_be_the_dtls_client():
    def passive(offer):
        return offer.replace("a=setup:actpass", "a=setup:passive")

    async with media_server() as server, connected(server, passive) as (call, transport):
        assert "a=setup:active" in transport.answer_sdp
        call.send("hello")
        await next_text(transport)
        assert isinstance(await transport.receive(), bytes)


async def test_a_call_may_have_no_data_channel_and_its_video_is_rejected():
    configuration = RTCConfiguration(iceServers=[], bundlePolicy=RTCBundlePolicy.MAX_BUNDLE)
    peer, microphone = RTCPeerConnection(configuration), Microphone(lambda: None)
    microphone.unsent.extend(opus.encode(tone(1)) * 60)
    gather_only(peer.addTrack(microphone).transport, "127.0.0.1")
    peer.addTransceiver("video")
    await peer.setLocalDescription(await peer.createOffer())
    async with media_server() as server, server.connection(peer.localDescription.sdp) as transport:
        assert "m=video 0 " in transport.answer_sdp
        await peer.setRemoteDescription(RTCSessionDescription(transport.answer_sdp, "answer"))
        for _ in range(10):  # Nobody can read these, so they must not make the sender wait.
            await transport.send(event("unread", text="x" * 60_000))
        assert pitch_hz(await loud_audio(transport, 0.2)) == pytest.approx(440, abs=20)
    await peer.close()


async def test_a_client_waits_while_its_events_are_not_taken_and_loses_none(monkeypatch):
    monkeypatch.setattr(inbox, "MAX_TEXT_CHARS", 1000)
    async with media_server() as server, connected(server) as (call, transport):
        for number in range(3):
            call.send("many", number=number, text="x" * 600)
        await eventually(lambda: not transport._inbox.has_room_for_text())
        await transport.send(event("round_trip"))
        await call.until("round_trip")
        assert transport._inbox._text_chars < 1500
        assert [json.loads(await next_text(transport))["number"] for _ in range(3)] == [0, 1, 2]


async def test_a_message_that_ignores_the_receive_window_ends_the_call():
    async with media_server() as server, connected(server) as (call, transport):
        call.channel.transport._remote_max_message_size = 0
        call.channel.send("x" * 2_000_000)
        with pytest.raises(ClientGoneError):
            await next_text(transport)


async def test_the_client_gets_reports_and_the_gateway_counts_its_packets():
    async def has_round_trip():
        reports = (await call.peer.getStats()).values()
        return any(r.type == "remote-inbound-rtp" and r.roundTripTime is not None for r in reports)

    async with media_server() as server, connected(server) as (call, _):
        await eventually(has_round_trip)
        assert server.metrics.webrtc_received._value.get() > 0
