"""A session's events as an onlooker gets them: from both streams, timed, and perhaps with holes."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from duplexfleet.conversation import Message, Setup, Speech
from duplexfleet.envelope import EnvelopeError, Unpacker, written_us
from duplexfleet.events import (
    Audio,
    Configure,
    Configured,
    CreateItem,
    Delta,
    Input,
    Open,
    Opened,
    Output,
)
from duplexfleet.formats import AudioFormat

Direction = Literal["in", "out"]
_Time = Annotated[int, Meta(ge=0, le=2**62)]


class Moment(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A stored format: one line of a recording's events."""

    direction: Direction
    seq: int  # Of the event's last entry in its stream.
    written_us: _Time  # On the clock of the gateway or worker that wrote it.
    stored_ms: _Time | None = None  # On Redis's clock. Only a recording has it.
    missed_entries: int = 0  # Of its stream, just before it: gone, or unknown to this release.
    event: Input | Output

    def __post_init__(self) -> None:
        if isinstance(self.event, Input) != (self.direction == "in"):
            raise ValueError(f"{type(self.event).__name__} does not go `{self.direction}`")

    @property
    def unix_ms(self) -> float:
        """By the best clock there is: Redis's is the same for both directions."""
        return self.written_us / 1000 if self.stored_ms is None else self.stored_ms


class Assembler:
    """Makes moments of one stream's entries, of which any may be missing or come twice."""

    def __init__(self, direction: Direction) -> None:
        self.last_seq = 0
        self._direction = direction
        self._events = Input if direction == "in" else Output
        self._unpacker: Unpacker[Input | Output] = Unpacker(self._events)
        self._missed_entries = 0

    def feed(self, seq: int, entry: bytes, stored_ms: int | None = None) -> Moment | None:
        if seq <= self.last_seq:
            return None
        if skipped := seq - self.last_seq - 1:
            self._missed_entries += skipped
            self._unpacker = Unpacker(self._events)  # Or it would join slices of two events.
        self.last_seq = seq
        try:
            event = self._unpacker.feed(entry)
        except EnvelopeError:
            self._missed_entries += 1
            return None
        if event is None:
            return None
        missed, self._missed_entries = self._missed_entries, 0
        return Moment(
            direction=self._direction,
            seq=seq,
            written_us=written_us(entry),
            stored_ms=stored_ms,
            missed_entries=missed,
            event=event,
        )


class Ear:
    """Finds the audio in a session's events, given in order, and the format declared for it."""

    def __init__(self) -> None:
        self._input_format: AudioFormat | None = None

    def audio_in(self, event: Input | Output) -> Audio | None:
        match event:
            case Open(setup=Setup() as setup):
                self._input_format = setup.input_format
            case Configure(change) if "input_format" in change.fields:
                self._input_format = change.values.input_format
            case Opened(setup=Setup() as setup) | Configured(setup):  # If the inputs were missed.
                self._input_format = self._input_format or setup.input_format
            case Audio(data, layout):
                return Audio(data, layout or self._input_format)
            case CreateItem(item=Message(speech=Speech(audio=bytes() as data))):
                return Audio(data, self._input_format)
            case Delta(content=Audio() as audio):
                return audio
        return None
