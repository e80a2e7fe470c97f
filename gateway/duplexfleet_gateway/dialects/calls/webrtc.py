"""A WebRTC call: events on the data channel as on a WebSocket, and audio beside them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace as replace_fields

from msgspec.structs import replace

from duplexfleet import events, json
from duplexfleet.conversation import Setup
from duplexfleet.media.formats import PCM_24K
from duplexfleet_gateway.dialects.base import Dialect, DirectReply, OpenRequest
from duplexfleet_gateway.dialects.calls.session import keeping_format, lockstep_prompts, voice_setup
from duplexfleet_gateway.dialects.lockstep.omni import OmniDialect
from duplexfleet_gateway.dialects.openai_style import server_event
from duplexfleet_gateway.dialects.playout import (
    FRAME_MS,
    AudioDue,
    ClearPlayout,
    PlayoutCommand,
    PlayoutEvent,
    PlayoutTerms,
)
from duplexfleet_gateway.dialects.realtime.dialect import RealtimeDialect
from duplexfleet_gateway.dialects.realtime.openai_settings import transcribing
from duplexfleet_gateway.dialects.values import Value, message_in
from duplexfleet_gateway.transports.base import Frame, Handshake

_CLEAR = "output_audio_buffer.clear"
# Audio that has been sent cannot be taken back, so little is sent ahead.
_VOICE_TERMS = PlayoutTerms(PCM_24K, max_chunk_ms=FRAME_MS, lead_s=0.04)
LOCKSTEP_TERMS = replace_fields(_VOICE_TERMS, max_delay_s=0.4)


class WebRtcDialect(Dialect):
    """Takes the audio out of another dialect, which goes on translating all else.

    Binary frames are the audio of both directions, as `PCM_24K`. The worker's goes through the
    playout layer, whose events become OpenAI's `output_audio_buffer.*`. The call's keys for DTLS
    are in its gateway, so it cannot be resumed, and this dialect has no checkpoint.
    """

    name = "webrtc"

    def __init__(self, inner: RealtimeDialect | OmniDialect, request: OpenRequest) -> None:
        self.greeting_event_type = inner.greeting_event_type
        self._inner = inner
        self._request = request

    @classmethod
    def for_voice(cls, model: str, sessions: Sequence[Value]) -> "WebRtcDialect":
        """Raises `FleetError` if a session object is malformed."""
        inner = RealtimeDialect("audio")
        request = inner.start(Handshake("", {"model": model}), None)
        assert isinstance(request, OpenRequest)
        implied = request.event.setup
        assert isinstance(implied, Setup)
        setup = voice_setup(sessions, PCM_24K)
        setup = setup.but(**transcribing(setup.transcribes_only or implied.transcribes_only))
        dialect = cls(inner, OpenRequest(request.model, replace(request.event, setup=setup)))
        dialect.playout_terms = _VOICE_TERMS
        return dialect

    @classmethod
    def for_lockstep(cls, model: str, sessions: Sequence[Value]) -> "WebRtcDialect":
        inner = OmniDialect()
        inner.start(Handshake("", {"model": model, "autostart": "0"}), None)
        voice, persona = lockstep_prompts(sessions)
        update = {"type": "session.update", "session": {"voice": voice, "instructions": persona}}
        request = inner.on_first_frame(json.encode_text(update))
        assert isinstance(request, OpenRequest)
        dialect = cls(inner, request)
        dialect.playout_terms = LOCKSTEP_TERMS
        return dialect

    @property
    def protocol(self) -> str:
        return self._inner.protocol or "openai"

    def start(self, handshake: Handshake, session_json: bytes | None) -> OpenRequest:
        return self._request

    def decode(self, frame: Frame) -> Iterator[events.Input | DirectReply | PlayoutCommand]:
        if isinstance(frame, bytes):
            yield events.Audio(frame, PCM_24K)
        elif _CLEAR in frame and message_in(frame)["type"].raw == _CLEAR:
            yield ClearPlayout()
        else:
            for event in self._inner.decode(frame):
                if isinstance(event, events.Configure | events.Respond) and event.change:
                    event = replace(event, change=keeping_format(event.change, PCM_24K))
                yield event

    def encode(self, event: events.Output) -> Iterable[Frame]:
        is_audio = isinstance(event, events.Delta) and isinstance(event.content, events.Audio)
        return () if is_audio else self._inner.encode(event)

    def encode_playout(self, event: PlayoutEvent) -> Iterable[Frame]:
        if isinstance(event, AudioDue):
            return (event.data,)
        kind, response_id = (
            f"output_audio_buffer.{event.state}",
            self._inner.response_id(event.index),
        )
        return (json.encode_text(server_event(kind, response_id=response_id)),)

    def waiting(self, position: int) -> Iterable[Frame]:
        """A caller in line has no answer to its offer yet, and so no channel."""
        return ()

    def is_resumable(self, query: object) -> bool:
        return False
