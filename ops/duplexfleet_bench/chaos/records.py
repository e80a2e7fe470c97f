"""What Redis knows of the sessions. Nothing here writes."""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass

from duplexfleet.plane.redis.connection import PipelinedConnection, as_fields


@dataclass(frozen=True)
class Owners:
    worker: str
    gateway: str
    gateway_fence: str  # This changes at a resume, even on the same gateway.


async def owners_of(connection: PipelinedConnection, names: Iterable[str]) -> dict[str, Owners]:
    """The owners of those sessions that could survive a fault now.

    That needs a lease on both sides, and a checkpoint on each side that takes them.
    """
    names = list(names)
    records = await asyncio.gather(*(_record(connection, n) for n in names), return_exceptions=True)
    owners = {}
    for name, record in zip(names, records, strict=True):
        if isinstance(record, BaseException):
            raise record
        if _is_recoverable(record, "worker") and _is_recoverable(record, "gateway"):
            owners[name] = Owners(record["worker"], record["gateway"], record["gateway_fence"])
    return owners


async def names_of(connection: PipelinedConnection, kind: str) -> set[str]:
    """The names of this kind's sessions, open or still kept."""
    names = [
        key.removeprefix(connection.keys("name", "")) for key in await _keys(connection, "name")
    ]
    return {name for name in names if (await _record(connection, name)).get("kind") == kind}


async def is_kept(connection: PipelinedConnection, name: str) -> bool:
    return bool(await _record(connection, name))


async def leftovers(connection: PipelinedConnection) -> list[str]:
    """Every key of a session, and every member of a set of sessions, expired or not."""
    found = await _session_keys(connection) + await _keys(connection, "name")
    for kind in ("fleet_reservations", "worker_slots", "worker_offers", "worker_probations"):
        for key in await _keys(connection, kind):
            found += [f"{key} {m.decode()}" for m in await connection.command("ZRANGE", key, 0, -1)]
    return found


async def _record(connection: PipelinedConnection, name: str) -> dict[str, str]:
    session = await connection.command("GET", connection.keys("name", name)) or b""
    partition = connection.partition(session.decode())
    return as_fields(
        await partition.command("HGETALL", partition.keys("session", session.decode()))
    )


def _is_recoverable(record: dict[str, str], side: str) -> bool:
    has_lease = int(record.get(f"{side}_until", 0)) > time.time() * 1000
    takes_checkpoints = side == "worker" or "token_digest" in record
    return has_lease and (not takes_checkpoints or int(record.get(f"{side}_saved", -1)) >= 0)


async def _keys(connection: PipelinedConnection, kind: str) -> list[str]:
    return [key.decode() for key in await connection.command("KEYS", connection.keys(kind, "*"))]


async def _session_keys(connection: PipelinedConnection) -> list[str]:
    """Those of every partition, from every primary."""
    cluster = connection.server.cluster
    primaries = list(map(connection.shard, cluster.primaries.values())) if cluster else [connection]
    pattern = connection.shard("*").keys("session", "*")
    return [key.decode() for each in primaries for key in await each.command("KEYS", pattern)]
