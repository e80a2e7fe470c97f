"""What a dialect and the playout layer say to each other.

A WebSocket client is sent an answer as fast as it is made, and plays it itself. A WebRTC peer or a
phone only renders what it is given, so there the gateway plays the answer: see `session.playout`.
"""

from dataclasses import dataclass
from typing import Literal

from duplexfleet.media.formats import AudioFormat

FRAME_MS = 20  # Audio is played in whole frames of this length, as RTP carries it.


@dataclass(frozen=True)
class PlayoutTerms:
    format: AudioFormat  # That of the worker's audio.
    max_chunk_ms: int  # A multiple of `FRAME_MS`. What was heard is known to within one chunk.
    lead_s: float  # How long before it is to be heard a chunk is sent.
    # A chunk counts as heard this long after the clock says so, unless `Heard` has come first.
    ack_timeout_s: float = 0.0
    # For a model that never stops speaking, where any delay would last for the rest of the call:
    # the oldest audio is dropped if more than this waits. With None, every word is played.
    max_delay_s: float | None = None


@dataclass(frozen=True)
class AudioDue:
    """A chunk that is to be sent now. Chunks are numbered upwards, and no number is used twice."""

    number: int
    data: bytes


@dataclass(frozen=True)
class PlayoutChanged:
    """A response's audio has begun to play, has been played to its end, or has been cut off."""

    index: int
    state: Literal["started", "stopped", "cleared"]


PlayoutEvent = AudioDue | PlayoutChanged


@dataclass(frozen=True)
class Heard:
    """The client has played every chunk up to and including this one."""

    number: int


@dataclass(frozen=True)
class ClearPlayout:
    """The client wants silence now, and no more of the responses that are in progress."""


PlayoutCommand = Heard | ClearPlayout
