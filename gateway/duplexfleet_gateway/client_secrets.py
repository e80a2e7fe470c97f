"""Short-lived secrets for browsers, minted as OpenAI's SDKs ask for them."""

import msgspec
from fastapi import APIRouter, Request
from fastapi.responses import Response

from duplexfleet.conversation import Setup, new_id
from duplexfleet.limits import KIB
from duplexfleet.plane import tenants
from duplexfleet_gateway.dialects.fields import Json, as_json
from duplexfleet_gateway.dialects.realtime.openai import OpenAIProtocol
from duplexfleet_gateway.dialects.realtime.openai_settings import session_change
from duplexfleet_gateway.dialects.values import Value, object_in
from duplexfleet_gateway.gateway import Gateway
from duplexfleet_gateway.http import read_body

_MAX_BODY_BYTES = 128 * KIB
_LIFE_S, _MIN_LIFE_S, _MAX_LIFE_S = 600, 10, 7200


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(prefix="/v1/realtime")

    async def mint(request: Request, is_beta: bool, **implied: object) -> tuple[Json, Json]:
        caller = await gateway.gate.key_holder(request)
        body = object_in(await read_body(request, _MAX_BODY_BYTES) or b"{}")
        session, expiry = _beta_parts(body) if is_beta else (body["session"], body["expires_after"])
        session = Value(_fields_of(session) | implied, session.path)
        change = session_change(session)
        preset = msgspec.json.encode(session.raw)
        value, expires_at = await tenants.mint_secret(
            gateway.link.control, caller, _life_s(expiry), preset, gateway.gate.token
        )
        described = OpenAIProtocol(new_id("sess"), is_beta).session(change.applied_to(Setup()))
        if "model" in described:
            described["model"] = session["model"].raw or "voice"
        return {"value": value, "expires_at": expires_at}, described

    @router.post("/client_secrets")
    async def client_secrets(request: Request) -> Response:
        secret, session = await mint(request, is_beta=False)
        return _uncached(secret | {"session": session})

    @router.post("/sessions")
    async def sessions(request: Request) -> Response:
        secret, session = await mint(request, is_beta=True)
        return _uncached(session | {"client_secret": secret})

    @router.post("/transcription_sessions")
    async def transcription_sessions(request: Request) -> Response:
        secret, session = await mint(request, is_beta=True, type="transcription")
        return _uncached(session | {"client_secret": secret})

    return router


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
    headers = {"Cache-Control": "no-store"}
    return Response(as_json(body), headers=headers, media_type="application/json")
