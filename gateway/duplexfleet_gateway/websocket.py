"""uvicorn's WebSocket protocol, with bounds on the frames that never reach the application."""

import logging

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame

_MAX_FRAGMENTS = 65_536


def _is_worth_logging(record: logging.LogRecord) -> bool:
    # The client has been told with close code 1007; it is no fault of the server's.
    return not (record.exc_info and isinstance(record.exc_info[1], UnicodeDecodeError))


logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)


class BoundedWebSocket(WebSocketsSansIOProtocol):
    def connection_lost(self, exc: Exception | None) -> None:
        # uvicorn would report 1005, which is also what a browser's plain `close()` gives.
        self.queue.put_nowait({"type": "websocket.disconnect", "code": 1006})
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
