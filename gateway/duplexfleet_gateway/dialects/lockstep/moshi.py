"""`/api/chat`, as Moshi's and PersonaPlex's clients speak it: tagged binary frames of Ogg/Opus."""

import enum
from collections.abc import Iterator

from msgspec import Struct, field, msgpack

from duplexfleet import events
from duplexfleet.errors import Code, FleetError
from duplexfleet.lockstep import FLOAT_24K, LockstepSetup
from duplexfleet.media import audio
from duplexfleet.media.ogg_opus import Incoming, OpusReader, OpusWriter, Outgoing
from duplexfleet_gateway.connection import Connection, Frame
from duplexfleet_gateway.dialects.base import Admission, Admit
from duplexfleet_gateway.dialects.fields import as_json
from duplexfleet_gateway.dialects.lockstep import options
from duplexfleet_gateway.dialects.lockstep.call import CallDialect, admit_call

_RESTART = b"\x03"  # The other controls mean nothing to a model that takes its own turns.
_TRY_AGAIN_LATER = 1013


class _Tag(enum.IntEnum):
    READY = 0
    AUDIO = 1
    TEXT = 2
    CONTROL = 3
    METADATA = 4
    ERROR = 5
    PING = 6

    def frame(self, payload: bytes | str = b"") -> bytes:
        return bytes([self]) + (payload.encode() if isinstance(payload, str) else payload)


class _State(Struct):
    """A stored format: add fields with defaults, and rename none."""

    incoming: Incoming
    outgoing: Outgoing
    warnings: options.Warnings = field(default_factory=list)
    is_ready: bool = False
    untold_drops: int = 0


class MoshiDialect(CallDialect):
    name = "moshi"

    def __init__(self) -> None:
        self._start_from(_State(Incoming(), Outgoing()))

    async def negotiate(self, connection: Connection, admit: Admit) -> Admission:
        query = options.query_value(connection.query)
        setup = options.with_prompts(
            options.with_sampling(LockstepSetup(), query, self._state.warnings),
            options.voice_in(query["voice_prompt"]),
            options.persona_in(query["text_prompt"]),
        )
        return await admit_call(admit, connection.query.get("model"), setup)

    def decode(self, frame: Frame) -> Iterator[events.Input]:
        if isinstance(frame, str):
            raise FleetError(Code.INVALID_EVENT, "this route takes tagged binary frames, not text")
        if not frame:
            return
        tag, payload = frame[0], frame[1:]
        if tag == _Tag.AUDIO:
            decoded = self._reader.feed(payload)
            if len(decoded.samples):
                yield events.Audio(audio.encode(decoded.samples, FLOAT_24K), FLOAT_24K)
            if decoded.problem:
                raise decoded.problem
        elif tag == _Tag.CONTROL and payload == _RESTART:
            yield events.Prime()
        elif tag > max(_Tag):
            raise FleetError(Code.UNKNOWN_EVENT, f"unsupported tag: {tag}")

    def encode(self, event: events.Output) -> Iterator[Frame]:
        match event:
            case events.Delta(content=events.Audio(data)):
                yield _Tag.AUDIO.frame(self._writer.feed(audio.decode(data, FLOAT_24K)))
            case events.Delta(content=events.Text(text)):
                yield _Tag.TEXT.frame(text)
            case events.Priming():
                yield _Tag.PING.frame()
            case events.Primed():
                self._state.is_ready = True
                yield _Tag.READY.frame()
                yield from self._remarks()
            case events.Dropped(count=frames):
                self._state.untold_drops += frames
                if self._state.is_ready:
                    yield from self._remarks()
            case events.Error(code, message):
                yield _Tag.ERROR.frame(f"{code}: {message}")

    def waiting(self, position: int) -> Iterator[Frame]:
        yield _Tag.PING.frame()  # Its web client hangs up after 10 s without a message.

    def restore(self, state: bytes) -> None:
        self._start_from(msgpack.decode(state, type=_State))

    def close_frame(self, error: events.Error | None, admitted: bool) -> tuple[int, str]:
        if error is not None and error.code in (Code.AT_CAPACITY, Code.NO_WORKER):
            return _TRY_AGAIN_LATER, error.code
        return super().close_frame(error, admitted)

    def _start_from(self, state: _State) -> None:
        self._state: _State = state
        self._reader, self._writer = OpusReader(state.incoming), OpusWriter(state.outgoing)

    def _remarks(self) -> Iterator[Frame]:
        remarks = {"warnings": self._state.warnings, "dropped_frames": self._state.untold_drops}
        self._state.warnings, self._state.untold_drops = [], 0
        if said := {name: value for name, value in remarks.items() if value}:
            yield _Tag.METADATA.frame(as_json(said))
