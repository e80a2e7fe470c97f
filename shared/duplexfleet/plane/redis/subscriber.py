"""A process's pub/sub connection to one shard."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

import hiredis

from duplexfleet.plane.redis.cluster import Address
from duplexfleet.plane.redis.protocol import ReplyProtocol
from duplexfleet.plane.redis.server import FAILURES, TIMEOUT_S, RedisServer
from duplexfleet.process.tasks import first_of

_RECONNECT_PAUSE_S = 0.1
_PING = hiredis.pack_command(("PING",))


class Subscriber:
    """Owns a connection that is subscribed to some pub/sub channels, and reconnects it for ever.

    `on_messages` has the function for each channel's messages. On a cluster the channels are
    sharded ones, which only the primary of their `tag` serves.

    It raises only what a callback raises. It calls `on_failure` when the connection fails.
    Messages that are published before it is back are lost, so it calls `on_subscribed` after every
    subscription.
    """

    def __init__(
        self,
        server: RedisServer,
        tag: str,
        on_messages: Mapping[str, Callable[[bytes], None]],
        on_subscribed: Callable[[], None],
        on_failure: Callable[[], None],
    ) -> None:
        self._server = server
        self._tag = tag
        self._on_messages = {channel.encode(): take for channel, take in on_messages.items()}
        self._on_subscribed = on_subscribed
        self._on_failure = on_failure
        self._heard = False
        self._callback_error: Exception | None = None
        self._failed = asyncio.Event()

    async def run(self) -> None:
        cluster = self._server.cluster
        while True:
            address = cluster.owner(self._tag) if cluster else None
            if cluster and address:
                moved = cluster.wait_for_move(self._tag, address)
            else:
                moved = self._server.wait_for_switch(self._server.switches)
            self._failed.clear()
            await first_of(self._listen(address), moved, self._failed.wait())
            if self._callback_error:
                raise self._callback_error
            if self._failed.is_set():
                if cluster and address:
                    cluster.on_failure(address)
                self._on_failure()
                await asyncio.sleep(_RECONNECT_PAUSE_S)

    async def _listen(self, address: Address | None) -> None:
        try:
            async with asyncio.timeout(TIMEOUT_S):
                protocol = await self._server.open(address, self._on_reply, self._on_lost)
        except FAILURES:
            self._failed.set()
            return
        try:
            await self._subscribe(protocol, "SSUBSCRIBE" if address else "SUBSCRIBE")
        finally:
            protocol.close()

    async def _subscribe(self, protocol: ReplyProtocol, verb: str) -> None:
        """Return if a ping gets no answer. Without pings, a dropped connection would look idle."""
        command = hiredis.pack_command((verb, *self._on_messages))  # type: ignore[arg-type]
        self._heard = True
        while self._heard:
            self._heard = False
            protocol.send(command)
            await asyncio.sleep(TIMEOUT_S)
            command = _PING

    def _on_reply(self, reply: Any) -> None:
        try:
            self._handle(reply)
        except Exception as error:  # The event loop would only close the socket, as in an outage.
            self._callback_error = error
            self._failed.set()

    def _handle(self, reply: Any) -> None:
        self._heard = True
        if isinstance(reply, Exception):
            self._failed.set()
        elif reply[0] in (b"message", b"smessage"):
            self._on_messages[reply[1]](reply[2])
        elif reply[0] in (b"subscribe", b"ssubscribe") and reply[2] == len(self._on_messages):
            self._on_subscribed()
        elif reply[0] == b"sunsubscribe":  # A node says this when the channel's slot has left it.
            self._failed.set()

    def _on_lost(self, _: Exception) -> None:
        self._failed.set()
