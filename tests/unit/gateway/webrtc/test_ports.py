"""The shared ports and ICE, seen from plain sockets on loopback."""

import asyncio
import contextlib
import random
import re
import socket
import subprocess
import sys
from ipaddress import ip_address

import pytest
from aioice import stun
from hypothesis import given
from hypothesis import strategies as st

from duplexfleet.errors import SetupError
from duplexfleet_bench.webrtc.client import WebRtcCall
from duplexfleet_gateway.transports.webrtc import ice, ports
from duplexfleet_gateway.transports.webrtc.ice import IceAgent
from duplexfleet_gateway.transports.webrtc.ports import Deframer
from tests.support.media_server import connected, media_server, next_text
from tests.support.waiting import PATIENCE_S

RTP = b"\x80" + bytes(30)


def check(username, password, **attributes):
    attributes = {name.upper().replace("_", "-"): value for name, value in attributes.items()}
    message = stun.Message(stun.Method.BINDING, stun.Class.REQUEST)
    message.attributes = {"USERNAME": f"{username}:client", **attributes}
    message.add_message_integrity(password.encode())
    return bytes(message)


def credentials(transport):
    return [re.search(f"a=ice-{n}:(\\w+)", transport.answer_sdp)[1] for n in ("ufrag", "pwd")]


def framed(packet):
    return len(packet).to_bytes(2) + packet


@contextlib.asynccontextmanager
async def answered(server, edit_offer=str):
    """A call whose client has not connected."""
    call = WebRtcCall()
    offer = await call.offer()
    await call.close()
    async with server.connection(edit_offer(offer)) as transport:
        yield transport


def udp_socket(host="127.0.0.1", port=0):
    udp = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM)
    udp.bind((host, port))
    udp.setblocking(False)
    return udp


async def reply_to(udp, packet, address):
    udp.sendto(packet, address)
    return await asyncio.get_running_loop().sock_recvfrom(udp, 2000)


async def is_cut(reader):
    with contextlib.suppress(ConnectionResetError):
        return await reader.read() == b""
    return True


class FakePath:
    address = "127.0.0.1", 1

    def __init__(self):
        self.sent, self.is_closed = [], False
        self.send = self.sent.append

    def close(self):
        self.is_closed = True


async def test_nothing_is_sent_to_an_address_that_has_not_authenticated():
    with udp_socket() as stranger, udp_socket() as client:
        candidate = f"a=candidate:1 1 udp 1 127.0.0.1 {stranger.getsockname()[1]} typ host\r\n"
        async with (
            media_server() as server,
            answered(server, lambda o: o.replace("a=mid", candidate + "a=mid")) as transport,
        ):
            username, password = credentials(transport)
            address = "127.0.0.1", server.port
            hello = b"\x16" + bytes(30)
            for packet in check(username, "wrong"), check("nobody", password), RTP, hello, b"":
                stranger.sendto(packet, address)
            reply, _ = await reply_to(client, check(username, password), address)
        reply = stun.parse_message(reply)
        assert reply.check_message_integrity(password.encode())
        assert reply.attributes["XOR-MAPPED-ADDRESS"] == client.getsockname()
        with pytest.raises(BlockingIOError):
            stranger.recv(2000)


async def test_a_call_outlives_a_stream_of_damaged_packets_from_its_own_address():
    rng = random.Random(22)
    async with media_server() as server, connected(server) as (call, transport):
        dtls = call.channel.transport.transport
        valid = check(*credentials(transport))
        for number in range(600):
            first = bytes([rng.choice((0, 1, 23, 128, 144, 191, 255))])
            await dtls.transport._send(first + rng.randbytes(rng.randrange(200)))
            await dtls.transport._send(valid[: rng.randrange(len(valid))] + rng.randbytes(4))
            # These are encrypted, so they reach the parsers of RTP, RTCP and Opus.
            kind = rng.choice((96, 111, 200, 201, 203, 205))
            header = bytes([rng.randrange(128, 192), kind]) + number.to_bytes(2) + b"\0\0\0\7" * 2
            with contextlib.suppress(Exception):  # libsrtp refuses to encrypt some of them.
                await dtls._send_rtp(header + rng.randbytes(rng.randrange(80)))
            await asyncio.sleep(0)
        call.send("still_here")
        assert "still_here" in await next_text(transport)


@given(st.data())
def test_no_damaged_check_is_answered(data):
    agent, path = IceAgent(), FakePath()
    with agent.session() as session:
        packet = bytearray(check(session.username, session.password, priority=1)[:-8])
        packet[2:4] = (len(packet) - 20).to_bytes(2)  # Without a checksum, damage goes deeper.
        assert agent.on_packet(FakePath(), bytes(packet))
        places = st.lists(st.integers(0, len(packet) - 1), min_size=1, max_size=4, unique=True)
        for at in data.draw(places):
            packet[at] ^= data.draw(st.integers(1, 255))
        assert not agent.on_packet(path, bytes(packet))
    assert path.sent == []


def test_only_an_authenticated_packet_moves_a_call():
    agent, first, second, onlooker = IceAgent(), FakePath(), FakePath(), FakePath()
    with agent.session() as session:
        nomination = check(session.username, session.password, use_candidate=None)
        agent.on_packet(first, nomination)
        agent.on_packet(second, check(session.username, session.password))
        agent.on_packet(second, check(session.username, "wrong", use_candidate=None))
        agent.on_packet(second, RTP)
        agent.on_packet(onlooker, nomination)
        assert (session.selected, onlooker.sent) == (first, [])
        session.on_packet = lambda _: True
        agent.on_packet(onlooker, RTP)
        agent.on_packet(second, RTP)
        assert session.selected is second
        agent.on_packet(first, check(session.username, session.password, use_candidate=None))
        assert session.selected is first
    assert first.is_closed
    assert not agent.on_packet(first, nomination)


def test_a_caller_cannot_take_the_path_of_another_call():
    agent, path = IceAgent(), FakePath()
    with agent.session() as victim, agent.session() as other:
        for session in victim, other:
            agent.on_packet(path, check(session.username, session.password))
        assert (victim.selected, other.selected, len(path.sent)) == (path, None, 1)


def test_a_call_keeps_a_bounded_number_of_paths_and_never_loses_the_one_in_use():
    agent, paths = IceAgent(), [FakePath() for _ in range(ice.MAX_PATHS_PER_CALL + 2)]
    with agent.session() as session:
        for path in paths:
            agent.on_packet(path, check(session.username, session.password))
        assert [path for path in paths if path.is_closed] == paths[1:3]


def test_a_client_that_expects_to_be_controlled_is_told_to_take_control():
    agent, path = IceAgent(), FakePath()
    with agent.session() as session:
        agent.on_packet(path, check(session.username, session.password, ice_controlled=1))
    assert stun.parse_message(path.sent[0]).error_code == 487


@given(st.lists(st.binary(min_size=12, max_size=300)), st.integers(1, 400))
def test_packets_come_out_of_a_stream_however_it_is_cut(packets, step):
    stream, deframer = b"".join(map(framed, packets)), Deframer()
    pieces = [stream[at : at + step] for at in range(0, len(stream), step)]
    assert [packet for piece in pieces for packet in deframer.feed(piece)] == packets


@given(st.lists(st.binary(max_size=40) | st.just(b"\0\x0c")))
def test_any_stream_gives_packets_of_a_possible_size_or_an_error(pieces):
    deframer = Deframer()
    with contextlib.suppress(ValueError):
        for piece in pieces:
            assert all(12 <= len(each) <= ports.MAX_PACKET_BYTES for each in deframer.feed(piece))


async def test_tcp_connections_are_cut_unless_they_authenticate(monkeypatch):
    monkeypatch.setattr(ports, "MAX_UNAUTHENTICATED_CONNECTIONS", 2)
    monkeypatch.setattr(ports, "AUTHENTICATION_TIMEOUT_S", 2 * PATIENCE_S)
    async with media_server() as server, contextlib.AsyncExitStack() as stack:

        async def connect(first_bytes):
            reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
            stack.callback(writer.close)
            writer.write(first_bytes)
            return reader, writer

        async def is_answered(reader):
            return await reader.readexactly(int.from_bytes(await reader.readexactly(2)))

        async with answered(server) as transport:
            username, password = credentials(transport)
            client, to_server = await connect(framed(check(username, password)))
            assert await is_answered(client)
            for wrong in framed(check(username, "wrong")), framed(RTP), b"GET / HTTP/1.1\r\n":
                assert await is_cut((await connect(wrong))[0])
            idle = [(await connect(b""))[0] for _ in range(3)]
            assert await is_cut(idle[0])
            monkeypatch.setattr(ports, "AUTHENTICATION_TIMEOUT_S", 0.01)
            assert await is_cut((await connect(b"\0"))[0])
            to_server.write(framed(check(username, password)))
            assert await is_answered(client)
        assert await is_cut(client)


async def test_a_reply_comes_from_the_address_that_the_client_wrote_to():
    agent = IceAgent()
    second = "127.0.0.2" if sys.platform == "linux" else "127.0.0.1"  # Others have only the one.
    everywhere = [ip_address("0.0.0.0")]
    async with ports.open_ports(everywhere, 0, agent.on_packet) as port:
        with agent.session() as session, udp_socket() as client:
            packet = check(session.username, session.password)
            assert (await reply_to(client, packet, (second, port)))[1] == (second, port)


async def test_the_default_port_is_opened_by_the_first_call_and_gives_way_if_it_is_taken(caplog):
    async with media_server(webrtc_port=0) as first:
        async with media_server(port=first.port - 10_000) as second:
            assert second.port is None
            async with answered(second) as transport:
                assert second.port != first.port
                assert f" {second.port} typ host" in transport.answer_sdp
        assert f"port {first.port} is in use" in caplog.text


async def test_a_port_that_was_asked_for_and_is_taken_stops_the_gateway():
    with udp_socket() as taken, pytest.raises(SetupError, match=r"in use.*--webrtc-port"):
        async with media_server(webrtc_port=taken.getsockname()[1]):
            pass


async def test_the_answer_has_the_announced_addresses():
    addresses = "127.0.0.9:443, 127.0.0.1"
    async with media_server(webrtc_address=addresses) as server, answered(server) as transport:
        found = re.findall(r"a=candidate:\S+ 1 (\w+) \d+ (\S+) (\d+)", transport.answer_sdp)
    places = ("127.0.0.9", "443"), ("127.0.0.1", str(server.port))
    assert set(found) == {(protocol, *place) for protocol in ("udp", "tcp") for place in places}


def test_a_gateway_imports_nothing_of_the_extra_and_needs_it_only_for_its_flags():
    script = """
import sys
from duplexfleet.errors import MissingExtraError
from duplexfleet_gateway.server import GatewaySettings, media_server_if_installed
assert media_server_if_installed(GatewaySettings(), None)
assert not {"aiortc", "aioice", "OpenSSL", "pylibsrtp"} & set(sys.modules)
sys.modules["aiortc"] = None
assert media_server_if_installed(GatewaySettings(), None) is None
try:
    media_server_if_installed(GatewaySettings(webrtc_port=0), None)
except MissingExtraError as error:
    print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "the `webrtc` extra is not installed" in printed
