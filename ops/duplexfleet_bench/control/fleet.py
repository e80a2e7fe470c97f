"""A fleet that exists only in Redis: the calls that its processes would make, without them."""

import asyncio
import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, Self

import msgspec

from duplexfleet.errors import Code
from duplexfleet.plane.admission import scripts as admission
from duplexfleet.plane.admission.scripts import LinePosition
from duplexfleet.plane.admission.status import WorkerDetails, WorkerStatus
from duplexfleet.plane.channel import scripts as channel
from duplexfleet.plane.channel.lease import Lease, SessionRecord
from duplexfleet.plane.channel.scripts import LeaseClaim, Owner
from duplexfleet.plane.failover.crashes import MAX_WATCHERS
from duplexfleet.plane.failover.scripts import watch_workers
from duplexfleet.plane.fleet import Fleet
from duplexfleet.plane.redis.connection import Argument, PipelinedConnection
from duplexfleet.plane.redis.keys import CONTROL, PARTITIONS, partition_of
from duplexfleet.plane.redis.remote_calls import CALL
from duplexfleet.plane.redis.scripts import Script, Updates
from duplexfleet.plane.tenants.credentials import ApiKey
from duplexfleet.plane.tenants.scripts import UsageRow, report_usage
from duplexfleet_bench.waiting import RunError

# These are the proportions of the sizing table in docs/deploy.md.
CALLS_PER_WORKER, SLOTS_PER_WORKER = 30.4, 38
CALLS_PER_GATEWAY = 215
# A gateway has 8 partitions and a worker up to one for each call. This lies between the two.
_PARTITIONS_IN_USE = 31

GATEWAY = Owner("gateway", "gateway-0")
LEASE_MS = 600_000  # Nothing renews by itself here, so nothing may lapse during a run.
# A process does not wait for its sync's updates, but a measurement must.
_SYNC = Script("channel", "sync", Updates.TRIED_FIRST)
_USAGE = {"session_ms": 2000, "input_audio_ms": 2000, "output_audio_ms": 2000, "output_tokens": 25}
_STATUS = WorkerStatus(
    kind="lockstep",
    model="publisher/model",
    slots=SLOTS_PER_WORKER,
    accepting=True,
    details=WorkerDetails("A model that listens while it speaks", step_ms=40.0),
    recovery_slots=SLOTS_PER_WORKER,
)


class Call(NamedTuple):
    lease: Lease
    worker: Owner


class SimulatedFleet:
    """One pool and one API key, both under a limit. No session is on control's primary."""

    def __init__(self, connection: PipelinedConnection, callers: int, key: ApiKey) -> None:
        self.callers = callers
        self.gateways = math.ceil(callers / CALLS_PER_GATEWAY) + 1
        count = math.ceil(callers / CALLS_PER_WORKER)
        self.workers = [Owner("worker", f"worker-{number:012x}") for number in range(count)]
        self.connection, self._key = connection, key
        cluster = connection.server.cluster
        assert cluster is not None
        elsewhere = [tag for tag in PARTITIONS if cluster.owner(tag) != cluster.owner(CONTROL)]
        self._partitions = elsewhere[:_PARTITIONS_IN_USE]
        self._numbers = itertools.count(1)

    def through(self, connection: PipelinedConnection) -> Self:
        """The same fleet, whose calls go on another connection."""
        view = copy.copy(self)
        view.connection = connection
        return view

    async def fill(self) -> None:
        """Give control every caller's entries, as the renewals do after it has lost its data.

        These callers have nothing in their partitions, which control never sees.
        """
        for number, worker in enumerate(self.workers):
            calls = range(number, self.callers, len(self.workers))
            words = [word for _ in calls for word in self._renewals_of_new_call(worker)]
            await self.connection.script(CALL, *words)
        await self.advertise_all()

    async def add_workers(self, count: int) -> list[Owner]:
        """They are empty, and not among `workers`."""
        added = [Owner("worker", f"worker-added{number:07x}") for number in range(count)]
        for worker in added:
            await self.advertise(worker)
        return added

    async def advertise_all(self, slots: int = SLOTS_PER_WORKER) -> None:
        for worker in self.workers:
            await self.advertise(worker, slots=slots)

    async def advertise(
        self, worker: Owner, accepted: Iterable[Lease] = (), slots: int = SLOTS_PER_WORKER
    ) -> list[Lease]:
        status = replace(_STATUS, slots=slots)
        return await admission.advertise(
            self.connection, worker, status, lease_ms=LEASE_MS, owned_sessions=0, accepted=accepted
        )

    def new_session_id(self) -> str:
        number = next(self._numbers)
        # The factor scatters the ids, as random ones are, over a sorted set's members.
        return self._partitions[number % len(self._partitions)] + f"{number * 7**32 % 16**29:029x}"

    async def admit(self, session_id: str) -> Lease | LinePosition | Code:
        await self.connection.command("HGET", self.connection.keys("api_keys"), self._key.id)
        record = SessionRecord(
            session_id, 1, max_sessions=10 * self.callers, tenant=self._key.tenant, key=self._key.id
        )
        return await admission.admit(
            self.connection, GATEWAY, session_id, _STATUS.kind, record, lease_ms=LEASE_MS
        )

    async def open_call(self) -> Call:
        lease = await self.admit(self.new_session_id())
        if not isinstance(lease, Lease):
            raise RunError(f"a caller was not admitted: {lease}")
        partition = self.connection.partition(lease.session_id)
        key = partition.keys("session", lease.session_id)
        worker_id = await partition.command("HGET", key, "worker")
        return Call(lease, Owner("worker", worker_id.decode()))

    async def start(self, call: Call) -> None:
        """The worker fetches its offer and accepts it, and each side renews for the first time."""
        await self.advertise(call.worker, accepted=await self.advertise(call.worker))
        for owner in (GATEWAY, call.worker):
            await self.renew(owner, [call])

    async def renew(self, owner: Owner, calls: Iterable[Call]) -> None:
        """One process's round of renewals, which has a sync for each of its partitions."""
        claims = defaultdict[str, list[Argument]](list)
        for lease, _ in calls:
            claims[partition_of(lease.session_id)] += LeaseClaim(lease.session_id, lease.fence)
        await asyncio.gather(
            *(
                self.connection.shard(tag).script(_SYNC, *owner, LEASE_MS, LEASE_MS, *words)
                for tag, words in claims.items()
            )
        )

    async def close(self, call: Call) -> None:
        for owner in (GATEWAY, call.worker):
            await channel.leave(
                self.connection, owner, call.lease, closes=True, retention_ms=60_000
            )
        await self.report_usage(call.worker)

    async def report_usage(self, worker: Owner) -> None:
        rows = [UsageRow("", self._key.tenant, _USAGE)]
        await report_usage(self.connection, worker.process_id, next(self._numbers), rows)

    async def watch(self, process_id: str) -> bool:
        """Return whether that process is a watcher."""
        listing = await watch_workers(
            self.connection, process_id, lease_ms=LEASE_MS, max_watchers=MAX_WATCHERS
        )
        return listing is not None

    async def announce_limit(self) -> None:
        await admission.announce_limit(self.connection, 10 * self.callers, LEASE_MS)

    async def read_readiness(self) -> None:
        view = Fleet(self.connection, self.connection)
        await view.redis_condition()
        await view.workers.sessions_by_model()

    async def read_metrics(self) -> None:
        view = Fleet(self.connection, self.connection)
        await view.redis_condition()
        await view.workers.pools()
        await view.job_backlog()

    async def renew_totals(self) -> None:
        await self.connection.command("DEL", self.connection.keys("worker_summary"))
        await admission.summarize_workers(self.connection)

    def _renewals_of_new_call(self, worker: Owner) -> Iterator[bytes]:
        session_id, terms = self.new_session_id(), {"model": _STATUS.model, "key": self._key.id}
        entry = {"name": session_id, "tenant": self._key.tenant, "hash_ttl_ms": LEASE_MS}
        for name, *arguments in (
            ("keep_slot", worker.process_id, session_id, terms, LEASE_MS),
            ("keep_reservations", session_id, terms, LEASE_MS),
            ("index_session", session_id, entry),
        ):
            yield str(name).encode()
            yield b"".join(map(msgspec.msgpack.encode, arguments))
