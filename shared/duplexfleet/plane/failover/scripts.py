"""Typed calls of the scripts in `lua/`."""

import enum
from typing import NamedTuple

from duplexfleet.errors import Code
from duplexfleet.plane.channel.checkpoints import part_of
from duplexfleet.plane.channel.lease import Lease, SessionRecord
from duplexfleet.plane.channel.scripts import Owner
from duplexfleet.plane.redis.connection import PipelinedConnection
from duplexfleet.plane.redis.scripts import Script

CHOOSE_SUCCESSOR = Script("failover", "choose_successor")
LOCATE_CHECKPOINT = Script("failover", "locate_checkpoint")
TAKE_OWNERSHIP = Script("failover", "take_ownership")
END_PROBATION = Script("failover", "end_probation")
RESUME = Script("failover", "resume")
PEEK_CHECKPOINT = Script("failover", "peek_checkpoint")
WATCH_WORKERS = Script("failover", "watch_workers")
EXPIRE_WORKER = Script("failover", "expire_worker")


class SuccessorSearch(enum.StrEnum):
    """What came of asking for a session's next worker."""

    APPOINTED = enum.auto()
    HAS_ROOM = enum.auto()  # A worker could be appointed. This answers `only_make_room`.
    NOT_NEEDED = enum.auto()  # A successor is restoring it, or its worker is back or has closed it.
    WAITS_FOR_PROBATION = enum.auto()  # A slot is free, once another session's probation has ended.
    NO_SLOT = enum.auto()
    STATE_LOST = enum.auto()  # Redis has lost the checkpoint, or our own lease.
    CRASH_LOOP = enum.auto()  # The session crashes the workers that it runs on.


class CheckpointLocation(NamedTuple):
    generation: int
    checkpoint_read_seq: int
    checkpoint_wrote_seq: int  # Negative if there is no checkpoint.
    wrote_seq: int  # The side's last entry, which may be beyond the checkpoint.
    peer_done_seq: int
    peer_wrote_seq: int
    field_names: list[bytes]  # With those of a later generation that was never committed.


class ListedWorker(NamedTuple):
    """A worker in the registry, and whether it has its pub/sub connection."""

    worker_id: str
    is_subscribed: bool
    listed_until: str  # It changes with each advertisement.


class CheckpointPreview(NamedTuple):
    part_names: set[str]
    part: bytes  # The one that was asked for.


async def watch_workers(
    connection: PipelinedConnection, process_id: str, *, lease_ms: int, max_watchers: int
) -> list[ListedWorker] | None:
    """Returns `None` if enough other processes are watching."""
    rows = await connection.script(WATCH_WORKERS, process_id, lease_ms, max_watchers)
    if rows is None:
        return None
    return [
        ListedWorker(worker_id.decode(), bool(is_subscribed), listed_until.decode())
        for worker_id, is_subscribed, listed_until in rows
    ]


async def expire_worker(
    connection: PipelinedConnection, worker_id: str, listed_until: str = ""
) -> bool:
    return bool(await connection.script(EXPIRE_WORKER, worker_id, listed_until))


async def peek_checkpoint(
    connection: PipelinedConnection, session: str, *, token_digest: str, part: str
) -> CheckpointPreview | None:
    if not (
        reply := await connection.partition(session).script(
            PEEK_CHECKPOINT, session, token_digest, part
        )
    ):
        return None
    return CheckpointPreview({part_of(name.decode()) for name in reply[0]}, reply[1])


async def choose_successor(
    connection: PipelinedConnection,
    owner: Owner,
    lease: Lease,
    *,
    gateway_received_seq: int,
    only_make_room: bool,
    is_stopping: bool = False,
) -> SuccessorSearch:
    args = *owner, lease.session_id, lease.fence, gateway_received_seq
    reply = await connection.partition(lease.session_id).script(
        CHOOSE_SUCCESSOR, *args, int(only_make_room), int(is_stopping)
    )
    return SuccessorSearch(reply.decode())


async def locate_checkpoint(
    connection: PipelinedConnection, owner: Owner, lease: Lease
) -> CheckpointLocation | None:
    reply = await connection.partition(lease.session_id).script(
        LOCATE_CHECKPOINT, *owner, lease.session_id, lease.fence
    )
    return CheckpointLocation(*reply) if reply else None


async def take_ownership(
    connection: PipelinedConnection,
    owner: Owner,
    lease: Lease,
    *,
    generation: int,
    only_if_worker_lost: bool,
) -> bool:
    args = owner.process_id, lease.session_id, lease.fence, generation, int(only_if_worker_lost)
    return bool(await connection.partition(lease.session_id).script(TAKE_OWNERSHIP, *args))


async def end_probation(connection: PipelinedConnection, owner: Owner, lease: Lease) -> None:
    await connection.partition(lease.session_id).script(
        END_PROBATION, owner.process_id, lease.session_id, lease.fence
    )


async def resume(
    connection: PipelinedConnection,
    owner: Owner,
    session: str,
    *,
    token_digest: str,
    request_id: str,
    attempt: int,
    lease_ms: int,
) -> Lease | Code:
    """Return the lease on the gateway's side, or why it was refused."""
    args = owner.process_id, session, token_digest, request_id, attempt, lease_ms
    match reply := await connection.partition(session).script(RESUME, *args):
        case [b"resumed", fence, fields]:
            return Lease(session, fence, is_takeover=True, record=SessionRecord.of(fields))
    return Code(reply[0].decode())
