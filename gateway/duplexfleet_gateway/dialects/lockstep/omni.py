"""`/v1/realtime?duplex=1`, as vLLM-Omni's `DuplexClient` speaks it.

Any `error` ends that client's loop, so what is only worth knowing goes in other events.
"""

from collections.abc import Iterable, Iterator, Mapping

import pybase64
from msgspec import Struct, field

from duplexfleet import events
from duplexfleet.conversation import new_id
from duplexfleet.errors import Code, FleetError
from duplexfleet.formats import PCM_24K, AudioFormat
from duplexfleet.lockstep import FLOAT_24K, LockstepSetup
from duplexfleet.media import audio
from duplexfleet_gateway.connection import Connection, Frame, first_frame
from duplexfleet_gateway.dialects import openai_style
from duplexfleet_gateway.dialects.base import NO, YES, Admission, Admit, Reply, Resumption
from duplexfleet_gateway.dialects.fields import Json, as_json, unknown_event
from duplexfleet_gateway.dialects.lockstep import omni_session, options
from duplexfleet_gateway.dialects.lockstep.call import CallDialect, admit_call
from duplexfleet_gateway.dialects.lockstep.omni_session import Wishes
from duplexfleet_gateway.dialects.lockstep.omni_updates import Update, Updates
from duplexfleet_gateway.dialects.realtime.dialect import RealtimeDialect
from duplexfleet_gateway.dialects.values import Value, message_in

CONFIG_TIMEOUT_S = 10.0

_CODES: dict[str, str] = {Code.AT_CAPACITY: "resource_exhausted"}
# The model takes its own turns, and the relay takes the acknowledgements that matter.
_TOLERATED = "input_audio_buffer.commit", "response.create", "session.event_ack"


def asks_for_duplex(query: Mapping[str, str]) -> bool:
    return query.get("duplex", "").lower() in YES


class _State(Struct):
    """A stored format: add fields with defaults, and rename none."""

    id: str
    opening: LockstepSetup  # Its sampling and output format. The prompts are in `updates`.
    updates: Updates
    input_format: AudioFormat = FLOAT_24K
    output_format: AudioFormat = PCM_24K
    named_model: str = ""
    model: str | None = None  # Once a worker has opened the call.
    warnings: options.Warnings = field(default_factory=list)  # About the query.
    response: int | None = None  # The one in progress.
    is_resumable: bool = False


class OmniDialect(CallDialect):
    name = "duplex"
    max_message_bytes = RealtimeDialect.max_message_bytes

    def __init__(self) -> None:
        opening = LockstepSetup(output_format=PCM_24K)
        self._state: _State = _State(new_id("sess"), opening, Updates(opening))
        self._token: str | None = None  # A client that resumes brings it along.

    async def negotiate(self, connection: Connection, admit: Admit) -> Admission | Resumption:
        query, state = connection.query, self._state
        setup = options.with_sampling(state.opening, options.query_value(query), state.warnings)
        state.named_model = query.get("model", "")
        speaks_first = (
            not state.named_model
            or query.get("autostart", "").lower() in NO
            or query.get("resume", "").lower() in YES
        )
        message = await _first_request(connection) if speaks_first else None
        if message is None:
            state.opening, state.updates = setup, Updates(setup)
        else:
            with openai_style.errors_about(message):
                if message["type"].raw == "session.resume":
                    return _resumption_in(message)
                self._open_with(omni_session.wishes_in(message, setup, FLOAT_24K))
        return await admit_call(admit, state.named_model, state.updates.granted, state.id)

    def decode(self, frame: Frame) -> Iterator[events.Input | Reply]:
        message = message_in(frame)
        with openai_style.errors_about(message):
            yield from self._inputs(message)

    def encode(self, event: events.Output) -> Iterator[Frame]:
        match event:
            case events.Delta(index, events.Audio(data)):
                yield _event("response.output_audio.delta", **self._ids(index), **self._sound(data))
            case events.Delta(index, events.Text(text)):
                yield _event(
                    "response.output_audio_transcript.delta", **self._ids(index), delta=text
                )
            case events.Opened(model=model):
                self._state.model = model
            case events.ResponseStarted(index):
                self._state.response = index
                yield self._about_response("response.created", index, "in_progress")
            case events.ResponseEnded(index, status):
                self._state.response = None
                yield self._about_response("response.done", index, status)
            case events.Primed(setup):
                yield from self._primed(setup)
            case events.Dropped(count=frames):
                yield _event("input_audio_buffer.dropped", frames=frames)
            case events.Error():
                update = self._state.updates.take_refused(event.request_id)
                overtaken = self._answers(self._state.updates.take_unchanging())
                yield from [
                    _error(event, update.event_id if update else event.request_id),
                    *overtaken,
                ]
            case events.Closed(error=None):
                yield _event("session.closed", session_id=self._state.id, reason="client_close")
            case events.Closed(error=events.Error(code)) if self._state.updates.held is not None:
                yield _event("session.expired", session_id=self._state.id, reason=code)

    def is_resumable(self, query: Mapping[str, str]) -> bool:
        return query.get("resume", "").lower() not in NO

    def offer_resume(self, token: str, hold_s: float) -> Iterable[Frame]:
        """The token waits for `session.created`."""
        self._token, self._state.is_resumable = token, True
        return ()

    def resumed(self, token: str) -> Json:
        self._token = token
        return super().resumed(token) | {"session_id": self._state.id, "session": self._session()}

    def _open_with(self, wishes: Wishes) -> None:
        state = self._state
        state.opening, state.named_model = wishes.setup, state.named_model or wishes.model
        state.updates = Updates(options.with_prompts(wishes.setup, wishes.voice, wishes.persona))
        self._accept(wishes, None)

    def _inputs(self, message: Value) -> Iterator[events.Input | Reply]:
        event_id = openai_style.event_id_in(message)
        match kind := message["type"].text():
            case "input_audio_buffer.append":
                declared = message["format"], message["sample_rate_hz"]
                layout = omni_session.declared_format(self._state.input_format, *declared)
                audio.check_whole(data := message["audio"].audio(), layout)
                if data:
                    yield events.Audio(data, layout, request_id=event_id)
            case "input_audio_buffer.clear":  # Audio goes straight to the model: none is held.
                yield Reply(_event("input_audio_buffer.cleared"))
            case "session.update":
                usual = self._state.opening.but(output_format=self._state.output_format)
                wishes = omni_session.wishes_in(message, usual, self._state.input_format)
                if (update := self._accept(wishes, event_id)).restarts:
                    yield update.prime
                yield from map(Reply, self._answers(self._state.updates.take_unchanging()))
            case "playback.ack":
                yield from self._acknowledge(message)
            case "response.cancel":
                named = message["response_id"].text(default="")
                index = self._state.response
                if not named or (index and named == self._response_id(index)):
                    yield events.Cancel(request_id=event_id)
            case "session.heartbeat":
                yield Reply(_event("session.heartbeat_ack", session_id=self._state.id))
            case "session.close":
                yield events.Finish()
            case "session.resume":
                complaint = "session.resume must be the first message, with autostart=0 in the URL"
                raise FleetError(Code.INVALID_SESSION_RESUME, complaint, "type")
            case _ if kind not in _TOLERATED:
                raise unknown_event(kind)

    def _accept(self, wishes: Wishes, event_id: str | None) -> Update:
        state = self._state
        update = state.updates.add(wishes, event_id)
        if wishes.setup.but(output_format=state.opening.output_format) != state.opening:
            update.warnings.append(options.sampling_is_fixed())
        if wishes.model not in ("", state.named_model, state.model):
            model = Value(wishes.model, "session.model")
            update.warnings.append(options.warning(model, "cannot change once it has been chosen"))
        state.input_format, state.output_format = wishes.input_format, wishes.setup.output_format
        return update

    def _acknowledge(self, message: Value) -> Iterator[events.Input | Reply]:
        played_ms = message["played_ms"].integer()
        response_id = message["response_id"].text(default="")
        item_id = message["item_id"].text(default=response_id and f"item_{response_id}") or None
        receipt = {
            "type": "playback.acknowledged",
            "session_id": self._state.id,
            "item_id": item_id,
            "played_ms": played_ms,
            "committed_ms": (message["committed_ms"] or message["played_ms"]).integer(),
        }
        yield events.PlaybackAck(played_ms, item_id)
        yield Reply(_event("playback.acknowledged", event=receipt))

    def _primed(self, setup: LockstepSetup) -> list[Frame]:
        """All is settled before anything is sent, since input is decoded between two sends."""
        is_first, self._state.updates.held = self._state.updates.held is None, setup
        answers = self._answers(self._state.updates.take_fulfilled())
        if is_first:
            offer = {"resume_token": self._token} if self._token else {}
            return [self._about_session("session.created", self._state.warnings, **offer), *answers]
        return answers or [self._about_session("session.updated", [])]

    def _answers(self, updates: list[Update]) -> list[Frame]:
        return [self._about_session("session.updated", update.warnings) for update in updates]

    def _about_session(self, kind: str, warnings: options.Warnings, **fields: object) -> Frame:
        remarks = {"warnings": warnings} if warnings else {}
        return _event(kind, session_id=self._state.id, session=self._session(), **fields, **remarks)

    def _session(self) -> Json | None:
        """It is not known until the model is listening."""
        state = self._state
        if state.updates.held is None:
            return None
        described = omni_session.describe(
            state.updates.held, state.input_format, state.output_format, state.is_resumable
        )
        return described | {"id": state.id, "model": state.model}

    def _about_response(self, kind: str, index: int, status: str) -> Frame:
        response = {"id": self._response_id(index), "object": "realtime.response", "status": status}
        return _event(kind, response_id=response["id"], response=response)

    def _response_id(self, index: int) -> str:
        return f"resp_{self._state.id.removeprefix('sess_')}_{index}"

    def _ids(self, index: int) -> Json:
        response_id = self._response_id(index)
        return {"response_id": response_id, "item_id": f"item_{response_id}"}

    def _sound(self, data: bytes) -> Json:
        made, wanted = self._state.opening.output_format, self._state.output_format
        if wanted != made:  # The worker keeps to the format with which the call was opened.
            data = audio.encode(audio.decode(data, made), wanted)
        return {
            "delta": pybase64.b64encode_as_string(data),
            "format": omni_session.FORMAT_NAMES[wanted.encoding],
            "sample_rate_hz": wanted.rate_hz,
        }


async def _first_request(connection: Connection) -> Value | None:
    """Any event but these two opens the call with defaults, and is left to be decoded."""
    frame = await first_frame(connection, "session.update", CONFIG_TIMEOUT_S)
    message = message_in(frame)
    if message["type"].raw in ("session.update", "session.resume"):
        return message
    connection.unread(frame)
    return None


def _resumption_in(message: Value) -> Resumption:
    """The token names the session, so `session_id` is not read."""
    last = message["last_received_server_event_seq"]
    try:
        return Resumption(message["resume_token"].name(), last.integer() if last else 0)
    except FleetError as error:
        error.code = Code.INVALID_SESSION_RESUME  # At other codes the client would try again.
        raise


def _event(kind: str, /, **fields: object) -> str:
    return as_json(openai_style.server_event(kind, **fields))


def _error(error: events.Error, event_id: str | None) -> Frame:
    ours = {"code": _CODES.get(error.code, error.code), "event_id": event_id}
    return _event("error", error=openai_style.described(error) | ours)
