"""`/v1/realtime?duplex=1`, as vLLM-Omni's `DuplexClient` speaks it.

Any `error` ends that client's loop, so what is only worth knowing goes in other events.
"""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping

import pybase64

from duplexfleet import events
from duplexfleet.conversation import new_id
from duplexfleet.errors import SERVERS_FAULT, Code, FleetError, excerpt
from duplexfleet.formats import PCM_24K
from duplexfleet.lockstep import FLOAT_24K, LockstepSetup
from duplexfleet.media import audio
from duplexfleet_gateway.connection import Connection, Frame
from duplexfleet_gateway.dialects.base import Admission, Admit, Reply
from duplexfleet_gateway.dialects.fields import as_json
from duplexfleet_gateway.dialects.lockstep import omni_session, options
from duplexfleet_gateway.dialects.lockstep.call import CallDialect
from duplexfleet_gateway.dialects.lockstep.omni_session import Json, Update, Updates, Wishes
from duplexfleet_gateway.dialects.realtime.dialect import RealtimeDialect
from duplexfleet_gateway.dialects.values import Value, message_in

CONFIG_TIMEOUT_S = 10.0

_YES, _NO = ("1", "true", "on"), ("0", "false", "off")
_CODES: dict[str, str] = {Code.AT_CAPACITY: "resource_exhausted"}
_NO_RESUME = "unsupported_session_resume"
# The model takes its own turns, and no event is numbered.
_TOLERATED = "input_audio_buffer.commit", "response.create", "session.event_ack"


def asks_for_duplex(query: Mapping[str, str]) -> bool:
    return query.get("duplex", "").lower() in _YES


class OmniDialect(CallDialect):
    max_message_bytes = RealtimeDialect.max_message_bytes

    def __init__(self) -> None:
        super().__init__()
        self._opening = LockstepSetup(output_format=PCM_24K)
        self._input_format, self._output_format = FLOAT_24K, PCM_24K
        self._named_model = ""
        self._updates = Updates(self._opening)
        self._warnings: options.Warnings = []  # About the query.
        self._response: int | None = None  # The one in progress.

    async def negotiate(self, connection: Connection, admit: Admit) -> Admission:
        query = connection.query
        setup = options.with_sampling(self._opening, options.query_value(query), self._warnings)
        self._named_model = query.get("model", "")
        speaks_first = (
            not self._named_model
            or query.get("autostart", "").lower() in _NO
            or query.get("resume", "").lower() in _YES
        )
        message = await _first_update(connection) if speaks_first else None
        if message is None:
            self._opening, self._updates = setup, Updates(setup)
        else:
            with _about(message):
                self._open_with(omni_session.wishes_in(message, setup, FLOAT_24K))
        return await self._admit(admit, self._named_model, self._opening)

    def decode(self, frame: Frame) -> Iterator[events.Input | Reply]:
        message = message_in(frame)
        with _about(message):
            yield from self._inputs(message)

    def _open_with(self, wishes: Wishes) -> None:
        self._opening = options.with_prompts(wishes.setup, wishes.voice, wishes.persona)
        self._named_model = self._named_model or wishes.model
        self._updates = Updates(self._opening)
        self._accept(wishes, None)

    def _inputs(self, message: Value) -> Iterator[events.Input | Reply]:
        event_id = _event_id(message)
        match kind := message["type"].text():
            case "input_audio_buffer.append":
                declared = message["format"], message["sample_rate_hz"]
                layout = omni_session.declared_format(self._input_format, *declared)
                audio.check_whole(data := message["audio"].audio(), layout)
                if data:
                    yield events.Audio(data, layout, request_id=event_id)
            case "input_audio_buffer.clear":  # Audio goes straight to the model: none is held.
                yield Reply(_event("input_audio_buffer.cleared"))
            case "session.update":
                usual = self._opening.but(output_format=self._output_format)
                wishes = omni_session.wishes_in(message, usual, self._input_format)
                if (update := self._accept(wishes, event_id)).restarts:
                    yield update.prime
                yield from map(Reply, self._answers(self._updates.take_unchanging()))
            case "playback.ack":
                yield from self._acknowledge(message)
            case "response.cancel":
                named = message["response_id"].text(default="")
                if not named or (self._response and named == self._response_id(self._response)):
                    yield events.Cancel(request_id=event_id)
            case "session.heartbeat":
                yield Reply(_event("session.heartbeat_ack", session_id=self._id))
            case "session.close":
                yield events.Finish()
            case "session.resume":
                raise _cannot_resume()
            case _ if kind not in _TOLERATED:
                complaint = f"unsupported event type: {excerpt(kind)}"
                raise FleetError(Code.UNKNOWN_EVENT, complaint, "type")

    def _accept(self, wishes: Wishes, event_id: str | None) -> Update:
        update = self._updates.add(wishes, event_id)
        sampling = options.with_prompts(wishes.setup, self._opening.voice, self._opening.persona)
        if sampling.but(output_format=self._opening.output_format) != self._opening:
            update.warnings.append(options.sampling_is_fixed())
        if wishes.model not in ("", self._named_model, self._model):
            model = Value(wishes.model, "session.model")
            update.warnings.append(options.warning(model, "cannot change once it has been chosen"))
        self._input_format, self._output_format = wishes.input_format, wishes.setup.output_format
        return update

    def _acknowledge(self, message: Value) -> Iterator[events.Input | Reply]:
        played_ms = message["played_ms"].integer()
        response_id = message["response_id"].text(default="")
        item_id = message["item_id"].text(default=response_id and f"item_{response_id}") or None
        receipt = {
            "type": "playback.acknowledged",
            "session_id": self._id,
            "item_id": item_id,
            "played_ms": played_ms,
            "committed_ms": (message["committed_ms"] or message["played_ms"]).integer(),
        }
        yield events.PlaybackAck(played_ms, item_id)
        yield Reply(_event("playback.acknowledged", event=receipt))

    def _frames(self, event: events.Output) -> Iterator[Frame]:
        match event:
            case events.Delta(index, events.Audio(data)):
                yield _event("response.output_audio.delta", **self._ids(index), **self._sound(data))
            case events.Delta(index, events.Text(text)):
                yield _event(
                    "response.output_audio_transcript.delta", **self._ids(index), delta=text
                )
            case events.ResponseStarted(index):
                self._response = index
                yield self._about_response("response.created", index, "in_progress")
            case events.ResponseEnded(index, status):
                self._response = None
                yield self._about_response("response.done", index, status)
            case events.Primed(setup):
                yield from self._primed(setup)
            case events.Dropped(count=frames):
                yield _event("input_audio_buffer.dropped", frames=frames)
            case events.Error():
                update = self._updates.take_refused(event.request_id)
                overtaken = self._answers(self._updates.take_unchanging())
                yield from [
                    _error(event, update.event_id if update else event.request_id),
                    *overtaken,
                ]
            case events.Closed(error=None):
                yield _event("session.closed", session_id=self._id, reason="client_close")
            case events.Closed(error=events.Error(code)) if self._updates.held is not None:
                yield _event("session.expired", session_id=self._id, reason=code)

    def _primed(self, setup: LockstepSetup) -> list[Frame]:
        """All is settled before anything is sent, since input is decoded between two sends."""
        is_first, self._updates.held = self._updates.held is None, setup
        answers = self._answers(self._updates.take_fulfilled())
        if is_first:
            return [self._about_session("session.created", self._warnings), *answers]
        return answers or [self._about_session("session.updated", [])]

    def _answers(self, updates: list[Update]) -> list[Frame]:
        return [self._about_session("session.updated", update.warnings) for update in updates]

    def _about_session(self, kind: str, warnings: options.Warnings) -> Frame:
        assert self._updates.held is not None
        session = omni_session.describe(self._updates.held, self._input_format, self._output_format)
        session |= {"id": self._id, "model": self._model}
        remarks = {"warnings": warnings} if warnings else {}
        return _event(kind, session_id=self._id, session=session, **remarks)

    def _about_response(self, kind: str, index: int, status: str) -> Frame:
        response = {"id": self._response_id(index), "object": "realtime.response", "status": status}
        return _event(kind, response_id=response["id"], response=response)

    def _response_id(self, index: int) -> str:
        return f"resp_{self._id.removeprefix('sess_')}_{index}"

    def _ids(self, index: int) -> Json:
        response_id = self._response_id(index)
        return {"response_id": response_id, "item_id": f"item_{response_id}"}

    def _sound(self, data: bytes) -> Json:
        made, wanted = self._opening.output_format, self._output_format
        if wanted != made:  # The worker keeps to the format with which the call was opened.
            data = audio.encode(audio.decode(data, made), wanted)
        return {
            "delta": pybase64.b64encode_as_string(data),
            "format": omni_session.FORMAT_NAMES[wanted.encoding],
            "sample_rate_hz": wanted.rate_hz,
        }


async def _first_update(connection: Connection) -> Value | None:
    """Any other event opens the call with defaults, and is left to be decoded."""
    try:
        async with asyncio.timeout(CONFIG_TIMEOUT_S):
            frame = await connection.receive()
    except TimeoutError:
        complaint = f"no session.update came within {CONFIG_TIMEOUT_S:g} s"
        raise FleetError(Code.CONFIG_TIMEOUT, complaint) from None
    message = message_in(frame)
    if message["type"].raw == "session.resume":
        raise _cannot_resume()
    if message["type"].raw == "session.update":
        return message
    connection.unread(frame)
    return None


@contextlib.contextmanager
def _about(message: Value) -> Iterator[None]:
    try:
        yield
    except FleetError as error:
        error.request_id = _event_id(message)
        raise


def _event_id(message: Value) -> str | None:
    return message["event_id"].text(default="") or None


def _cannot_resume() -> FleetError:
    return FleetError(_NO_RESUME, "this server does not resume sessions; open a new one")


def _event(kind: str, /, **fields: object) -> str:
    return as_json({"type": kind, "event_id": new_id("event"), **fields})


def _error(error: events.Error, event_id: str | None) -> Frame:
    details = {
        "type": "server_error" if error.code in SERVERS_FAULT else "invalid_request_error",
        "code": _CODES.get(error.code, error.code),
        "message": error.message,
        "param": error.field,
        "event_id": event_id,
    }
    return _event("error", error=details)
