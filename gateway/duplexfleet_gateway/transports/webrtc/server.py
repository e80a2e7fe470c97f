"""A gateway's WebRTC calls, and what they share. Importing this module needs no extra."""

import asyncio
import contextlib
import errno
import importlib
import importlib.util
import logging
import os
import socket
from collections.abc import AsyncIterator
from ipaddress import ip_address
from typing import TYPE_CHECKING

from duplexfleet.errors import Code, FleetError, MissingExtraError, SetupError
from duplexfleet.process.tasks import running
from duplexfleet.process.threads import in_thread
from duplexfleet_gateway.metrics import GatewayMetrics
from duplexfleet_gateway.settings import GatewaySettings
from duplexfleet_gateway.transports.webrtc.addresses import (
    Announced,
    IpAddress,
    default_announced,
    listening_addresses,
    parse_announced,
)
from duplexfleet_gateway.transports.webrtc.codec_thread import CodecThread
from duplexfleet_gateway.transports.webrtc.ports import Path, open_ports

if TYPE_CHECKING:
    from duplexfleet_gateway.transports.webrtc.ice import IceAgent
    from duplexfleet_gateway.transports.webrtc.transport import WebRtcTransport

log = logging.getLogger(__name__)

_DEFAULT_PORT_OFFSET = 10_000


class MediaServer:
    """Owns the media ports and the codec thread while `listening`, and answers offers.

    A gateway that gets no WebRTC call pays nothing for it. aiortc is imported at the first offer.
    So are the ports opened, unless a flag asks for WebRTC: a port that was taken by default might
    be one that another gateway or program on this machine is about to need.
    """

    def __init__(self, settings: GatewaySettings, metrics: GatewayMetrics | None = None) -> None:
        self.port: int | None = None  # Known once the ports are open.
        self._settings = settings
        self._metrics = metrics or GatewayMetrics()
        self._addresses: list[Announced] = []
        self._codec_thread = CodecThread()
        self._ice: IceAgent | None = None
        self._preparing = asyncio.Lock()
        self._while_listening = contextlib.AsyncExitStack()

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        """Raise `SetupError` if the ports that the flags name cannot be opened."""
        async with self._while_listening, running(self._codec_thread.run()):
            if self._settings.asks_for_webrtc:
                await self._open_ports()
            yield

    @contextlib.asynccontextmanager
    async def connection(
        self, offer_sdp: str, is_answered: asyncio.Event | None = None
    ) -> AsyncIterator["WebRtcTransport"]:
        """One call, which ends with the block. Raise `FleetError` for an unusable offer.

        The client's time to connect counts from when `is_answered` is set, or else from now.
        """
        agent, port = await self._prepare()
        from duplexfleet_gateway.transports.webrtc.sdp import parse_offer
        from duplexfleet_gateway.transports.webrtc.transport import WebRtcTransport

        offer = parse_offer(offer_sdp)
        with agent.session() as ice:
            transport = WebRtcTransport(offer, ice, self._addresses, port, self._metrics)
            try:
                with self._codec_thread.serving(transport.audio):
                    async with running(transport.run(is_answered)):
                        yield transport
            finally:
                await transport.release()

    async def _prepare(self) -> tuple["IceAgent", int]:
        async with self._preparing:
            if self._ice is None:
                await in_thread(importlib.import_module, f"{__package__}.transport")
                from duplexfleet_gateway.transports.webrtc.ice import IceAgent

                self._ice = IceAgent()
            try:
                return self._ice, self.port or await self._open_ports()
            except SetupError as error:
                log.error("%s", error)
                message = "the gateway cannot open its WebRTC port: its log says why"
                raise FleetError(Code.INTERNAL_ERROR, message) from None

    async def _open_ports(self) -> int:
        settings = self._settings
        try:
            host = await in_thread(_resolve, settings.host)
            self._addresses = parse_announced(settings.webrtc_address) or await in_thread(
                default_announced, host
            )
            self.port = await self._listen_on(listening_addresses(host, self._addresses))
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
            raise SetupError(
                f"cannot open the WebRTC port ({cause}): "
                "check --webrtc-port, --webrtc-address and --host"
            ) from None
        announced = ", ".join(
            f"{each.ip} port {each.port or self.port}" for each in self._addresses
        )
        log.info("WebRTC uses UDP and TCP port %d, announced as %s", self.port, announced)
        return self.port

    async def _listen_on(self, addresses: list[IpAddress]) -> int:
        async def listen(port: int) -> int:
            ports = open_ports(addresses, port, self._on_packet)
            return await self._while_listening.enter_async_context(ports)

        if self._settings.webrtc_port is not None:
            return await listen(self._settings.webrtc_port)
        default_port = self._settings.port + _DEFAULT_PORT_OFFSET
        if self._settings.port and default_port < 2**16:
            try:
                return await listen(default_port)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            log.warning(
                "port %d is in use, so WebRTC takes another: see --webrtc-port", default_port
            )
        return await listen(0)

    def _on_packet(self, path: Path, packet: bytes) -> bool:
        return self._ice is not None and self._ice.on_packet(path, packet)


def media_server_if_installed(
    settings: GatewaySettings, metrics: GatewayMetrics
) -> MediaServer | None:
    """Without the `webrtc` extra, return None, or raise if a flag asks for WebRTC."""
    if importlib.util.find_spec("aiortc") is not None:
        return MediaServer(settings, metrics)
    if settings.asks_for_webrtc:
        raise MissingExtraError("webrtc")
    return None


def _resolve(host: str) -> IpAddress:
    return ip_address(host if ":" in host else socket.gethostbyname(host))
