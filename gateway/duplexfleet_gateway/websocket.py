"""uvicorn's WebSocket protocol, with bounds on the frames that never reach the application, and
word of how the client parted, which ASGI does not give."""

import asyncio
import logging

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame
from websockets.http11 import Request

from duplexfleet_gateway.connection import PARTING

_MAX_FRAGMENTS = 65_536


def _is_worth_logging(record: logging.LogRecord) -> bool:
    # The client has been told with close code 1007; it is no fault of the server's.
    return not (record.exc_info and isinstance(record.exc_info[1], UnicodeDecodeError))


logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)


class BoundedWebSocket(WebSocketsSansIOProtocol):
    _parting: asyncio.Future[int | None] | None = None

    def handle_connect(self, event: Request) -> None:
        super().handle_connect(event)
        if hasattr(self, "scope"):  # It has none if the handshake was refused.
            self._parting = self.loop.create_future()
            self.scope["extensions"][PARTING] = {"code": self._parting}

    def connection_lost(self, exc: Exception | None) -> None:
        if self._parting is not None and not self._parting.done():
            self._parting.set_result(self.conn.close_rcvd.code if self.conn.close_rcvd else None)
        super().connection_lost(exc)

    def handle_ping(self) -> None:
        if self.writable.is_set():
            super().handle_ping()
        else:
            self.conn.data_to_send()  # A client that is not reading has no use for the pong.

    def handle_cont(self, event: Frame) -> None:
        if len(self.frames) < _MAX_FRAGMENTS:  # Empty ones do not count towards the size limit.
            super().handle_cont(event)
        else:
            self.transport.abort()
