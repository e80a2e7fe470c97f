"""The route's handshake and server events."""

import uuid
from collections.abc import Iterable

import pybase64
from msgspec import Struct

from duplexfleet import events
from duplexfleet_gateway.connection import Connection, Frame
from duplexfleet_gateway.dialects.base import Admission, Admit, Dialect
from duplexfleet_gateway.dialects.fields import as_json
from duplexfleet_gateway.dialects.mage_vl.parsing import parse


class _State(Struct):
    """A stored format: add fields with defaults, and rename none."""

    latest_index: int = 0
    skipped_windows: int = 0


class MageVLDialect(Dialect):
    name = "mage-vl"
    warns_of_rate = True

    def __init__(self) -> None:
        self._state: _State = _State()

    async def negotiate(self, connection: Connection, admit: Admit) -> Admission:
        session_id = connection.query.get("session_id") or f"mage-{uuid.uuid4().hex}"
        return await admit(connection.query.get("model") or "vision", events.Open(session_id))

    def decode(self, frame: Frame) -> Iterable[events.Input]:
        return (parse(frame),)

    def encode(self, event: events.Output) -> Iterable[Frame]:
        message = self._message(event)
        return () if message is None else (as_json(message),)

    def _message(self, event: events.Output) -> dict[str, object] | None:
        match event:
            case events.Delta(index, content):
                return _about(index, "delta", modality=content.modality, data=_data(content))
            case events.Opened():
                return {
                    "type": "session.created",
                    "session_id": event.session_id,
                    "model": event.model,
                    "capabilities": {
                        "input_modalities": event.input_modalities,
                        "output_modalities": event.output_modalities,
                        "proactive": event.proactive,
                    },
                }
            case events.ResponseStarted(index, summary):
                self._state.latest_index = index
                return ((summary and summary.metadata) or {}) | _about(index, "created")
            case events.ResponseEnded(index, "cancelled", reason):
                return _about(index, "cancelled", reason=reason)
            case events.ResponseEnded(index, status):
                skipped = self._state.skipped_windows
                return _about(index, "done", status=status, skipped_windows=skipped)
            case events.NothingToCancel():
                return _about(self._state.latest_index, "cancelled", reason="no_response")
            case events.Dropped(count=count):
                # Not an event of its own: existing clients would not expect one.
                self._state.skipped_windows += count
            case events.Error(code, message, field):
                return {"type": "error", "message": message, "code": code, "field": field}
        return None


def _about(index: int, happening: str, **fields: object) -> dict[str, object]:
    return {"type": f"response.{happening}", "response_index": index, **fields}


def _data(content: events.Content) -> object:
    match content:
        case events.Audio(data) | events.VideoChunk(data=data):
            return pybase64.b64encode_as_string(data)
        case events.Text(text):
            return text
        case events.CallDelta(call_id, name, arguments):
            return {"call_id": call_id, "name": name, "arguments": arguments}
        case events.Custom(data=data):
            return data
