"""A WebRTC caller for benchmarks and tests, which does what OpenAI's browser SDK does.

    async with webrtc_call(url, "voice") as call:
        await call.until("session.created")
        await call.play(pcm)
        await call.until("output_audio_buffer.stopped")
        samples = opus.decode(call.heard)

Only the opening has a deadline of its own. Put one around every other wait.
"""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from fractions import Fraction
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

import av
import httpx
from aiortc import (
    MediaStreamTrack,
    RTCBundlePolicy,
    RTCConfiguration,
    RTCPeerConnection,
    RTCSessionDescription,
)
from aiortc.rtp import RtpPacket

from duplexfleet import json
from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet.process.tasks import Wakeup
from duplexfleet_bench.webrtc import opus
from duplexfleet_bench.webrtc.opus import CLOCK_HZ, PACKET_S, PACKET_TICKS, HeardPacket
from duplexfleet_gateway.transports.webrtc.aiortc_internals import divert_packets, gather_only

Event = dict[str, Any]

_OPENING_S = 120.0
_TIME_BASE = Fraction(1, CLOCK_HZ)


class Microphone(MediaStreamTrack):
    """Gives a packet every 20 ms, and silence when it has nothing to say, as a browser does.

    The schedule is fixed. After a stall of this process, the overdue packets leave at once.
    """

    kind = "audio"

    def __init__(self, on_spoken: Callable[[], None]) -> None:
        super().__init__()
        self.unsent: deque[bytes] = deque()
        self.sent = 0
        self.began_at: float | None = None  # When the first packet was due.
        self.lateness_s: list[float] = []  # For each packet that has been sent.
        self._on_spoken = on_spoken

    def due_at(self, number: int) -> float:
        assert self.began_at is not None
        return self.began_at + number * PACKET_S

    async def recv(self) -> "av.Packet[Any]":
        if self.began_at is None:
            self.began_at = monotonic()
        due_at = self.due_at(self.sent)
        await asyncio.sleep(due_at - monotonic())
        self.lateness_s.append(max(monotonic() - due_at, 0))
        packet = av.Packet(self.unsent.popleft() if self.unsent else opus.SILENCE)
        packet.pts, packet.time_base = self.sent * PACKET_TICKS, _TIME_BASE
        self.sent += 1
        if not self.unsent:
            self._on_spoken()
        return packet


class WebRtcCall:
    """One call. It keeps every event and audio packet that arrives, and decodes no audio.

    Once the call has ended, whatever would have to wait for it raises `FleetError`.
    """

    def __init__(self) -> None:
        self.id = ""  # From the answer's `Location`.
        self.events: list[Event] = []
        self.heard: list[HeardPacket] = []
        self.has_ended = False
        self._events_read = 0
        self._first_timestamp: int | None = None
        self._changed = Wakeup()
        self.microphone = Microphone(self._changed.wake)
        # aiortc asks a public STUN server unless it is given an empty list.
        self.peer = RTCPeerConnection(
            RTCConfiguration(iceServers=[], bundlePolicy=RTCBundlePolicy.MAX_BUNDLE)
        )
        self._audio = self.peer.addTransceiver(self.microphone)
        divert_packets(self._audio.receiver, self._hear)
        self.channel = self.peer.createDataChannel("oai-events")
        self.channel.on("open", self._changed.wake)
        self.channel.on("message", self._take_event)
        self.channel.on("close", self._end)
        self.peer.on("connectionstatechange", self._check_connection)

    async def offer(self, local_address: str = "127.0.0.1") -> str:
        """The SDP offer. Like that of OpenAI's browser SDK, it has no candidates."""
        gather_only(self._audio.sender.transport, local_address)
        offer = await self.peer.createOffer()
        await self.peer.setLocalDescription(offer)
        return offer.sdp

    async def connect(self, answer_sdp: str) -> None:
        """Return once the data channel is open, or has already brought an event."""
        await self.peer.setRemoteDescription(RTCSessionDescription(answer_sdp, "answer"))
        await self._wait_for(lambda: self.channel.readyState == "open" or bool(self.events))

    def send(self, event_type: str, **fields: object) -> None:
        if self.channel.readyState != "open":
            raise self._why_ended()
        self.channel.send(json.encode_text({"type": event_type, **fields}))

    async def receive(self) -> Event:
        """The next event, which may be an error."""
        await self._wait_for(lambda: len(self.events) > self._events_read)
        self._events_read += 1
        return self.events[self._events_read - 1]

    async def until(self, event_type: str) -> Event:
        """The next event of this type. An error event on the way is raised as a `FleetError`."""
        while (event := await self.receive())["type"] != event_type:
            if event["type"] == "error":
                raise _error_in(event)
        return event

    def say(self, packets: Iterable[bytes]) -> int:
        """Queue Opus packets of 20 ms, and return the microphone's number for the first."""
        first = self.microphone.sent + len(self.microphone.unsent)
        self.microphone.unsent.extend(packets)
        return first

    async def wait_spoken(self) -> None:
        await self._wait_for(lambda: not self.microphone.unsent)

    async def play(self, pcm: bytes) -> None:
        """Say 16-bit mono PCM at 24 kHz, in real time."""
        self.say(await asyncio.to_thread(opus.encode, pcm))
        await self.wait_spoken()

    async def wait_heard(self, packets: int) -> None:
        """Wait until this many audio packets have arrived since the call began."""
        await self._wait_for(lambda: len(self.heard) >= packets)

    async def wait_ended(self) -> None:
        await self._wait_for(lambda: self.has_ended)

    async def close(self) -> None:
        await self.peer.close()
        self._end()

    async def _wait_for(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.has_ended:
                raise self._why_ended()
            await self._changed.wait()

    def _why_ended(self) -> FleetError:
        if self.events and self.events[-1]["type"] == "error":
            return _error_in(self.events[-1])
        return FleetError(Code.CONNECTION_LOST, "the WebRTC call has ended")

    def _take_event(self, text: str) -> None:
        self.events.append(json.decode(text))
        self._changed.wake()

    def _hear(self, packet: RtpPacket) -> None:
        if self._first_timestamp is None:
            self._first_timestamp = packet.timestamp
        # Timestamps wrap at 32 bits, and the first packet to arrive may have overtaken others.
        ticks = (packet.timestamp - self._first_timestamp + 2**31) % 2**32 - 2**31
        self.heard.append(HeardPacket(monotonic(), ticks, packet.payload))
        self._changed.wake()

    def _check_connection(self) -> None:
        if self.peer.connectionState in ("failed", "closed"):
            self._end()

    def _end(self) -> None:
        self.has_ended = True
        self._changed.wake()


@contextlib.asynccontextmanager
async def webrtc_call(
    url: str,
    model: str | None = None,
    token: str | None = None,
    session: Mapping[str, object] | None = None,
) -> AsyncIterator[WebRtcCall]:
    """A connected call to the gateway at `url`, whose scheme may also be a WebSocket's.

    With `session`, the offer is posted as a form. A refusal is raised as a `FleetError`.
    """
    parts = urlsplit(url)
    route = f"{parts.scheme.replace('ws', 'http')}://{parts.netloc}/v1/realtime/calls"
    call = WebRtcCall()
    try:
        async with asyncio.timeout(_OPENING_S):
            offer = await call.offer(_address_facing(parts.hostname or ""))
            answer = await _post(route, offer, model, token, session)
            call.id = answer.headers["location"].rpartition("/")[2]
            await call.connect(answer.text)
        yield call
    finally:
        await call.close()


async def _post(
    route: str,
    offer: str,
    model: str | None,
    token: str | None,
    session: Mapping[str, object] | None,
) -> httpx.Response:
    headers = {"authorization": f"Bearer {token}"} if token else {}
    params = {"model": model} if model else {}
    # Loading the certificate store takes longer than a call's whole opening.
    has_tls = route.startswith("https")
    async with httpx.AsyncClient(timeout=None, trust_env=False, verify=has_tls) as http:
        if session is None:
            headers["content-type"] = "application/sdp"
            answer = await http.post(route, params=params, headers=headers, content=offer)
        else:
            form = {
                "sdp": (None, offer.encode(), "application/sdp"),
                "session": (None, json.encode(session), "application/json"),
            }
            answer = await http.post(route, params=params, headers=headers, files=form)
    if answer.status_code == 201:
        return answer
    with contextlib.suppress(json.DecodeError, KeyError):
        raise _error_in(json.decode(answer.content))
    message = f"the offer was answered with {answer.status_code}: {excerpt(answer.text)}"
    raise FleetError(Code.CONNECTION_LOST, message)


def _error_in(event: Event) -> FleetError:
    error = event.get("error", event)
    return FleetError(error["code"], error["message"])


def _address_facing(host: str) -> str:
    """This machine's address on the way to `host`. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as s:
        s.connect((host, 9))
        return str(s.getsockname()[0])
