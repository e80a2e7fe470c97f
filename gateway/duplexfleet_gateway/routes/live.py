"""The HTTP routes of OpenAI's Live API. Its WebSocket routes are in sockets.py."""

from fastapi import APIRouter

from duplexfleet.errors import Code
from duplexfleet_gateway.dialects.live.unserved import action_not_served, not_served
from duplexfleet_gateway.routes.openapi import documented

_ACTION = "/v1/live/sessions/{session_id}/{action}"
_not_served = documented("Not served", None, access="anyone", statuses=(), errors=(Code.NOT_FOUND,))


def routes() -> APIRouter:
    router = APIRouter(tags=["live"])

    @router.post("/v1/live/sessions")
    @_not_served
    async def create() -> None:
        """A Live session over WebRTC."""
        raise not_served("Live sessions over WebRTC")

    @router.post(_ACTION)
    @_not_served
    async def act(action: str) -> None:
        """`accept`, `reject`, `refer`, `hangup` or `fork`. The error says what is served."""
        raise action_not_served(action)

    @router.get(_ACTION)
    @_not_served
    async def download(action: str) -> None:
        """A stored session's `content`. The error says what is served."""
        raise action_not_served(action)

    return router
