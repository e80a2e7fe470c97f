"""`/v1/realtime?duplex=1`, as vLLM-Omni's `DuplexClient` speaks it.

That client stops at any `error` event, so warnings and dropped frames are reported in other events.
"""

from collections.abc import Iterable, Iterator, Mapping

import pybase64
from msgspec import Struct, field

from duplexfleet import events, json
from duplexfleet.conversation import new_id
from duplexfleet.errors import Code, FleetError
from duplexfleet.lockstep import FLOAT_24K, LockstepSetup
from duplexfleet.media import audio
from duplexfleet.media.formats import PCM_24K, AudioFormat
from duplexfleet.media.partial_sample import PartialSample
from duplexfleet_gateway.dialects import openai_style
from duplexfleet_gateway.dialects.base import (
    NO,
    YES,
    AwaitFrame,
    DirectReply,
    OpenRequest,
    ResumeRequest,
)
from duplexfleet_gateway.dialects.fields import Json, unknown_event
from duplexfleet_gateway.dialects.lockstep import omni_session, options
from duplexfleet_gateway.dialects.lockstep.call import CallDialect, open_call
from duplexfleet_gateway.dialects.lockstep.omni_session import RequestedSettings
from duplexfleet_gateway.dialects.lockstep.omni_updates import PendingUpdate, PendingUpdates
from duplexfleet_gateway.dialects.realtime.dialect import RealtimeDialect
from duplexfleet_gateway.dialects.values import Value, message_in
from duplexfleet_gateway.transports.base import Frame, Handshake

CONFIG_TIMEOUT_S = 10.0

_CODES: dict[str, str] = {Code.AT_CAPACITY: "resource_exhausted"}
# The model decides by itself when to speak, so the first two mean nothing here. In a resumable
# session, the gateway reads `session.event_ack` before the dialect could see it.
_IGNORED = "input_audio_buffer.commit", "response.create", "session.event_ack"


def asks_for_duplex(query: Mapping[str, str]) -> bool:
    return query.get("duplex", "").lower() in YES


class _OmniDialectState(Struct):
    """The dialect's checkpoint. Give new fields defaults, and change no stored name."""

    id: str
    opening: LockstepSetup  # The call's sampling and output format. `updates` has the prompts.
    updates: PendingUpdates
    input_format: AudioFormat = FLOAT_24K
    output_format: AudioFormat = PCM_24K
    named_model: str = ""
    model: str | None = None  # The worker's model id. None until a worker has opened the call.
    warnings: options.Warnings = field(default_factory=list)  # About the URL's settings.
    response: int | None = None  # The index of the response in progress.
    is_resumable: bool = False
    partial_sample: PartialSample = PartialSample()


class OmniDialect(CallDialect):
    """Translates a lockstep call to and from events in the style of OpenAI's Realtime protocol.

    It owns the audio formats of both directions, and the `session.update` events that await an
    answer. Unlike the others, this protocol has its own way to resume, which is on by default.
    """

    name = "duplex"
    max_message_bytes = RealtimeDialect.max_message_bytes

    def __init__(self) -> None:
        opening = LockstepSetup(output_format=PCM_24K)
        self._state: _OmniDialectState = _OmniDialectState(
            new_id("sess"), opening, PendingUpdates(opening)
        )
        # The resume token is a secret, so it is not stored. A client that resumes supplies it.
        self._token: str | None = None

    def start(self, handshake: Handshake, session_json: bytes | None) -> OpenRequest | AwaitFrame:
        query, state = handshake.query, self._state
        setup = options.with_sampling(state.opening, options.query_value(query), state.warnings)
        state.opening, state.updates = setup, PendingUpdates(setup)
        state.named_model = query.get("model", "")
        client_speaks_first = (
            not state.named_model
            or query.get("autostart", "").lower() in NO
            or query.get("resume", "").lower() in YES
        )
        if client_speaks_first:
            return AwaitFrame(expected="session.update", timeout_s=CONFIG_TIMEOUT_S)
        return self._open_request()

    def on_first_frame(self, frame: Frame) -> OpenRequest | ResumeRequest:
        message = message_in(frame)
        with openai_style.errors_about(message):
            match message["type"].raw:
                case "session.resume":
                    return _resume_request_in(message)
                case "session.update":
                    requested = omni_session.settings_in(message, self._state.opening, FLOAT_24K)
                    self._open_with(requested)
                    return self._open_request()
        return self._open_request(
            first_input_frame=frame
        )  # The call opens with the URL's settings.

    def decode(self, frame: Frame) -> Iterator[events.Input | DirectReply]:
        message = message_in(frame)
        with openai_style.errors_about(message):
            yield from self._inputs(message)

    def encode(self, event: events.Output) -> Iterator[Frame]:
        match event:
            case events.Delta(index, events.Audio(data)):
                yield _event(
                    "response.output_audio.delta", **self._ids(index), **self._audio_fields(data)
                )
            case events.Delta(index, events.Text(text)):
                yield _event(
                    "response.output_audio_transcript.delta", **self._ids(index), delta=text
                )
            case events.Opened(model=model):
                self._state.model = model
            case events.ResponseStarted(index):
                self._state.response = index
                yield self._response_event("response.created", index, "in_progress")
            case events.ResponseEnded(index, status):
                self._state.response = None
                yield self._response_event("response.done", index, status)
            case events.Primed(setup):
                yield from self._primed(setup)
            case events.Dropped(count=frames):
                yield _event("input_audio_buffer.dropped", frames=frames)
            case events.Error():
                update = self._state.updates.take_refused(event.request_id)
                unblocked = self._answers(self._state.updates.take_without_restart())
                yield from [
                    _error(event, update.event_id if update else event.request_id),
                    *unblocked,
                ]
            case events.Closed(error=None):
                yield _event("session.closed", session_id=self._state.id, reason="client_close")
            case events.Closed(error=events.Error(code)) if self._has_greeted:
                yield _event("session.expired", session_id=self._state.id, reason=code)

    def is_resumable(self, query: Mapping[str, str]) -> bool:
        return query.get("resume", "").lower() not in NO

    def offer_resume(self, token: str, hold_s: float) -> Iterable[Frame]:
        """Send nothing yet, since this protocol gives the token in `session.created`."""
        self._token, self._state.is_resumable = token, True
        return ()

    def resumed(self, token: str) -> Json:
        self._token = token
        return super().resumed(token) | {"session_id": self._state.id, "session": self._session()}

    @property
    def _has_greeted(self) -> bool:
        return self._state.updates.reported is not None

    def _open_request(self, first_input_frame: Frame | None = None) -> OpenRequest:
        state = self._state
        return open_call(state.named_model, state.updates.granted, state.id, first_input_frame)

    def _open_with(self, requested: RequestedSettings) -> None:
        state = self._state
        state.opening, state.named_model = requested.setup, state.named_model or requested.model
        state.updates = PendingUpdates(
            options.with_prompts(requested.setup, requested.voice, requested.persona)
        )
        self._accept(requested, None)

    def _inputs(self, message: Value) -> Iterator[events.Input | DirectReply]:
        event_id = openai_style.event_id_in(message)
        match kind := message["type"].text():
            case "input_audio_buffer.append":
                declared = message["format"], message["sample_rate_hz"]
                audio_format = omni_session.declared_format(self._state.input_format, *declared)
                partial, given = self._state.partial_sample, message["audio"].audio()
                data, self._state.partial_sample = partial.join(given, audio_format)
                if data:
                    yield events.Audio(data, audio_format, request_id=event_id)
            case "input_audio_buffer.clear":  # Audio goes straight to the model: none is buffered.
                self._state.partial_sample = PartialSample()
                yield DirectReply(_event("input_audio_buffer.cleared"))
            case "session.update":
                current = self._state.opening.but(output_format=self._state.output_format)
                requested = omni_session.settings_in(message, current, self._state.input_format)
                if (update := self._accept(requested, event_id)).restarts:
                    yield update.prime
                answers = self._answers(self._state.updates.take_without_restart())
                yield from map(DirectReply, answers)
            case "playback.ack":
                yield from self._acknowledge(message)
            case "response.cancel":
                named = message["response_id"].text(default="")
                index = self._state.response
                if not named or (index and named == self.response_id(index)):
                    yield events.Cancel(request_id=event_id)
            case "session.heartbeat":
                yield DirectReply(_event("session.heartbeat_ack", session_id=self._state.id))
            case "session.close":
                yield events.Finish()
            case "session.resume":
                reason = "session.resume must be the first message, with autostart=0 in the URL"
                raise FleetError(Code.INVALID_SESSION_RESUME, reason, "type")
            case _ if kind not in _IGNORED:
                raise unknown_event(kind)

    def _accept(self, requested: RequestedSettings, event_id: str | None) -> PendingUpdate:
        """Queue an update for its answer. Its audio formats need no worker, and apply at once."""
        state = self._state
        update = state.updates.add(requested, event_id)
        if requested.setup.but(output_format=state.opening.output_format) != state.opening:
            update.warnings.append(options.sampling_is_fixed())
        if requested.model not in ("", state.named_model, state.model):
            model = Value(requested.model, "session.model")
            update.warnings.append(options.warning(model, "cannot change once it has been chosen"))
        state.input_format = requested.input_format
        state.output_format = requested.setup.output_format
        return update

    def _acknowledge(self, message: Value) -> Iterator[events.Input | DirectReply]:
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
        yield DirectReply(_event("playback.acknowledged", event=receipt))

    def _primed(self, setup: LockstepSetup) -> list[Frame]:
        """Answer the updates that the worker has now applied. The first `Primed` also greets."""
        is_first = not self._has_greeted
        self._state.updates.reported = setup
        answers = self._answers(self._state.updates.take_fulfilled())
        if is_first:
            offer = {"resume_token": self._token} if self._token else {}
            return [self._session_event("session.created", self._state.warnings, **offer), *answers]
        return answers or [self._session_event("session.updated", [])]

    def _answers(self, updates: list[PendingUpdate]) -> list[Frame]:
        return [self._session_event("session.updated", update.warnings) for update in updates]

    def _session_event(self, kind: str, warnings: options.Warnings, **fields: object) -> Frame:
        if warnings:
            fields["warnings"] = warnings
        return _event(kind, session_id=self._state.id, session=self._session(), **fields)

    def _session(self) -> Json | None:
        """Describe the session, or return None if the worker has not yet reported its prompts."""
        state = self._state
        if state.updates.reported is None:
            return None
        described = omni_session.describe(
            state.updates.reported, state.input_format, state.output_format, state.is_resumable
        )
        return described | {"id": state.id, "model": state.model}

    def _response_event(self, kind: str, index: int, status: str) -> Frame:
        response = {"id": self.response_id(index), "object": "realtime.response", "status": status}
        return _event(kind, response_id=response["id"], response=response)

    def response_id(self, index: int) -> str:
        return f"resp_{self._state.id.removeprefix('sess_')}_{index}"

    def _ids(self, index: int) -> Json:
        response_id = self.response_id(index)
        return {"response_id": response_id, "item_id": f"item_{response_id}"}

    def _audio_fields(self, data: bytes) -> Json:
        made, wanted = self._state.opening.output_format, self._state.output_format
        if wanted != made:  # The worker keeps to the format with which the call was opened.
            data = audio.encode(audio.decode(data, made), wanted)
        return {
            "delta": pybase64.b64encode_as_string(data),
            "format": omni_session.FORMAT_NAMES[wanted.encoding],
            "sample_rate_hz": wanted.rate_hz,
        }


def _resume_request_in(message: Value) -> ResumeRequest:
    """Read `session.resume`. The token identifies the session, so `session_id` is ignored."""
    last = message["last_received_server_event_seq"]
    try:
        return ResumeRequest(message["resume_token"].name(), last.integer() if last else 0)
    except FleetError as error:
        # `DuplexClient` gives up at this code. At any other, it would send the same message again.
        error.code = Code.INVALID_SESSION_RESUME
        raise


def _event(kind: str, /, **fields: object) -> str:
    return json.encode_text(openai_style.server_event(kind, **fields))


def _error(error: events.Error, event_id: str | None) -> Frame:
    overrides = {"code": _CODES.get(error.code, error.code), "event_id": event_id}
    return _event("error", error=openai_style.described(error) | overrides)
