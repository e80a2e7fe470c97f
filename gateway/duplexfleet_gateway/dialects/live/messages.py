"""The Live protocol's server events that carry no state of a session."""

from duplexfleet import events, json
from duplexfleet.errors import Code
from duplexfleet_gateway.dialects import openai_style
from duplexfleet_gateway.dialects.fields import Json

_UNSUPPORTED = "unsupported"


def event(kind: str, client_event_id: str | None = None, /, **fields: object) -> str:
    return json.encode_text(openai_style.server_event(kind, **fields) | _about(client_event_id))


def error(failure: events.Error) -> str:
    details = openai_style.described(failure) | _about(failure.request_id)
    return event("error", failure.request_id, error=details)


def unsupported(warning: dict[str, str], client_event_id: str | None) -> str:
    """Say that something has no effect.

    This is an `info` because clients treat an `error` as a failure of the call, and Pipecat gives
    up at one that comes before `session.started`.
    """
    return event("info", client_event_id, code=_UNSUPPORTED, **warning)


def refused_instructions(refusal: events.Error, client_event_id: str | None) -> str:
    """A model that takes no persona is no fault of the client's, but too long a persona is."""
    param = "session.instructions"
    message = f"{param} has no effect: {refusal.message}"
    if refusal.code == Code.INVALID_EVENT:
        return unsupported({"param": param, "message": message}, client_event_id)
    return error(events.Error(refusal.code, message, param, request_id=client_event_id))


def _about(client_event_id: str | None) -> Json:
    return {"client_event_id": client_event_id} if client_event_id else {}
