"""Changes to uvicorn's WebSocket protocol. They use its internals, so its version is pinned."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from typing import Any

from uvicorn._types import ASGISendEvent
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame as WireFrame
from websockets.http11 import Request
from websockets.protocol import OPEN, Protocol
from websockets.streams import StreamReader

from duplexfleet.limits import KIB
from duplexfleet.process.pacing import Pacer
from duplexfleet.process.tasks import Wakeup
from duplexfleet_gateway.transports.base import ClientGoneError, Frame
from duplexfleet_gateway.transports.read_batcher import ReadBatcher
from duplexfleet_gateway.transports.whole_frames import read_whole_frames, write_whole_frame

PROTOCOL_EXTENSION = "duplexfleet.protocol"  # In ASGI's scope. Its "protocol" is the socket's.

_MAX_FRAGMENTS = 65_536
_MAX_REFUSED_SOCKETS = 512
_MAX_BYTES_WHILE_CLOSING = 64 * KIB
_MAX_UNPACED_READ_BYTES = 4 * KIB
_MAX_BATCHED_READ_BYTES = 16 * KIB
_INPUT_QUEUE = "input"


def _is_worth_logging(record: logging.LogRecord) -> bool:
    # uvicorn logs a traceback for a text frame that is not UTF-8. That is the client's mistake, and
    # close code 1007 has told it so.
    return not (record.exc_info and isinstance(record.exc_info[1], UnicodeDecodeError))


logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)


def is_between_messages(protocol: Protocol) -> bool:
    """Whether its parser has taken in only whole messages. It then waits in `at_eof` for more."""
    innermost: Any = protocol.parser
    while innermost.gi_yieldfrom is not None:
        innermost = innermost.gi_yieldfrom
    return innermost.gi_code is StreamReader.at_eof.__code__ and protocol.current_size is None


class _MessageQueue(deque[Any]):
    """What uvicorn uses of an `asyncio.Queue`. It holds frames as they are, and ASGI's messages
    only for the opening and the end."""

    def __init__(self) -> None:
        super().__init__()
        self.has_messages = Wakeup()

    def put_nowait(self, message: dict[str, Any]) -> None:
        self.append(message.get("text", message.get("bytes", message)))
        self.has_messages.wake()

    async def get(self) -> Any:
        while not self:
            await self.has_messages.wait()
        return self.popleft()

    def empty(self) -> bool:
        return not self


class BoundedWebSocket(WebSocketsSansIOProtocol):
    """One connection's protocol, with bounds on the frames that never reach the application.

    uvicorn handles pings and fragments itself, so the session's limits cannot see them. This class
    keeps either from using memory without bound.

    `WebSocketTransport` receives and sends frames here, since ASGI's layers would cost more than
    the frames do. ASGI also reports a close code only behind all unread frames, and does not say
    whether the client sent it. So `client_close_code` gets the code in the client's close frame, or
    None if the connection ends without one.

    It is the socket's `InputControl` too. Without a session, a socket waits for the `pacer` after
    each large read. A small read that the session is waiting for goes through the `batcher`.
    `refused` is shared by all of a server's sockets: it has those that got no session and whose
    clients have yet to close, oldest first.
    """

    def __init__(
        self,
        pacer: Pacer,
        batcher: ReadBatcher,
        refused: dict["BoundedWebSocket", None],
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.client_close_code: asyncio.Future[int | None] = self.loop.create_future()
        self.queue = self._messages = _MessageQueue()  # type: ignore[assignment]
        self._pacer = pacer
        self._batcher = batcher
        self._batched = b""
        self._is_between_messages = False
        self._refused = refused
        self._on_input: Callable[[int], None] | None = None
        self._is_input_paused = False
        self._is_waiting_for_turn = False
        self._has_stopped_parsing = False

    async def receive_frame(self) -> Frame:
        messages = self._messages
        while not messages:
            await messages.has_messages.wait()
        if isinstance(messages[0], dict):
            raise ClientGoneError
        frame: Frame = messages.popleft()
        if self.read_paused and not messages:
            self.read_paused = False
            self._update_reading()
        return frame

    async def send_frame(self, frame: Frame) -> None:
        if not self.writable.is_set():
            await self.writable.wait()
        if self.disconnected or self.conn.state is not OPEN:
            raise ClientGoneError
        self.transport.write(write_whole_frame(frame))

    def watch_input(self, on_input: Callable[[int], None] | None) -> None:
        self._on_input = on_input
        if on_input and (early_bytes := self._unfinished_bytes()):
            on_input(early_bytes)

    def pause_input(self) -> None:
        self._is_input_paused = True
        self._update_reading()

    def resume_input(self) -> None:
        self._is_input_paused = False
        self._update_reading()

    def expect_close(self) -> None:
        if self.transport.is_closing():
            return
        self._messages.clear()
        self._refused[self] = None
        if len(self._refused) > _MAX_REFUSED_SOCKETS:
            oldest = next(iter(self._refused))
            del self._refused[oldest]
            oldest.transport.abort()
        self._bound_input_while_closing()

    def data_received(self, data: bytes) -> None:
        # Only one read of a socket waits at a time, so a fast client is not held back.
        may_wait = len(data) <= _MAX_BATCHED_READ_BYTES and not self._batched
        if may_wait and self._messages.has_messages.is_awaited:
            self._batched = data
            self._batcher.add(self._parse_batched)
        else:
            self._parse_batched()
            self._parse(data)

    def eof_received(self) -> None:
        self._parse_batched()  # It may be a close, which can be answered only now.

    def _parse_batched(self) -> None:
        if data := self._batched:
            self._batched = b""
            try:
                self._parse(data)
            except Exception as error:  # The event loop does the same if `data_received` raises.
                self.logger.warning("a connection was cut, since its frames failed: %r", error)
                self.transport.abort()

    @property
    def _has_session(self) -> bool:
        return self._on_input is None and self not in self._refused

    def _parse(self, data: bytes) -> None:
        is_plain = self._is_between_messages and self.conn.state is OPEN and self._has_session
        if is_plain and (frames := read_whole_frames(data, self.config.ws_max_size)):
            self._queue_frames(frames)
            return
        if self._on_input is not None:
            self._on_input(len(data))
        if not self._has_stopped_parsing:
            super().data_received(data)
            self._is_between_messages = is_between_messages(self.conn)
            if self.close_sent or self in self._refused:
                self._bound_input_while_closing()
        if not self._has_session and len(data) > _MAX_UNPACED_READ_BYTES:
            # Left alone, the loop would read megabytes from each such socket in every pass.
            self._wait_for_turn()

    def _queue_frames(self, frames: list[Frame]) -> None:
        messages = self._messages
        if messages:  # The session is behind, so the client has to wait.
            self.read_paused = True
            self._update_reading()
        messages.extend(frames)
        messages.has_messages.wake()

    async def send(self, message: ASGISendEvent) -> None:
        await super().send(message)
        if message["type"] == "websocket.close":
            self._bound_input_while_closing()
            self._end_output_if_not_parsing()

    def _wait_for_turn(self) -> None:
        if not self._is_waiting_for_turn:
            self._is_waiting_for_turn = True
            self._pacer.submit(_INPUT_QUEUE, self._take_turn)
        self._update_reading()

    def _take_turn(self) -> None:
        self._is_waiting_for_turn = False
        self._update_reading()

    def _update_reading(self) -> None:
        if self.transport.is_closing():
            return
        if self.read_paused or self._is_input_paused or self._is_waiting_for_turn:
            self.transport.pause_reading()
        else:
            self.transport.resume_reading()

    def _bound_input_while_closing(self) -> None:
        """Frames are parsed now only to find the client's close, which is not worth much memory."""
        if self._unfinished_bytes() > _MAX_BYTES_WHILE_CLOSING:
            self._has_stopped_parsing = True
            self.conn.reader.discard()
            self.frames = []
            self._end_output_if_not_parsing()

    def _end_output_if_not_parsing(self) -> None:
        # We cannot see the client's close any more, and it waits for us to end the connection. We
        # end only our half and read on: a full close would send a reset, and lose our last frames.
        if self._has_stopped_parsing and self.close_sent and not self.transport.is_closing():
            self.transport.write_eof()

    def _unfinished_bytes(self) -> int:
        return len(self.conn.reader.buffer) + sum(map(len, self.frames))

    def handle_connect(self, event: Request) -> None:
        super().handle_connect(event)
        if hasattr(self, "scope"):  # uvicorn makes no scope if it refuses the handshake.
            self.scope["extensions"][PROTOCOL_EXTENSION] = {"protocol": self}

    def connection_lost(self, exc: Exception | None) -> None:
        self._parse_batched()
        close = self.conn.close_rcvd
        self.client_close_code.set_result(close.code if close else None)
        self._refused.pop(self, None)
        self._pacer.withdraw(_INPUT_QUEUE, self._take_turn)
        # The parser is part of a reference cycle, so its memory would wait for a collection.
        self.conn.reader.discard()
        self.frames = []
        super().connection_lost(exc)

    def handle_ping(self) -> None:
        if self.writable.is_set():
            super().handle_ping()
        else:
            # The client is not reading. If it goes on pinging, the pongs would pile up in the write
            # buffer, so this takes the pong from the protocol and discards it.
            self.conn.data_to_send()

    def handle_cont(self, event: WireFrame) -> None:
        # uvicorn keeps a message's fragments in a list, and limits only their total size. Empty
        # fragments add nothing to that size, so their number needs a limit of its own.
        if len(self.frames) < _MAX_FRAGMENTS:
            super().handle_cont(event)
        else:
            self.transport.abort()
