"""The registry of live workers."""

import os
import socket
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import msgspec

from duplexfleet.plane import notices, scripts
from duplexfleet.plane.leases import Lease
from duplexfleet.plane.link import Link
from duplexfleet.plane.pipe import Pipe


class Details(msgspec.Struct, frozen=True):
    """What people want to know of a worker, and admission does not."""

    description: str = ""
    pid: int = msgspec.field(default_factory=os.getpid)
    host: str = msgspec.field(default_factory=socket.gethostname)
    voices: tuple[str, ...] = ()
    step_ms: float | None = None  # The mean of its latest steps, if it has just taken any.


@dataclass(frozen=True)
class Advert:
    kind: str
    model: str
    slots: int
    accepting: bool
    details: Details
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class LiveWorker:
    id: str
    advert: Advert
    sessions: int


@dataclass
class Pool:
    """All workers of one kind. Only those that accept sessions count towards `slots`."""

    kind: str
    waiting_callers: int = 0
    waiting_jobs: int = 0
    workers: int = 0
    slots: int = 0
    occupied_slots: int = 0
    free_slots: int = 0


async def advertise(link: Link[Any, Any], advert: Advert, taken: Collection[Lease]) -> list[Lease]:
    """List this worker for one more lease period, and return the sessions offered to it.

    An offer is repeated until it comes back in `taken`, so a lost reply loses none.
    """
    offers = await link.control.script(
        scripts.ADVERTISE,
        link.process_id,
        link.lease_ms,
        advert.kind,
        advert.model,
        advert.slots,
        int(advert.accepting),
        msgspec.json.encode(advert.details),
        " ".join(advert.aliases),
        link.sessions_held,
        *(lease.session for lease in taken),
    )
    return [
        Lease(session.decode(), fence, bool(is_heir), None, tenant.decode(), bool(is_job))
        for session, fence, is_heir, tenant, is_job in offers
    ]


async def withdraw(link: Link[Any, Any]) -> None:
    await link.control.command("ZREM", link.keys("workers"), link.process_id)


async def ask_to_drain(pipe: Pipe, worker_id: str) -> None:
    """The request may be lost: repeat it until the worker has stopped accepting."""
    doorbell = pipe.keys("doorbell", worker_id)
    await pipe.command("PUBLISH", doorbell, notices.pack(notices.Notice.DRAIN))


async def live_workers(pipe: Pipe) -> list[LiveWorker]:
    workers = []
    for row in await pipe.script(scripts.WORKERS):
        worker, kind, model, slots, accepting, raw_details, raw_aliases, sessions = row
        details = msgspec.json.decode(raw_details, type=Details)
        aliases = tuple(raw_aliases.decode().split())
        advert = Advert(kind.decode(), model.decode(), slots, bool(accepting), details, aliases)
        workers.append(LiveWorker(worker.decode(), advert, sessions))
    return workers


async def pools(pipe: Pipe) -> list[Pool]:
    """Every kind that the fleet knows, even one with no worker."""
    rows = await pipe.script(scripts.WAITING)
    by_kind = {kind.decode(): Pool(kind.decode(), callers, jobs) for kind, callers, jobs in rows}
    for worker in await live_workers(pipe):
        advert = worker.advert
        pool = by_kind.setdefault(advert.kind, Pool(advert.kind))
        pool.workers += 1
        pool.occupied_slots += worker.sessions
        if advert.accepting:
            pool.slots += advert.slots
            pool.free_slots += max(advert.slots - worker.sessions, 0)
    return [by_kind[kind] for kind in sorted(by_kind)]
