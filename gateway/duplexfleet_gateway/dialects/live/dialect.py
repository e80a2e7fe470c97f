"""`/v1/live/sessions`, as OpenAI's SDK and the Live clients of LiveKit and Pipecat speak it."""

from collections.abc import Iterable, Iterator

import pybase64
from msgspec import Struct, field

from duplexfleet import events, json
from duplexfleet.conversation import new_id
from duplexfleet.errors import Code, FleetError
from duplexfleet.lockstep import FRAME_S, RATE_HZ, LockstepSetup
from duplexfleet.media import audio
from duplexfleet.media.audio import Samples
from duplexfleet.media.formats import PCM_24K, AudioFormat
from duplexfleet.media.partial_sample import PartialSample
from duplexfleet.media.resampling import MovableResampler, ResamplerTail
from duplexfleet_gateway.dialects import openai_style
from duplexfleet_gateway.dialects.base import AwaitFrame, DirectReply, OpenRequest, Step
from duplexfleet_gateway.dialects.fields import Json, unknown_event
from duplexfleet_gateway.dialects.live import config, messages
from duplexfleet_gateway.dialects.lockstep import options
from duplexfleet_gateway.dialects.lockstep.call import CallDialect, open_call
from duplexfleet_gateway.dialects.realtime.dialect import RealtimeDialect
from duplexfleet_gateway.dialects.values import Value, message_in
from duplexfleet_gateway.transports.base import Frame, Handshake

STATE_VERSION = 1
USAGE_INTERVAL_S = 5  # Of the model's audio.

START = "session.start"
_FRAME_MS = round(FRAME_S * 1000)
_NO_TEXT = "this model takes no text once a call has begun"
_NO_BACKEND = "this model delegates nothing, so the session has no backend"
_UNSUPPORTED_EVENTS = {
    "session.instructions.append": _NO_TEXT,
    "session.thinking.append": _NO_TEXT,
    "session.commentary.append": _NO_TEXT,
    "session.output_audio.fixture.play": "only the model's own audio is played",
    "response.create": _NO_BACKEND,
    "response.item.create": _NO_BACKEND,
    "decision.create": _NO_BACKEND,
    "decision.item.create": _NO_BACKEND,
    "decision.item.delete": _NO_BACKEND,
}
_NOTICES = {
    "session.waiting": "the fleet is full, and this call waits in line",
    "session.moving": "the call has lost its worker, and waits for another",
    "session.moved": "the call has a worker again",
    "session.resumable": "this token resumes the call on any gateway",
    "session.resumed": "the call goes on",
    "session.replaced": "the call has been resumed on another connection",
    "session.input_audio.dropped": "the model fell behind, and did not hear some frames",
}
_CLOSE_REASONS: dict[str, str] = {Code.IDLE_TIMEOUT: "expired", Code.KICKED: "close_requested"}


class _Startup(Struct):
    """What is needed only until `session.started` has been sent."""

    event_id: str | None = None
    warnings: options.Warnings = field(default_factory=list)
    has_taken_start: bool = False  # `decode` has been given `session.start`.
    # The worker answers the opening with `Primed`, and instructions with `Primed` or an error.
    awaited_answers: int = 1
    persona: str = ""  # As the worker last reported it.
    error: events.Error | None = None  # Why the worker has refused the instructions.


class _LiveDialectState(Struct):
    """The dialect's checkpoint. Give new fields defaults, and change no stored name."""

    id: str
    version: int = STATE_VERSION
    startup: _Startup | None = field(default_factory=_Startup)
    model: str = ""
    voice: str = ""
    audio_format: AudioFormat = PCM_24K  # Of both directions.
    is_muted: bool = False
    partial_sample: PartialSample = PartialSample()
    output_tail: ResamplerTail = ResamplerTail()
    output_samples: int = 0  # At the model's rate. This is the session's timeline, and its usage.
    close_event_id: str | None = None


class LiveDialect(CallDialect):
    """Translates a lockstep call to and from the events of OpenAI's Live protocol.

    It owns the session's timeline, the mute, and the conversion of the model's audio to the
    client's format. What a lockstep model cannot do is answered with `info`, and the call goes on.

    Stock clients always send instructions, and a worker refuses to open a call with a persona if
    its model takes none. So the call opens without them, and they follow as a `Prime`, whose
    refusal ends nothing. The extra priming is of the default prompt, which a worker has cached.
    """

    name = "live"
    max_message_bytes = RealtimeDialect.max_message_bytes
    tick_s = FRAME_S

    def __init__(self) -> None:
        self._state: _LiveDialectState = _LiveDialectState(new_id("sess"))
        self._query = Value({}, "")
        self._resampler = MovableResampler(RATE_HZ)

    def start(self, handshake: Handshake, session_json: bytes | None) -> Step:
        self._query = options.query_value(handshake.query)
        # Pipecat connects long before it starts a session, so only the idle timeout applies.
        return AwaitFrame(expected=START)

    def on_first_frame(self, frame: Frame) -> OpenRequest:
        message = message_in(frame)
        with openai_style.errors_about(message):
            if message["type"].raw != START:
                raise FleetError(Code.INVALID_EVENT, f"the first event must be {START}", "type")
            asked = config.config_in(message["session"])
            return self._open(asked, openai_style.event_id_in(message), frame)

    def decode(self, frame: Frame) -> Iterator[events.Input | DirectReply]:
        message = message_in(frame)
        with openai_style.errors_about(message):
            yield from self._inputs(message)

    def on_tick(self) -> Iterator[events.Input]:
        """Keep a muted call's model going, whether or not its client still sends audio."""
        if self._state.is_muted and self._state.startup is None:
            # The call's own rate is kept, since a change would restart the worker's resampler.
            silence_format = AudioFormat("pcm_s16le", self._state.audio_format.rate_hz)
            samples = round(FRAME_S * silence_format.rate_hz)
            yield events.Audio(bytes(samples * silence_format.frame_bytes), silence_format)

    def encode(self, event: events.Output) -> Iterator[Frame]:
        state = self._state
        match event:
            case events.Delta(content=events.Audio(data)):
                yield from self._model_audio(data)
            case events.Delta(content=events.Text(text)):
                # A frame's text comes right after its audio.
                end_ms = state.output_samples * 1000 // RATE_HZ
                times = {"start_ms": max(end_ms - _FRAME_MS, 0), "end_ms": end_ms}
                yield messages.event("session.output_transcript.delta", delta=text, **times)
            case events.ResponseEnded():
                yield from self._resampled_audio(self._resampler.flush())
            case events.Opened(model=model):
                state.model = model
            case events.Primed(setup) if state.startup:
                state.voice, state.startup.persona = setup.voice, setup.persona
                yield from self._count_answer(state.startup)
            case events.Error(request_id=request_id) if state.startup and request_id == state.id:
                state.startup.error = event
                yield from self._count_answer(state.startup)
            case events.Error():
                yield messages.error(event)
            case events.Dropped(count=frames):
                notice = self.notice("session.input_audio.dropped", frames=frames)
                yield json.encode_text(notice)
            case events.Closed(error) if state.startup is None:
                yield self._closed(error)

    def has_greeted_with(self, event: events.Output) -> bool:
        return self._state.startup is None

    def notice(self, kind: str, /, **fields: object) -> Json:
        """The SDK's types allow no new events, so the fleet's own are sent as `info`."""
        return openai_style.server_event("info", code=kind, message=_NOTICES[kind], **fields)

    def restore(self, state: bytes) -> None:
        super().restore(state)
        if (version := self._state.version) != STATE_VERSION:
            message = f"this gateway cannot read a Live session's state of version {version}"
            raise FleetError(Code.INVALID_SESSION_RESUME, message)
        rate_hz = self._state.audio_format.rate_hz
        self._resampler = MovableResampler(rate_hz, self._state.output_tail)

    def _open(self, asked: config.SessionConfig, event_id: str | None, start: Frame) -> OpenRequest:
        """`start` comes back to `decode` after admission, which then sends the instructions."""
        state = self._state
        state.startup = _Startup(event_id, asked.warnings, awaited_answers=1 + bool(asked.persona))
        state.audio_format = asked.audio_format
        self._resampler = MovableResampler(state.audio_format.rate_hz)
        setup = LockstepSetup(asked.voice, output_format=PCM_24K)
        setup = options.with_sampling(setup, self._query, state.startup.warnings)
        model = config.fleet_model(self._query["model"].text(default="")) or asked.model
        return open_call(model, setup, state.id, first_input_frame=start)

    def _inputs(self, message: Value) -> Iterator[events.Input | DirectReply]:
        state, event_id = self._state, openai_style.event_id_in(message)
        match kind := message["type"].text():
            case "session.input_audio.append":
                yield from self._caller_audio(message["audio"].audio(), event_id)
            case "session.input_audio.mute" | "session.input_audio.unmute":
                state.is_muted = kind == "session.input_audio.mute"
                yield DirectReply(messages.event(f"{kind}d", event_id))
            case "session.update":
                yield from self._update(message["session"], event_id)
            case "session.close":
                state.close_event_id = event_id
                yield events.Finish()
            case "session.start" if state.startup and not state.startup.has_taken_start:
                state.startup.has_taken_start = True
                if persona := config.config_in(message["session"]).persona:
                    # The session's id marks the answer, since no client can know it yet.
                    yield events.Prime(persona=persona, request_id=state.id)
            case "session.start":
                raise FleetError(Code.INVALID_EVENT, f"{START} must be sent only once", "type")
            case _ if kind in _UNSUPPORTED_EVENTS:
                warning = {"message": f"{kind} has no effect: {_UNSUPPORTED_EVENTS[kind]}"}
                yield DirectReply(messages.unsupported(warning, event_id))
            case _:
                raise unknown_event(kind)

    def _caller_audio(self, given: bytes, event_id: str | None) -> Iterator[events.Input]:
        state = self._state
        # Muted audio is counted too, so that the first sample after the mute is read whole.
        data, state.partial_sample = state.partial_sample.join(given, state.audio_format)
        if data and not state.is_muted:
            yield events.Audio(data, state.audio_format, request_id=event_id)

    def _update(self, session: Value, event_id: str | None) -> Iterator[DirectReply]:
        """Nothing that may change has any effect here, so an update is only acknowledged."""
        warnings = config.warnings_about(session)
        if self._state.startup is not None:
            raise FleetError(Code.INVALID_EVENT, "session.update must wait for session.started")
        yield DirectReply(messages.event("session.updated", event_id, session=self._session()))
        yield from (DirectReply(messages.unsupported(warning, event_id)) for warning in warnings)

    def _count_answer(self, startup: _Startup) -> list[Frame]:
        """Greet the client once the worker has given its last answer about the call's prompts."""
        startup.awaited_answers -= 1
        if startup.awaited_answers:
            return []
        self._state.startup, event_id = None, startup.event_id
        # Only this event has the instructions, which are too long to keep in every checkpoint.
        session = self._session() | {"instructions": startup.persona or None}
        frames: list[Frame] = [messages.event("session.started", event_id, session=session)]
        if startup.error is not None:
            frames.append(messages.refused_instructions(startup.error, event_id))
        return frames + [messages.unsupported(warning, event_id) for warning in startup.warnings]

    def _model_audio(self, data: bytes) -> Iterator[Frame]:
        state, seconds_before = self._state, self._seconds
        state.output_samples += len(data) // PCM_24K.frame_bytes
        if state.audio_format == PCM_24K:
            yield from self._audio_frames(data)
        else:
            samples = self._resampler.feed(audio.decode(data, PCM_24K), RATE_HZ)
            yield from self._resampled_audio(samples)
        if self._seconds // USAGE_INTERVAL_S > seconds_before // USAGE_INTERVAL_S:
            yield messages.event("session.usage.updated", usage={"seconds": self._seconds})

    def _resampled_audio(self, samples: Samples) -> Iterator[Frame]:
        self._state.output_tail = self._resampler.tail
        if len(samples):
            yield from self._audio_frames(audio.encode(samples, self._state.audio_format))

    def _audio_frames(self, data: bytes) -> Iterable[Frame]:
        delta = pybase64.b64encode_as_string(data)
        yield messages.event("session.output_audio.delta", delta=delta)

    def _closed(self, error: events.Error | None) -> Frame:
        reason = _CLOSE_REASONS.get(error.code, "connection_lost") if error else "close_requested"
        final = {"reason": reason, "session": self._session(), "usage": {"seconds": self._seconds}}
        return messages.event("session.closed", self._state.close_event_id, **final)

    @property
    def _seconds(self) -> int:
        return self._state.output_samples // RATE_HZ

    def _session(self) -> Json:
        state = self._state
        declared_format = None if self.playout_terms else state.audio_format
        return config.describe(state.id, state.model, state.voice, declared_format)
