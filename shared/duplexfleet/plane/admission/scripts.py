"""Typed calls of the scripts in `lua/`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from duplexfleet import json
from duplexfleet.errors import Code
from duplexfleet.kinds import BUILT_IN_KINDS
from duplexfleet.plane.admission.status import LiveWorker, WorkerDetails, WorkerStatus, WorkerTotals
from duplexfleet.plane.channel.lease import Lease, SessionRecord
from duplexfleet.plane.channel.scripts import Owner
from duplexfleet.plane.redis.connection import PipelinedConnection, RedisUnavailableError
from duplexfleet.plane.redis.scripts import Script, Updates

ADMIT = Script("admission", "admit", Updates.REQUIRED)
SET_PROTOCOL = Script("admission", "set_protocol")
STOP_WAITING = Script("admission", "stop_waiting")
ADVERTISE = Script("admission", "advertise")
LIST_WORKERS = Script("admission", "list_workers")
SUMMARIZE_WORKERS = Script("admission", "summarize_workers")
COUNT_WAITING = Script("admission", "count_waiting")
COUNT_SESSIONS = Script("admission", "count_sessions")
ANNOUNCE_LIMIT = Script("admission", "announce_limit")
CHECK_MODEL = Script("admission", "check_model")
KICK = Script("admission", "kick")

FIRST_FENCE = 1
# A cluster with this many workers keeps their totals, for a time that grows with their number.
MIN_WORKERS_TO_KEEP_TOTALS = 100
TOTALS_KEPT_MS_PER_WORKER = 1


class PartitionFullError(RedisUnavailableError):
    """The primary of a new session's partition is short of memory. Another may have room."""


@dataclass(frozen=True)
class LinePosition:
    """Where a caller waits. It is handed back with each new request, to keep that position."""

    refusal: Code  # What the caller is told if it gives up.
    position: int  # From 1. It is 0 for a job, and for a caller who only waits for a job to end.
    arrival_us: str
    line: str


class ModelCheck(NamedTuple):
    kind: str
    is_allowed: bool


class WaitingCount(NamedTuple):
    kind: str
    callers: int
    jobs: int


class ModelCount(NamedTuple):
    model: str
    kind: str
    reservations: int
    jobs: int
    waiting_moves: int

    @property
    def sessions(self) -> int:
        return self.reservations + self.jobs


class SessionCounts(NamedTuple):
    reservations: int
    max_sessions_flag: int | None
    models: list[ModelCount]


async def admit(
    connection: PipelinedConnection,
    owner: Owner,
    session: str,
    model: str,
    record: SessionRecord,
    *,
    lease_ms: int,
    max_waiting: int = 0,
    max_recordings: int = 0,
    is_after_outage: bool = False,
    waiting_at: LinePosition | None = None,
) -> Lease | LinePosition | Code:
    """Return the gateway's lease on a new session, where its caller waits, or why it is refused."""
    options = {
        "arrival_us": waiting_at.arrival_us if waiting_at else "",
        "line": waiting_at.line if waiting_at else "",
        "is_after_outage": is_after_outage,
        "max_waiting": max_waiting,
        "max_recordings": max_recordings,
        "built_in_kinds": BUILT_IN_KINDS,
    }
    args = session, model, owner.process_id, lease_ms, json.encode(options), *record.fields()
    match reply := await connection.script(ADMIT, *args):
        case [b"admitted", fields]:
            return Lease(session, FIRST_FENCE, record=SessionRecord.of(fields))
        case [b"no_memory", is_in_partition]:
            error_type = PartitionFullError if is_in_partition else RedisUnavailableError
            raise error_type("Redis is nearly out of memory; try again shortly")
        case [b"waiting", code, position, arrival_us, line]:
            return LinePosition(Code(code.decode()), position, arrival_us.decode(), line.decode())
    return Code(reply[0].decode())


def set_protocol(
    connection: PipelinedConnection, owner: Owner, lease: Lease, protocol: str
) -> None:
    """No input waits for this. If it is lost, `tail` shows our own names for the events."""
    connection.partition(lease.session_id).post_script(
        SET_PROTOCOL, owner.process_id, lease.session_id, lease.fence, protocol
    )


async def stop_waiting(
    connection: PipelinedConnection, session: str, line: str, key_id: str
) -> None:
    await connection.script(STOP_WAITING, session, line, key_id)


async def advertise(
    connection: PipelinedConnection,
    owner: Owner,
    status: WorkerStatus,
    *,
    lease_ms: int,
    owned_sessions: int,
    accepted: Iterable[Lease] = (),
) -> list[Lease]:
    """Return the sessions that are offered to the worker, apart from those that it has
    `accepted`."""
    rows = await connection.script(
        ADVERTISE,
        owner.process_id,
        lease_ms,
        status.kind,
        status.model,
        status.slots,
        int(status.accepting),
        json.encode(status.details),
        " ".join(status.aliases),
        owned_sessions,
        status.recovery_slots,
        int(bool(status.details.down_stages)),
        *(word for lease in accepted for word in (lease.session_id, lease.fence)),
    )
    return [
        Lease(
            session.decode(),
            fence,
            is_takeover=bool(is_takeover),
            tenant=tenant.decode(),
            is_job=bool(is_job),
        )
        for session, fence, is_takeover, tenant, is_job in rows
    ]


async def list_workers(connection: PipelinedConnection) -> list[LiveWorker]:
    return [
        LiveWorker(worker_id.decode(), _status_of(fields), sessions)
        for worker_id, *fields, sessions in await connection.script(LIST_WORKERS)
    ]


async def summarize_workers(connection: PipelinedConnection) -> list[WorkerTotals]:
    terms = MIN_WORKERS_TO_KEEP_TOTALS, TOTALS_KEPT_MS_PER_WORKER
    rows = await connection.script(SUMMARIZE_WORKERS, *terms)
    return [
        WorkerTotals(_status_of(fields), workers, taken_slots, empty_slots)
        for *fields, workers, taken_slots, empty_slots in rows
    ]


def _status_of(fields: Sequence[Any]) -> WorkerStatus:
    kind, model, slots, accepting, details_json, aliases = fields
    return WorkerStatus(
        kind.decode(),
        model.decode(),
        slots,
        bool(accepting),
        msgspec.json.decode(details_json, type=WorkerDetails),
        tuple(aliases.decode().split()),
    )


async def count_waiting(connection: PipelinedConnection) -> list[WaitingCount]:
    rows = await connection.script(COUNT_WAITING, json.encode(BUILT_IN_KINDS))
    return [WaitingCount(kind.decode(), callers, jobs) for kind, callers, jobs in rows]


async def count_sessions(connection: PipelinedConnection) -> SessionCounts:
    reservations, flag, rows = await connection.script(COUNT_SESSIONS)
    models = [ModelCount(model.decode(), kind.decode(), *numbers) for model, kind, *numbers in rows]
    return SessionCounts(reservations, int(flag) if flag else None, models)


async def announce_limit(connection: PipelinedConnection, max_sessions: int, ttl_ms: int) -> None:
    await connection.script(ANNOUNCE_LIMIT, max_sessions, ttl_ms)


async def check_model(
    connection: PipelinedConnection, name: str, allowed_models: Sequence[str] | None
) -> ModelCheck | None:
    """Returns `None` if the fleet knows no such model or kind."""
    args = name, json.encode(allowed_models), json.encode(BUILT_IN_KINDS)
    reply = await connection.script(CHECK_MODEL, *args)
    return ModelCheck(reply[0].decode(), bool(reply[1])) if reply else None


async def kick(connection: PipelinedConnection, session: str, code: Code = Code.KICKED) -> bool:
    """Return whether the session was open."""
    return bool(await connection.partition(session).script(KICK, session, code.value))
