"""The two routes that Twilio calls."""

from typing import Annotated, TypedDict

from fastapi import APIRouter, Request, WebSocket
from fastapi.responses import Response

from duplexfleet.errors import Code
from duplexfleet_gateway.routes.openapi import documented, meaning
from duplexfleet_gateway.routes.twilio import stream, webhook
from duplexfleet_gateway.session.gateway import Gateway

_XML = "text/xml"


class TwilioCall(TypedDict):
    """Its other fields count only towards the signature."""

    CallSid: str


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(tags=["phones"])

    @router.post(webhook.VOICE_PATH)
    @documented(
        "Answer a phone call",
        {_XML: str},
        access="anyone",
        parameters={
            name: Annotated[str, meaning(f"In place of the gateway's `--phone-{name}`.")]
            for name in webhook.SETTINGS
        },
        body={"application/x-www-form-urlencoded": TwilioCall},
        errors=(Code.FORBIDDEN, Code.NOT_FOUND, Code.MODEL_NOT_FOUND, Code.RATE_LIMITED),
    )
    async def voice(request: Request) -> Response:
        """Twilio's voice webhook. It checks `X-Twilio-Signature`, and answers with TwiML."""
        twiml = await webhook.answer(gateway, request)
        return Response(twiml, media_type=_XML, headers={"Cache-Control": "no-store"})

    @router.websocket(webhook.STREAM_PATH)
    async def media_stream(socket: WebSocket) -> None:
        """A phone call, in Twilio's Media Streams. The voice webhook sends Twilio here."""
        await stream.serve(gateway, socket)

    return router
