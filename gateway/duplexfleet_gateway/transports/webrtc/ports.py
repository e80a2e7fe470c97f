"""The one UDP port and the one TCP port that all of a gateway's WebRTC calls share."""

import asyncio
import contextlib
import errno
import socket
import sys
from collections.abc import AsyncIterator, Callable, Hashable
from typing import Any, NamedTuple, Protocol, cast

from duplexfleet.limits import KIB, MIB
from duplexfleet_gateway.transports.webrtc.addresses import IpAddress, family_of

MAX_PACKET_BYTES = 2 * KIB
MAX_UNAUTHENTICATED_CONNECTIONS = 256
AUTHENTICATION_TIMEOUT_S = 10.0

_MIN_PACKET_BYTES = 12  # An RTP header. Every other kind of packet is longer.
_LENGTH_BYTES = 2
_DATAGRAMS_PER_PASS = 64  # A flood on this port must leave the event loop time for other work.
_UDP_BUFFER_BYTES = 2 * MIB
_TCP_READ_BYTES = 8 * KIB
_MAX_UNSENT_TCP_BYTES = 64 * KIB
_FREE_PORT_TRIES = 20
# Python names this option only from 3.12 on.
_IP_PKTINFO = getattr(socket, "IP_PKTINFO", 26 if sys.platform == "darwin" else 8)
_PKTINFO_SPACE = socket.CMSG_SPACE(20)


class Path(Hashable, Protocol):
    """One way to a client: a pair of UDP addresses, or a TCP connection."""

    @property
    def address(self) -> tuple[Any, ...]:
        """The client's end, as the socket module writes it."""

    def send(self, packet: bytes) -> None:
        """Never waits. A packet for which there is no room is lost, as it may be on any network."""

    def close(self) -> None: ...


# It takes each packet, and returns whether the path that it came by has authenticated.
PacketHandler = Callable[[Path, bytes], bool]


class _UdpPath(NamedTuple):
    udp: socket.socket
    address: tuple[Any, ...]
    local_ip: bytes

    def send(self, packet: bytes) -> None:
        # On a machine with several addresses, the kernel might send from another one than the
        # client wrote to, and the client would discard the packet.
        if self.udp.family == socket.AF_INET:
            source = socket.IPPROTO_IP, _IP_PKTINFO, bytes(4) + self.local_ip + bytes(4)
        else:
            source = socket.IPPROTO_IPV6, socket.IPV6_PKTINFO, self.local_ip + bytes(4)
        with contextlib.suppress(OSError):
            self.udp.sendmsg([packet], [source], 0, self.address)

    def close(self) -> None:
        pass


class Deframer:
    """Cuts a TCP stream into packets, each of which follows its length in two bytes (RFC 4571)."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, data: bytes) -> list[bytes]:
        """Return the packets that are now whole. Raise `ValueError` at an impossible length."""
        data, start, packets = self._unfinished + data, 0, []
        while (body := start + _LENGTH_BYTES) <= len(data):
            length = int.from_bytes(data[start:body])
            if not _MIN_PACKET_BYTES <= length <= MAX_PACKET_BYTES:
                raise ValueError(f"no packet has {length} bytes")
            if body + length > len(data):
                break
            start = body + length
            packets.append(data[body:start])
        self._unfinished = data[start:]
        return packets


class _TcpPath(asyncio.BufferedProtocol):
    """One TCP connection. It is cut unless its first packet comes in time, and authenticates.

    `unauthenticated` is shared by all of a port's connections, and has each one's timer, oldest
    first. Once a connection has authenticated, its call closes it.
    """

    def __init__(
        self, on_packet: PacketHandler, unauthenticated: dict["_TcpPath", asyncio.TimerHandle]
    ) -> None:
        self.address: tuple[Any, ...] = ()
        self._on_packet = on_packet
        self._unauthenticated = unauthenticated
        self._deframer = Deframer()
        self._buffer = memoryview(bytearray(_TCP_READ_BYTES))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.address = transport.get_extra_info("peername")
        if len(self._unauthenticated) >= MAX_UNAUTHENTICATED_CONNECTIONS:
            # A real client authenticates at once, so the oldest is the least likely to be one.
            next(iter(self._unauthenticated)).close()
        loop = asyncio.get_running_loop()
        self._unauthenticated[self] = loop.call_later(AUTHENTICATION_TIMEOUT_S, self.close)
        if not self.address:  # The client has already reset the connection.
            self.close()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        try:
            packets = self._deframer.feed(bytes(self._buffer[:nbytes]))
        except ValueError:
            self.close()
            return
        for packet in packets:
            if not self._on_packet(self, packet):
                self.close()
                return
            self._stop_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()

    def send(self, packet: bytes) -> None:
        transport = self._transport
        if not transport.is_closing() and transport.get_write_buffer_size() < _MAX_UNSENT_TCP_BYTES:
            transport.write(len(packet).to_bytes(_LENGTH_BYTES) + packet)

    def close(self) -> None:
        self._stop_timer()
        if self._transport.get_write_buffer_size() > MAX_PACKET_BYTES:
            self._transport.abort()  # `close` would wait for ever for a client that does not read.
        else:
            self._transport.close()

    def _stop_timer(self) -> None:
        if timer := self._unauthenticated.pop(self, None):
            timer.cancel()


@contextlib.asynccontextmanager
async def open_ports(
    addresses: list[IpAddress], port: int, on_packet: PacketHandler
) -> AsyncIterator[int]:
    """Listen on UDP and TCP, and yield the port's number. Raise `OSError` if either is taken."""
    loop = asyncio.get_running_loop()
    unauthenticated: dict[_TcpPath, asyncio.TimerHandle] = {}
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(each) for each in _bind_all(addresses, port)]
        for each in sockets:
            if each.type == socket.SOCK_DGRAM:
                loop.add_reader(each.fileno(), _read_datagrams, each, on_packet)
                stack.callback(loop.remove_reader, each.fileno())
            else:
                server = await loop.create_server(
                    lambda: _TcpPath(on_packet, unauthenticated), sock=each
                )
                stack.callback(server.close)
        try:
            yield sockets[0].getsockname()[1]
        finally:
            for connection in list(unauthenticated):
                connection.close()


def _read_datagrams(udp: socket.socket, on_packet: PacketHandler) -> None:
    ip_at = slice(8, 12) if udp.family == socket.AF_INET else slice(0, 16)
    for _ in range(_DATAGRAMS_PER_PASS):
        try:
            packet, pktinfo, _, address = udp.recvmsg(MAX_PACKET_BYTES, _PKTINFO_SPACE)
        except OSError:
            return
        if len(packet) >= _MIN_PACKET_BYTES and pktinfo:
            on_packet(_UdpPath(udp, address, pktinfo[0][2][ip_at]), packet)


def _bind_all(addresses: list[IpAddress], port: int) -> list[socket.socket]:
    # A port that the kernel finds free for TCP may be taken for UDP.
    for _ in range(0 if port else _FREE_PORT_TRIES):
        try:
            return _bind_once(addresses, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    return _bind_once(addresses, port)


def _bind_once(addresses: list[IpAddress], port: int) -> list[socket.socket]:
    with contextlib.ExitStack() as on_failure:
        sockets = []
        for ip in addresses:
            family = family_of(ip)
            tcp = on_failure.enter_context(socket.create_server((str(ip), port), family=family))
            port = tcp.getsockname()[1]
            udp = on_failure.enter_context(socket.socket(family, socket.SOCK_DGRAM))
            if family == socket.AF_INET:
                udp.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)
            else:
                udp.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
                udp.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
            udp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _UDP_BUFFER_BYTES)
            udp.bind((str(ip), port))
            udp.setblocking(False)
            sockets += [tcp, udp]
        on_failure.pop_all()
    return sockets
