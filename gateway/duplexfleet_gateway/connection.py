"""A client's WebSocket, reduced to what the relay and the dialects need."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

from starlette.websockets import WebSocket, WebSocketDisconnect

from duplexfleet.errors import Code, FleetError

Frame = str | bytes

PARTING = "duplexfleet.parting"  # An ASGI extension: the future code of the client's close frame.

_PARTING_S = 2.0
_FAULTS = range(1011, 1016)  # Such as a client library's own time-out.


def check_size(frame: Frame, max_bytes: int) -> None:
    size = len(frame) if isinstance(frame, bytes) or frame.isascii() else len(frame.encode())
    if size > max_bytes:
        message = f"a message of {size} bytes is over the max_message_bytes limit of {max_bytes}"
        raise FleetError(Code.MESSAGE_TOO_LARGE, message)


class ClientGoneError(Exception):
    """The client has closed the connection, or lost it."""


class Connection:
    def __init__(self, socket: WebSocket) -> None:
        self.query: Mapping[str, str] = socket.query_params
        self.headers: Mapping[str, str] = socket.headers
        self.subprotocols: Sequence[str] = socket.scope.get("subprotocols", ())
        self._socket = socket
        self.frames_received = 0
        self._unread: Frame | None = None
        self._our_code: int | None = None

    def unread(self, frame: Frame) -> None:
        """The next `receive` returns it again."""
        self._unread = frame
        self.frames_received -= 1

    async def receive(self) -> Frame:
        if self._unread is not None:
            unread, self._unread = self._unread, None
            self.frames_received += 1
            return unread
        message = await self._socket.receive()
        if message["type"] == "websocket.disconnect":
            raise ClientGoneError
        self.frames_received += 1
        text = message.get("text")
        frame: Frame = message["bytes"] if text is None else text
        return frame

    async def has_parted(self) -> bool:
        """Once the socket is closing: whether the client has said goodbye, or answered ours.
        If so it has had all that was sent. If not, it may want to come back."""
        parting = self._socket.scope["extensions"][PARTING]["code"]
        await asyncio.wait([parting], timeout=_PARTING_S)
        code = parting.result() if parting.done() else None
        return code is not None and (code not in _FAULTS or code == self._our_code)

    async def send(self, frame: Frame) -> None:
        """Waits while the socket's buffer is full. If cancelled, nothing has been sent."""
        kind = "text" if isinstance(frame, str) else "bytes"
        await self._send({"type": "websocket.send", kind: frame})

    async def close(self, code: int, reason: str) -> None:
        self._our_code = code
        with contextlib.suppress(ClientGoneError):
            await self._send({"type": "websocket.close", "code": code, "reason": reason})

    async def _send(self, message: dict[str, object]) -> None:
        try:
            await self._socket.send(message)
        except (WebSocketDisconnect, RuntimeError) as error:  # The latter: closed by the server.
            raise ClientGoneError from error


async def first_frame(connection: Connection, expected: str, timeout_s: float) -> Frame:
    """For a protocol in which the client speaks first."""
    try:
        async with asyncio.timeout(timeout_s):
            return await connection.receive()
    except TimeoutError:
        complaint = f"no {expected} came within {timeout_s:g} s"
        raise FleetError(Code.CONFIG_TIMEOUT, complaint) from None
