"""Which pages may read the gateway's answers. Each route still checks its own caller."""

from collections.abc import Collection

from fastapi.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from duplexfleet_gateway.routes import calls, live

# Any page may open a WebSocket session if it has a credential, so any page may post an offer too.
_OPEN_PATHS = calls.PATH, calls.BETA_PATH, live.PATH


class CrossOriginAccess:
    def __init__(self, app: ASGIApp, origins: Collection[str]) -> None:
        self._for_any_origin = _allowing(app, ["*"])
        self._for_listed_origins = _allowing(app, origins) if origins else app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope.get("path") in _OPEN_PATHS
        await (self._for_any_origin if is_open else self._for_listed_origins)(scope, receive, send)


def _allowing(app: ASGIApp, origins: Collection[str]) -> ASGIApp:
    return CORSMiddleware(
        app,
        allow_origins=sorted(origins),
        allow_methods=("GET", "POST", "PATCH", "DELETE"),
        allow_headers=("*",),
        expose_headers=("*",),
    )
