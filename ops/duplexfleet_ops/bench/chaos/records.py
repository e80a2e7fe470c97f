"""What Redis knows of the sessions. Nothing here writes."""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass

from duplexfleet.plane.pipe import Pipe, as_fields


@dataclass(frozen=True)
class Holders:
    worker: str
    gateway: str
    gateway_fence: str  # It tells of a resume on the same gateway.


async def holders_of(pipe: Pipe, names: Iterable[str]) -> dict[str, Holders]:
    """Only of the sessions that could take a fault: both sides have a lease and a checkpoint."""
    names = list(names)
    records = await asyncio.gather(*(_record(pipe, n) for n in names), return_exceptions=True)
    holders = {}
    for name, record in zip(names, records, strict=True):
        if isinstance(record, BaseException):
            raise record
        if _is_safe(record, "worker") and _is_safe(record, "gateway"):
            holders[name] = Holders(record["worker"], record["gateway"], record["gateway_fence"])
    return holders


async def leftovers(pipe: Pipe) -> list[str]:
    """Every key of a session, and every member of a set of sessions, expired or not."""
    found = [key for kind in ("session", "name") for key in await _keys(pipe, kind)]
    for kind in ("leases", "worker_leases", "worker_offers", "worker_trials"):
        for key in await _keys(pipe, kind):
            found += [f"{key} {m.decode()}" for m in await pipe.command("ZRANGE", key, 0, -1)]
    return found


async def _record(pipe: Pipe, name: str) -> dict[str, str]:
    session = await pipe.command("GET", pipe.keys("name", name)) or b""
    return as_fields(await pipe.command("HGETALL", pipe.keys("session", session.decode())))


def _is_safe(record: dict[str, str], side: str) -> bool:
    has_lease = int(record.get(f"{side}_until", 0)) > time.time() * 1000
    return has_lease and int(record.get(f"{side}_saved", -1)) >= 0


async def _keys(pipe: Pipe, kind: str) -> list[str]:
    return [key.decode() for key in await pipe.command("KEYS", pipe.keys(kind, "*"))]
