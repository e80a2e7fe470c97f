"""One WebRTC call as a `Transport`: events on the data channel, and audio as RTP."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from time import monotonic

from duplexfleet.process.tasks import Wakeup, first_of
from duplexfleet_gateway.metrics import GatewayMetrics, WebRtcEnding
from duplexfleet_gateway.transports.base import ClientGoneError, Frame
from duplexfleet_gateway.transports.webrtc.addresses import Announced
from duplexfleet_gateway.transports.webrtc.aiortc_internals import DtlsSession, SctpSession
from duplexfleet_gateway.transports.webrtc.audio import CallAudio
from duplexfleet_gateway.transports.webrtc.event_channel import EventChannel
from duplexfleet_gateway.transports.webrtc.ice import IceSession
from duplexfleet_gateway.transports.webrtc.inbox import Inbox
from duplexfleet_gateway.transports.webrtc.reorder import Counts
from duplexfleet_gateway.transports.webrtc.sdp import (
    SCTP_PORT,
    LocalParameters,
    Offer,
    write_answer,
)

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 20.0
SILENCE_TIMEOUT_S = 20.0  # Even a muted client checks its path about every 5 s (RFC 7675).
CLOSE_TIMEOUT_S = 3.0
REPORT_INTERVAL_S = 1.0

_DTLS_FIRST_BYTES, _RTP_FIRST_BYTES = range(20, 64), range(128, 192)  # RFC 7983


class WebRtcTransport:
    """A `Transport` whose text frames are events, and whose binary frames are 24 kHz mono PCM.

    It exists before its client has connected, since the client first needs `answer_sdp`. Until
    then events are kept, and sending audio waits. Audio that is sent is played at once, so the
    sender paces it. The client is gone once it closes, fails to connect in time, or falls silent.

    It owns the call's DTLS, SCTP and audio. Whoever makes it keeps `run` running, has the codec
    thread serve `audio`, and calls `release` in the end.
    """

    def __init__(
        self,
        offer: Offer,
        ice: IceSession,
        addresses: list[Announced],
        port: int,
        metrics: GatewayMetrics,
    ) -> None:
        self.ending: WebRtcEnding | None = None
        self._offer = offer
        self._ice = ice
        self._addresses = addresses
        self._metrics = metrics
        self._inbox = Inbox()
        self._has_input, self._has_changed = Wakeup(), Wakeup()
        self._has_ended = asyncio.Event()
        self._is_closing = self._has_delivered_all = False
        self._dtls = DtlsSession(ice.send, offer.is_dtls_server, self._on_client_closed)
        self._sctp: SctpSession | None = None
        self._events: EventChannel | None = None
        if offer.data is not None:
            self._sctp = SctpSession(
                self._dtls, SCTP_PORT, self._inbox.has_room_for_text, self._has_changed.wake
            )
            self._events = EventChannel(
                self._sctp, offer.max_event_bytes, self._on_event, self._on_client_closed
            )
        self.audio = CallAudio(
            offer.payload_type,
            monotonic(),
            self._on_pcm,
            self._send_rtp,
            on_failure=lambda: self._end("failed"),
        )
        ice.on_packet = self._on_packet
        ssrc, cname = self.audio.streams.ssrc, self.audio.streams.cname
        local = LocalParameters(
            ice.username, ice.password, self._dtls.fingerprint, ssrc, cname, addresses, port
        )
        self.answer_sdp = write_answer(offer, local)

    async def receive(self) -> Frame:
        while not self._inbox:
            if self.ending:
                raise ClientGoneError
            await self._has_input.wait()
        return self._inbox.take()

    async def send(self, frame: Frame) -> None:
        events, audio = self._events, self.audio
        if isinstance(frame, str):
            await self._wait_until(lambda: events is None or events.has_room)
            if events is not None:
                events.send(frame)
        else:
            await self._wait_until(lambda: self._dtls.is_connected and audio.has_room)
            if self._offer.wants_audio:
                audio.framer.add(frame, monotonic())

    async def wait_connected(self) -> None:
        """Return once audio can reach the client. Raise `ClientGoneError` if it never will."""
        await self._wait_until(lambda: self._dtls.is_connected)

    async def close(self, code: int, reason: str) -> None:
        """Let the last events and audio leave, and close. WebRTC cannot carry the code."""
        self._is_closing = True
        events = self._events
        try:
            # A client that has not been heard from may not even have the answer.
            if self._ice.selected is not None:
                with contextlib.suppress(TimeoutError, ClientGoneError):
                    async with asyncio.timeout(CLOSE_TIMEOUT_S):
                        await self._wait_until(lambda: self.audio.is_all_sent)
                        if events is not None:
                            await self._wait_until(lambda: events.is_all_delivered)
                            self._has_delivered_all = True
                            events.close()
                            await self._wait_until(lambda: not events.is_closing)
        finally:
            self._end("gateway_closed")

    async def wait_closed(self) -> None:
        await self._has_ended.wait()

    async def closed_cleanly(self) -> bool:
        return self._has_delivered_all or self.ending == "client_closed"

    async def run(self, is_answered: asyncio.Event | None = None) -> None:
        """Connect, and watch over the connection until it has ended."""
        await first_of(self._connect_and_watch(is_answered), self.wait_closed())
        await self.release()

    async def release(self) -> None:
        """End the connection at once. It may be called again."""
        self._end("gateway_closed")
        self._record_counts()
        if self._sctp is not None:
            self._sctp.discard()
        await self._dtls.close()

    async def _connect_and_watch(self, is_answered: asyncio.Event | None) -> None:
        if is_answered is not None:
            await is_answered.wait()
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                is_connected = await self._dtls.connect(self._offer.dtls)
        except TimeoutError:
            is_connected = False
        if not is_connected:
            self._on_not_connected()
            return
        self._has_changed.wake()
        if self._sctp and self._offer.data and self._offer.data.sctp_port:
            await self._sctp.connect(self._offer.data.sctp_port, self._offer.max_event_bytes)
        while monotonic() - self._ice.heard_at_s < SILENCE_TIMEOUT_S:
            await asyncio.sleep(REPORT_INTERVAL_S)
            self._dtls.send_encrypted(self.audio.streams.write_report(monotonic()))
            self._record_counts()
        self._end("silent")

    def _on_not_connected(self) -> None:
        if self._ice.selected is None:
            advice = "check --webrtc-address and firewalls"
            if all(address.ip.is_loopback for address in self._addresses):
                advice = "Firefox and other machines need a --webrtc-address that is not loopback"
            log.warning("a WebRTC client never reached the media port: %s", advice)
            self._end("unreachable")
        else:
            self._end("handshake_failed")

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not self.ending:
            if condition():
                return
            await self._has_changed.wait()
        raise ClientGoneError

    def _on_packet(self, packet: bytes) -> bool:
        if self.ending:
            return False
        if packet[0] in _RTP_FIRST_BYTES and (plain := self._dtls.decrypt(packet)):
            self.audio.streams.read(plain, monotonic())
            return True
        if packet[0] in _DTLS_FIRST_BYTES:
            self._dtls.receive_dtls(packet)
        return False

    def _on_event(self, event: str) -> None:
        self._inbox.put_text(event)
        self._has_input.wake()

    def _on_pcm(self, pcm: bytes) -> None:
        if not self.ending:
            self.audio.streams.received.counts.dropped_s += self._inbox.put_audio(pcm)
            self._has_input.wake()

    def _send_rtp(self, packet: bytes) -> None:
        self._dtls.send_encrypted(packet)
        self._has_changed.wake()

    def _on_client_closed(self) -> None:
        self._end("gateway_closed" if self._is_closing else "client_closed")

    def _end(self, ending: WebRtcEnding) -> None:
        if self.ending is None:
            self.ending = ending
            self._metrics.webrtc_endings.labels(ending).inc()
            self._has_ended.set()
            self._has_input.wake()
            self._has_changed.wake()

    def _record_counts(self) -> None:
        received, metrics = self.audio.streams.received, self._metrics
        counts, received.counts = received.counts, Counts()
        metrics.webrtc_received.inc(counts.received)
        metrics.webrtc_lost.inc(counts.lost)
        metrics.webrtc_late.inc(counts.late)
        metrics.webrtc_concealed_s.inc(counts.concealed_s)
        metrics.webrtc_dropped_s.inc(counts.dropped_s)
