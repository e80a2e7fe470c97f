"""Who is calling: the operator, a tenant, or anyone at all while the fleet asks for nothing."""

import hmac
from collections.abc import Mapping

from starlette.requests import HTTPConnection

from duplexfleet.errors import Code, FleetError
from duplexfleet.plane import tenants
from duplexfleet.plane.admission import session_in
from duplexfleet.plane.pipe import Pipe
from duplexfleet.plane.tenants import OPERATOR, Caller
from duplexfleet_gateway.settings import GatewaySettings

_KEY_SUBPROTOCOL = "openai-insecure-api-key."  # A browser cannot set headers on a WebSocket.


class Gate:
    """A fleet is open to anyone only while it has no token, and no API key has been made."""

    def __init__(self, settings: GatewaySettings, pipe: Pipe) -> None:
        self._settings = settings
        self._pipe = pipe
        self._has_seen_keys = False  # Remembered: a Redis that forgets must not open the fleet.

    async def caller_of(self, request: HTTPConnection) -> Caller | None:
        """Anything but the operator's token needs Redis, and raises if that is away."""
        offers, token = _credentials_in(request), self._settings.auth_token
        if token is not None and any(_equals(offer, token.get_secret_value()) for offer in offers):
            return OPERATOR
        resumed_session = session_in(request.query_params.get("resume_token", ""))
        for offer in offers:
            if caller := await tenants.identify(self._pipe, offer, resumed_session):
                self._has_seen_keys |= caller.key is not None
                return caller
            if tenants.is_ours(offer):  # Any other may be a dummy, which an SDK insists on.
                return None
        if token is not None or not _is_allowed(request.headers, self._settings.allowed_origins):
            return None
        if not self._has_seen_keys and await tenants.has_keys(self._pipe):
            self._has_seen_keys = True
        return None if self._has_seen_keys else OPERATOR

    async def key_holder(self, request: HTTPConnection) -> Caller:
        """For an HTTP route, where a client secret is not enough."""
        caller = await self.caller_of(request)
        if caller is None or caller.secret_digest:
            message = "this needs an API key or the operator's token, as `Authorization: Bearer`"
            raise FleetError(Code.UNAUTHORIZED, message)
        return caller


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
