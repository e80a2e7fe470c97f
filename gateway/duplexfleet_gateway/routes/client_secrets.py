"""Short-lived secrets for browsers, minted as OpenAI's SDKs ask for them."""

from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict

from fastapi import APIRouter, Request
from fastapi.responses import Response

from duplexfleet import json
from duplexfleet.conversation import Change, Notice, Setup, new_id
from duplexfleet.errors import Code
from duplexfleet.limits import KIB
from duplexfleet.plane.fleet import Fleet
from duplexfleet_gateway.dialects.fields import Json
from duplexfleet_gateway.dialects.realtime import names
from duplexfleet_gateway.dialects.realtime.openai import OpenAIProtocol
from duplexfleet_gateway.dialects.realtime.openai_settings import session_change
from duplexfleet_gateway.dialects.values import Value, object_in
from duplexfleet_gateway.routes.http import JsonResponse, read_body
from duplexfleet_gateway.routes.openapi import documented, meaning
from duplexfleet_gateway.session.gateway import Gateway

_MAX_BODY_BYTES = 128 * KIB
_LIFE_S, _MIN_LIFE_S, _MAX_LIFE_S = 600, 10, 7200


_MODEL_ERRORS = Code.MODEL_NOT_ALLOWED, Code.MODEL_NOT_FOUND

_Session = Annotated[dict[str, Any], meaning("The settings that `session.update` takes.")]


class Expiry(TypedDict, total=False):
    anchor: Literal["created_at"]
    seconds: Annotated[int, meaning(f"By default {_LIFE_S}.", ge=_MIN_LIFE_S, le=_MAX_LIFE_S)]


class SecretOptions(TypedDict, total=False):
    expires_after: Expiry


class SecretRequest(SecretOptions, total=False):
    session: _Session


class BetaSecretRequest(TypedDict, total=False):
    """Its other fields are the settings that beta's `session.update` takes."""

    client_secret: SecretOptions


class Secret(TypedDict):
    value: str
    expires_at: Annotated[int, meaning("In seconds since 1970.")]


class IgnoredSetting(TypedDict):
    param: str
    message: str


class SecretAndSession(Secret):
    session: _Session
    warnings: NotRequired[list[IgnoredSetting]]


class BetaSession(TypedDict):
    """Its other fields are the session's settings."""

    id: str
    client_secret: Secret
    warnings: NotRequired[list[IgnoredSetting]]


class _Minted(NamedTuple):
    secret: Json
    session: Json
    warnings: Json  # Empty, unless a setting is going to have no effect.


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(prefix="/v1/realtime", tags=["realtime"])

    async def mint(request: Request, is_beta: bool, **implied: object) -> _Minted:
        caller = await gateway.authenticator.require_key(request)
        body = object_in(await read_body(request, _MAX_BODY_BYTES) or b"{}")
        session, expiry = _beta_parts(body) if is_beta else (body["session"], body["expires_after"])
        session = Value(_fields_of(session) | implied, session.path)
        change = session_change(session)
        if name := session["model"].text(default=""):
            field = session["model"].path
            await gateway.fleet.workers.kind_of(names.fleet_model(name), caller, field)
        notices = [
            *(() if is_beta else _unknown_fields(body)),
            *change.notices,
            *await _unknown_voice(gateway.fleet, change),
        ]
        preset = json.encode(session.raw)
        value, expires_at = await gateway.fleet.credentials.mint_secret(
            caller, _life_s(expiry), preset, gateway.authenticator.token
        )
        described = OpenAIProtocol(new_id("sess"), is_beta).session(change.applied_to(Setup()))
        if "model" in described:
            described["model"] = session["model"].raw or "voice"
        warnings = [{"param": notice.field, "message": notice.message} for notice in notices]
        secret = {"value": value, "expires_at": expires_at}
        return _Minted(secret, described, {"warnings": warnings} if warnings else {})

    @router.post("/client_secrets")
    @documented(
        "Mint a short-lived secret for a browser",
        SecretAndSession,
        body=SecretRequest,
        errors=_MODEL_ERRORS,
    )
    async def client_secrets(request: Request) -> Response:
        """The secret opens sessions as the caller, and they start with the given settings."""
        secret, session, warnings = await mint(request, is_beta=False)
        return _uncached(secret | {"session": session} | warnings)

    @router.post("/sessions")
    @documented(
        "Mint one in the form of OpenAI's beta",
        BetaSession,
        body=BetaSecretRequest,
        errors=_MODEL_ERRORS,
    )
    async def sessions(request: Request) -> Response:
        secret, session, warnings = await mint(request, is_beta=True)
        return _uncached(session | {"client_secret": secret} | warnings)

    @router.post("/transcription_sessions")
    @documented(
        "Mint one for transcription, in the form of OpenAI's beta",
        BetaSession,
        body=BetaSecretRequest,
        errors=_MODEL_ERRORS,
    )
    async def transcription_sessions(request: Request) -> Response:
        secret, session, warnings = await mint(request, is_beta=True, type="transcription")
        return _uncached(session | {"client_secret": secret} | warnings)

    return router


def _unknown_fields(body: Value) -> list[Notice]:
    message = "this has no effect here; a session's settings belong in `session`"
    given = (value for name, value in body.fields() if name not in ("session", "expires_after"))
    return [Notice(value.path, message) for value in given if value]


async def _unknown_voice(fleet: Fleet, change: Change) -> list[Notice]:
    """A worker that has the voice may start before the secret is used, so this is no error."""
    if not (wanted := change.values.voice):
        return []
    workers = [totals.status for totals in await fleet.workers.totals()]
    voices = {voice for each in workers if each.kind == names.KIND for voice in each.details.voices}
    if not voices or wanted.lower() in map(str.lower, voices):
        return []
    return [Notice("voice", f"no such voice; there are: {', '.join(sorted(voices))}")]


def _beta_parts(body: Value) -> tuple[Value, Value]:
    """Beta's body is the session itself, with the secret's own options among its fields."""
    options, session = body["client_secret"], _fields_of(body)
    session.pop("client_secret", None)
    expiry = options and (options["expires_after"] or options["expires_at"])
    return Value(session, ""), expiry


def _fields_of(value: Value) -> Json:
    return {name: field.raw for name, field in value.or_empty().fields()}


def _life_s(expiry: Value) -> int:
    if expiry and expiry["anchor"]:
        expiry["anchor"].one_of(["created_at"])
    seconds = expiry and expiry["seconds"]
    return seconds.integer(_MIN_LIFE_S, _MAX_LIFE_S) if seconds else _LIFE_S


def _uncached(body: Json) -> Response:
    return JsonResponse(body, headers={"Cache-Control": "no-store"})
