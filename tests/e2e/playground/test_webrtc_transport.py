"""The WebRTC transport against real Chromium, with no session behind it."""

import contextlib
import json

import pytest
from playwright.async_api import async_playwright

from duplexfleet.process.tasks import running
from duplexfleet_gateway.transports.webrtc import transport as transport_module
from tests.support.browser import find_chromium, holds
from tests.support.media_server import (
    RATE_HZ,
    loud_audio,
    media_server,
    next_text,
    pitch_hz,
    tone,
    until_gone,
)
from tests.support.waiting import PATIENCE_S

FLAGS = [
    "--allow-loopback-in-peer-connection",
    "--autoplay-policy=no-user-gesture-required",
    "--disable-background-networking",
    "--disable-features=WebRtcHideLocalIpsWithMdns",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# The video comes first, so the section that would carry the bundle is the one that is rejected.
OFFER = """async () => {
  const context = new AudioContext(), source = new OscillatorNode(context, { frequency: 440 });
  const microphone = context.createMediaStreamDestination();
  source.connect(new GainNode(context, { gain: 0.3 })).connect(microphone);
  source.start();
  Object.assign(window, { peer: new RTCPeerConnection({ iceServers: [] }), events: [] });
  peer.addTransceiver("video");
  window.sender = peer.addTrack(microphone.stream.getTracks()[0]);
  const analyser = new AnalyserNode(context, { fftSize: 4096 });
  peer.ontrack = ({ streams: [stream] }) => {
    Object.assign(window.speaker = new Audio(), { srcObject: stream }).play();
    context.createMediaStreamSource(stream).connect(analyser);
  };
  window.loudestHz = () => {
    const levels = new Float32Array(2048);
    analyser.getFloatFrequencyData(levels);
    return levels.indexOf(Math.max(...levels)) * context.sampleRate / 4096;
  };
  window.stats = async (type) => [...(await peer.getStats()).values()].find((s) => s.type == type);
  window.openChannel = () => {
    window.channel = peer.createDataChannel("oai-events");
    channel.onmessage = ({ data }) => events.push(JSON.parse(data).type);
    channel.onerror = ({ error }) => events.push(error.message);
    channel.onclose = () => events.push("closed");
  };
  peer.createDataChannel("unused", { negotiated: true, id: 9 });
  const offer = await peer.createOffer();
  await peer.setLocalDescription(offer);
  return offer.sdp;
}"""
ANSWER = "(sdp) => peer.setRemoteDescription({ type: 'answer', sdp })"


@contextlib.asynccontextmanager
async def call_from(browser, server, unused_protocol):
    page = await browser.new_page()
    async with server.connection(await page.evaluate(OFFER)) as transport:
        lines = transport.answer_sdp.splitlines(keepends=True)
        await page.evaluate(ANSWER, "".join(x for x in lines if f" 1 {unused_protocol} " not in x))
        yield page, transport


@pytest.fixture
async def browser(monkeypatch):
    for name in "CONNECT_TIMEOUT_S", "SILENCE_TIMEOUT_S", "CLOSE_TIMEOUT_S":
        monkeypatch.setattr(transport_module, name, PATIENCE_S)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=find_chromium(), args=FLAGS)
        yield browser
        await browser.close()


@pytest.mark.parametrize(("protocol", "unused"), [("udp", "tcp"), ("tcp", "udp")])
async def test_chromium_holds_a_call(browser, protocol, unused):
    async def answer_with_a_tone():
        while True:
            await transport.send(tone(len(await transport.receive()) / 2 / RATE_HZ, 1000))

    async with media_server() as server, call_from(browser, server, unused) as (page, transport):
        await transport.send(json.dumps({"type": "early"}))
        assert pitch_hz(await loud_audio(transport, 0.4)) == pytest.approx(440, abs=20)
        async with running(answer_with_a_tone()):
            await holds(page, "Math.abs(loudestHz() - 1000) < 30")
        assert (await page.evaluate("stats('remote-candidate')"))["protocol"] == protocol
        assert (await page.evaluate("stats('transport')"))["tlsVersion"] == "FEFD"
        await holds(page, "stats('remote-inbound-rtp')")

        await page.evaluate("openChannel()")
        await holds(page, "events.length")
        await page.evaluate("channel.send('é'.repeat(100000))")
        assert await next_text(transport) == "é" * 100_000

        await page.evaluate("sender.replaceTrack(null)")
        while any(await transport.receive()):  # No packets come now, but silence does.
            pass

        if protocol == "tcp":
            await page.evaluate("peer.close()")
            await until_gone(transport)
            assert transport.ending == "client_closed"
        else:
            await transport.send(json.dumps({"type": "large", "text": "x" * 300_000}))
            await transport.send(json.dumps({"type": "last", "text": "x" * 200_000}))
            await transport.close(1000, "")
            await holds(page, "events.includes('closed')")
            assert await page.evaluate("events") == ["early", "error", "last", "closed"]
