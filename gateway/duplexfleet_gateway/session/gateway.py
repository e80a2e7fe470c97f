"""What all of a gateway's sessions share, and how they are drained."""

import contextlib
import logging
from collections.abc import Iterator

from duplexfleet.errors import FleetError
from duplexfleet.events import Error
from duplexfleet.plane.fleet import Caller, SeparateFleet
from duplexfleet.plane.session import GatewayLink
from duplexfleet.process.pacing import Pacer
from duplexfleet.process.tasks import Spawner, wait_up_to
from duplexfleet.tracing.tracer import NO_TRACING, Tracer
from duplexfleet_gateway.auth import Authenticator
from duplexfleet_gateway.dialects.base import Dialect
from duplexfleet_gateway.metrics import GatewayMetrics
from duplexfleet_gateway.session.connection import ClientConnection
from duplexfleet_gateway.session.drain import STOP_GRACE_S, ConnectionSet, DrainSignals
from duplexfleet_gateway.session.handler import SessionHandler, WhileAdmitted
from duplexfleet_gateway.session.newcomers import Newcomer, Newcomers, too_many_newcomers
from duplexfleet_gateway.session.sideband import session_id_of
from duplexfleet_gateway.session.sideband_relay import SidebandRelay
from duplexfleet_gateway.settings import GatewaySettings
from duplexfleet_gateway.transports.base import ClientGoneError, Handshake, Transport

log = logging.getLogger(__name__)


class Gateway:
    """Serves the connections that the routes accept, on any transport and in any dialect.

    It owns the process's link to Redis, its authenticator, its metrics, and the bounds on
    newcomers. A refusal or a failure is told to the client concerned and is never raised.
    """

    def __init__(self, settings: GatewaySettings, tracer: Tracer = NO_TRACING) -> None:
        self.settings = settings
        self.tracer = tracer
        self.link = GatewayLink(settings)
        self.fleet = self.link.fleet
        self.operator_fleet = SeparateFleet(self.fleet)
        self.authenticator = Authenticator(settings, self.fleet.credentials)
        self.pacer = Pacer()
        self.newcomers = Newcomers(settings.max_unadmitted, settings.max_frame_bytes)
        self.metrics = GatewayMetrics()
        self.metrics.unadmitted.set_function(lambda: self.newcomers.count)
        # The connections that have a session or are about to get one. A drain waits only for these.
        self.sessions = ConnectionSet()
        self._connections = ConnectionSet()
        self._sideband_count = 0
        self.signals = DrainSignals()
        self.tasks = Spawner()  # For the connections that outlive the request that opened them.

    @property
    def is_draining(self) -> bool:
        return self.signals.draining.is_set()

    async def serve(
        self,
        transport: Transport,
        handshake: Handshake,
        dialect: Dialect,
        newcomer: Newcomer,
        caller: Caller,
        while_admitted: WhileAdmitted = contextlib.nullcontext,
    ) -> FleetError | None:
        """Serve an accepted connection until its session has ended. Return its refusal, if any."""
        newcomer.on_identified(caller.key.id if caller.key else "")
        with self._connection(transport, dialect) as connection:
            session = SessionHandler(
                self.link,
                self.settings,
                self.metrics,
                self.tracer,
                self.signals,
                self.sessions,
                connection,
                newcomer,
                handshake,
                caller,
            )
            try:
                await session.run(while_admitted)
            except FleetError as refusal:
                await self._refuse(connection, newcomer, handshake, refusal)
                return refusal
        return None

    async def serve_sideband(
        self,
        transport: Transport,
        handshake: Handshake,
        dialect: Dialect,
        newcomer: Newcomer,
        caller: Caller,
    ) -> None:
        """Join a connection to the call that its `call_id` names. A drain does not wait for it."""
        session_id = session_id_of(handshake.query["call_id"])
        with self._connection(transport, dialect) as connection:
            self._sideband_count += 1
            try:
                if self._sideband_count > self.settings.max_unadmitted:
                    raise too_many_newcomers()
                async with self.link.calls.attach(session_id, caller) as channel:
                    newcomer.on_admitted()
                    stopping = self.signals.stopping
                    await SidebandRelay(connection, channel, self.settings, stopping).run()
            except FleetError as refusal:
                await self._refuse(connection, newcomer, handshake, refusal)
            finally:
                self._sideband_count -= 1

    async def refuse(
        self,
        transport: Transport,
        handshake: Handshake,
        dialect: Dialect,
        newcomer: Newcomer,
        error: FleetError,
    ) -> None:
        """Tell a client, in its dialect, why it gets no session, and close its connection."""
        with self._connection(transport, dialect) as connection:
            await self._refuse(connection, newcomer, handshake, error)

    async def drain(self) -> None:
        """Begin to drain, and return when no session is left or `--drain-timeout` has passed."""
        self.signals.draining.set()
        await wait_up_to(self.sessions.is_empty, self.settings.drain_timeout_s)

    async def close_connections(self) -> None:
        self.signals.draining.set()
        self.signals.stopping.set()
        await wait_up_to(self._connections.is_empty, STOP_GRACE_S)

    async def _refuse(
        self,
        connection: ClientConnection,
        newcomer: Newcomer,
        handshake: Handshake,
        error: FleetError,
    ) -> None:
        newcomer.on_refused()
        self.sessions.discard(connection)
        log.info("refused a caller on %s: %s", handshake.route, error.code)
        self.metrics.refused(error.code)
        await connection.close(Error.of(error), admitted=False)

    @contextlib.contextmanager
    def _connection(self, transport: Transport, dialect: Dialect) -> Iterator[ClientConnection]:
        """Count the connection while the block runs. A client that leaves just ends the block."""
        connection = ClientConnection(transport, dialect, self.settings, self.signals.stopping)
        self._connections.add(connection)
        try:
            with contextlib.suppress(ClientGoneError):
                yield connection
        finally:
            self._connections.discard(connection)
            self.sessions.discard(connection)
