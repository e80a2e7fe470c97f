"""The typed events of a session: what dialects produce, models consume, and Redis carries.

Class and field names are the stored format. Add classes, and fields with defaults; rename none.
"""

from typing import Any, ClassVar, Literal, Self

from msgspec import Struct

from duplexfleet.conversation import Change, Item, Notice, Reference, Setup, Summary, Usage
from duplexfleet.conversation import SeenFrame as SeenFrame
from duplexfleet.errors import FleetError
from duplexfleet.lockstep import LockstepSetup
from duplexfleet.media.formats import AudioFormat as AudioFormat
from duplexfleet.video import VideoSetup

__all__ = [
    "Audio",
    "CallDelta",
    "Cancel",
    "Commit",
    "Content",
    "Custom",
    "Delta",
    "Error",
    "Input",
    "NothingToCancel",
    "Opened",
    "PlaybackAck",
    "Respond",
    "ResponseEnded",
    "ResponseStarted",
    "SeenFrame",
    "Text",
    "Visual",
]

AnySetup = Setup | LockstepSetup | VideoSetup


class Event(Struct, tag=True, frozen=True, omit_defaults=True, kw_only=True):
    """The base of every event."""

    # Whether a worker's event waits for a checkpoint that includes it. An event that sets this to
    # False needs no checkpoint, so a successor must either leave it out or do no harm by repeating
    # it. Inputs do not use this: a resumable session defers all of them, and any other none.
    is_deferred: ClassVar[bool] = True

    request_id: str | None = None  # The caller's name for an input. An error about it repeats it.
    # On an output: when the input that it answers reached the gateway, in Unix time on the
    # gateway's own clock. The worker only repeats it. It is None if the worker cannot tell.
    input_at_us: int | None = None

    @property
    def token_usage(self) -> Usage | None:
        """The tokens that this event adds to its tenant's usage."""
        return None


# Content, which travels in both directions.


class Text(Event, frozen=True):
    modality: ClassVar[str] = "text"
    text: str


class Audio(Event, frozen=True):
    """Samples that were not sent before.

    With no `format` they are as a conversation's `Setup` declares, or else opaque: never guess.
    """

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


class CallDelta(Event, frozen=True):
    """The next piece of a tool call's arguments. A new `call_id` begins a new call."""

    modality: ClassVar[str] = "tool_call"
    call_id: str
    name: str
    arguments: str


class VideoChunk(Event, frozen=True):
    """The next bytes of one fragmented MP4, with the interactions that shaped them.

    The chunk that ends a complete video has no frames.
    """

    modality: ClassVar[str] = "video"
    index: int
    data: bytes
    frames: int = 0
    boundary_at_s: float | None = None  # When it was begun, on the session's clock.
    started: tuple[str, ...] = ()
    active: tuple[str, ...] = ()
    completed: tuple[str, ...] = ()
    coalesced: tuple[str, ...] = ()  # Replaced by a later one before they could start.
    # These two are given only if the video is paced by the position that its viewer reports.
    lead_s: float | None = None  # From that position to this chunk's end.
    waited_s: float | None = None  # For that position, over all chunks so far.


Content = Text | Audio | CallDelta | VideoChunk | Custom
Media = Text | Audio | Visual


# From the caller to the model.


class Open(Event, frozen=True):
    """The first input of every session. Its `setup` tells what sort of session it is."""

    session_id: str
    setup: AnySetup | None = None


class Commit(Event, frozen=True):
    """The input so far is a complete turn."""

    responds: bool = False  # Whether the turn is to be answered.


class Respond(Event, frozen=True):
    """The caller asks for a response."""

    change: Change | None = None  # For this response alone.
    is_aside: bool = False  # An aside is out of band: it stays out of the conversation.
    items: tuple[Item | Reference, ...] | None = None  # To answer in place of the conversation.
    metadata: dict[str, str] | None = None


class Cancel(Event, frozen=True):
    """Stop responding. It takes effect on arrival, ahead of any input that is still queued."""

    index: int | None = None  # Without one: every response but the asides.


class PlaybackAck(Event, frozen=True):
    """How far the caller has played the output. In a conversation: milliseconds of an item. In a
    generated video: milliseconds from its start."""

    cursor: int
    item_id: str | None = None  # Without one: the latest that was spoken.


class Finish(Event, frozen=True):
    """No more input follows: complete what is due, then close."""


class Configure(Event, frozen=True):
    change: Change


class ClearAudio(Event, frozen=True):
    """Forget the audio that has not been committed."""


class CreateItem(Event, frozen=True):
    item: Item
    after: str | None = None  # An item's id; "" for the very start; `None` for the end.
    notices: tuple[Notice, ...] = ()  # For parts of the item that the gateway has left out.


class RetrieveItem(Event, frozen=True):
    item_id: str


class DeleteItem(Event, frozen=True):
    item_id: str


class TruncateItem(Event, frozen=True):
    """The caller heard only this much of a spoken item."""

    item_id: str
    audio_end_ms: int


class Prime(Event, frozen=True):
    """Start a lockstep call afresh, with another voice or persona. What is `None` is kept."""

    voice: str | None = None
    persona: str | None = None


class Interact(Event, frozen=True):
    """Steer a video. Each part is the JSON that the handler of its modality reads."""

    event_id: str
    parts_json: dict[str, bytes]
    transition_chunks: int | None = None


ConversationInput = Configure | ClearAudio | CreateItem | RetrieveItem | DeleteItem | TruncateItem
Input = (
    Open
    | Media
    | Commit
    | Respond
    | Cancel
    | PlaybackAck
    | Finish
    | ConversationInput
    | Prime
    | Interact
)


# From the model to the caller.


class Opened(Event, frozen=True):
    """The first output of every session."""

    session_id: str
    model: str
    input_modalities: tuple[str, ...]
    output_modalities: tuple[str, ...]
    proactive: bool
    setup: AnySetup | None = None  # With the worker's defaults filled in.


# How the worker has spent the wait for a response so far, by the names in `timing.turn.STAGES`. It
# comes with the response's start, its first delta and its first audio, or with its end if it had no
# delta. An older worker gives none.
StageTimes = dict[str, float] | None


class ResponseStarted(Event, frozen=True):
    index: int
    summary: Summary | None = None
    stages_ms: StageTimes = None

    @property
    def frames(self) -> tuple[SeenFrame, ...]:
        """What a vision model is shown, oldest first. An older worker or gateway names none."""
        return self.summary.frames if self.summary else ()

    @property
    def segment_id(self) -> str | None:
        """The client's name for the newest window that a vision response is made from."""
        metadata = self.summary.metadata if self.summary else None
        return metadata.get("segment_id") if metadata else None


class Delta(Event, frozen=True):
    """The next piece of response `index`."""

    is_deferred: ClassVar[bool] = False  # A successor counts the deltas that were sent.
    index: int
    content: Content
    stages_ms: StageTimes = None


ResponseStatus = Literal["completed", "cancelled", "failed"]
MOVED = "moved"  # The reason for cancelling a response that the next worker makes again.


class ResponseEnded(Event, frozen=True):
    """A response's one terminal event. None of its output follows."""

    index: int
    status: ResponseStatus
    reason: str | None = None
    summary: Summary | None = None
    stages_ms: StageTimes = None

    @property
    def token_usage(self) -> Usage | None:
        return self.summary.usage if self.summary else None


class NothingToCancel(Event, frozen=True):
    """The answer to a `Cancel` that found no response in progress."""


class Dropped(Event, frozen=True):
    """Live input that the model was too slow to take. After a crash it may be reported twice."""

    is_deferred: ClassVar[bool] = False
    modality: str
    count: int


class Error(Event, frozen=True):
    code: str
    message: str
    field: str | None = None
    index: int | None = None  # The response that it has made fail, whose `ResponseEnded` follows.

    @classmethod
    def of(cls, error: FleetError) -> Self:
        return cls(str(error.code), error.message, error.field, request_id=error.request_id)


class Closed(Event, frozen=True):
    """The last output of every session that a worker ends itself."""

    error: Error | None = None


# What happens in a conversation. Times count from the session's first audio.


class Configured(Event, frozen=True):
    """The settings that really hold."""

    setup: Setup
    notices: tuple[Notice, ...] = ()


class SpeechStarted(Event, frozen=True):
    item_id: str
    audio_start_ms: int


class SpeechStopped(Event, frozen=True):
    item_id: str
    audio_end_ms: int


class SilenceTimedOut(Event, frozen=True):
    """The caller has said nothing for `idle_timeout_ms`. An empty turn is committed."""

    item_id: str
    audio_start_ms: int
    audio_end_ms: int


class Committed(Event, frozen=True):
    item_id: str
    previous_id: str | None = None


class AudioCleared(Event, frozen=True):
    pass


class ItemAdded(Event, frozen=True):
    """The deltas of response `index`, if it has one, belong to this item until it is done."""

    item: Item
    previous_id: str | None = None
    index: int | None = None
    notices: tuple[Notice, ...] = ()  # For parts of the caller's item that were left out.


class ItemDone(Event, frozen=True):
    item: Item
    previous_id: str | None = None
    index: int | None = None


class ItemRetrieved(Event, frozen=True):
    item: Item


class ItemDeleted(Event, frozen=True):
    item_id: str


class ItemTruncated(Event, frozen=True):
    item_id: str
    audio_end_ms: int


class TranscriptDelta(Event, frozen=True):
    item_id: str
    text: str


class TranscriptDone(Event, frozen=True):
    item_id: str
    text: str
    usage: Usage
    language: str = ""  # An ISO 639-1 code: as set or as detected, or empty if it is not known.

    @property
    def token_usage(self) -> Usage:
        return self.usage


class TranscriptFailed(Event, frozen=True):
    item_id: str
    error: Error


# What happens in a lockstep call.


class Priming(Event, frozen=True):
    """The voice and persona are still being read. It comes about once a second until `Primed`."""

    is_deferred: ClassVar[bool] = False


class Primed(Event, frozen=True):
    """The model is listening."""

    setup: LockstepSetup


# What happens in a generated video.


class InteractionQueued(Event, frozen=True):
    event_id: str
    arrived_at_s: float  # On the session's clock.
    chunk: int  # The first that it can affect.


Announcement = (
    Configured
    | SpeechStarted
    | SpeechStopped
    | SilenceTimedOut
    | Committed
    | AudioCleared
    | ItemAdded
    | ItemDone
    | ItemRetrieved
    | ItemDeleted
    | ItemTruncated
    | TranscriptDelta
    | TranscriptDone
    | TranscriptFailed
    | Priming
    | Primed
    | InteractionQueued
    | Error
)
Output = (
    Opened
    | ResponseStarted
    | Delta
    | ResponseEnded
    | NothingToCancel
    | Dropped
    | Announcement
    | Closed
)
