"""Who holds which end of a session, and how that can end."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from msgspec import Struct, convert, structs

from duplexfleet.events import Output
from duplexfleet.limits import MIB
from duplexfleet.plane.pipe import as_fields


@dataclass(frozen=True)
class Side:
    """What differs between the gateway's end of a session and the worker's."""

    name: Literal["gateway", "worker"]
    reads: Literal["input", "output"]
    events: Any  # The union type of the events that it reads.
    window_bytes: int  # How much it may write beyond what the peer has consumed.
    buffer_bytes: int  # How much unconsumed input it holds in memory.
    write_gap_s: float = 0  # A write that follows another so soon waits, and takes more along.

    @property
    def writes(self) -> str:
        return "output" if self.reads == "input" else "input"


# Output that a client is slow to read waits in Redis, so the buffer here can be small.
# Frames come one by one, and are gathered here; a worker gets them in batches already.
GATEWAY_SIDE = Side(
    "gateway", "output", Output, window_bytes=16 * MIB, buffer_bytes=1 * MIB, write_gap_s=0.002
)


class Record(Struct, frozen=True):
    """What Redis is told of a session at its admission, and again if it forgets."""

    name: str
    opened_at: int
    max_sessions: int = 0  # 0 is no limit.
    hold_ms: int = 0  # How long its client may take to resume.
    token_digest: str = ""
    model: str = ""
    kind: str = ""
    tenant: str = ""
    key: str = ""  # The id of the API key that it counts against.
    key_sessions: int = 0
    secret_digest: str = ""  # Of the client secret that opened it.
    is_job: int = 0
    recording_ms: int = 0  # How long its recording is kept.
    recording_bytes: int = 0

    @classmethod
    def of(cls, stored: Sequence[bytes]) -> Self:
        """From a session's hash, as HGETALL gives it."""
        return convert(as_fields(stored), cls, strict=False)

    def fields(self) -> list[str | int]:
        return [word for pair in structs.asdict(self).items() if pair[1] for word in pair]


@dataclass(frozen=True)
class Lease:
    """The right to write to one session. Redis refuses any write under an older `fence`."""

    session: str
    fence: int
    is_inherited: bool = False  # Another process had this side first.
    record: Record | None = None  # A gateway's has it.
    tenant: str = ""  # A worker's has these.
    is_job: bool = False


class Ending(enum.Enum):
    PEER_LEFT = enum.auto()  # What it wrote can still be read.
    REPLACED = enum.auto()  # This side has passed to another holder.
    LEASE_LOST = enum.auto()


class ChannelEndedError(Exception):
    def __init__(self, ending: Ending) -> None:
        super().__init__(ending.name)
        self.ending = ending
