"""Reading a client's offer, and writing the answer: one Opus stream and one data channel."""

import re
import secrets
from dataclasses import dataclass

from aiortc import RTCDtlsParameters
from aiortc.sdp import MediaDescription, SessionDescription

from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet.limits import KIB, MIB
from duplexfleet_gateway.transports.webrtc.addresses import Announced

MAX_OFFER_CHARS = 64 * KIB
SCTP_PORT = 5000

_MAX_SECTIONS = 16
_MAX_RECEIVED_EVENT_BYTES = 256 * KIB
_MIN_SENT_EVENT_BYTES, _MAX_SENT_EVENT_BYTES = KIB, MIB
_DEFAULT_SENT_EVENT_BYTES = 64 * KIB  # For an offer that names no limit (RFC 8841).
_HASHES = "sha-256", "sha-384", "sha-512"
_TOKEN = re.compile(r"[!#-'*+\-.0-9A-Z^-~]{1,64}")
# Only these lines are parsed. The others could only get a usable offer refused, and some take the
# parser a time that grows with the square of their number.
_USED_LINE = re.compile(
    r"[vm]=|a=(bundle-only|fingerprint|group|ice-lite|ice-pwd|ice-ufrag|inactive|max-message-size"
    r"|mid|recvonly|rtcp-mux|rtpmap|sctp-port|sendonly|sendrecv|setup)\b"
)
_ANSWERED_DIRECTION = {"sendonly": "recvonly", "recvonly": "sendonly", "inactive": "inactive"}
_UDP_PRIORITY, _TCP_PRIORITY = 2_130_706_431, 1_518_280_447


@dataclass(frozen=True)
class Offer:
    """What the gateway takes from an offer. Sections other than `audio` and `data` are rejected."""

    sections: list[MediaDescription]
    is_bundled: bool
    audio: MediaDescription
    payload_type: int
    dtls: RTCDtlsParameters
    data: MediaDescription | None
    max_event_bytes: int  # Of one message to the client.

    @property
    def wants_audio(self) -> bool:
        return self.audio.direction not in ("sendonly", "inactive")

    @property
    def is_dtls_server(self) -> bool:
        """Whether the gateway is. It is wherever the client lets it choose."""
        return self.dtls.role != "server"


@dataclass(frozen=True)
class LocalParameters:
    """The gateway's side of one call."""

    ice_username: str
    ice_password: str
    fingerprint: str
    ssrc: int
    cname: str
    addresses: list[Announced]
    port: int


def parse_offer(text: str) -> Offer:
    """Raise `invalid_offer`, with the cause, unless the gateway can answer this offer."""
    description = _parse(text)
    sections = description.media
    bundles = [group.items for group in description.group if group.semantic == "BUNDLE"]
    offered = [each for each in sections if each.port or each.bundle_only]
    audio = next((each for each in offered if _opus_payload_type(each) is not None), None)
    if audio is None or (payload_type := _opus_payload_type(audio)) is None:
        raise _invalid("has no audio section with Opus: add an audio track or transceiver")
    if not audio.rtcp_mux:
        raise _invalid("lacks a=rtcp-mux in its audio section")
    bundle = next((mids for mids in bundles if audio.rtp.muxId in mids), [])
    data = next((each for each in offered if each.kind == "application"), None)
    if data is not None and not data.sctp_port:
        raise _invalid("lacks a=sctp-port in its data channel's section")
    if data is not None and data.rtp.muxId not in bundle:
        raise _invalid("must have its audio and its data channel in one a=group:BUNDLE")
    # In a bundle, the first section may be the only one that describes the transport.
    first = next((each for each in sections if bundle and each.rtp.muxId == bundle[0]), audio)
    dtls = _checked_transport(audio if audio.dtls and audio.ice and audio.ice.password else first)
    return Offer(sections, bool(bundle), audio, payload_type, dtls, data, _max_event_bytes(data))


def write_answer(offer: Offer, local: LocalParameters) -> str:
    accepted = [each for each in offer.sections if each is offer.audio or each is offer.data]
    lines = ["v=0", f"o=- {secrets.randbits(62)} 1 IN IP4 0.0.0.0", "s=-", "t=0 0", "a=ice-lite"]
    if offer.is_bundled:
        lines.append("a=group:BUNDLE " + " ".join(each.rtp.muxId for each in accepted))
    for section in offer.sections:
        if section is offer.audio:
            port, formats, details = 9, str(offer.payload_type), _audio_lines(offer, local)
        elif section is offer.data:
            port, formats = 9, "webrtc-datachannel"
            details = [
                f"a=sctp-port:{SCTP_PORT}",
                f"a=max-message-size:{_MAX_RECEIVED_EVENT_BYTES}",
            ]
        else:
            port, formats, details = 0, section.fmt[0], ["a=inactive"]
        lines += [f"m={section.kind} {port} {section.profile} {formats}", "c=IN IP4 0.0.0.0"]
        if section.rtp.muxId:
            lines.append(f"a=mid:{section.rtp.muxId}")
        lines += details
        if port:
            lines += _transport_lines(offer, local)
    return "\r\n".join(lines) + "\r\n"


def _parse(text: str) -> SessionDescription:
    if len(text) > MAX_OFFER_CHARS:
        raise _invalid(f"has {len(text)} characters, and the limit is {MAX_OFFER_CHARS}")
    if not text.lstrip().startswith("v=0"):
        raise _invalid("is not SDP, which begins with v=0")
    lines = [line for line in text.lstrip().splitlines() if _USED_LINE.match(line)]
    if sum(line.startswith("m=") for line in lines) > _MAX_SECTIONS:
        raise _invalid(f"has more than {_MAX_SECTIONS} media sections")
    try:
        description = SessionDescription.parse("\n".join(lines))
    except ValueError as error:
        raise _invalid(f"is not valid SDP: {excerpt(str(error), 120)}") from None
    for section in description.media:
        # The answer repeats these.
        words = section.kind, section.rtp.muxId or "0", str(section.fmt[0]) if section.fmt else ""
        if not all(_TOKEN.fullmatch(word) for word in words):
            raise _invalid("has a media section whose kind, format or a=mid is not a plain word")
    return description


def _opus_payload_type(section: MediaDescription) -> int | None:
    codecs = section.rtp.codecs
    return next(
        (each.payloadType for each in codecs if each.mimeType.lower() == "audio/opus"), None
    )


def _checked_transport(section: MediaDescription) -> RTCDtlsParameters:
    if not (section.ice and section.ice.usernameFragment and section.ice.password):
        raise _invalid("lacks a=ice-ufrag or a=ice-pwd")
    if section.ice.iceLite:
        raise _invalid("has a=ice-lite, as the gateway has, so neither side would connect")
    if section.dtls is None:
        raise _invalid("lacks a=setup")
    if not any(each.algorithm.lower() in _HASHES for each in section.dtls.fingerprints):
        raise _invalid(f"lacks an a=fingerprint with one of {', '.join(_HASHES)}")
    return section.dtls


def _max_event_bytes(data: MediaDescription | None) -> int:
    if data is None or data.sctpCapabilities is None:
        return _DEFAULT_SENT_EVENT_BYTES
    offered_bytes = data.sctpCapabilities.maxMessageSize or _MAX_SENT_EVENT_BYTES  # 0 is no limit.
    if offered_bytes < _MIN_SENT_EVENT_BYTES:
        raise _invalid(f"has an a=max-message-size under {_MIN_SENT_EVENT_BYTES}")
    return min(offered_bytes, _MAX_SENT_EVENT_BYTES)


def _audio_lines(offer: Offer, local: LocalParameters) -> list[str]:
    lines = [
        f"a={_ANSWERED_DIRECTION.get(offer.audio.direction or '', 'sendrecv')}",
        "a=rtcp-mux",
        f"a=rtpmap:{offer.payload_type} opus/48000/2",
        # The decoder cannot use Opus's error correction, so the client is not asked for it.
        f"a=fmtp:{offer.payload_type} minptime=10",
    ]
    if offer.wants_audio:
        lines += [f"a=msid:{local.cname} audio", f"a=ssrc:{local.ssrc} cname:{local.cname}"]
    return lines


def _transport_lines(offer: Offer, local: LocalParameters) -> list[str]:
    lines = [
        f"a=ice-ufrag:{local.ice_username}",
        f"a=ice-pwd:{local.ice_password}",
        f"a=fingerprint:{local.fingerprint}",
        f"a=setup:{'passive' if offer.is_dtls_server else 'active'}",
    ]
    for rank, address in enumerate(local.addresses):
        place, lower = f"{address.ip} {address.port or local.port} typ host", rank << 8
        lines += [
            f"a=candidate:{2 * rank + 1} 1 udp {_UDP_PRIORITY - lower} {place}",
            f"a=candidate:{2 * rank + 2} 1 tcp {_TCP_PRIORITY - lower} {place} tcptype passive",
        ]
    return [*lines, "a=end-of-candidates"]


def _invalid(fault: str) -> FleetError:
    return FleetError(Code.INVALID_OFFER, f"the offer {fault}", "sdp")
