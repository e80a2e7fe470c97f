"""The two sides of a session, and a process's lease on one of them."""

import enum
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from msgspec import Struct, convert, structs

from duplexfleet.events import Input, Output
from duplexfleet.limits import MIB
from duplexfleet.plane.redis.connection import as_fields

SideName = Literal["gateway", "worker"]


@dataclass(frozen=True)
class SideConfig:
    """The settings that differ between the gateway's side of a session and the worker's."""

    name: SideName
    reads: Literal["input", "output"]  # The kind of key of the stream that it reads.
    events: Any  # The union type of the events in that stream.
    window_bytes: int  # How much its outbox may keep unreleased.
    buffer_bytes: int  # How much of the peer's stream it keeps in memory, unconsumed.

    @property
    def writes(self) -> str:
        return "output" if self.reads == "input" else "input"


# A gateway's buffer can be small, because output that a client is slow to read waits in Redis.
GATEWAY_SIDE = SideConfig("gateway", "output", Output, window_bytes=16 * MIB, buffer_bytes=1 * MIB)


def worker_side(max_unread_bytes: int) -> SideConfig:
    # The buffer is larger than the gateway's window. So the worker sees all the input that is
    # queued, and can act on a cancel before it has handled the input ahead of it.
    return SideConfig(
        "worker", "input", Input, window_bytes=max_unread_bytes, buffer_bytes=64 * MIB
    )


class SessionRecord(Struct, frozen=True):
    """The fields of a session's hash that are set at its admission. It is a stored format.

    The gateway keeps a copy, and writes it again if Redis loses its data.
    """

    name: str  # The session_id that the client sees.
    opened_at: int  # In milliseconds.
    max_sessions: int = 0  # The fleet's limit at its admission. 0 is no limit.
    hold_ms: int = 0  # How long its client may take to resume.
    token_digest: str = ""  # Of its resume token.
    model: str = ""
    kind: str = ""
    tenant: str = ""
    key: str = ""  # The id of the API key that it counts against.
    key_sessions: int = 0  # That key's limit at its admission.
    secret_digest: str = ""  # Of the client secret that opened it.
    is_job: int = 0
    recording_ms: int = 0  # How long its recording is kept, not how long it is.
    recording_bytes: int = 0  # The bound on its recording's size, not the size.
    grace_ms: int = 0  # Without `hold_ms`: how long it outlasts its gateway's lease.
    required_alias: str = ""  # Only a worker that answers to this name may have the session.
    protocol: str = ""  # The wire protocol that its client speaks, if that was known by then.

    @classmethod
    def of(cls, stored: Sequence[bytes]) -> Self:
        """Read it from a session's hash, as HGETALL gives it."""
        return convert(as_fields(stored), cls, strict=False)

    def fields(self) -> list[str | int]:
        """Names and values in turn. Empty ones are left out, so Lua can test for a field."""
        return [word for pair in structs.asdict(self).items() if pair[1] for word in pair]


@dataclass(frozen=True)
class Lease:
    """The right to write one side of a session. Redis refuses any write under an older `fence`."""

    session_id: str  # Our own id, which is in its keys. It is not the name that the client sees.
    fence: int
    is_takeover: bool = False  # Another process owned this side first.
    record: SessionRecord | None = None  # Only a gateway's lease has the record.
    tenant: str = ""  # Only a worker's lease has `tenant` and `is_job`.
    is_job: bool = False


class LeaseState(enum.Enum):
    # The process is loading the last owner's checkpoint. It renews its lease, but neither reads nor
    # writes the streams. `Link.start_streams` makes the lease valid.
    TAKING_OVER = enum.auto()
    VALID = enum.auto()
    # Redis has refused a write or a renewal. Nothing is written until the lease is reacquired,
    # which makes it valid again or ends the side.
    INVALID = enum.auto()


@dataclass(slots=True)
class LeaseTracker:
    """What a link knows of one lease. Only the link and its `LeaseRenewer` change it."""

    state: LeaseState
    renewed_at: float = field(default_factory=time.monotonic)
    capacity_due_at: float = 0.0  # A sync from then on renews its slot or reservations too.
    trusts_peer_until: float = 0.0  # Until then, the peer is not reported as missing.
    peer_fence: int = 0  # The latest that Redis has told us.
