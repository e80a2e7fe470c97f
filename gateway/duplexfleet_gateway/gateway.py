"""A session's life at the gateway: authorise, admit, relay, leave, close."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from typing import NoReturn

from starlette.websockets import WebSocket

from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Error, Input, Open, Output
from duplexfleet.limits import MIB
from duplexfleet.plane.admission import admit
from duplexfleet.plane.channel import Side
from duplexfleet.plane.link import Link
from duplexfleet.tasks import first_of, wait_up_to
from duplexfleet_gateway.auth import is_authorized
from duplexfleet_gateway.connection import ClientGoneError, Connection
from duplexfleet_gateway.dialects.base import Admission, Dialect
from duplexfleet_gateway.relay import LAST_WORDS_S, SHUTTING_DOWN, Relay
from duplexfleet_gateway.settings import GatewaySettings

log = logging.getLogger(__name__)

# Output that a client is slow to read waits in Redis, so the buffer here can be small.
GATEWAY_SIDE = Side("gateway", "output", Output, window_bytes=16 * MIB, buffer_bytes=1 * MIB)


class Gateway:
    def __init__(self, settings: GatewaySettings) -> None:
        self.settings = settings
        self.link: Link[Input, Output] = Link(settings, GATEWAY_SIDE)
        self.is_draining = False
        self.connections = 0
        self._no_connections = asyncio.Event()
        self._no_connections.set()
        self._stop = asyncio.Event()

    async def serve(self, socket: WebSocket, dialect: Dialect) -> None:
        connection = Connection(socket)
        if not is_authorized(connection, self.settings):
            await socket.close(4401, "unauthorized")  # Before accepting, this is an HTTP 403.
            return
        await socket.accept(
            dialect.subprotocol if dialect.subprotocol in connection.subprotocols else None
        )
        with self._counted(), contextlib.suppress(ClientGoneError):
            await self._serve(connection, dialect)

    async def _serve(self, connection: Connection, dialect: Dialect) -> None:
        relay = Relay(connection, dialect, self.settings, self._stop)
        try:
            admission = await first_of(dialect.negotiate(connection, self._admit), self._give_up())
        except FleetError as refusal:
            await relay.close(Error.of(refusal), admitted=False)
            return
        async with self.link.attach(admission.lease) as channel:
            channel.post(admission.opening)
            error = await relay.run(channel)
        if error is not None:
            log.info("session %s ended: %s", admission.opening.session_id, error.code)
        await relay.close(error, admitted=True)

    async def _admit(self, model: str, opening: Open) -> Admission:
        if self.is_draining:
            raise FleetError(SHUTTING_DOWN.code, SHUTTING_DOWN.message)
        limit = self.settings.max_sessions or 0
        return Admission(await admit(self.link, opening.session_id, model, limit), opening)

    async def _give_up(self) -> NoReturn:
        """On a client that takes too long to say what it wants."""
        if await wait_up_to(self._stop, self.settings.idle_timeout_s):
            raise FleetError(SHUTTING_DOWN.code, SHUTTING_DOWN.message)
        raise FleetError(Code.IDLE_TIMEOUT, "idle timeout")

    async def drain(self) -> None:
        """Refuse new sessions, and serve the open ones until they end or the deadline passes."""
        self.is_draining = True
        await wait_up_to(self._no_connections, self.settings.drain_timeout_s)

    async def end_sessions(self) -> None:
        self.is_draining = True
        self._stop.set()
        await wait_up_to(self._no_connections, LAST_WORDS_S)

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        self.connections += 1
        self._no_connections.clear()
        try:
            yield
        finally:
            self.connections -= 1
            if not self.connections:
                self._no_connections.set()
