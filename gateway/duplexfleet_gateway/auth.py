"""Who may open a session."""

import hmac

from starlette.datastructures import Headers

from duplexfleet_gateway.settings import GatewaySettings


def is_authorized(headers: Headers, settings: GatewaySettings) -> bool:
    if settings.auth_token is not None:
        return _has_token(headers, settings.auth_token.get_secret_value())
    return _origin_is_allowed(headers, settings.allowed_origins)


def _has_token(headers: Headers, token: str) -> bool:
    # Starlette reads headers as Latin-1, so this recovers the bytes that were sent.
    scheme, _, offered = headers.get("authorization", "").encode("latin-1").partition(b" ")
    return hmac.compare_digest(offered.strip(), token.encode()) and scheme.lower() == b"bearer"


def _origin_is_allowed(headers: Headers, allowed: frozenset[str]) -> bool:
    """Any web page can open a WebSocket to localhost; only `Origin` tells which page it was."""
    origin = headers.get("origin")
    if origin is None or "*" in allowed or origin.lower() in allowed:
        return True
    return origin.lower().partition("://")[2] == headers.get("host", "?").lower()
