"""The webhook that Twilio asks what to do with a call: as it rings, and whenever its stream ends.

It keeps no state. What it has to remember is in the URL that it gives Twilio to ask next, which
Twilio signs like any other. So each request may reach another gateway.
"""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode

from fastapi import Request

from duplexfleet import json
from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet.limits import KIB
from duplexfleet.plane.fleet import OPERATOR, Caller, RedisUnavailableError
from duplexfleet_gateway.dialects.calls.twilio import TwilioDialect
from duplexfleet_gateway.dialects.fields import invalid, whole_number
from duplexfleet_gateway.dialects.realtime import names
from duplexfleet_gateway.dialects.realtime.openai_settings import session_change
from duplexfleet_gateway.dialects.values import Value
from duplexfleet_gateway.routes.http import read_body
from duplexfleet_gateway.routes.twilio import signatures, twiml
from duplexfleet_gateway.session.gateway import Gateway

log = logging.getLogger(__name__)

VOICE_PATH, STREAM_PATH = "/v1/twilio/voice", "/v1/twilio/stream"
SETTINGS = "model", "instructions", "voice", "greeting"  # Each is a query parameter and a flag.

_MAX_BODY_BYTES = 32 * KIB
_SECRET_LIFE_S = 60
_SHORT_STREAM_MS = 3000  # A stream that ends sooner than this has failed.
_MAX_TRIES_TO_OPEN, _MAX_TRIES_TO_RESUME = 3, 30  # Each after a pause of one second.
_MIN_RETENTION_S = 15  # Twilio has asked what to do next by then.
_APOLOGY = "Sorry, we cannot take your call right now. Please try again later."
_DELIBERATE_ENDINGS = None, Code.KICKED, Code.IDLE_TIMEOUT


@dataclass(frozen=True)
class _LastStream:
    """What the `<Redirect>` URL remembers. Calls cross upgrades, so its names must not change."""

    session_id: str = ""
    asked_at_ms: int = 0
    failures: int = 0  # Of the streams just before it.

    @classmethod
    def of(cls, query: Mapping[str, str]) -> "_LastStream":
        asked_at_ms, failures = (whole_number(query.get(n, "0"), n) for n in ("at", "failures"))
        return cls(query.get("session", ""), asked_at_ms, failures)

    def as_query(self) -> dict[str, object]:
        return {"session": self.session_id, "at": self.asked_at_ms, "failures": self.failures}


def auth_token_of(gateway: Gateway) -> str:
    if (token := gateway.settings.twilio_auth_token) is None:
        message = "this gateway takes no phone calls: start it with --twilio-auth-token"
        raise FleetError(Code.NOT_FOUND, message)
    return token.get_secret_value()


async def answer(gateway: Gateway, request: Request) -> bytes:
    """Return TwiML. A mistake in the set-up raises `FleetError`, which Twilio's console shows."""
    origin, form = await _verified(gateway, request)
    if not (call_id := form.get("CallSid")):
        raise invalid("CallSid", "given")
    query, now_ms = request.query_params, time.time_ns() // 1_000_000
    given = {name: query[name] for name in SETTINGS if name in query}
    last = _LastStream.of(query)
    has_failed = now_ms - last.asked_at_ms < _SHORT_STREAM_MS
    failures = last.failures + 1 if has_failed else 0

    def next_url(session_id: str) -> str:
        # The pause that follows a failure does not count towards the length of the stream.
        stream = _LastStream(session_id, now_ms + 1000 * has_failed, failures)
        return f"{origin}{VOICE_PATH}?{urlencode(given | stream.as_query())}"

    try:
        caller = await _caller(gateway)
        if session := await gateway.fleet.sessions.read(last.session_id):
            if not session.is_open or failures > _MAX_TRIES_TO_RESUME:
                is_deliberate = session.closed_at_ms and session.error in _DELIBERATE_ENDINGS
                return twiml.hang_up("" if is_deliberate else _APOLOGY)
            session_id, settings = session.id, {}
        else:
            if last.session_id:
                failures = last.failures + 1
                is_retried = has_failed or _was_in_line(gateway, now_ms - last.asked_at_ms)
                if not is_retried or failures >= _MAX_TRIES_TO_OPEN:
                    log.info("a phone call got no session, and is hung up")
                    return twiml.hang_up(_APOLOGY)
            session_id = gateway.link.new_resume_token(TwilioDialect.name, caller.tenant).session
            settings = await _checked_settings(gateway, caller, given)
        secret, _ = await gateway.fleet.credentials.mint_secret(
            caller, _SECRET_LIFE_S, json.encode(settings), gateway.authenticator.token
        )
    except RedisUnavailableError:
        # A stream that cannot open comes back here, so an outage is waited out in the same way.
        if failures > _MAX_TRIES_TO_RESUME:
            return twiml.hang_up(_APOLOGY)
        return twiml.retry(next_url(last.session_id))
    token = signatures.resume_token(auth_token_of(gateway), call_id, session_id)
    stream_url = f"ws{origin.removeprefix('http')}{STREAM_PATH}"
    parameters = {"secret": secret, "token": token}
    return twiml.connect(stream_url, parameters, next_url(session_id), pauses_first=has_failed)


def _was_in_line(gateway: Gateway, stream_ms: int) -> bool:
    """Whether a stream that has left no session lost its gateway while its caller waited in line.

    With a very short `--retention`, it may as well have had a session that was kicked.
    """
    settings = gateway.settings
    return stream_ms < 1000 * settings.max_wait_s and settings.retention_s >= _MIN_RETENTION_S


async def _verified(gateway: Gateway, request: Request) -> tuple[str, dict[str, str]]:
    """Return the address at which Twilio reaches the fleet, and the request's form."""
    auth_token = auth_token_of(gateway)
    body = await read_body(request, _MAX_BODY_BYTES)
    form = parse_qsl(body.decode(errors="replace"), keep_blank_values=True)
    # Anyone can write these headers, but only the address that Twilio used fits its signature.
    host = request.headers.get("x-forwarded-host") or request.headers.get("host", "")
    public_url = gateway.settings.twilio_public_url
    origins = [public_url.rstrip("/")] if public_url else [f"https://{host}", f"http://{host}"]
    query = request.scope["query_string"].decode(errors="replace")
    target = f"{VOICE_PATH}?{query}" if query else VOICE_PATH
    signature = request.headers.get("x-twilio-signature", "")
    if origin := signatures.signed_origin(auth_token, signature, origins, target, form):
        return origin, dict(form)
    gateway.metrics.refused(Code.FORBIDDEN)
    message = (
        f"X-Twilio-Signature does not fit a request to {excerpt(origins[0])}: check "
        "--twilio-auth-token, and give --twilio-public-url if Twilio uses another address"
    )
    raise FleetError(Code.FORBIDDEN, message)


async def _caller(gateway: Gateway) -> Caller:
    if (key := gateway.settings.twilio_api_key) is None:
        return OPERATOR
    caller = await gateway.fleet.credentials.identify(key.get_secret_value())
    if caller is None or caller.secret_digest:
        raise FleetError(Code.FORBIDDEN, "--twilio-api-key is not an API key, or has been revoked")
    return caller


async def _checked_settings(
    gateway: Gateway, caller: Caller, given: Mapping[str, str]
) -> dict[str, str]:
    defaults = {name: getattr(gateway.settings, f"phone_{name}") for name in SETTINGS}
    settings = {name: value for name, value in (defaults | dict(given)).items() if value}
    session_change(Value(settings, ""))
    await gateway.fleet.workers.kind_of(names.fleet_model(settings.get("model", "")), caller)
    return settings
