"""The answer to the Live protocol's other routes: forks, sidebands, stored content and SIP."""

from typing import NoReturn

from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet_gateway.dialects.live.dialect import LiveDialect
from duplexfleet_gateway.transports.base import Handshake


def action_not_served(action: str) -> FleetError:
    message = (
        f"this gateway does not serve /v1/live/sessions/ID/{excerpt(action)}; of the Live API it "
        "serves only new sessions, by WebSocket or WebRTC at /v1/live/sessions"
    )
    return FleetError(Code.NOT_FOUND, message)


class UnservedLiveDialect(LiveDialect):
    """Refuses its client with an `error` event, since an SDK hides the body of a failed upgrade."""

    def __init__(self, action: str) -> None:
        super().__init__()
        self._action = action

    def start(self, handshake: Handshake, session_json: bytes | None) -> NoReturn:
        raise action_not_served(self._action)
