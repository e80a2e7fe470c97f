"""Offers, answers, and the addresses that are announced in them."""

import contextlib
import random
import re
from ipaddress import ip_address

import pytest
from aiortc.sdp import SessionDescription
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from duplexfleet.errors import FleetError
from duplexfleet_gateway.settings import GatewaySettings
from duplexfleet_gateway.transports.webrtc.addresses import (
    Announced,
    default_announced,
    listening_addresses,
    parse_announced,
)
from duplexfleet_gateway.transports.webrtc.sdp import LocalParameters, parse_offer, write_answer

FINGERPRINT = "sha-256 " + ":".join(["AB"] * 32)
TRANSPORT = f"a=ice-ufrag:user\na=ice-pwd:{'p' * 22}\na=fingerprint:{FINGERPRINT}\na=setup:actpass"
OFFER = f"""v=0
o=- 1 2 IN IP4 127.0.0.1
s=-
t=0 0
a=group:BUNDLE sound picture events
m=audio 9 UDP/TLS/RTP/SAVPF 0 109
a=mid:sound
{TRANSPORT}
a=sendrecv
a=rtcp-mux
a=rtpmap:0 PCMU/8000
a=rtpmap:109 OPUS/48000/2
a=candidate:this is not a candidate
m=video 9 UDP/TLS/RTP/SAVPF 96
a=mid:picture
a=rtpmap:96 VP8/90000
m=application 0 UDP/DTLS/SCTP webrtc-datachannel
a=mid:events
a=bundle-only
a=sctp-port:5000
a=max-message-size:100000
"""
LOCAL = LocalParameters("u", "p", FINGERPRINT, 1, "c", parse_announced("127.0.0.1"), 9090)


def answer_to(offer):
    return SessionDescription.parse(write_answer(parse_offer(offer), LOCAL))


def test_the_answer_takes_opus_and_the_data_channel_and_rejects_the_rest():
    answer = answer_to(OFFER)
    assert [(each.rtp.muxId, each.port, each.fmt) for each in answer.media] == [
        ("sound", 9, [109]),
        ("picture", 0, [96]),
        ("events", 9, ["webrtc-datachannel"]),
    ]
    assert answer.group[0].items == ["sound", "events"]
    assert parse_offer(OFFER).max_event_bytes == 100_000


@pytest.mark.parametrize(
    ("offered", "answered"),
    [("sendrecv", "sendrecv"), ("sendonly", "recvonly"), ("recvonly", "sendonly")],
)
def test_the_direction_is_answered(offered, answered):
    assert answer_to(OFFER.replace("sendrecv", offered)).media[0].direction == answered


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("v=0", "{}", "not SDP"),
        ("s=-", "s=" + "x" * 70_000, "the limit is 65536"),
        ("OPUS", "G722", "no audio section with Opus"),
        ("m=audio 9", "m=audio 0", "no audio section with Opus"),
        ("m=audio 9", "m=audio nine", "not valid SDP"),
        ("a=rtcp-mux\n", "", "a=rtcp-mux"),
        ("a=ice-pwd", "a=other", "a=ice-pwd"),
        ("a=setup", "a=other", "a=setup"),
        ("sha-256", "md5", "a=fingerprint"),
        ("t=0 0", "a=ice-lite", "a=ice-lite"),
        ("picture events", "picture", "BUNDLE"),
        ("a=sctp-port", "a=other", "a=sctp-port"),
        ("size:100000", "size:10", "max-message-size"),
        ("a=mid:picture", "a=mid:\ud800", "plain word"),
        ("a=mid:picture\n", "m=video 9 RTP/AVP 96\n" * 20, "more than 16"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_a_refused_offer_is_told_why(old, new, cause):
    with pytest.raises(FleetError, match=re.escape(cause)) as refusal:
        parse_offer(OFFER.replace(old, new))
    assert refusal.value.code == "invalid_offer"


def test_a_damaged_offer_gets_a_valid_answer_or_a_refusal():
    rng, answered = random.Random(22), 0
    tokens = re.findall(r"\w+|\W", OFFER)
    odd = ["", "\n", "\r", "\0", "\t", "\u2028", "\ud800", "-1", "0", "72", "9" * 5000, "é"]
    for _ in range(3000):
        damaged = list(tokens)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(damaged))] = rng.choice(rng.choice((odd, tokens)))
        lines = "".join(damaged).split("\n")
        lines.insert(rng.randrange(len(lines)), lines.pop(rng.randrange(len(lines))))
        try:
            answer = write_answer(parse_offer("\r\n".join(lines)), LOCAL)
        except FleetError as refusal:
            refusal.message.encode()
        else:
            assert answer.isascii()
            assert any(each.port for each in SessionDescription.parse(answer).media)
            answered += 1
    assert 300 < answered < 2700


def test_addresses_may_have_a_port():
    assert parse_announced("203.0.113.7, 203.0.113.7:443,2001:db8::7,[2001:db8::7]:443") == [
        Announced(ip_address(ip), port)
        for ip in ("203.0.113.7", "2001:db8::7")
        for port in (None, 443)
    ]


@pytest.mark.parametrize(
    "text", ["example.com", "0.0.0.0", "10.0.0.1:0", "10.0.0.1:x", "fe80::1%a"]
)
def test_an_address_that_no_client_could_use_is_refused(text):
    with pytest.raises(ValidationError, match="webrtc_address"):
        GatewaySettings(webrtc_address=text)


@given(st.lists(st.sampled_from([*"[]:,% \n.", "::1", "10.0.0.1", "80", "99999"])).map("".join))
def test_any_text_gives_usable_addresses_or_an_error(text):
    with contextlib.suppress(ValueError):
        for each in parse_announced(text):
            assert re.fullmatch(r"[0-9a-f.:]+", str(each.ip))
            assert each.port is None or 0 < each.port < 65536


@pytest.mark.parametrize(
    ("host", "announced", "listening"),
    [
        ("127.0.0.1", "127.0.0.1", ["127.0.0.1"]),
        ("127.0.0.1", "203.0.113.7", ["0.0.0.0"]),
        ("10.0.0.5", "203.0.113.7", ["10.0.0.5"]),
        ("0.0.0.0", "203.0.113.7,2001:db8::7", ["0.0.0.0", "::"]),
    ],
)
def test_the_ports_listen_where_the_announced_addresses_can_be_reached(host, announced, listening):
    found = listening_addresses(ip_address(host), parse_announced(announced))
    assert list(map(str, found)) == listening


def test_a_wildcard_is_never_announced():
    announced = default_announced(ip_address("0.0.0.0"))
    assert announced
    assert not any(each.ip.is_unspecified for each in announced)
