"""`/api/chat`, as Moshi's and PersonaPlex's clients speak it: tagged binary frames of Ogg/Opus."""

import enum
from collections.abc import Iterator

from duplexfleet import events
from duplexfleet.errors import Code, FleetError
from duplexfleet.lockstep import FLOAT_24K, LockstepSetup
from duplexfleet.media import audio
from duplexfleet.media.ogg_opus import OpusReader, OpusWriter
from duplexfleet_gateway.connection import Connection, Frame
from duplexfleet_gateway.dialects.base import Admission, Admit
from duplexfleet_gateway.dialects.fields import as_json
from duplexfleet_gateway.dialects.lockstep import options
from duplexfleet_gateway.dialects.lockstep.call import CallDialect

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


class MoshiDialect(CallDialect):
    def __init__(self) -> None:
        super().__init__()
        self._reader = OpusReader()
        self._writer = OpusWriter()
        self._warnings: options.Warnings = []
        self._is_ready = False
        self._untold_drops = 0

    async def negotiate(self, connection: Connection, admit: Admit) -> Admission:
        query = options.query_value(connection.query)
        setup = options.with_prompts(
            options.with_sampling(LockstepSetup(), query, self._warnings),
            options.voice_in(query["voice_prompt"]),
            options.persona_in(query["text_prompt"]),
        )
        return await self._admit(admit, connection.query.get("model"), setup)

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

    def close_frame(self, error: events.Error | None, admitted: bool) -> tuple[int, str]:
        if error is not None and error.code in (Code.AT_CAPACITY, Code.NO_WORKER):
            return _TRY_AGAIN_LATER, error.code
        return super().close_frame(error, admitted)

    def _frames(self, event: events.Output) -> Iterator[Frame]:
        match event:
            case events.Delta(content=events.Audio(data)):
                yield _Tag.AUDIO.frame(self._writer.feed(audio.decode(data, FLOAT_24K)))
            case events.Delta(content=events.Text(text)):
                yield _Tag.TEXT.frame(text)
            case events.Priming():
                yield _Tag.PING.frame()
            case events.Primed():
                self._is_ready = True
                yield _Tag.READY.frame()
                yield from self._remarks()
            case events.Dropped(count=frames):
                self._untold_drops += frames
                if self._is_ready:
                    yield from self._remarks()
            case events.Error(code, message):
                yield _Tag.ERROR.frame(f"{code}: {message}")

    def _remarks(self) -> Iterator[Frame]:
        remarks = {"warnings": self._warnings, "dropped_frames": self._untold_drops}
        self._warnings, self._untold_drops = [], 0
        if said := {name: value for name, value in remarks.items() if value}:
            yield _Tag.METADATA.frame(as_json(said))
