"""One HTTP request that is answered from a session: its admission, its reply, and its end."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from dataclasses import replace
from time import monotonic, time_ns
from typing import Any, NoReturn

from fastapi import Request
from fastapi.responses import Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from duplexfleet import json
from duplexfleet.conversation import Setup, new_id
from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Open
from duplexfleet.limits import KIB
from duplexfleet.plane.fleet import Caller
from duplexfleet.plane.session import FleetSession, Lease, SessionRequest
from duplexfleet.process import logs
from duplexfleet.process.tasks import first_of
from duplexfleet.tracing.gateway_side import Arrival, trace_connection
from duplexfleet_gateway.dialects.openai_style import described
from duplexfleet_gateway.routes.http import (
    BODY_TIMEOUT_S,
    BodyMeter,
    error_response,
    wait_for_disconnect,
)
from duplexfleet_gateway.session.admission import session_request
from duplexfleet_gateway.session.drain import SHUTTING_DOWN
from duplexfleet_gateway.session.gateway import Gateway
from duplexfleet_gateway.session.newcomers import Newcomers, too_many_newcomers
from duplexfleet_gateway.transports.base import ClientGoneError

log = logging.getLogger(__name__)

EVENT_STREAM = "text/event-stream"
END_OF_EVENTS = b"data: [DONE]\n\n"

_MIN_PROGRESS_BYTES = 128 * KIB  # What a body must bring in each `BODY_TIMEOUT_S`.
# This header tells nginx to pass each piece on at once.
_STREAMING_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}

# It reads the request and may stream a part of the reply. It returns the reply's last bytes.
Handler = Callable[["HttpExchange"], Coroutine[Any, Any, bytes]]


def server_sent(kind: str, /, **fields: object) -> bytes:
    return b"data: %s\n\n" % json.encode({"type": kind, **fields})


class SessionResponse(Response):
    """Runs a `Handler` as the response, so that one task holds its session until the last byte."""

    def __init__(self, gateway: Gateway, newcomers: Newcomers, handler: Handler) -> None:
        super().__init__()
        self._gateway = gateway
        self._newcomers = newcomers
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = HttpExchange(self._gateway, self._newcomers, Request(scope, receive), send)
        await exchange.run(self._handler)


class HttpExchange:
    """What a `Handler` works with: the request's body, a session, and the reply.

    It owns the request's place among the newcomers, and in a drain. The handler is cancelled when
    the client leaves or the gateway stops, which ends its session.

    The status line is sent only with the first bytes, so a `FleetError` until then is an ordinary
    refusal. A later one is the last event of an event stream. Any other reply is cut off, which a
    client can tell from a whole one by HTTP's own framing.
    """

    def __init__(
        self, gateway: Gateway, newcomers: Newcomers, request: Request, send: Send
    ) -> None:
        self.headers = request.headers
        self._gateway = gateway
        self._newcomers = newcomers
        self._request = request
        self._send = send
        self._route: str = request.scope["route"].path
        self._reply_headers: dict[str, str] = {}
        self._meter = BodyMeter()
        self._has_body = asyncio.Event()
        self._is_admitted = self._has_started = False

    async def run(self, handler: Handler) -> None:
        with contextlib.suppress(ClientGoneError):
            try:
                # The session is closed before the reply ends. So a client that sends one request
                # after another never counts twice towards a limit.
                await self._finish(await self._serve(handler))
            except FleetError as error:
                await self._fail(error)
            finally:
                self._gateway.sessions.discard(self)

    async def body(self) -> AsyncIterator[bytes]:
        """Yield the body as it arrives. A large one may take long, but a stalled one may not."""
        chunks, due_bytes, deadline = self._request.stream(), 0, 0.0
        while True:
            if due_bytes <= 0:
                due_bytes, deadline = _MIN_PROGRESS_BYTES, monotonic() + BODY_TIMEOUT_S
            try:
                async with asyncio.timeout(deadline - monotonic()):
                    chunk = await anext(chunks, None)
            except ClientDisconnect:
                raise ClientGoneError from None
            except TimeoutError:
                message = f"the body brought too little for {BODY_TIMEOUT_S:g} s"
                raise FleetError(Code.CONNECTION_LOST, message) from None
            if chunk is None:
                self._has_body.set()
                return
            due_bytes -= len(chunk)
            if self._meter.on_input is not None:
                self._meter.on_input(len(chunk))
            yield chunk

    @contextlib.asynccontextmanager
    async def session(
        self, model: str, setup: Setup, required_alias: str = ""
    ) -> AsyncIterator[FleetSession]:
        """Get a session under the same limits as a socket's, waiting in line if that is allowed."""
        gateway, metrics, name = self._gateway, self._gateway.metrics, new_id("req")
        request = session_request(gateway.settings, self._caller, name, model)
        arrival = Arrival(self._route, time_ns(), self.headers.get("traceparent", ""))
        lease = await self._admit(replace(request, required_alias=required_alias))
        assert lease.record is not None
        self._is_admitted = True
        self._newcomer.on_admitted()
        self._reply_headers["X-Request-Id"] = name
        metrics.opened.labels(lease.record.kind).inc()
        recovery = (
            gateway.settings.recovery_timeout_s,
            metrics.failovers.labels(lease.record.kind).inc,
        )
        with (
            logs.about(lease.session_id, lease.record.tenant),
            metrics.sessions.labels(self._route).track_inprogress(),
        ):
            log.info("session %s opened on %s", lease.session_id, lease.record.model)
            async with gateway.link.start(lease, Open(name, setup), *recovery) as session:
                with trace_connection(gateway.tracer, session, arrival):
                    yield session

    def describe_reply(self, content_type: str, headers: Mapping[str, str]) -> None:
        self._reply_headers |= {"Content-Type": content_type, **headers}

    async def stream(self, data: bytes) -> None:
        """Send the next bytes of the reply. Even with none, the status line is sent."""
        await self._start(_STREAMING_HEADERS)
        if data:
            await self._write({"type": "http.response.body", "body": data, "more_body": True})

    async def _serve(self, handler: Handler) -> bytes:
        gateway = self._gateway
        if self._newcomers.is_full():
            raise too_many_newcomers()
        with self._newcomers.arrival(self._meter) as self._newcomer:
            self._caller: Caller = await gateway.authenticator.require_key(self._request)
            if gateway.is_draining:
                raise _shutting_down()
            gateway.sessions.add(self)
            self._newcomer.on_identified(self._caller.key.id if self._caller.key else "")
            self._newcomer.on_opening()
            return await first_of(
                handler(self),
                self._raise_when_client_leaves(),
                self._newcomer.refuse_if_evicted(),
                _refuse_when(gateway.signals.stopping),
            )

    async def _admit(self, request: SessionRequest) -> Lease:
        gateway, waiting_since = self._gateway, None
        is_in_line = asyncio.Event()

        def on_wait(_position: int) -> None:
            nonlocal waiting_since
            if not is_in_line.is_set():
                waiting_since = monotonic()
                is_in_line.set()
                self._newcomer.on_in_line()

        async def leave_line_on_drain() -> NoReturn:
            await is_in_line.wait()
            await _refuse_when(gateway.signals.draining)

        self._newcomer.on_checking()
        lease: Lease = await first_of(gateway.link.admit(request, on_wait), leave_line_on_drain())
        if waiting_since is not None:
            gateway.metrics.wait_s.observe(monotonic() - waiting_since)
        return lease

    async def _raise_when_client_leaves(self) -> NoReturn:
        await self._has_body.wait()
        await wait_for_disconnect(self._request.receive)
        raise ClientGoneError

    async def _finish(self, data: bytes) -> None:
        await self._start({"Content-Length": str(len(data))})
        await self._write({"type": "http.response.body", "body": data})

    async def _fail(self, error: FleetError) -> None:
        if self._is_admitted:
            log.info("a request on %s failed: %s", self._route, error.code)
            self._gateway.metrics.ended_with(error.code)
        else:
            log.info("refused a caller on %s: %s", self._route, error.code)
            self._gateway.metrics.refused(error.code)
        if not self._has_started:
            await error_response(error)(self._request.scope, self._request.receive, self._send)
        elif self._reply_headers["Content-Type"] == EVENT_STREAM and error.code != Code.SLOW_CLIENT:
            with contextlib.suppress(FleetError):
                await self._finish(server_sent("error", error=described(error)))

    async def _start(self, more_headers: Mapping[str, str]) -> None:
        if not self._has_started:
            self._has_started = True
            headers = {**self._reply_headers, **more_headers}
            raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
            await self._write({"type": "http.response.start", "status": 200, "headers": raw})

    async def _write(self, message: Message) -> None:
        timeout_s = self._gateway.settings.slow_client_timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                await self._send(message)
        except TimeoutError:
            raise FleetError(Code.SLOW_CLIENT, f"nothing was read for {timeout_s:g} s") from None


def _shutting_down() -> FleetError:
    return FleetError(SHUTTING_DOWN.code, SHUTTING_DOWN.message)


async def _refuse_when(shutdown_signal: asyncio.Event) -> NoReturn:
    await shutdown_signal.wait()
    raise _shutting_down()
