"""A process's one pub/sub connection."""

import asyncio
from collections.abc import Callable

from redis.asyncio.connection import AbstractConnection

from duplexfleet.plane.server import FAILURES, TIMEOUT_S, RedisServer
from duplexfleet.tasks import first_of

_RECONNECT_PAUSE_S = 0.1


class Subscriber:
    """Listens to one channel for ever. Messages sent while it reconnects are lost, so it calls
    `on_subscribed` each time that it is back."""

    def __init__(
        self,
        server: RedisServer,
        channel: str,
        on_message: Callable[[bytes], None],
        on_subscribed: Callable[[], None],
        on_failure: Callable[[], None],
    ) -> None:
        self._server = server
        self._channel = channel
        self._on_message = on_message
        self._on_subscribed = on_subscribed
        self._on_failure = on_failure
        self._heard = False

    async def run(self) -> None:
        while True:
            connection = self._server.connection()
            try:
                async with asyncio.timeout(TIMEOUT_S):
                    await connection.connect()
                    await connection.send_command("SUBSCRIBE", self._channel)
                    await connection.read_response()
                self._on_subscribed()
                await first_of(self._listen(connection), self._until_silent(connection))
            except FAILURES:
                self._on_failure()
                await asyncio.sleep(_RECONNECT_PAUSE_S)
            finally:
                await connection.disconnect(nowait=True)

    async def _listen(self, connection: AbstractConnection) -> None:
        while True:
            reply = await connection.read_response()
            self._heard = True
            if reply[0] == b"message":
                self._on_message(reply[2])

    async def _until_silent(self, connection: AbstractConnection) -> None:
        """A connection that the network has dropped looks just like a quiet one, until asked."""
        self._heard = True
        while self._heard and connection.is_connected:
            self._heard = False
            await connection.send_command("PING", check_health=False)
            await asyncio.sleep(TIMEOUT_S)
