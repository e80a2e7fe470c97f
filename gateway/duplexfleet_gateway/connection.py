"""A client's WebSocket, reduced to what the relay and the dialects need."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NoReturn

from starlette.websockets import WebSocket, WebSocketDisconnect

from duplexfleet.errors import Code, FleetError
from duplexfleet.limits import MIB
from duplexfleet.plane.tenants import OPERATOR, Caller

Frame = str | bytes

PARTING = "duplexfleet.parting"  # An ASGI extension: the future code of the client's close frame.

_PARTING_S = 2.0
_READ_AHEAD_BYTES, _READ_AHEAD_FRAMES = MIB, 4096
_FAULTS = range(1011, 1016)  # Such as a client library's own time-out.


def check_size(frame: Frame, max_bytes: int) -> None:
    size = len(frame)
    if isinstance(frame, str) and not frame.isascii():
        # In slices: one emoji makes the encoder reserve four bytes for every character.
        size = sum(len(frame[at : at + MIB].encode()) for at in range(0, size, MIB))
    if size > max_bytes:
        message = f"a message of {size} bytes is over the max_message_bytes limit of {max_bytes}"
        raise FleetError(Code.MESSAGE_TOO_LARGE, message)


class ClientGoneError(Exception):
    """The client has closed the connection, or lost it."""


class Connection:
    def __init__(self, socket: WebSocket) -> None:
        self.caller: Caller = OPERATOR
        self.route: str = socket.scope["path"]
        self.query: Mapping[str, str] = socket.query_params
        self.headers: Mapping[str, str] = socket.headers
        self.subprotocols: Sequence[str] = socket.scope.get("subprotocols", ())
        self._socket = socket
        self.frames_received = 0
        self._unread: deque[Frame] = deque()
        self._our_code: int | None = None

    def unread(self, frame: Frame) -> None:
        """The next `receive` returns it again."""
        self._unread.appendleft(frame)
        self.frames_received -= 1

    async def receive(self) -> Frame:
        frame = self._unread.popleft() if self._unread else await self._read()
        self.frames_received += 1
        return frame

    async def read_ahead(self) -> NoReturn:
        """Raise when the client leaves. What it sends meanwhile is kept for `receive`, up to a
        bound; behind more than that, its leaving shows only when a ping fails."""
        size_bytes = 0
        while size_bytes < _READ_AHEAD_BYTES and len(self._unread) < _READ_AHEAD_FRAMES:
            self._unread.append(await self._read())
            size_bytes += len(self._unread[-1])
        await asyncio.wait([self._parting])
        raise ClientGoneError

    async def has_parted(self) -> bool:
        """Once the socket is closing: whether the client has said goodbye, or answered ours.
        If so it has had all that was sent. If not, it may want to come back."""
        parting = self._parting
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

    @property
    def _parting(self) -> asyncio.Future[int | None]:
        parting: asyncio.Future[int | None] = self._socket.scope["extensions"][PARTING]["code"]
        return parting

    async def _read(self) -> Frame:
        message = await self._socket.receive()
        if message["type"] == "websocket.disconnect":
            raise ClientGoneError
        text = message.get("text")
        frame: Frame = message["bytes"] if text is None else text
        return frame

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
