"""The HTTP routes of OpenAI's Live API. Its WebSocket routes are in sockets.py."""

from typing import Annotated, Any, Literal, TypedDict

from fastapi import APIRouter, Request
from fastapi.responses import Response

from duplexfleet.errors import Code
from duplexfleet_gateway.dialects.live.unserved import action_not_served
from duplexfleet_gateway.dialects.live.webrtc import LiveWebRtcDialect
from duplexfleet_gateway.dialects.values import object_in
from duplexfleet_gateway.routes.forms import MAX_TEXT_BYTES
from duplexfleet_gateway.routes.http import JsonResponse, read_body
from duplexfleet_gateway.routes.openapi import documented, meaning
from duplexfleet_gateway.routes.webrtc_calls import OFFER_ERRORS, answer_offer, caller_of_offer
from duplexfleet_gateway.session.gateway import Gateway
from duplexfleet_gateway.transports.webrtc.server import MediaServer

PATH = "/v1/live/sessions"
_ACTION = PATH + "/{session_id}/{action}"
_not_served = documented("Not served", None, access="anyone", statuses=(), errors=(Code.NOT_FOUND,))


class LiveTransport(TypedDict):
    type: Literal["webrtc"]
    sdp: Annotated[str, meaning("The offer, or the answer to it.")]


class LiveOffer(TypedDict):
    session: Annotated[dict[str, Any], meaning("The settings that `session.start` takes.")]
    transport: LiveTransport


class LiveSession(TypedDict):
    id: str


class LiveAnswer(TypedDict):
    session: LiveSession
    transport: LiveTransport


def routes(gateway: Gateway, media: MediaServer | None) -> APIRouter:
    router = APIRouter(tags=["live"])

    @router.post(PATH)
    @documented(
        "Begin a lockstep call over WebRTC, in OpenAI's Live protocol",
        LiveAnswer,
        body=LiveOffer,
        statuses=(201,),
        errors=OFFER_ERRORS,
    )
    async def create(request: Request) -> Response:
        """A client secret will do as the credential. The answer comes once the call is admitted."""
        caller = await caller_of_offer(gateway, request)
        body = object_in(await read_body(request, MAX_TEXT_BYTES))
        body["transport"]["type"].one_of(("webrtc",))
        offer_sdp = body["transport"]["sdp"].text(MAX_TEXT_BYTES)
        dialect = LiveWebRtcDialect(body["session"])
        _, answer_sdp = await answer_offer(gateway, media, request, caller, offer_sdp, dialect)
        transport = LiveTransport(type="webrtc", sdp=answer_sdp)
        answer = LiveAnswer(session={"id": dialect.session_id}, transport=transport)
        return JsonResponse(answer, 201, {"Cache-Control": "no-store"})

    @router.post(_ACTION)
    @_not_served
    async def act(action: str) -> None:
        """`accept`, `reject`, `refer`, `hangup` or `fork`. The error says what is served."""
        raise action_not_served(action)

    @router.get(_ACTION)
    @_not_served
    async def download(action: str) -> None:
        """A stored session's `content`. The error says what is served."""
        raise action_not_served(action)

    return router
