"""WebRTC calls, which begin with an SDP offer posted as OpenAI's SDKs post it."""

from typing import Annotated, NotRequired, TypedDict

from fastapi import APIRouter, Request
from fastapi.responses import Response
from python_multipart.multipart import parse_options_header

from duplexfleet.conversation import TRANSCRIBE
from duplexfleet.plane.fleet import Caller
from duplexfleet_gateway.dialects.calls.webrtc import WebRtcDialect
from duplexfleet_gateway.dialects.fields import invalid
from duplexfleet_gateway.dialects.lockstep.call import KIND as LOCKSTEP
from duplexfleet_gateway.dialects.realtime import names
from duplexfleet_gateway.dialects.values import Value, object_in
from duplexfleet_gateway.routes.forms import MAX_TEXT_BYTES, MultipartForm
from duplexfleet_gateway.routes.http import read_body
from duplexfleet_gateway.routes.openapi import FORM, documented, meaning
from duplexfleet_gateway.routes.webrtc_calls import OFFER_ERRORS, answer_offer, caller_of_offer
from duplexfleet_gateway.session.gateway import Gateway
from duplexfleet_gateway.transports.webrtc.server import MediaServer

PATH, BETA_PATH = "/v1/realtime/calls", "/v1/realtime"
_SDP = "application/sdp"
_MODEL = Annotated[str, meaning("A voice or lockstep model. By default, the session's `model`.")]


class CallForm(TypedDict):
    sdp: Annotated[str, meaning("The offer.")]
    session: NotRequired[Annotated[str, meaning("The settings that `session.update` takes.")]]


def routes(gateway: Gateway, media: MediaServer | None) -> APIRouter:
    router = APIRouter(tags=["webrtc"])

    async def create(request: Request) -> Response:
        caller = await caller_of_offer(gateway, request)
        offer_sdp, session = _offer_in(request, await read_body(request, MAX_TEXT_BYTES))
        sessions = [object_in(caller.session_json or b"{}"), session]
        dialect = await _dialect_for(gateway, caller, request.query_params.get("model"), sessions)
        call_id, answer_sdp = await answer_offer(
            gateway, media, request, caller, offer_sdp, dialect, takes_sidebands=True
        )
        headers = {"Location": f"{PATH}/{call_id}", "Cache-Control": "no-store"}
        return Response(answer_sdp, 201, headers, _SDP)

    @router.post(PATH)
    @documented(
        "Begin a WebRTC call",
        {_SDP: str},
        parameters={"model": _MODEL},
        body={_SDP: str, FORM: CallForm},
        statuses=(201,),
        errors=OFFER_ERRORS,
    )
    async def calls(request: Request) -> Response:
        """A client secret will do as the credential. The answer comes once the call is admitted,
        and its `Location` ends in the call's id."""
        return await create(request)

    @router.post(BETA_PATH)
    @documented(
        "Begin one at the address of OpenAI's beta",
        {_SDP: str},
        parameters={"model": _MODEL},
        body={_SDP: str},
        statuses=(201,),
        errors=OFFER_ERRORS,
    )
    async def beta_calls(request: Request) -> Response:
        return await create(request)

    return router


def _offer_in(request: Request, body: bytes) -> tuple[str, Value]:
    """Return the SDP and the session object. A body that is no form is the SDP itself."""
    content_type, options = parse_options_header(request.headers.get("content-type"))
    if content_type != FORM.encode():
        return body.decode("utf-8-sig", errors="replace"), Value({}, "session")
    form = MultipartForm(options.get(b"boundary", b""), MAX_TEXT_BYTES)
    form.feed(body)
    if "sdp" not in (fields := form.fields()):
        raise invalid("sdp", "a field of the form")
    session = object_in(fields.get("session", "{}").encode())
    return fields["sdp"], Value(session.raw, "session")


async def _dialect_for(
    gateway: Gateway, caller: Caller, asked_model: str | None, sessions: list[Value]
) -> WebRtcDialect:
    """Each of `sessions` overrides those before it, and `asked_model` overrides them all."""
    model = ""
    for session in sessions:
        is_transcription = session["type"].raw == "transcription"
        model = session["model"].text(default="") or (TRANSCRIBE if is_transcription else model)
    model = names.fleet_model(asked_model or model)
    if await gateway.fleet.workers.kind_of(model, caller) == LOCKSTEP:
        return WebRtcDialect.for_lockstep(model, sessions)
    return WebRtcDialect.for_voice(model, sessions)
