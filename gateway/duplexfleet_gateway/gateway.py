"""A session's life at the gateway: authorise, admit or resume, relay, leave, close."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Coroutine, Iterator
from time import monotonic
from typing import Any, NoReturn

from starlette.websockets import WebSocket

from duplexfleet import logs
from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Error, Input, Output
from duplexfleet.plane.admission import ResumeToken, readmit
from duplexfleet.plane.handover import Handover
from duplexfleet.plane.leases import GATEWAY_SIDE
from duplexfleet.plane.link import Link
from duplexfleet.plane.pipe import RedisUnavailableError
from duplexfleet.plane.recovery import recover
from duplexfleet.tasks import first_of, wait_up_to
from duplexfleet_gateway.auth import Gate
from duplexfleet_gateway.connection import ClientGoneError, Connection
from duplexfleet_gateway.dialects.base import Admission, Dialect, Resumption
from duplexfleet_gateway.metrics import GatewayMetrics
from duplexfleet_gateway.reception import Reception
from duplexfleet_gateway.relay import LAST_WORDS_S, SHUTTING_DOWN, GatewayChannel, Relay
from duplexfleet_gateway.resumes import ResumableCall, inherit, resumption_in
from duplexfleet_gateway.settings import GatewaySettings

log = logging.getLogger(__name__)

_SUBPROTOCOL = "realtime"  # A browser that offers its key as a subprotocol needs one selected.


class Gateway:
    def __init__(self, settings: GatewaySettings) -> None:
        self.settings = settings
        self.link: Link[Input, Output] = Link(settings, GATEWAY_SIDE)
        self.gate = Gate(settings, self.link.control)
        self.metrics = GatewayMetrics()
        self.connections = 0
        self._no_connections = asyncio.Event()
        self._no_connections.set()
        self._draining = asyncio.Event()
        self._stop = asyncio.Event()

    @property
    def is_draining(self) -> bool:
        return self._draining.is_set()

    async def serve(self, socket: WebSocket, dialect: Dialect) -> None:
        connection, refusal = Connection(socket), None
        try:
            if (caller := await self.gate.caller_of(socket)) is None:
                self.metrics.refused(Code.UNAUTHORIZED)
                await socket.close(4401, "unauthorized")  # Before accepting, this is an HTTP 403.
                return
            connection.caller = caller
        except RedisUnavailableError as error:  # Unlike a 403, this tells it to try again.
            refusal = error
        await socket.accept(_SUBPROTOCOL if _SUBPROTOCOL in connection.subprotocols else None)
        relay = Relay(connection, dialect, self.settings, self._stop)
        with self._counted(), contextlib.suppress(ClientGoneError):
            try:
                if refusal is not None:
                    raise refusal
                await self._serve(connection, dialect, relay)
            except FleetError as error:
                log.info("refused a caller on %s: %s", connection.route, error.code)
                self.metrics.refused(error.code)
                await relay.close(Error.of(error), admitted=False)

    async def drain(self) -> None:
        """Refuse new sessions, and tell those that can resume to do so elsewhere. Serve the rest
        until they end or the deadline passes."""
        self._draining.set()
        await wait_up_to(self._no_connections, self.settings.drain_timeout_s)

    async def end_sessions(self) -> None:
        self._draining.set()
        self._stop.set()
        await wait_up_to(self._no_connections, LAST_WORDS_S)

    async def _serve(self, connection: Connection, dialect: Dialect, relay: Relay) -> None:
        scope = dialect.name, connection.caller.tenant
        token = ResumeToken(*scope) if dialect.is_resumable(connection.query) else None
        wish = resumption_in(connection.query) or await self._negotiate(connection, dialect, token)
        if isinstance(wish, Admission):
            lease = wish.lease
        else:
            lease = await readmit(self.link, ResumeToken(*scope, wish.token), wish.attempt)
        assert lease.record is not None
        metrics, kind = self.metrics, lease.record.kind
        relay.on_first_output = functools.partial(metrics.answered, kind)
        with (
            logs.about(lease.session, lease.record.tenant),
            metrics.sessions.labels(connection.route).track_inprogress(),
        ):
            async with self.link.attach(lease) as channel:
                if isinstance(wish, Admission):
                    log.info("session %s opened on %s", lease.session, lease.record.model)
                    metrics.opened.labels(kind).inc()
                    relay.open(channel, wish.opening, token.text if token else None)
                else:
                    channel.leaves_for_good = False  # A resume that fails leaves the session held.
                    await relay.resume(channel, await inherit(Handover(self.link, channel)), wish)
                    log.info("session %s resumed", lease.session)
                    metrics.resumes.inc()
                error = await self._run(connection, relay, channel, kind)
        await relay.close(error, admitted=True)

    async def _negotiate(
        self, connection: Connection, dialect: Dialect, token: ResumeToken | None
    ) -> Admission | Resumption:
        reception = Reception(self.link, self.settings, self._draining, connection, dialect, token)
        wish: Admission | Resumption = await first_of(
            dialect.negotiate(connection, reception.admit), self._give_up(reception)
        )
        if reception.waiting_since is not None:
            self.metrics.wait_s.observe(monotonic() - reception.waiting_since)
        return wish

    async def _run(
        self, connection: Connection, relay: Relay, channel: GatewayChannel, kind: str
    ) -> Error | None:
        handover, timeout_s = Handover(self.link, channel), self.settings.recovery_timeout_s
        work: list[Coroutine[Any, Any, Error | None]] = [
            relay.run(channel),
            recover(channel, handover, timeout_s, self.metrics.failovers.labels(kind).inc),
            channel.dismissal(),
        ]
        error: Error | None = None
        try:
            if relay.is_resumable:
                call = ResumableCall(connection, relay, channel, self._draining, self._stop)
                error = await call.run(work)
            else:
                error = await first_of(*work)
        finally:
            if relay.exchange.outcome is not None:
                error = relay.exchange.outcome.error
            if error is not None:
                channel.outcome = error
                log.info("session %s ended: %s", channel.lease.session, error.code)
                self.metrics.ended_with(error.code)
        return error

    async def _give_up(self, reception: Reception) -> NoReturn:
        """On a client that takes too long to say what it wants."""
        while not await wait_up_to(self._stop, self.settings.idle_timeout_s):
            if reception.waiting_since is None:
                raise FleetError(Code.IDLE_TIMEOUT, "idle timeout")
        raise FleetError(SHUTTING_DOWN.code, SHUTTING_DOWN.message)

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
