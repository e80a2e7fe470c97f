"""The steps of one client's session: negotiate, be admitted or resume, relay, leave, close."""

import functools
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from time import monotonic, time_ns
from typing import NoReturn

from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Error, Open
from duplexfleet.plane.fleet import Caller
from duplexfleet.plane.session import FleetSession, GatewayLink, ResumeToken
from duplexfleet.process import logs
from duplexfleet.process.tasks import first_of, wait_up_to
from duplexfleet.tracing.gateway_side import Arrival, trace_connection
from duplexfleet.tracing.tracer import Tracer
from duplexfleet_gateway.dialects.base import YES, ResumeRequest
from duplexfleet_gateway.metrics import GatewayMetrics
from duplexfleet_gateway.session.admission import AdmissionWaiter
from duplexfleet_gateway.session.connection import ClientConnection
from duplexfleet_gateway.session.drain import SHUTTING_DOWN, ConnectionSet, DrainSignals
from duplexfleet_gateway.session.negotiation import Admission, negotiate
from duplexfleet_gateway.session.newcomers import Newcomer
from duplexfleet_gateway.session.relay import Relay
from duplexfleet_gateway.session.resuming import (
    NotResumable,
    Resumable,
    ResumePolicy,
    resume_request_in,
)
from duplexfleet_gateway.session.state import STATE_PART, check_resumable
from duplexfleet_gateway.settings import GatewaySettings
from duplexfleet_gateway.transports.base import Handshake

log = logging.getLogger(__name__)

# A route's own work for a session. It is entered before the worker or the client hears anything,
# and left when the session has ended. A `FleetError` on entering refuses the client.
WhileAdmitted = Callable[[FleetSession], AbstractAsyncContextManager[object]]


class SessionHandler:
    """Joins one `ClientConnection` to one `FleetSession`, for as long as both last.

    `run` raises `FleetError` if the client gets no session, and `ClientGoneError` if there is no
    connection left to close. Any other ending is told to the client before `run` returns.
    """

    def __init__(
        self,
        link: GatewayLink,
        settings: GatewaySettings,
        metrics: GatewayMetrics,
        tracer: Tracer,
        signals: DrainSignals,
        sessions: ConnectionSet,
        connection: ClientConnection,
        newcomer: Newcomer,
        handshake: Handshake,
        caller: Caller,
    ) -> None:
        self._link = link
        self._settings = settings
        self._metrics = metrics
        self._tracer = tracer
        self._signals = signals
        self._sessions = sessions
        self._connection = connection
        self._newcomer = newcomer
        self._handshake = handshake
        self._caller = caller
        self._asked_at_ns = 0  # For a slot, or to resume. A client may connect long before that.

    async def run(self, while_admitted: WhileAdmitted) -> None:
        dialect, tenant = self._connection.dialect, self._caller.tenant
        new_token = None
        if given_token := self._handshake.new_resume_token:
            new_token = ResumeToken(dialect.name, tenant, given_token)
        elif dialect.is_resumable(self._handshake.query):
            new_token = self._link.new_resume_token(dialect.name, tenant)
        outcome = await self._negotiate(new_token)
        self._sessions.add(self._connection)
        if isinstance(outcome, Admission):
            lease = outcome.lease
        else:
            self._asked_at_ns = time_ns()
            self._newcomer.on_checking()
            token = ResumeToken(dialect.name, tenant, outcome.token)
            # A request that is going to be refused must not take the session from a good socket.
            if stored := await self._link.peek_checkpoint(token, STATE_PART):
                check_resumable(stored.part, stored.part_names, outcome.last_seq)
            lease = await self._link.readmit(token, outcome.attempt)
        self._newcomer.on_admitted()
        assert lease.record is not None
        route, traceparent = self._handshake.route, self._handshake.headers.get("traceparent", "")
        arrival = Arrival(route, self._asked_at_ns, traceparent, not isinstance(outcome, Admission))
        with (
            logs.about(lease.session_id, lease.record.tenant),
            self._metrics.sessions.labels(route).track_inprogress(),
        ):
            async with self._link.attach(lease) as session, while_admitted(session):
                with trace_connection(self._tracer, session, arrival):
                    if isinstance(outcome, Admission):
                        policy = self._open(session, outcome.opening, new_token)
                    else:
                        policy = await self._resume(session, outcome)
                    error = await self._relay(session, policy)
        # We leave the session before we close the connection, so that a client which sees the close
        # no longer counts towards any limit, and can use its session_id again. If `Resumable.run`
        # has closed the connection itself, it has raised, and this line is skipped.
        await self._connection.close(error, admitted=True)

    async def _negotiate(self, new_token: ResumeToken | None) -> Admission | ResumeRequest:
        connection, handshake, caller = self._connection, self._handshake, self._caller
        step = resume_request_in(handshake.query) or connection.dialect.start(
            handshake, caller.session_json
        )
        waiter = AdmissionWaiter(
            self._link,
            self._settings,
            self._signals.draining,
            connection,
            self._newcomer,
            caller,
            new_token,
        )

        async def admit(model: str, opening: Open) -> Admission:
            self._asked_at_ns = time_ns()
            self._sessions.add(connection)  # A drain that begins now waits for the outcome.
            try:
                return await waiter.admit(model, opening)
            except FleetError:
                self._sessions.discard(connection)
                raise

        outcome: Admission | ResumeRequest = await first_of(
            negotiate(
                connection.dialect,
                step,
                connection.transport,
                connection.reader,
                admit,
                self._settings.max_message_bytes,
                self._newcomer.on_opening,
            ),
            self._refuse_if_idle(),
            self._newcomer.refuse_if_evicted(),
        )
        if waiter.waiting_since is not None:
            self._metrics.wait_s.observe(monotonic() - waiter.waiting_since)
        return outcome

    async def _refuse_if_idle(self) -> NoReturn:
        """Refuse a client that takes too long to say what it wants. One in line is not idle."""
        while not await wait_up_to(self._signals.stopping, self._settings.idle_timeout_s):
            if not self._newcomer.is_in_line:
                raise FleetError(Code.IDLE_TIMEOUT, "idle timeout")
        raise FleetError(SHUTTING_DOWN.code, SHUTTING_DOWN.message)

    def _open(
        self, session: FleetSession, opening: Open, token: ResumeToken | None
    ) -> ResumePolicy:
        log.info("session %s opened on %s", session.id, session.record.model)
        self._metrics.opened.labels(session.record.kind).inc()
        self._connection.on_admitted()
        self._connection.state.reports_moves = self._handshake.query.get("moves", "").lower() in YES
        policy: ResumePolicy = NotResumable()
        if token is not None:
            policy = resumable = Resumable(self._connection, session, self._signals)
            resumable.offer(token.text, self._settings.resume_hold_s)
        session.post(opening)
        policy.on_state_changed()
        return policy

    async def _resume(self, session: FleetSession, request: ResumeRequest) -> ResumePolicy:
        resumable = Resumable(self._connection, session, self._signals)
        await resumable.restore(request)
        log.info("session %s resumed", session.id)
        self._metrics.resumes.inc()
        return resumable

    async def _relay(self, session: FleetSession, policy: ResumePolicy) -> Error | None:
        """Return the error with which the session ends, or None if it ends well."""
        metrics, kind, state = self._metrics, session.record.kind, self._connection.state
        session.turns.listeners.append(functools.partial(metrics.on_turn, kind))
        relay = Relay(
            self._connection,
            session,
            policy,
            self._settings.max_message_rate,
            self._signals.stopping,
        )
        on_failover = metrics.failovers.labels(kind).inc
        error = None
        try:
            error = await policy.run(
                relay.run(), session.supervise(self._settings.recovery_timeout_s, on_failover)
            )
        finally:
            # If the worker has closed the session, its reason counts, whatever has happened since.
            if state.closed is not None:
                error = state.closed.error
            if error is not None:
                session.status.error = error
                log.info("session %s ended: %s", session.id, error.code)
                metrics.ended_with(error.code)
        return error
