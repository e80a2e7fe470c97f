"""The gateway process: its socket, its HTTP server, and the order in which it stops."""

import asyncio
import contextlib
import errno
import logging
import os
import socket
from collections.abc import Iterator

import uvicorn

from duplexfleet.errors import SetupError
from duplexfleet.limits import MIB, PING_S
from duplexfleet.process import Shutdown, settle_heap
from duplexfleet.tasks import first_of
from duplexfleet_gateway.app import create_app
from duplexfleet_gateway.gateway import Gateway
from duplexfleet_gateway.settings import GatewaySettings
from duplexfleet_gateway.websocket import BoundedWebSocket

log = logging.getLogger(__name__)

_DEAD_PEER_MS = 600_000


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals are ours: uvicorn would close every socket before we could drain.


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            advice = f"port {port} is in use: stop what is listening there, or pick another --port"
        else:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
            advice = f"cannot listen on {host}:{port} ({cause}): check --host and --port"
        raise SetupError(advice) from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Otherwise a closed socket whose peer never reads would keep its buffer for ever.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _DEAD_PEER_MS)
    return listener


def address_of(listener: socket.socket) -> str:
    """`host:port`, as a client on this machine would write it."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def run_gateway(settings: GatewaySettings, shutdown: Shutdown) -> None:
    gateway = Gateway(settings)
    config = uvicorn.Config(
        create_app(gateway),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws=BoundedWebSocket,
        ws_per_message_deflate=False,  # It would double the cost of a frame, and media is dense.
        # Up to here an oversize message gets an `error`; beyond, the socket closes with 1009.
        ws_max_size=max(2 * (settings.max_message_bytes or 0), 32 * MIB),
        ws_ping_interval=PING_S,
        ws_ping_timeout=None,  # While we hold back a client's input we cannot see its pongs.
        timeout_graceful_shutdown=1,
    )
    server = _Server(config)
    with listen(settings.host, settings.port) as listener:
        async with gateway.link.connected(), asyncio.TaskGroup() as tasks:
            settle_heap()
            shutdown.listen()
            log.info("listening on ws://%s", address_of(listener))
            tasks.create_task(server.serve([listener]))
            await shutdown.requested.wait()
            if gateway.connections and not shutdown.urgent.is_set():
                log.info("draining %d sessions", gateway.connections)
                await first_of(gateway.drain(), shutdown.urgent.wait())
            await gateway.end_sessions()
            server.should_exit = True
