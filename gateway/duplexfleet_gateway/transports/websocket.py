"""The WebSocket transport. Starlette opens and closes the socket, and frames go around it."""

import asyncio
import contextlib
from typing import Self

from starlette.websockets import WebSocket, WebSocketDisconnect

from duplexfleet_gateway.transports.base import Handshake
from duplexfleet_gateway.transports.uvicorn_protocol import PROTOCOL_EXTENSION, BoundedWebSocket

_SUBPROTOCOL = "realtime"  # A browser that offers its key as a subprotocol needs one selected.
_CLOSE_WAIT_S = 2.0
_FAILURE_CODES = range(1011, 1016)  # A client's library sends these by itself, as at a time-out.


def handshake_of(socket: WebSocket) -> Handshake:
    subprotocols = socket.scope.get("subprotocols", ())
    return Handshake(socket.scope["path"], socket.query_params, socket.headers, subprotocols)


def protocol_of(socket: WebSocket) -> BoundedWebSocket:
    """Call this once. Left in the scope, the protocol would be part of a reference cycle."""
    protocol: BoundedWebSocket = socket.scope["extensions"].pop(PROTOCOL_EXTENSION)["protocol"]
    return protocol


class WebSocketTransport:
    """A `Transport` that owns one accepted WebSocket, and keeps no frames of its own."""

    def __init__(self, socket: WebSocket, protocol: BoundedWebSocket) -> None:
        self.receive, self.send = protocol.receive_frame, protocol.send_frame
        self._socket = socket
        self._client_close_code = protocol.client_close_code
        self._sent_close_code: int | None = None

    @classmethod
    async def accept(cls, socket: WebSocket, protocol: BoundedWebSocket) -> Self:
        is_offered = _SUBPROTOCOL in socket.scope.get("subprotocols", ())
        await socket.accept(_SUBPROTOCOL if is_offered else None)
        return cls(socket, protocol)

    async def close(self, code: int, reason: str) -> None:
        self._sent_close_code = code
        # Starlette and uvicorn raise RuntimeError once the server itself has closed the socket.
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):
            await self._socket.close(code, reason)

    async def wait_closed(self) -> None:
        await asyncio.wait([self._client_close_code])  # Unlike `await`, this never cancels it.

    async def closed_cleanly(self) -> bool:
        """A failure code counts as agreement only if it echoes the code that the gateway sent."""
        received = self._client_close_code
        await asyncio.wait([received], timeout=_CLOSE_WAIT_S)
        code = received.result() if received.done() else None
        return code is not None and (code not in _FAILURE_CODES or code == self._sent_close_code)
