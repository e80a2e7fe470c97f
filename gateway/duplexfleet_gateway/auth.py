"""Who is calling: the operator, a tenant, or anyone at all while the fleet asks for nothing."""

import asyncio
import contextlib
import hmac
from collections.abc import Mapping

from starlette.requests import HTTPConnection

from duplexfleet.errors import Code, FleetError
from duplexfleet.plane import tenants
from duplexfleet.plane.admission import session_in
from duplexfleet.plane.pipe import Pipe, RedisUnavailableError
from duplexfleet.plane.tenants import OPERATOR, Caller
from duplexfleet_gateway.settings import GatewaySettings

_WATCH_S = 1.0
_KEY_SUBPROTOCOL = "openai-insecure-api-key."  # A browser cannot set headers on a WebSocket.


class Gate:
    """A fleet is open to anyone only while it has no token, and no API key has been made."""

    def __init__(self, settings: GatewaySettings, pipe: Pipe) -> None:
        self.token = settings.auth_token.get_secret_value() if settings.auth_token else ""
        self._origins = settings.allowed_origins
        self._pipe = pipe
        self._is_closed = bool(self.token)  # For good: a Redis that forgets must not open it.

    async def watch_for_keys(self) -> None:
        while not self._is_closed:
            with contextlib.suppress(RedisUnavailableError):
                await self._is_open()
            await asyncio.sleep(_WATCH_S)

    async def caller_of(self, request: HTTPConnection) -> Caller | None:
        """Anything but the operator's token needs Redis, and raises if that is away."""
        offers = _credentials_in(request)
        if self.token and any(_equals(offer, self.token) for offer in offers):
            return OPERATOR
        # One of another form may be a dummy, which an SDK insists on.
        if (offer := next(filter(tenants.is_ours, offers), None)) is None:
            is_allowed = _is_allowed(request.headers, self._origins)
            return OPERATOR if is_allowed and await self._is_open() else None
        resumed_session = session_in(request.query_params.get("resume_token", ""))
        caller = await tenants.identify(self._pipe, offer, self.token, resumed_session)
        if caller and not (caller.key or self.token or await self._is_open()):
            return None  # Its secret is from the time when anyone could mint one.
        return caller

    async def key_holder(self, request: HTTPConnection) -> Caller:
        """For an HTTP route, where a client secret is not enough."""
        caller = await self.caller_of(request)
        if caller is None or caller.secret_digest:
            message = "this needs an API key or the operator's token, as `Authorization: Bearer`"
            raise FleetError(Code.UNAUTHORIZED, message)
        return caller

    async def _is_open(self) -> bool:
        if not self._is_closed and await tenants.has_keys(self._pipe):
            self._is_closed = True
        return not self._is_closed


def _credentials_in(request: HTTPConnection) -> list[str]:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    offers = [bearer.strip(" \t")] if scheme.lower() == "bearer" else []
    subprotocols = request.scope.get("subprotocols", ())
    keys = [name for name in subprotocols if name.startswith(_KEY_SUBPROTOCOL)]
    return offers + [key.removeprefix(_KEY_SUBPROTOCOL) for key in keys[:1]]


def _equals(offer: str, token: str) -> bool:
    # Starlette reads headers as Latin-1, so this recovers the bytes that were sent.
    return hmac.compare_digest(offer.encode("latin-1"), token.encode())


def _is_allowed(headers: Mapping[str, str], origins: frozenset[str]) -> bool:
    """Any web page can open a WebSocket to localhost; only `Origin` tells which page it was."""
    origin = headers.get("origin")
    if origin is None or "*" in origins or origin.lower() in origins:
        return True
    return origin.lower().partition("://")[2] == headers.get("host", "?").lower()
