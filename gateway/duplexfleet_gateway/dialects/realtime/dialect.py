"""Three protocols share this route. The upgrade, or else the first event, tells which it is."""

import contextlib
import re
import time
from collections.abc import Iterable, Iterator

from msgspec import Struct

from duplexfleet import events
from duplexfleet.conversation import TRANSCRIBE, Setup, new_id
from duplexfleet.errors import Code, FleetError
from duplexfleet.limits import KIB, MAX_APPEND_BYTES
from duplexfleet_gateway.connection import Connection, Frame
from duplexfleet_gateway.dialects.base import NO, Admission, Admit, Dialect
from duplexfleet_gateway.dialects.fields import as_json
from duplexfleet_gateway.dialects.openai_style import server_event
from duplexfleet_gateway.dialects.realtime import names
from duplexfleet_gateway.dialects.realtime.openai import OpenAIProtocol
from duplexfleet_gateway.dialects.realtime.openai_settings import (
    session_change,
    temperature,
    transcribing,
)
from duplexfleet_gateway.dialects.realtime.vllm import AUDIO_EVENTS, VLLMProtocol
from duplexfleet_gateway.dialects.values import Value, message_in, object_in

_BETA_SUBPROTOCOL = "openai-beta.realtime-v1"
_BETA_FIELDS = (
    "input_audio_format",
    "input_audio_noise_reduction",
    "input_audio_transcription",
    "max_response_output_tokens",
    "modalities",
    "output_audio_format",
    "speed",
    "temperature",
    "turn_detection",
    "voice",
)
_MAX_UNKNOWN_MODELS = 8


class _State(Struct):
    """A stored format: add fields with defaults, and rename none."""

    id: str
    audio_events: tuple[str, ...]
    protocol: OpenAIProtocol | VLLMProtocol  # GA, until the client has shown which it speaks.
    is_chosen: bool = False
    named_model: str | None = None
    has_greeted: bool = False


class RealtimeDialect(Dialect):
    name = "realtime"
    max_message_bytes = MAX_APPEND_BYTES * 4 // 3 + 64 * KIB  # As base64, inside its event.

    def __init__(self, audio_event_names: str) -> None:
        session_id = new_id("sess")
        ga = OpenAIProtocol(session_id, is_beta=False)
        self._state: _State = _State(session_id, AUDIO_EVENTS[audio_event_names], ga)
        self._setup = Setup()  # Only until the session is admitted.

    async def negotiate(self, connection: Connection, admit: Admit) -> Admission:
        preset = object_in(connection.caller.session_json or b"{}")  # From its client secret.
        self._setup = session_change(preset).applied_to(self._setup)
        is_transcription = connection.query.get("intent") == "transcription"
        is_transcription |= self._setup.transcribes_only
        implied = preset["model"].text(default="") or (TRANSCRIBE if is_transcription else None)
        self._state.named_model = connection.query.get("model") or implied
        self._read_upgrade(connection)
        if self._state.named_model is not None:
            model = names.fleet_model(self._state.named_model)
            setup = self._setup.but(
                **transcribing(is_transcription or model == TRANSCRIBE), model=""
            )
            return await admit(model, events.Open(self._state.id, setup))
        # The model may be named in the first event, which some clients send only once greeted.
        await _send(connection, self._greeting(self._setup.but(model=names.KIND)))
        for _ in range(_MAX_UNKNOWN_MODELS - 1):
            try:
                return await self._admit_by_event(connection, admit)
            except FleetError as refusal:
                if refusal.code != Code.MODEL_NOT_FOUND:
                    raise
                await _send(connection, self.encode(events.Error.of(refusal)))
        return await self._admit_by_event(connection, admit)

    def decode(self, frame: Frame) -> Iterable[events.Input]:
        message = message_in(frame)
        return self._protocol_for(message).decode(message)

    def encode(self, event: events.Output) -> Iterator[Frame]:
        if isinstance(event, events.Opened) and not self._state.has_greeted:
            assert isinstance(event.setup, Setup)
            yield from self._greeting(event.setup)
        for message in self._state.protocol.encode(event):
            yield as_json(message)

    def waiting(self, position: int) -> Iterable[Frame]:
        """vLLM's clients take the first event for the greeting, so only OpenAI's hear before it."""
        has_room = self._state.has_greeted or isinstance(self._state.protocol, OpenAIProtocol)
        return super().waiting(position) if has_room else ()

    def _read_upgrade(self, connection: Connection) -> None:
        duplex = connection.query.get("duplex", "").lower()
        if wish := connection.query.get("audio_event_names"):
            choice = Value(wish, "audio_event_names").one_of(AUDIO_EVENTS)
            self._state.audio_events = AUDIO_EVENTS[choice]
        if wish := connection.query.get("temperature"):  # Where telephony samples put it.
            number = float(wish) if re.fullmatch(r"[0-9]*\.?[0-9]+", wish) else wish
            self._setup = self._setup.but(temperature=temperature(Value(number, "temperature")))
        says_beta = "realtime=v1" in connection.headers.get("openai-beta", "")
        if says_beta or _BETA_SUBPROTOCOL in connection.subprotocols:
            self._choose(OpenAIProtocol(self._state.id, is_beta=True))
        elif duplex in NO:
            self._choose(VLLMProtocol(self._state.named_model, self._state.audio_events))

    async def _admit_by_event(self, connection: Connection, admit: Admit) -> Admission:
        frame, model = await connection.receive(), ""
        with contextlib.suppress(FleetError):  # It is reported when the frame is decoded.
            message = message_in(frame)
            is_vllm = isinstance(self._protocol_for(message), VLLMProtocol)
            if message["type"].raw == "session.update":
                model = (message if is_vllm else message["session"])["model"].text(default="")
        admission = await admit(names.fleet_model(model), events.Open(self._state.id, self._setup))
        connection.unread(frame)
        return admission

    def _protocol_for(self, message: Value) -> OpenAIProtocol | VLLMProtocol:
        if not self._state.is_chosen:
            kind, session = message["type"].raw, message["session"]
            is_flat = "type" not in session and any(field in session for field in _BETA_FIELDS)
            if (
                kind == "session.update" and "model" in message and not session
            ) or "final" in message:
                self._choose(VLLMProtocol(self._state.named_model, self._state.audio_events))
            elif is_flat or kind == "transcription_session.update":
                self._choose(OpenAIProtocol(self._state.id, is_beta=True))
            else:
                self._choose(self._state.protocol)
        return self._state.protocol

    def _choose(self, protocol: OpenAIProtocol | VLLMProtocol) -> None:
        self._state.protocol, self._state.is_chosen = protocol, True

    def _greeting(self, setup: Setup) -> list[Frame]:
        """One that clients of all three can read: vLLM's look at `id` and `created`."""
        self._state.has_greeted = True
        openai = self._state.protocol
        if not isinstance(openai, OpenAIProtocol):
            openai = OpenAIProtocol(self._state.id, is_beta=False)
        fields = {
            "id": self._state.id,
            "created": int(time.time()),
            "session": openai.session(setup),
        }
        return [as_json(server_event("session.created", **fields))]


async def _send(connection: Connection, frames: Iterable[Frame]) -> None:
    for frame in frames:
        await connection.send(frame)
