"""Reading Redis's replies straight from the socket, with hiredis and no task in between.

redis-py still makes each connection, and so sees to TLS, credentials and Sentinel. Its way of
reading wakes a task and passes several layers for each reply, which is too costly for every frame.
"""

import asyncio
from collections.abc import Callable
from typing import Any

import hiredis
from redis.asyncio.connection import AbstractConnection, DefaultParser
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import RedisError

# How a cluster's node refuses a command for a hash slot that it does not serve just now.
_SLOT_REFUSALS = "MOVED ", "ASK ", "TRYAGAIN ", "CLUSTERDOWN "


class SlotUnavailableError(RedisError):
    """The command has not run, because its hash slot is elsewhere, is moving or has no primary."""


def parse_info(reply: bytes) -> dict[str, str]:
    """The fields of a reply to INFO or CLUSTER INFO."""
    return dict(line.split(":", 1) for line in reply.decode().splitlines() if ":" in line)


def _error_of(text: str) -> Exception:
    if text.startswith(_SLOT_REFUSALS):
        return SlotUnavailableError(text)
    error: Exception = DefaultParser.parse_error(text)  # type: ignore[no-untyped-call]
    return error


class ReplyProtocol(asyncio.Protocol):
    """Takes the socket of a `connection` that is connected and idle, and owns it until `close`.

    `on_reply` is given each reply, and an error reply as an exception. `on_lost` is called once if
    the connection ends in any other way than by `close`. Neither may raise.
    """

    def __init__(
        self,
        connection: AbstractConnection,
        on_reply: Callable[[Any], None],
        on_lost: Callable[[Exception], None],
    ) -> None:
        self._on_reply, self._on_lost = on_reply, on_lost
        self._reader = hiredis.Reader(replyError=_error_of)
        self._is_closed = False
        # redis-py has no public way to its socket. The stream is kept, because it would close the
        # socket if it were collected.
        self._stream, connection._writer = connection._writer, None
        assert self._stream is not None
        self._transport = self._stream.transport
        if self._transport.is_closing():
            raise RedisConnectionError("Connection closed by server.")
        self._transport.set_protocol(self)

    def send(self, commands: bytes) -> None:
        # A socket can be closing a moment before `connection_lost` says so.
        if not self._transport.is_closing():
            self._transport.write(commands)

    def close(self) -> None:
        self._is_closed = True
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        try:
            while not self._is_closed and (reply := self._reader.gets()) is not False:
                self._on_reply(reply)
        except hiredis.ProtocolError as error:
            self.connection_lost(error)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._is_closed:
            self.close()
            self._on_lost(RedisConnectionError(str(exc or "Connection closed by server.")))
