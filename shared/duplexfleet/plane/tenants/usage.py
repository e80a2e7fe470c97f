"""What sessions use: counted by the worker that serves them, and added up in Redis."""

import asyncio
import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import msgspec

from duplexfleet.metering import UsageTotals
from duplexfleet.plane.channel.lease import Lease
from duplexfleet.plane.redis.connection import PipelinedConnection, RedisUnavailableError, as_fields
from duplexfleet.plane.tenants import scripts
from duplexfleet.plane.tenants.scripts import UsageRow
from duplexfleet.process.tasks import wait_up_to

_REPORT_EVERY_S = 2.0  # A worker that dies loses up to this much of its sessions' usage.
_ROWS_PER_REPORT = 128

TakeCounts = Callable[[], dict[str, int]]  # Returns what has been used since it was last called.


class _ShardReports:
    """The usage that one shard has not yet confirmed.

    A report that fails is sent again with the same number and the same rows, so it counts once.
    Meanwhile new counts are added up, so an outage leaves one row for each session and no more.
    """

    def __init__(self, connection: PipelinedConnection, process_id: str) -> None:
        self._connection, self._process_id = connection, process_id
        self._unsent: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self._in_flight: list[UsageRow] = []
        self._number = 1

    def add(self, session_id: str, tenant: str, counts: dict[str, int]) -> None:
        self._unsent[session_id, tenant].update(counts)

    async def send(self) -> None:
        with contextlib.suppress(RedisUnavailableError):
            while self._in_flight or self._unsent:
                self._in_flight = self._in_flight or [
                    UsageRow(*names, dict(self._unsent.pop(names)))
                    for names in list(itertools.islice(self._unsent, _ROWS_PER_REPORT))
                ]
                await scripts.report_usage(
                    self._connection, self._process_id, self._number, self._in_flight
                )
                self._in_flight = []
                self._number += 1


class UsageReporter:
    """Sends a worker's usage to Redis, and owns what Redis has not yet confirmed.

    On a cluster, a session's own totals go to its partition, and control gets one row for each
    tenant, however many sessions that has.
    """

    def __init__(self, connection: PipelinedConnection, process_id: str) -> None:
        self._connection = connection
        self._process_id = process_id
        self._sessions: dict[TakeCounts, Lease] = {}
        self._shards: dict[str, _ShardReports] = {}
        self._is_due = asyncio.Event()

    @contextlib.contextmanager
    def counting(self, lease: Lease, take_counts: TakeCounts) -> Iterator[None]:
        self._sessions[take_counts] = lease
        try:
            yield
        finally:
            self._add(self._sessions.pop(take_counts), take_counts())
            self._is_due.set()

    async def run(self) -> None:
        while True:
            await wait_up_to(self._is_due, _REPORT_EVERY_S)
            self._is_due.clear()
            for take_counts, lease in self._sessions.items():
                self._add(lease, take_counts())
            await self.report()

    async def report(self) -> None:
        """Send all rows, unless Redis is away. Do not call this while `run` is running."""
        await asyncio.gather(*(shard.send() for shard in self._shards.values()))

    def _add(self, lease: Lease, counts: dict[str, int]) -> None:
        if not counts:
            return
        control, partition = self._connection, self._connection.partition(lease.session_id)
        if partition.tag == control.tag:
            self._reports_to(control).add(lease.session_id, lease.tenant, counts)
            return
        self._reports_to(partition).add(lease.session_id, "", counts)
        if lease.tenant:
            self._reports_to(control).add("", lease.tenant, counts)

    def _reports_to(self, shard: PipelinedConnection) -> _ShardReports:
        if shard.tag not in self._shards:
            self._shards[shard.tag] = _ShardReports(shard, self._process_id)
        return self._shards[shard.tag]


async def read_usage(connection: PipelinedConnection, tenant: str) -> UsageTotals:
    stored = await connection.command("HGETALL", connection.keys("usage", tenant))
    return msgspec.convert(as_fields(stored), UsageTotals, strict=False)
