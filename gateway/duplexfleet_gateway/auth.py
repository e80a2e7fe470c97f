"""Who may open a session."""

import hmac
from collections.abc import Mapping

from duplexfleet_gateway.connection import Connection
from duplexfleet_gateway.settings import GatewaySettings

_KEY_SUBPROTOCOL = "openai-insecure-api-key."  # A browser cannot set headers on a WebSocket.


def is_authorized(connection: Connection, settings: GatewaySettings) -> bool:
    if settings.auth_token is not None:
        return _has_token(connection, settings.auth_token.get_secret_value())
    return _origin_is_allowed(connection.headers, settings.allowed_origins)


def _has_token(connection: Connection, token: str) -> bool:
    scheme, _, bearer = connection.headers.get("authorization", "").partition(" ")
    offers = [bearer.strip(" \t")] if scheme.lower() == "bearer" else []
    keys = (name for name in connection.subprotocols if name.startswith(_KEY_SUBPROTOCOL))
    offers.append(next(keys, "").removeprefix(_KEY_SUBPROTOCOL))
    # Starlette reads headers as Latin-1, so this recovers the bytes that were sent.
    return any(hmac.compare_digest(offer.encode("latin-1"), token.encode()) for offer in offers)


def _origin_is_allowed(headers: Mapping[str, str], allowed: frozenset[str]) -> bool:
    """Any web page can open a WebSocket to localhost; only `Origin` tells which page it was."""
    origin = headers.get("origin")
    if origin is None or "*" in allowed or origin.lower() in allowed:
        return True
    return origin.lower().partition("://")[2] == headers.get("host", "?").lower()
