"""Making what has been written to Redis outlast a crash or a failover."""

import asyncio
import re
from typing import NamedTuple

from duplexfleet.plane.redis.connection import PipelinedConnection, RedisUnavailableError

_SAVE_TIMEOUT_S = 60
_POLL_S = 0.05
# Each wait for replicas must end before the connection's own timeout does.
_REPLICA_WAITS, _REPLICA_WAIT_MS = 10, 300
_BUSY = re.compile("already in progress|child process is active")


class NotSavedError(Exception):
    """Redis may lose its latest writes. The message says why."""


class _DiskWrite(NamedTuple):
    """A command that writes all data to disk in the background, and its fields in INFO."""

    command: str
    pending_fields: tuple[str, ...]
    status_field: str


_SNAPSHOT = _DiskWrite("BGSAVE", ("rdb_bgsave_in_progress",), "rdb_last_bgsave_status")
# A Redis that has an append-only file loads that, and no snapshot. Before Redis 7.2, a rewrite is
# the only way to learn that the file has been synced.
_REWRITE = _DiskWrite(
    "BGREWRITEAOF",
    ("aof_rewrite_in_progress", "aof_rewrite_scheduled"),
    "aof_last_bgrewrite_status",
)


async def save(connection: PipelinedConnection) -> None:
    """Return once the connection's writes are on the primary's disk and on its connected replicas.

    It raises `NotSavedError` otherwise. The wait for replicas holds up every other command on the
    connection, so never use one that calls depend on.
    """
    try:
        async with asyncio.timeout(_SAVE_TIMEOUT_S):
            info = await connection.info()
            await _write_to_disk(connection, info)
            await _wait_for_replicas(connection, int(info.get("connected_slaves", 0)))
            if (await connection.info()).get("run_id") != info.get("run_id"):
                raise NotSavedError("Redis restarted or failed over meanwhile")
    except TimeoutError:
        raise NotSavedError(f"Redis has not finished saving within {_SAVE_TIMEOUT_S} s") from None
    except RedisUnavailableError as error:
        cause = f"refused to save ({error.refusal})" if error.refusal else "stopped answering"
        raise NotSavedError(f"Redis {cause}") from error


async def _write_to_disk(connection: PipelinedConnection, info: dict[str, str]) -> None:
    write = _REWRITE if info.get("aof_enabled") == "1" else _SNAPSHOT
    # A snapshot holds callers' media too, so none is forced on a Redis that is meant to have none.
    if write is _SNAPSHOT and not await _uses_snapshots(connection, info):
        raise NotSavedError("this Redis has neither snapshots nor an append-only file")
    while not await _start(connection, write):
        await asyncio.sleep(_POLL_S)
    while True:
        info = await connection.info()
        if not any(info.get(field) == "1" for field in write.pending_fields):
            break
        await asyncio.sleep(_POLL_S)
    if info.get(write.status_field) != "ok":
        raise NotSavedError("Redis failed to write to its disk; see its log")


async def _uses_snapshots(connection: PipelinedConnection, info: dict[str, str]) -> bool:
    """Whether it has taken or loaded one, or takes them by itself. If it will not say, it may."""
    if int(info.get("rdb_saves", 0)) or int(info.get("rdb_last_load_keys_loaded", 0)):
        return True
    try:
        setting = await connection.command("CONFIG", "GET", "save")
    except RedisUnavailableError as error:
        if error.refusal is None:
            raise
        return True
    return bool(setting != [b"save", b""])


async def _start(connection: PipelinedConnection, write: _DiskWrite) -> bool:
    """Return False if one is under way already. That one may have begun too early to count."""
    try:
        await connection.command(write.command)
    except RedisUnavailableError as error:
        if not _BUSY.search(error.refusal or ""):
            raise
        return False
    return True


async def _wait_for_replicas(connection: PipelinedConnection, replicas: int) -> None:
    if not replicas:
        return
    for _ in range(_REPLICA_WAITS):
        if (confirmed := await connection.command("WAIT", replicas, _REPLICA_WAIT_MS)) >= replicas:
            return
    raise NotSavedError(f"only {confirmed} of Redis's {replicas} replicas have confirmed it")
