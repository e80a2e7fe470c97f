"""What an application's server does to a WebRTC call over HTTP, through any gateway."""

from typing import Annotated

from fastapi import APIRouter, Request
from fastapi.responses import Response

from duplexfleet.errors import Code
from duplexfleet_gateway.routes.http import JsonResponse
from duplexfleet_gateway.routes.openapi import documented, meaning
from duplexfleet_gateway.session.gateway import Gateway
from duplexfleet_gateway.session.sideband import session_id_of

_CallId = Annotated[str, meaning("The last part of the `Location` that the call's creation gave.")]


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(tags=["webrtc"])

    @router.post("/v1/realtime/calls/{call_id}/hangup")
    @documented(
        "Hang up a WebRTC call", dict, parameters={"call_id": _CallId}, errors=[Code.CALL_NOT_FOUND]
    )
    async def hang_up(request: Request, call_id: str) -> Response:
        """The call ends normally, a moment after this answer. A tenant reaches only its own."""
        caller = await gateway.authenticator.require_key(request)
        await gateway.link.calls.hang_up(session_id_of(call_id), caller)
        return JsonResponse({})

    return router
