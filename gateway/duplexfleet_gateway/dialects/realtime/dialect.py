"""Three protocols share this route. The upgrade, or else the first event, tells which it is."""

import contextlib
import re
import time
from collections.abc import Iterable, Iterator

from duplexfleet import events
from duplexfleet.conversation import TRANSCRIBE, Setup, new_id
from duplexfleet.errors import Code, FleetError
from duplexfleet.limits import KIB, MAX_APPEND_BYTES
from duplexfleet_gateway.connection import Connection, Frame
from duplexfleet_gateway.dialects.base import Admission, Admit, Dialect
from duplexfleet_gateway.dialects.fields import as_json
from duplexfleet_gateway.dialects.realtime import names
from duplexfleet_gateway.dialects.realtime.openai import OpenAIProtocol
from duplexfleet_gateway.dialects.realtime.openai_settings import temperature, transcribing
from duplexfleet_gateway.dialects.realtime.vllm import AUDIO_EVENTS, VLLMProtocol
from duplexfleet_gateway.dialects.values import Value, message_in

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


class RealtimeDialect(Dialect):
    subprotocol = "realtime"
    max_message_bytes = MAX_APPEND_BYTES * 4 // 3 + 64 * KIB  # As base64, inside its event.

    def __init__(self, audio_event_names: str) -> None:
        self._id = new_id("sess")
        self._audio_events = AUDIO_EVENTS[audio_event_names]
        self._named_model: str | None = None
        self._setup = Setup()
        self._ga = OpenAIProtocol(self._id, is_beta=False)
        self._chosen: OpenAIProtocol | VLLMProtocol | None = None
        self._has_greeted = False

    async def negotiate(self, connection: Connection, admit: Admit) -> Admission:
        is_transcription = connection.query.get("intent") == "transcription"
        self._named_model = connection.query.get("model") or (
            TRANSCRIBE if is_transcription else None
        )
        self._read_upgrade(connection)
        if self._named_model is not None:
            model = names.fleet_model(self._named_model)
            setup = self._setup.but(**transcribing(is_transcription or model == TRANSCRIBE))
            return await admit(model, events.Open(self._id, setup))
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
        if isinstance(event, events.Opened) and not self._has_greeted:
            assert isinstance(event.setup, Setup)
            yield from self._greeting(event.setup)
        for message in (self._chosen or self._ga).encode(event):
            yield as_json(message)

    def _read_upgrade(self, connection: Connection) -> None:
        duplex = connection.query.get("duplex", "").lower()
        if wish := connection.query.get("audio_event_names"):
            self._audio_events = AUDIO_EVENTS[Value(wish, "audio_event_names").one_of(AUDIO_EVENTS)]
        if wish := connection.query.get("temperature"):  # Where telephony samples put it.
            number = float(wish) if re.fullmatch(r"[0-9]*\.?[0-9]+", wish) else wish
            self._setup = Setup(temperature=temperature(Value(number, "temperature")))
        says_beta = "realtime=v1" in connection.headers.get("openai-beta", "")
        if says_beta or _BETA_SUBPROTOCOL in connection.subprotocols:
            self._chosen = OpenAIProtocol(self._id, is_beta=True)
        elif duplex in ("0", "false", "off"):
            self._chosen = VLLMProtocol(self._named_model, self._audio_events)

    async def _admit_by_event(self, connection: Connection, admit: Admit) -> Admission:
        frame, model = await connection.receive(), ""
        with contextlib.suppress(FleetError):  # It is reported when the frame is decoded.
            message = message_in(frame)
            is_vllm = isinstance(self._protocol_for(message), VLLMProtocol)
            if message["type"].raw == "session.update":
                model = (message if is_vllm else message["session"])["model"].text(default="")
        admission = await admit(names.fleet_model(model), events.Open(self._id, self._setup))
        connection.unread(frame)
        return admission

    def _protocol_for(self, message: Value) -> OpenAIProtocol | VLLMProtocol:
        if self._chosen is None:
            kind, session = message["type"].raw, message["session"]
            is_flat = "type" not in session and any(field in session for field in _BETA_FIELDS)
            if (
                kind == "session.update" and "model" in message and not session
            ) or "final" in message:
                self._chosen = VLLMProtocol(self._named_model, self._audio_events)
            elif is_flat or kind == "transcription_session.update":
                self._chosen = OpenAIProtocol(self._id, is_beta=True)
            else:
                self._chosen = self._ga
        return self._chosen

    def _greeting(self, setup: Setup) -> list[Frame]:
        """One that clients of all three can read: vLLM's look at `id` and `created`."""
        self._has_greeted = True
        openai = self._chosen if isinstance(self._chosen, OpenAIProtocol) else self._ga
        greeting = {
            "type": "session.created",
            "event_id": new_id("event"),
            "id": self._id,
            "created": int(time.time()),
            "session": openai.session(setup),
        }
        return [as_json(greeting)]


async def _send(connection: Connection, frames: Iterable[Frame]) -> None:
    for frame in frames:
        await connection.send(frame)
