"""Typed calls of the scripts in `lua/`. Each runs in the partition of the call's session."""

import enum
from typing import Literal, NamedTuple

import msgspec

from duplexfleet.events import Error
from duplexfleet.plane.redis.connection import PipelinedConnection
from duplexfleet.plane.redis.scripts import Script
from duplexfleet.plane.sideband.buffers import Batch
from duplexfleet.plane.tenants.credentials import Caller

RENEW_CALL = Script("sideband", "renew_call")
CLOSE_CALL = Script("sideband", "close_call")
HANG_UP = Script("sideband", "hang_up")
ATTACH_SIDEBAND = Script("sideband", "attach_sideband")
SYNC_SIDEBAND = Script("sideband", "sync_sideband")
LEAVE_SIDEBAND = Script("sideband", "leave_sideband")

EndName = Literal["call", "socket"]

# For `Link.watch`. Both ends of a sideband may be in one process, and each has its own.
CALL_TOPIC = 0
END_TOPICS: dict[EndName, int] = {"call": 1, "socket": 2}


class End(NamedTuple):
    """One end of a sideband: at the call, or at the sideband's socket."""

    session_id: str
    sideband_id: str  # It begins as the session's id does, so it names the same partition.
    name: EndName


class Attachment(enum.StrEnum):
    ATTACHED = enum.auto()
    NO_CALL = enum.auto()  # It is unknown, has ended, or is another tenant's.
    FULL = enum.auto()


class CallReport(NamedTuple):
    is_hung_up: bool
    sideband_ids: set[str]


class SidebandReport(NamedTuple):
    peer_presence: Literal["present", "missing", "closed"]
    peer_error: Error | None  # With which it has closed.
    stored_seq: int  # The last of our own entries that Redis has.
    peer_wrote_seq: int
    peer_read_seq: int
    entries: list[tuple[int, bytes]]  # The peer's, each with its sequence number.


async def renew_call(connection: PipelinedConnection, session_id: str) -> CallReport:
    is_hung_up, ids = await connection.partition(session_id).script(RENEW_CALL, session_id)
    return CallReport(bool(is_hung_up), {each.decode() for each in ids})


async def close_call(connection: PipelinedConnection, session_id: str, error: Error | None) -> None:
    await connection.partition(session_id).script(CLOSE_CALL, session_id, _packed(error))


async def hang_up(connection: PipelinedConnection, session_id: str, caller: Caller) -> bool:
    args = session_id, caller.tenant, int(caller.is_operator)
    return bool(await connection.partition(session_id).script(HANG_UP, *args))


async def attach_sideband(
    connection: PipelinedConnection,
    end: End,
    caller: Caller,
    *,
    process_id: str,
    lease_ms: int,
    max_sidebands: int,
) -> Attachment:
    call = end.session_id, caller.tenant, int(caller.is_operator)
    outcome = await connection.partition(end.session_id).script(
        ATTACH_SIDEBAND, *call, end.sideband_id, process_id, lease_ms, max_sidebands
    )
    return Attachment(outcome.decode())


async def sync_sideband(
    connection: PipelinedConnection,
    end: End,
    batch: Batch,
    *,
    process_id: str,
    lease_ms: int,
    read_seq: int,
    max_read: int,
) -> SidebandReport:
    numbers = lease_ms, read_seq, max_read, batch.backlog_bytes, batch.base_seq, batch.first_seq
    reply = await connection.partition(end.session_id).script(
        SYNC_SIDEBAND, *end, process_id, *numbers, *batch.entries
    )
    presence, error, stored_seq, peer_wrote_seq, peer_read_seq, rows = reply
    entries = [(int(entry_id.partition(b"-")[0]), entry) for entry_id, (_, entry) in rows]
    peer_error = Error(*msgspec.msgpack.decode(error)[:2]) if error else None
    return SidebandReport(
        presence.decode(), peer_error, stored_seq, peer_wrote_seq, peer_read_seq, entries
    )


async def leave_sideband(connection: PipelinedConnection, end: End, error: Error | None) -> None:
    await connection.partition(end.session_id).script(LEAVE_SIDEBAND, *end, _packed(error))


def _packed(error: Error | None) -> bytes:
    return msgspec.msgpack.encode((error.code, error.message)) if error else b""
