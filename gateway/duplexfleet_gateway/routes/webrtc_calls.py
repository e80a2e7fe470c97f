"""Serving a WebRTC call, which lasts far longer than the HTTP request that brings its offer."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import NamedTuple, NoReturn

from fastapi import Request

from duplexfleet.errors import Code, FleetError, MissingExtraError
from duplexfleet.plane.fleet import Caller
from duplexfleet.plane.session import FleetSession
from duplexfleet.process.tasks import first_of, running
from duplexfleet_gateway.dialects.base import Dialect
from duplexfleet_gateway.dialects.fields import invalid
from duplexfleet_gateway.routes.http import BodyMeter, wait_for_disconnect
from duplexfleet_gateway.session.gateway import Gateway
from duplexfleet_gateway.session.newcomers import too_many_newcomers
from duplexfleet_gateway.session.sideband import CALL_ID_PREFIX, SharedTransport
from duplexfleet_gateway.transports.base import Handshake
from duplexfleet_gateway.transports.webrtc.server import MediaServer

log = logging.getLogger(__name__)

OFFER_ERRORS = (
    *(Code.MODEL_NOT_ALLOWED, Code.MODEL_NOT_FOUND, Code.NOT_FOUND),
    *(Code.TOO_MANY_SESSIONS, Code.RATE_LIMITED),
    *(Code.AT_CAPACITY, Code.NO_WORKER, Code.SHUTTING_DOWN),
    *(Code.UNKNOWN_VOICE, Code.MODEL_ERROR, Code.WORKER_LOST),
)


class Answer(NamedTuple):
    call_id: str
    sdp: str


async def caller_of_offer(gateway: Gateway, request: Request) -> Caller:
    """Unlike other HTTP routes, one that opens a session takes a client secret."""
    if (caller := await gateway.authenticator.caller_of(request)) is None:
        gateway.metrics.refused(Code.UNAUTHORIZED)
        message = "this needs a client secret or an API key, as `Authorization: Bearer`"
        raise FleetError(Code.UNAUTHORIZED, message)
    return caller


async def answer_offer(
    gateway: Gateway,
    media: MediaServer | None,
    request: Request,
    caller: Caller,
    offer_sdp: str,
    dialect: Dialect,
    takes_sidebands: bool = False,
) -> Answer:
    """Return once a worker has opened the call, perhaps after a wait in line. Raise a refusal."""
    if media is None:
        message = f"this gateway does not serve WebRTC: {MissingExtraError('webrtc')}"
        raise FleetError(Code.NOT_FOUND, message)
    if "resume_token" in request.query_params:
        raise invalid("resume_token", "left out, since a WebRTC call cannot resume a session")
    handshake = Handshake(request.scope["path"], request.query_params, request.headers)
    call = _Call(gateway, media, handshake, caller, offer_sdp, dialect, takes_sidebands)
    gateway.tasks.spawn(call.run)
    try:
        answer: Answer = await first_of(call.answer(), _refuse_if_disconnected(request))
    except BaseException:
        call.is_abandoned.set()
        raise
    return answer


async def _refuse_if_disconnected(request: Request) -> NoReturn:
    await wait_for_disconnect(request.receive)
    raise FleetError(Code.CONNECTION_LOST, "the caller left before its offer was answered")


class _Call:
    """One call, from its offer to its end. `run` is a task of the gateway's, and never raises."""

    def __init__(
        self,
        gateway: Gateway,
        media: MediaServer,
        handshake: Handshake,
        caller: Caller,
        offer_sdp: str,
        dialect: Dialect,
        takes_sidebands: bool,
    ) -> None:
        self.is_abandoned = asyncio.Event()  # Nobody is going to deliver the answer.
        self._gateway = gateway
        self._media = media
        self._handshake = handshake
        self._caller = caller
        self._offer_sdp = offer_sdp
        self._dialect = dialect
        self._takes_sidebands = takes_sidebands
        self._outcome: Answer | FleetError = FleetError(
            Code.INTERNAL_ERROR, "the gateway failed; its log has the details"
        )
        self._has_outcome = asyncio.Event()

    async def answer(self) -> Answer:
        await self._has_outcome.wait()
        if isinstance(self._outcome, FleetError):
            raise self._outcome
        return self._outcome

    async def run(self) -> None:
        try:
            await first_of(self._serve(), self.is_abandoned.wait())
        except FleetError as refusal:
            self._outcome = refusal
        except Exception:
            log.exception("a WebRTC call failed")
        finally:
            self._has_outcome.set()

    async def _serve(self) -> None:
        gateway = self._gateway
        if gateway.newcomers.is_full():
            raise too_many_newcomers()
        with gateway.newcomers.arrival(BodyMeter()) as newcomer:
            async with self._media.connection(self._offer_sdp, self._has_outcome) as transport:
                shared = SharedTransport(transport, gateway.link)

                @contextlib.asynccontextmanager
                async def while_admitted(session: FleetSession) -> AsyncIterator[None]:
                    async with contextlib.AsyncExitStack() as stack:
                        # This comes first, so that the call's id works as soon as it is known.
                        if self._takes_sidebands:
                            await stack.enter_async_context(shared.open_to_sidebands(session))
                        async with running(self._answer_once_open(session, transport.answer_sdp)):
                            yield
                    if not self._has_outcome.is_set() and (error := session.status.error):
                        self._outcome = FleetError(error.code, error.message, error.field)

                refusal = await gateway.serve(
                    shared,
                    self._handshake,
                    self._dialect,
                    newcomer,
                    self._caller,
                    while_admitted,
                )
        if refusal is not None:
            raise refusal

    async def _answer_once_open(self, session: FleetSession, answer_sdp: str) -> None:
        """A worker may refuse the settings, and only the HTTP reply could tell the client why."""
        await session.is_opened.wait()
        self._outcome = Answer(CALL_ID_PREFIX + session.id, answer_sdp)
        self._has_outcome.set()
