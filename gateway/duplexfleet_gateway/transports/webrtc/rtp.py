"""One call's RTP stream in each direction, and the RTCP reports about them. No I/O."""

import secrets

from aiortc import clock, rtp
from aiortc.rtcrtpreceiver import StreamStatistics

from duplexfleet_gateway.transports.webrtc.opus import TICKS_PER_S
from duplexfleet_gateway.transports.webrtc.reorder import ReorderBuffer

_UINT16, _UINT32 = 0xFFFF, 0xFFFF_FFFF
_DELAY_UNITS_PER_S = 65_536


class RtpStreams:
    """Reads decrypted packets into `received`, and writes the packets that are to be encrypted.

    A packet that cannot be parsed is ignored. Clients use the reports to measure the round trip,
    and to adapt their encoder to the loss.
    """

    def __init__(self, payload_type: int, now_s: float) -> None:
        self.received = ReorderBuffer()
        self.ssrc = secrets.randbelow(_UINT32) + 1
        self.cname = secrets.token_hex(8)
        self._payload_type = payload_type
        self._started_at_s = now_s
        self._first_timestamp = secrets.randbits(31)
        # SRTP may miscount the wraps of a sequence that wraps before its first packet has arrived.
        self._first_number = secrets.randbits(15)
        self._sent_packets = self._sent_bytes = 0
        self._remote_ssrc: int | None = None
        self._statistics = StreamStatistics(TICKS_PER_S)
        self._last_report: tuple[int, float] | None = None  # The client's time in it, and ours.

    def read(self, data: bytes, now_s: float) -> None:
        try:
            packets = (
                rtp.RtcpPacket.parse(data) if rtp.is_rtcp(data) else [rtp.RtpPacket.parse(data)]
            )
        except ValueError:
            return
        for packet in packets:
            if isinstance(packet, rtp.RtpPacket):
                self._on_media(packet, now_s)
            elif isinstance(packet, rtp.RtcpSrPacket) and packet.ssrc == self._remote_ssrc:
                self._last_report = (packet.sender_info.ntp_timestamp >> 16) & _UINT32, now_s

    def write(self, payload: bytes, at_ticks: int, follows_pause: bool) -> bytes:
        number = (self._first_number + self._sent_packets) & _UINT16
        self._sent_packets += 1
        self._sent_bytes += len(payload)
        return rtp.RtpPacket(
            self._payload_type, follows_pause, number, self._timestamp(at_ticks), self.ssrc, payload
        ).serialize()

    def write_report(self, now_s: float) -> bytes:
        reception = [] if self._remote_ssrc is None else [self._reception(self._remote_ssrc, now_s)]
        report: rtp.AnyRtcpPacket = rtp.RtcpRrPacket(self.ssrc, reception)
        if self._sent_packets:
            sent = rtp.RtcpSenderInfo(
                ntp_timestamp=clock.current_ntp_time(),
                rtp_timestamp=self._timestamp(int((now_s - self._started_at_s) * TICKS_PER_S)),
                packet_count=self._sent_packets & _UINT32,
                octet_count=self._sent_bytes & _UINT32,
            )
            report = rtp.RtcpSrPacket(self.ssrc, sent, reception)
        return bytes(report) + bytes(rtp.RtcpSdesPacket.cname(self.ssrc, self.cname))

    def _timestamp(self, at_ticks: int) -> int:
        return (self._first_timestamp + at_ticks) & _UINT32

    def _on_media(self, packet: rtp.RtpPacket, now_s: float) -> None:
        if packet.payload_type != self._payload_type:
            return
        if packet.ssrc != self._remote_ssrc:
            self._remote_ssrc, self._last_report = packet.ssrc, None
            self._statistics = StreamStatistics(TICKS_PER_S)
        self._statistics.add(packet)
        self.received.add(
            packet.ssrc, packet.sequence_number, packet.timestamp, packet.payload, now_s
        )

    def _reception(self, ssrc: int, now_s: float) -> rtp.RtcpReceiverInfo:
        statistics = self._statistics
        their_time, received_at_s = self._last_report or (0, now_s)
        return rtp.RtcpReceiverInfo(
            ssrc=ssrc,
            fraction_lost=min(statistics.fraction_lost, 255),
            packets_lost=statistics.packets_lost,
            highest_sequence=(statistics.cycles + (statistics.max_seq or 0)) & _UINT32,
            jitter=min(statistics.jitter, _UINT32),
            lsr=their_time,
            dlsr=min(int((now_s - received_at_s) * _DELAY_UNITS_PER_S), _UINT32),
        )
