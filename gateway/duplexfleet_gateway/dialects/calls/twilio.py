"""Twilio's Media Streams: a phone call's audio and key presses, as JSON on a WebSocket."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import pybase64
from msgspec import Struct

from duplexfleet import events, json
from duplexfleet.conversation import Change, Message
from duplexfleet.lockstep import LockstepSetup
from duplexfleet.media import audio
from duplexfleet.media.formats import PCM_24K, AudioFormat
from duplexfleet_gateway.dialects.base import Dialect, OpenRequest
from duplexfleet_gateway.dialects.calls.session import lockstep_prompts, voice_setup
from duplexfleet_gateway.dialects.fields import text_of
from duplexfleet_gateway.dialects.playout import (
    AudioDue,
    ClearPlayout,
    Heard,
    PlayoutCommand,
    PlayoutEvent,
    PlayoutTerms,
)
from duplexfleet_gateway.dialects.values import Value, object_in
from duplexfleet_gateway.transports.base import Frame, Handshake

log = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 16_384  # Twilio's largest is its `start`, at about one kilobyte.

_MU_LAW = AudioFormat("mulaw", 8000)
# Twilio buffers audio and can clear it, so a second is sent ahead against a stall of the network.
_VOICE_TERMS = PlayoutTerms(_MU_LAW, max_chunk_ms=200, lead_s=1.0, ack_timeout_s=10.0)
_LOCKSTEP_TERMS = replace(_VOICE_TERMS, format=PCM_24K, lead_s=0.1, max_delay_s=0.4)

_KEYS = tuple("0123456789*#ABCD")
# A number is keyed in one digit at a time. The model is given it whole: at `#`, or after a pause.
_LAST_KEY, _KEY_PAUSE_MS, _MAX_KEYS = "#", 1500, 32

_Input = events.Input | PlayoutCommand


@dataclass(frozen=True)
class StreamStart:
    """What Twilio's `start` message says of a stream."""

    stream_id: str
    call_id: str
    parameters: Value  # Those of the TwiML's `<Stream>`.


def start_in(frame: Frame) -> StreamStart | None:
    """Return None for any other message. Raises `FleetError` for a malformed one."""
    if (message := _message_in(frame))["event"].raw != "start":
        return None
    start = message["start"]
    parameters = start["customParameters"].or_empty()
    return StreamStart(start["streamSid"].name(), start["callSid"].name(), parameters)


class _TwilioDialectState(Struct):
    """The dialect's checkpoint. Give new fields defaults, and change no stored name."""

    greeting: str = ""  # Until the model has been asked to say it.
    is_open: bool = False
    keys: str = ""  # Those that the model has not been told of yet.
    ms_since_key: float = 0.0


class TwilioDialect(Dialect):
    """Translates one stream of a phone call, from the message after its `start`.

    Twilio says when it has played a chunk by returning the mark that follows it. It has no message
    for an error or for text, so those are left out. When it connects the call again it counts no
    frames, and the playout layer goes on from the last mark.
    """

    name = "twilio"
    max_message_bytes = MAX_MESSAGE_BYTES
    counts_frames = False
    keeps_input_in_line = False

    def __init__(self, start: StreamStart, model: str, is_lockstep: bool, settings: Value) -> None:
        """`settings` is a session object of OpenAI's, which may also have a `greeting`."""
        self.playout_terms = _LOCKSTEP_TERMS if is_lockstep else _VOICE_TERMS
        self._start = start
        self._model = model
        self._is_lockstep = is_lockstep
        self._settings = settings
        self._state: _TwilioDialectState = _TwilioDialectState()
        self._resampler = audio.Resampler(self.playout_terms.format.rate_hz, _MU_LAW.rate_hz)

    def start(self, handshake: Handshake, session_json: bytes | None) -> OpenRequest:
        if self._is_lockstep:
            setup = LockstepSetup(*lockstep_prompts([self._settings]), output_format=PCM_24K)
            return OpenRequest(self._model, events.Open(self._start.call_id, setup))
        self._state.greeting = self._settings["greeting"].text(MAX_MESSAGE_BYTES, default="")
        opening = events.Open(self._start.call_id, voice_setup([self._settings], _MU_LAW))
        return OpenRequest(self._model, opening)

    def decode(self, frame: Frame) -> Iterable[_Input]:
        match (message := _message_in(frame))["event"].raw:
            # What the caller says before then is left out, or it would all be heard at once.
            case "media" if self._state.is_open:
                return self._on_audio(message["media"]["payload"].audio())
            case "mark":
                name = message["mark"]["name"].text()
                return (Heard(int(name)),) if name.isascii() and name.isdigit() else ()
            case "dtmf" if self._state.is_open and not self._is_lockstep:
                return self._on_key(message["dtmf"]["digit"].one_of(_KEYS))
            case "stop":
                return (events.Finish(),)
        return ()  # Twilio may add kinds of message, and there is nobody to tell of an unknown one.

    def encode(self, event: events.Output) -> Iterable[Frame]:
        if isinstance(event, events.Opened):
            self._state.is_open = True
        elif isinstance(event, events.Error):
            log.warning("a phone call had an error: %s", event.code)
        return ()

    def encode_playout(self, event: PlayoutEvent) -> Iterator[Frame]:
        if isinstance(event, AudioDue):
            if data := self._to_mu_law(event.data):
                yield self._message("media", media={"payload": pybase64.b64encode_as_string(data)})
            yield self._message("mark", mark={"name": str(event.number)})
        elif event.state == "cleared":
            # Twilio then returns the marks of what it has dropped. The playout layer has forgotten
            # those chunks by then, and so does not take them for heard.
            yield self._message("clear")

    def waiting(self, position: int) -> Iterable[Frame]:
        return ()

    def offer_resume(self, token: str, hold_s: float) -> Iterable[Frame]:
        """Send nothing, since the webhook gives Twilio the token."""
        return ()

    def _on_audio(self, data: bytes) -> Iterator[_Input]:
        state = self._state
        if greeting := state.greeting:
            state.greeting = ""
            yield _request_to_say(greeting)
        yield events.Audio(data, _MU_LAW)
        if state.keys:
            state.ms_since_key += _MU_LAW.duration_ms(len(data))
            if state.ms_since_key >= _KEY_PAUSE_MS:
                yield from self._tell_of_keys()

    def _on_key(self, key: str) -> Iterator[_Input]:
        state = self._state
        state.keys, state.ms_since_key = state.keys + key, 0.0
        if key == _LAST_KEY or len(state.keys) >= _MAX_KEYS:
            yield from self._tell_of_keys()
        else:
            yield from (events.Cancel(), ClearPlayout())

    def _tell_of_keys(self) -> Iterator[_Input]:
        keys, self._state.keys = self._state.keys, ""
        yield from (events.Cancel(), ClearPlayout())
        yield events.CreateItem(Message("", "user", f"I pressed {keys} on my phone's keypad."))
        yield events.Respond()

    def _to_mu_law(self, data: bytes) -> bytes:
        if not self._is_lockstep:
            return data
        return audio.encode(self._resampler.feed(audio.decode(data, PCM_24K)), _MU_LAW)

    def _message(self, kind: str, **fields: object) -> str:
        return json.encode_text({"event": kind, "streamSid": self._start.stream_id, **fields})


def _request_to_say(text: str) -> events.Respond:
    """Under the call's own instructions, a small model adds to the text. If the text is in
    quotation marks it keeps those, and then repeats the text as its answer to everything."""
    request = f"Repeat the following text exactly, without quotation marks:\n{text}"
    change = Change.of(instructions="Repeat the user's text word for word. Add nothing.")
    return events.Respond(change, items=(Message("", "user", request),))


def _message_in(frame: Frame) -> Value:
    return object_in(text_of(frame).encode())
