"""The dialect of `/v1/realtime`, a route that three protocols share."""

import contextlib
import re
import time
from collections.abc import Iterable, Iterator

from msgspec import Struct

from duplexfleet import events, json
from duplexfleet.conversation import TRANSCRIBE, Setup, new_id
from duplexfleet.errors import Code, FleetError
from duplexfleet.limits import KIB, MAX_APPEND_BYTES
from duplexfleet_gateway.dialects.base import NO, AwaitFrame, Dialect, OpenRequest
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
from duplexfleet_gateway.transports.base import Frame, Handshake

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


class _RealtimeDialectState(Struct):
    """The dialect's checkpoint. Give new fields defaults, and change no stored name."""

    id: str
    audio_events: tuple[str, ...]
    protocol: OpenAIProtocol | VLLMProtocol  # GA, until the client has shown which it speaks.
    is_chosen: bool = False
    named_model: str | None = None
    has_greeted: bool = False


class RealtimeDialect(Dialect):
    """Finds out whether the client speaks OpenAI's GA protocol, its beta or vLLM's, and delegates.

    The handshake decides if it can, and otherwise the client's first event does. The dialect owns
    the chosen protocol object, which does all the translating but for the greeting, and whose
    fields are part of the checkpoint.
    """

    name = "realtime"
    max_message_bytes = MAX_APPEND_BYTES * 4 // 3 + 64 * KIB  # As base64, inside its event.

    def __init__(self, audio_event_names: str) -> None:
        session_id = new_id("sess")
        ga = OpenAIProtocol(session_id, is_beta=False)
        self._state: _RealtimeDialectState = _RealtimeDialectState(
            session_id, AUDIO_EVENTS[audio_event_names], ga
        )
        self._setup = Setup()  # The settings to open with. Afterwards the worker has them.
        self._tries_left = 0  # How many more events may name a model that turns out unknown.

    @property
    def protocol(self) -> str:
        return self._state.protocol.name if self._state.is_chosen else ""

    def start(self, handshake: Handshake, session_json: bytes | None) -> OpenRequest | AwaitFrame:
        session = object_in(session_json or b"{}")
        self._setup = session_change(session).applied_to(self._setup)
        is_transcription = handshake.query.get("intent") == "transcription"
        is_transcription |= self._setup.transcribes_only
        implied = session["model"].text(default="") or (TRANSCRIBE if is_transcription else None)
        self._state.named_model = handshake.query.get("model") or implied
        self._read_handshake(handshake)
        if self._state.named_model is not None:
            model = names.fleet_model(self._state.named_model)
            setup = self._setup.but(
                **transcribing(is_transcription or model == TRANSCRIBE), model=""
            )
            return OpenRequest(model, events.Open(self._state.id, setup))
        # The model may be named in the first event, which some clients send only once greeted.
        self._tries_left = _MAX_UNKNOWN_MODELS
        return AwaitFrame(send_first=self._greeting(self._setup.but(model=names.KIND)))

    def on_first_frame(self, frame: Frame) -> OpenRequest:
        self._tries_left -= 1
        model = ""
        # A bad frame does not refuse the client. `decode` gets it after admission, and reports it.
        with contextlib.suppress(FleetError):
            message = message_in(frame)
            is_vllm = isinstance(self._protocol_for(message), VLLMProtocol)
            if message["type"].raw == "session.update":
                model = (message if is_vllm else message["session"])["model"].text(default="")
        event = events.Open(self._state.id, self._setup)
        return OpenRequest(names.fleet_model(model), event, first_input_frame=frame)

    def on_refusal(self, error: FleetError) -> AwaitFrame | None:
        """A client whose event named an unknown model may name another in its next event."""
        if error.code != Code.MODEL_NOT_FOUND or not self._tries_left:
            return None
        return AwaitFrame(send_first=list(self.encode(events.Error.of(error))))

    def decode(self, frame: Frame) -> Iterable[events.Input]:
        message = message_in(frame)
        return self._protocol_for(message).decode(message)

    def encode(self, event: events.Output) -> Iterator[Frame]:
        if isinstance(event, events.Opened) and not self._state.has_greeted:
            assert isinstance(event.setup, Setup)
            yield from self._greeting(event.setup)
        for message in self._state.protocol.encode(event):
            yield json.encode_text(message)

    def waiting(self, position: int) -> Iterable[Frame]:
        """Send nothing to a vLLM client before the greeting: it takes any first event for that."""
        may_send = self._state.has_greeted or isinstance(self._state.protocol, OpenAIProtocol)
        return super().waiting(position) if may_send else ()

    def response_id(self, index: int) -> str:
        return OpenAIProtocol(self._state.id, is_beta=False).response_id(index)

    def _read_handshake(self, handshake: Handshake) -> None:
        duplex = handshake.query.get("duplex", "").lower()
        if given := handshake.query.get("audio_event_names"):
            choice = Value(given, "audio_event_names").one_of(AUDIO_EVENTS)
            self._state.audio_events = AUDIO_EVENTS[choice]
        # Sample code for telephony puts the temperature in the URL.
        if given := handshake.query.get("temperature"):
            number = float(given) if re.fullmatch(r"[0-9]*\.?[0-9]+", given) else given
            self._setup = self._setup.but(temperature=temperature(Value(number, "temperature")))
        says_beta = "realtime=v1" in handshake.headers.get("openai-beta", "")
        if says_beta or _BETA_SUBPROTOCOL in handshake.subprotocols:
            self._choose(OpenAIProtocol(self._state.id, is_beta=True))
        elif duplex in NO:
            self._choose(VLLMProtocol(self._state.named_model, self._state.audio_events))

    def _protocol_for(self, message: Value) -> OpenAIProtocol | VLLMProtocol:
        """Return the session's protocol. If none is chosen, the fields of `message` choose it."""
        if not self._state.is_chosen:
            kind, session = message["type"].raw, message["session"]
            has_beta_fields = "type" not in session and any(
                field in session for field in _BETA_FIELDS
            )
            if (
                kind == "session.update" and "model" in message and not session
            ) or "final" in message:
                self._choose(VLLMProtocol(self._state.named_model, self._state.audio_events))
            elif has_beta_fields or kind == "transcription_session.update":
                self._choose(OpenAIProtocol(self._state.id, is_beta=True))
            else:
                self._choose(self._state.protocol)
        return self._state.protocol

    def _choose(self, protocol: OpenAIProtocol | VLLMProtocol) -> None:
        self._state.protocol, self._state.is_chosen = protocol, True

    def _greeting(self, setup: Setup) -> list[Frame]:
        """Build a `session.created` that suits all three protocols, as none may be chosen yet.

        OpenAI's clients read `session`, and vLLM's read `id` and `created`.
        """
        self._state.has_greeted = True
        openai = self._state.protocol
        if not isinstance(openai, OpenAIProtocol):
            openai = OpenAIProtocol(self._state.id, is_beta=False)
        fields = {
            "id": self._state.id,
            "created": int(time.time()),
            "session": openai.session(setup),
        }
        return [json.encode_text(server_event("session.created", **fields))]
