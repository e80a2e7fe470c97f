"""Listening on a port, and serving an ASGI application there."""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator
from typing import Any

import uvicorn

from duplexfleet.errors import SetupError

_DEAD_PEER_MS = 600_000


class HttpServer(uvicorn.Server):
    def __init__(self, app: Any, **options: Any) -> None:
        quiet: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off"}
        super().__init__(uvicorn.Config(app, timeout_graceful_shutdown=1, **quiet, **options))

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals are ours: uvicorn would close every socket before we could drain.


def listen(host: str, port: int, flag_prefix: str = "--") -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    host_flag, port_flag = f"{flag_prefix}host", f"{flag_prefix}port"
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            advice = f"port {port} is in use: stop what is listening there, or pick another "
            advice += port_flag
        else:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
            advice = f"cannot listen on {host}:{port} ({cause}): check {host_flag} and {port_flag}"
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
