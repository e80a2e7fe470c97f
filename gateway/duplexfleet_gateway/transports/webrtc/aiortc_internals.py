"""DTLS, SRTP and SCTP, taken from aiortc without its ICE and its media pipeline.

Only this module uses aiortc's private names. That is why aiortc's version is pinned, and
tests/unit/gateway/webrtc/test_aiortc_contract.py lists what an upgrade must keep.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any, cast

import pylibsrtp
from aiortc import (
    RTCCertificate,
    RTCDtlsParameters,
    RTCDtlsTransport,
    RTCRtpReceiver,
    RTCSctpCapabilities,
    RTCSctpTransport,
)
from aiortc.rtcsctptransport import Chunk, DataChunk
from aiortc.rtp import RtpPacket, is_rtcp
from OpenSSL import SSL

from duplexfleet.limits import KIB
from duplexfleet.process.tasks import Wakeup, cancel_and_wait

_DTLS_1_2 = 0xFEFD
_MAX_QUEUED_DATAGRAMS = 256
_MAX_SOURCES = 16  # libsrtp keeps state for each source that it has seen.
_MAX_SCTP_STREAMS = 64
_MAX_UNFINISHED_CHUNKS = 2048
_WINDOW_OVERRUN_BYTES = 64 * KIB  # A sender may probe a full window, but not ignore it.
# aiortc waits 3 s at first and never less than 1 s, so each lost event would stall a conversation.
# The floor stays above the 200 ms for which a browser may delay its acknowledgement.
_FIRST_RETRANSMISSION_S, _MIN_RETRANSMISSION_S = 1.0, 0.4


class _Certificate(RTCCertificate):
    def _create_ssl_context(self, srtp_profiles: Any) -> SSL.Context:
        # Every WebRTC client has DTLS 1.2. With 1.3, Chromium's data channel did not always open.
        context = super()._create_ssl_context(srtp_profiles)
        context.set_max_proto_version(_DTLS_1_2)
        return context


class _Datagrams:
    """What aiortc's DTLS transport needs of the ICE transport under it."""

    def __init__(self, send: Callable[[bytes], None], has_ended: Callable[[], bool]) -> None:
        self._send_now = send
        self._has_ended = has_ended
        self._queue: deque[bytes] = deque(maxlen=_MAX_QUEUED_DATAGRAMS)
        self._has_queued = Wakeup()

    def put(self, datagram: bytes) -> None:
        self._queue.append(datagram)
        self._has_queued.wake()

    async def _recv(self) -> bytes:
        if self._has_ended():
            raise ConnectionError
        if self._queue:
            await asyncio.sleep(0)  # One client's backlog must not keep the event loop to itself.
        while not self._queue:
            await self._has_queued.wait()
        return self._queue.popleft()

    async def _send(self, datagram: bytes) -> None:
        self._send_now(datagram)


class DtlsSession:
    """One call's DTLS connection, with a certificate of its own, and the SRTP keys that it yields.

    Once connected it owns a task, which `close` ends. SRTP does not pass through that task: a
    packet is decrypted as it arrives, which saves a wake-up for each.
    """

    def __init__(
        self, send: Callable[[bytes], None], is_server: bool, on_closed: Callable[[], None]
    ) -> None:
        certificate = _Certificate.generateCertificate()
        sha_256 = next(f for f in certificate.getFingerprints() if f.algorithm == "sha-256")
        self.fingerprint = f"{sha_256.algorithm} {sha_256.value}"
        self.is_connected = False
        self._send = send
        self._on_closed = on_closed
        self._sources: set[bytes] = set()
        self._datagrams = _Datagrams(send, self._has_received_fatal_alert)
        self.transport = RTCDtlsTransport(cast(Any, self._datagrams), [certificate])
        self.transport._set_role("server" if is_server else "client")
        self.transport.on("statechange", self._on_state_change)

    async def connect(self, remote: RTCDtlsParameters) -> bool:
        """Return whether the handshake succeeded, with the certificate that the offer named."""
        with contextlib.suppress(SSL.Error, ValueError):  # A certificate may be unreadable.
            await self.transport.start(remote)
        return self.is_connected

    def receive_dtls(self, datagram: bytes) -> None:
        self._datagrams.put(datagram)

    def decrypt(self, packet: bytes) -> bytes | None:
        """Return the RTP or RTCP packet, or None if it is forged, repeated or too early."""
        if not self.is_connected:
            return None
        srtp, is_report = self.transport._rx_srtp, is_rtcp(packet)
        source = packet[4:8] if is_report else packet[8:12]
        if source not in self._sources and len(self._sources) >= _MAX_SOURCES:
            return None
        try:
            plain: bytes = srtp.unprotect_rtcp(packet) if is_report else srtp.unprotect(packet)
        except (pylibsrtp.Error, ValueError):
            return None
        self._sources.add(source)
        return plain

    def send_encrypted(self, packet: bytes) -> None:
        """Send an RTP or RTCP packet, unless there is no connection."""
        if self.is_connected:
            srtp = self.transport._tx_srtp
            self._send(srtp.protect_rtcp(packet) if is_rtcp(packet) else srtp.protect(packet))

    async def close(self) -> None:
        """Tell the client, if it is connected. This does not wait for the network."""
        self.is_connected = False
        self.transport.remove_all_listeners()
        task = self.transport._task
        await self.transport.stop()
        if isinstance(task, asyncio.Task):
            await cancel_and_wait([task])

    def _on_state_change(self) -> None:
        self.is_connected = self.transport.state == "connected"
        if self.transport.state == "closed":
            self._on_closed()

    def _has_received_fatal_alert(self) -> bool:
        # aiortc itself ends only at the alert that announces an orderly close.
        ssl = self.transport._ssl
        return ssl is not None and bool(ssl.get_shutdown() & SSL.RECEIVED_SHUTDOWN)


class SctpSession(RTCSctpTransport):
    """aiortc's SCTP, with bounds on what a client can make it hold.

    While `has_room` returns False, data is not acknowledged, so the client has to send it again
    later. The association is aborted if the client ignores the receive window. `on_progress` is
    called after each packet.
    """

    def __init__(
        self,
        dtls: DtlsSession,
        port: int,
        has_room: Callable[[], bool],
        on_progress: Callable[[], None],
    ) -> None:
        super().__init__(dtls.transport, port)
        self._has_room = has_room
        self._on_progress = on_progress
        self._inbound_streams_max = self._outbound_streams_count = _MAX_SCTP_STREAMS
        self._rto = _FIRST_RETRANSMISSION_S

    @property
    def is_all_acknowledged(self) -> bool:
        return not (self._data_channel_queue or self._outbound_queue or self._sent_queue)

    async def connect(self, remote_port: int, max_message_bytes: int) -> None:
        await self.start(RTCSctpCapabilities(max_message_bytes), remote_port)

    def discard(self) -> None:
        """Stop the timers, and send nothing: a browser would report an abort as an error."""
        self._handle_disconnect()

    async def _handle_data(self, data: bytes) -> None:
        await super()._handle_data(data)
        streams = self._inbound_streams
        if (
            len(streams) > _MAX_SCTP_STREAMS
            or self._advertised_rwnd < -_WINDOW_OVERRUN_BYTES
            or sum(len(stream.reassembly) for stream in streams.values()) > _MAX_UNFINISHED_CHUNKS
        ):
            await self.stop()
        self._on_progress()

    async def _receive_data_chunk(self, chunk: DataChunk) -> None:
        if chunk.stream_id < _MAX_SCTP_STREAMS and self._has_room():
            await super()._receive_data_chunk(chunk)

    async def _send_chunk(self, chunk: Chunk, verification_tag: int | None = None) -> None:
        # aiortc also sends from tasks that nobody awaits, and one may run just after DTLS closed.
        with contextlib.suppress(ConnectionError, SSL.Error):
            await super()._send_chunk(chunk, verification_tag)

    def _update_rto(self, R: float) -> None:  # noqa: N803
        super()._update_rto(R)
        estimate_s = (self._srtt or 0) + 4 * (self._rttvar or 0)
        self._rto = min(self._rto, max(estimate_s, _MIN_RETRANSMISSION_S))


# The gateway uses nothing below. It is for the caller of the benchmarks and tests.


def divert_packets(receiver: RTCRtpReceiver, on_packet: Callable[[RtpPacket], None]) -> None:
    """Hand over each packet as it arrives, in place of aiortc's buffer and decoder."""

    async def handle(packet: RtpPacket, arrival_time_ms: int) -> None:
        on_packet(packet)

    receiver._handle_rtp_packet = handle  # type: ignore[method-assign]


def gather_only(transport: RTCDtlsTransport, address: str) -> None:
    """Bind this one address. aioice would bind every address but loopback."""
    connection = transport.transport.iceGatherer._connection
    gather = connection.get_component_candidates
    connection.get_component_candidates = (  # type: ignore[method-assign]
        lambda component, addresses, timeout=5: gather(component, [address], timeout)
    )
