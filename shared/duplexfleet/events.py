"""The typed events of a session: what dialects produce, models consume, and Redis carries.

Class and field names are the stored format. Add classes, and fields with defaults; rename none.
"""

from typing import Any, ClassVar, Literal, Self

from msgspec import Struct

from duplexfleet.errors import FleetError


class Event(Struct, tag=True, frozen=True, omit_defaults=True):
    """The base of every event."""


# Content, which travels in both directions.


class Text(Event, frozen=True):
    modality: ClassVar[str] = "text"
    text: str


class AudioFormat(Struct, frozen=True):
    encoding: Literal["pcm_s16le", "pcm_f32le"]
    rate_hz: int
    channels: int = 1


class Audio(Event, frozen=True):
    """Samples that were not sent before. With no `format` they are opaque: never guess one."""

    modality: ClassVar[str] = "audio"
    data: bytes
    format: AudioFormat | None = None


class Visual(Event, frozen=True):
    """One window of what the caller sees: a clip or a still picture.

    `media` is the file. What else the caller sent stays as JSON, since only custom hooks read it.
    """

    modality: Literal["video", "image"]
    media: bytes | None = None
    kind: str | None = None
    segment_id: str | None = None
    pts_ms: int | None = None
    duration_ms: int | None = None
    payload_json: bytes = b"null"
    metadata_json: bytes = b"null"


class Custom(Event, frozen=True):
    """Output in a modality of the model's own. `data` is any JSON value."""

    modality: str
    data: Any


Content = Text | Audio | Custom
Media = Text | Audio | Visual


# From the caller to the model.


class Open(Event, frozen=True):
    """The first input of every session."""

    session_id: str


class Commit(Event, frozen=True):
    """The input so far is a complete turn."""


class Respond(Event, frozen=True):
    """The caller asks for a response."""


class Cancel(Event, frozen=True):
    """Stop responding. It takes effect on arrival, ahead of any input that is still queued."""


class PlaybackAck(Event, frozen=True):
    """How far the caller has played the output."""

    cursor: int


class Finish(Event, frozen=True):
    """No more input follows: complete what is due, then close."""


Input = Open | Media | Commit | Respond | Cancel | PlaybackAck | Finish


# From the model to the caller.


class Opened(Event, frozen=True):
    """The first output of every session."""

    session_id: str
    model: str
    input_modalities: tuple[str, ...]
    output_modalities: tuple[str, ...]
    proactive: bool


class ResponseStarted(Event, frozen=True):
    index: int


class Delta(Event, frozen=True):
    index: int
    content: Content


ResponseStatus = Literal["completed", "cancelled", "failed"]


class ResponseEnded(Event, frozen=True):
    """A response's one terminal event. None of its output follows."""

    index: int
    status: ResponseStatus
    reason: str | None = None


class NothingToCancel(Event, frozen=True):
    """The answer to a `Cancel` that found no response in progress."""


class Dropped(Event, frozen=True):
    """Live input that the model was too slow to take."""

    modality: str
    count: int


class Error(Event, frozen=True):
    code: str
    message: str
    field: str | None = None

    @classmethod
    def of(cls, error: FleetError) -> Self:
        return cls(str(error.code), error.message, error.field)


class Closed(Event, frozen=True):
    """The last output of every session that a worker ends itself."""

    error: Error | None = None


Output = (
    Opened | ResponseStarted | Delta | ResponseEnded | NothingToCancel | Dropped | Error | Closed
)
