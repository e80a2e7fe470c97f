"""Typed calls of the scripts in `lua/`. All the sessions of one call are in one partition."""

import enum
import struct
from collections.abc import Sequence
from typing import Literal, NamedTuple

from duplexfleet.plane.channel.lease import Lease, SessionRecord, SideName
from duplexfleet.plane.channel.writer import Write
from duplexfleet.plane.redis.connection import Argument, PipelinedConnection
from duplexfleet.plane.redis.scripts import Script, Updates

APPEND = Script("channel", "append")
SYNC = Script("channel", "sync", Updates.IN_BACKGROUND)
REACQUIRE = Script("channel", "reacquire", Updates.IN_BACKGROUND)
LEAVE = Script("channel", "leave")

_WRITE_HEADER = struct.Struct(">32sQQQIQII")  # append.lua describes it.


class Owner(NamedTuple):
    """Who is calling a script: a process, and the side that it takes in its sessions."""

    side: SideName
    process_id: str


class LeaseClaim(NamedTuple):
    """What an owner believes of its side. Redis compares it with what it has itself."""

    session: str
    fence: int
    done_seq: int = 0  # The last of the peer's entries that this side will never need again.
    stored_seq: int = 0  # The last entry whose write Redis has confirmed.
    stored_generation: int = 0  # The last checkpoint whose commit Redis has confirmed.
    peer_fence: int = 0


class PeerReport(NamedTuple):
    # A peer that is "missing" has let its lease lapse. One that has "left" is known to be gone.
    presence: Literal["present", "missing", "left", "closed"]
    wrote_seq: int
    done_seq: int
    fence: int
    termination_code: str  # Empty unless a third party has ended the session.


class Reacquisition(enum.StrEnum):
    KEPT = enum.auto()  # The lease is valid again, and Redis still has all of our writes.
    REWRITE = enum.auto()  # The lease is valid again, and we have to rewind.
    REPLACED = enum.auto()  # Another process owns the side.
    LOST = enum.auto()  # The session is closed, or others have taken its room.


class WriteFailure(enum.StrEnum):
    REFUSED = enum.auto()  # The lease is not valid, or Redis has lost earlier writes.
    NO_MEMORY = enum.auto()  # The session's backlog may not grow until Redis has more room.


async def append(
    connection: PipelinedConnection, owner: Owner, writes: Sequence[tuple[Lease, Write]]
) -> dict[str, WriteFailure]:
    """Return why, for each session whose write was not stored."""
    args: list[Argument] = []
    for lease, write in writes:
        generation, fields, commit = _checkpoint_of(write) if write.checkpoint else (0, (), ())
        args.append(
            _WRITE_HEADER.pack(
                lease.session_id.encode(),
                lease.fence,
                write.backlog_bytes,
                write.first_seq,
                len(write.entries),
                generation,
                len(fields),
                len(commit),
            )
        )
        for _, entry in write.entries:
            args.append(entry)
        args += *fields, *commit
    rows = await connection.partition(writes[0][0].session_id).script(APPEND, *owner, *args)
    return {session.decode(): WriteFailure(failure.decode()) for session, failure in rows}


def _checkpoint_of(write: Write) -> tuple[int, Sequence[Argument], Sequence[Argument]]:
    checkpoint = write.checkpoint
    assert checkpoint is not None
    fields: list[Argument] = [word for put in write.puts for word in put]
    commit: list[Argument] = []
    if write.is_commit:
        commit += checkpoint.read_seq, checkpoint.wrote_seq, checkpoint.field_count
        commit += checkpoint.drops
    return checkpoint.generation, fields, commit


async def sync(
    connection: PipelinedConnection,
    owner: Owner,
    lease_ms: int,
    capacity_ms: int,
    claims: Sequence[LeaseClaim],
) -> list[PeerReport | None]:
    """Return a report for each claim, or None where the lease was not renewed."""
    args = (word for claim in claims for word in claim)
    rows = await connection.partition(claims[0].session).script(
        SYNC, *owner, lease_ms, capacity_ms, *args
    )
    return [
        PeerReport(row[0].decode(), row[1], row[2], row[3], row[4].decode()) if row else None
        for row in rows
    ]


async def reacquire(
    connection: PipelinedConnection,
    owner: Owner,
    claim: LeaseClaim,
    *,
    lease_ms: int,
    slots: int,
    base_seq: int,
    base_generation: int,
    record: SessionRecord | None,
) -> Reacquisition:
    """A worker gives its `slots`, and a gateway the session's `record`."""
    fields = record.fields() if record else []
    args = *owner, lease_ms, slots, *claim, base_seq, base_generation, *fields
    return Reacquisition(
        (await connection.partition(claim.session).script(REACQUIRE, *args)).decode()
    )


async def leave(
    connection: PipelinedConnection,
    owner: Owner,
    lease: Lease,
    *,
    closes: bool,
    retention_ms: int,
    error_code: str = "",
) -> None:
    args = *owner, lease.session_id, lease.fence, int(closes), retention_ms, error_code
    await connection.partition(lease.session_id).script(LEAVE, *args)
