"""A session's life at the gateway: authorise, admit or resume, relay, leave, close."""

import asyncio
import contextlib
import functools
import logging
import re
from collections.abc import Coroutine, Iterable, Iterator, Mapping
from time import monotonic
from typing import Any, NoReturn

from starlette.websockets import WebSocket

from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Error, Input, Open, Output
from duplexfleet.limits import MIB
from duplexfleet.plane.admission import ResumeToken, admit, readmit
from duplexfleet.plane.handover import Handover
from duplexfleet.plane.leases import ChannelEndedError, Side
from duplexfleet.plane.link import Link
from duplexfleet.plane.pipe import RedisUnavailableError
from duplexfleet.tasks import first_of, wait_up_to
from duplexfleet_gateway.auth import is_authorized
from duplexfleet_gateway.connection import ClientGoneError, Connection
from duplexfleet_gateway.dialects.base import Admission, Dialect, Resumption
from duplexfleet_gateway.dialects.fields import as_json
from duplexfleet_gateway.recovery import recover
from duplexfleet_gateway.relay import LAST_WORDS_S, REPLACED, SHUTTING_DOWN, GatewayChannel, Relay
from duplexfleet_gateway.settings import GatewaySettings

log = logging.getLogger(__name__)

# Output that a client is slow to read waits in Redis, so the buffer here can be small.
GATEWAY_SIDE = Side("gateway", "output", Output, window_bytes=16 * MIB, buffer_bytes=1 * MIB)

_MOVE_CLOSE = 1012, "resume"
_REPLACED_CLOSE = 4409, Code.SESSION_REPLACED
# A client that was told to move may come back here, if there is no other gateway or the load
# balancer has not noticed yet. It is waited for this long, and then left alone for as long.
_MOVE_S = 5.0


class Gateway:
    def __init__(self, settings: GatewaySettings) -> None:
        self.settings = settings
        self.link: Link[Input, Output] = Link(settings, GATEWAY_SIDE)
        self.connections = 0
        self._no_connections = asyncio.Event()
        self._no_connections.set()
        self._draining = asyncio.Event()
        self._stop = asyncio.Event()

    @property
    def is_draining(self) -> bool:
        return self._draining.is_set()

    async def serve(self, socket: WebSocket, dialect: Dialect) -> None:
        connection = Connection(socket)
        if not is_authorized(connection, self.settings):
            await socket.close(4401, "unauthorized")  # Before accepting, this is an HTTP 403.
            return
        await socket.accept(
            dialect.subprotocol if dialect.subprotocol in connection.subprotocols else None
        )
        relay = Relay(connection, dialect, self.settings, self._stop)
        with self._counted(), contextlib.suppress(ClientGoneError):
            try:
                await self._serve(connection, dialect, relay)
            except FleetError as refusal:
                await relay.close(Error.of(refusal), admitted=False)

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
        route = type(dialect).__name__  # So it is part of the stored format.
        token = ResumeToken(route) if dialect.is_resumable(connection.query) else None
        wish: Admission | Resumption | None = _resumption_in(connection.query)
        if wish is None:
            negotiation = dialect.negotiate(connection, functools.partial(self._admit, token))
            wish = await first_of(negotiation, self._give_up())
            assert wish is not None
        if isinstance(wish, Admission):
            lease = wish.lease
        else:
            lease = await readmit(self.link, ResumeToken(route, wish.token), wish.attempt)
        async with self.link.attach(lease) as channel:
            handover = Handover(self.link, channel)
            if isinstance(wish, Admission):
                relay.open(channel, wish.opening, token.text if token else None)
            else:
                channel.leaves_for_good = False  # A resume that fails leaves the session held.
                await relay.resume(channel, await _inherit(handover), wish)
            recovery = recover(channel, handover, self.settings.recovery_timeout_s)
            work: list[Coroutine[Any, Any, Error | None]] = [relay.run(channel), recovery]
            error: Error | None
            if relay.is_resumable:
                error = await self._hold_unless_over(connection, relay, channel, work)
            else:
                error = await first_of(*work)
        if error is not None:
            log.info("session %s ended: %s", lease.session, error.code)
        await relay.close(error, admitted=True)

    async def _hold_unless_over(
        self,
        connection: Connection,
        relay: Relay,
        channel: GatewayChannel,
        work: Iterable[Coroutine[Any, Any, Error | None]],
    ) -> Error:
        """Run a resumable session. Return the error with which this gateway ends it for good; in
        any other case, see the client off and raise `ClientGoneError`."""
        channel.leaves_for_good = False
        try:
            error = await first_of(*work, self._time_to_move())
        except ClientGoneError:
            channel.leaves_for_good = await connection.has_parted()
            await self._store(channel)
            raise
        if error is None or relay.exchange.outcome is not None:
            await self._store(channel)  # The worker has ended it, but the end may not arrive.
            await relay.close(error, admitted=True)
            channel.leaves_for_good = await connection.has_parted()
        elif error is REPLACED:
            await _briefly(connection.send(as_json({"type": "session.replaced"})))
            await _briefly(connection.close(*_REPLACED_CLOSE))
        elif error.code in (Code.SHUTTING_DOWN, Code.SLOW_CLIENT):
            await self._store(channel)
            await _briefly(connection.close(*_MOVE_CLOSE))
            if self.is_draining:
                await first_of(wait_up_to(channel.ended, _MOVE_S), self._stop.wait())
        else:
            channel.leaves_for_good = True
            return error
        raise ClientGoneError

    async def _store(self, channel: GatewayChannel) -> None:
        """Leave Redis with all that the next gateway needs."""
        if not channel.leaves_for_good:
            channel.save()
            await first_of(channel.flush(), self._last_moment())

    async def _last_moment(self) -> None:
        await self._stop.wait()
        await asyncio.sleep(LAST_WORDS_S / 2)

    async def _time_to_move(self) -> Error:
        stays_until = monotonic() + _MOVE_S * self.is_draining
        await self._draining.wait()
        await asyncio.sleep(stays_until - monotonic())
        return SHUTTING_DOWN

    async def _admit(self, token: ResumeToken | None, model: str, opening: Open) -> Admission:
        if self.is_draining:
            raise FleetError(SHUTTING_DOWN.code, SHUTTING_DOWN.message)
        limit, hold_s = self.settings.max_sessions or 0, self.settings.resume_hold_s
        lease = await admit(self.link, opening.session_id, model, limit, token, hold_s)
        return Admission(lease, opening)

    async def _give_up(self) -> NoReturn:
        """On a client that takes too long to say what it wants."""
        if await wait_up_to(self._stop, self.settings.idle_timeout_s):
            raise FleetError(SHUTTING_DOWN.code, SHUTTING_DOWN.message)
        raise FleetError(Code.IDLE_TIMEOUT, "idle timeout")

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


async def _briefly(sending: Coroutine[Any, Any, None]) -> None:
    await first_of(sending, asyncio.sleep(LAST_WORDS_S / 2))


async def _inherit(handover: Handover) -> dict[str, bytes]:
    try:
        parts = await handover.load()
        await handover.take_up()
    except ChannelEndedError:  # Redis has forgotten it, or another connection was quicker.
        raise RedisUnavailableError from None
    return parts


def _resumption_in(query: Mapping[str, str]) -> Resumption | None:
    if "resume_token" not in query:
        return None
    numbers = {"last_seq": query.get("last_seq", "")}
    numbers["resume_attempt"] = query.get("resume_attempt", "0")
    for name, text in numbers.items():
        if not re.fullmatch("[0-9]{1,15}", text):
            raise FleetError(Code.INVALID_SESSION_RESUME, f"{name} must be a whole number", name)
    return Resumption(query["resume_token"], *map(int, numbers.values()))
