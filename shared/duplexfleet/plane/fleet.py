"""The fleet as an operator sees it: workers, sessions, credentials, limits and recordings."""

import contextlib
from collections.abc import AsyncIterator

from duplexfleet.metering import UsageTotals
from duplexfleet.plane.admission.limits import RuntimeLimits
from duplexfleet.plane.admission.pools import Pool
from duplexfleet.plane.admission.registry import WorkerRegistry
from duplexfleet.plane.admission.status import LiveWorker, WorkerTotals
from duplexfleet.plane.inspect.cluster_health import (
    ClusterHealth,
    PrimaryHealth,
    read_cluster_health,
)
from duplexfleet.plane.inspect.recordings import RecordingStore
from duplexfleet.plane.inspect.redis_health import RedisHealth, read_redis_health
from duplexfleet.plane.inspect.sessions import SessionDirectory, SessionInfo
from duplexfleet.plane.inspect.tap import StreamTap
from duplexfleet.plane.inspect.timeline import TimelineReader
from duplexfleet.plane.inspect.turns import read_turns
from duplexfleet.plane.jobs.backlog import JobBacklog, read_backlog
from duplexfleet.plane.redis.condition import RedisCondition, read_condition, read_other_conditions
from duplexfleet.plane.redis.connection import (
    PipelinedConnection,
    RedisUnavailableError,
    open_connection,
)
from duplexfleet.plane.redis.startup import RedisAccessError, RedisUnreachableError
from duplexfleet.plane.tenants.copying import CopyCounts, copy_fleet
from duplexfleet.plane.tenants.credentials import (
    ANONYMOUS,
    OPERATOR,
    ApiKey,
    Caller,
    CredentialStore,
    is_credential,
    key_id_in,
)
from duplexfleet.plane.tenants.saving import NotSavedError
from duplexfleet.plane.tenants.usage import read_usage
from duplexfleet.process.settings import RedisSettings
from duplexfleet.timing.turn import Turn

__all__ = [
    "ANONYMOUS",
    "OPERATOR",
    "ApiKey",
    "Caller",
    "ClusterHealth",
    "CredentialStore",
    "Fleet",
    "JobBacklog",
    "LiveWorker",
    "NotSavedError",
    "Pool",
    "PrimaryHealth",
    "RedisAccessError",
    "RedisCondition",
    "RedisHealth",
    "RedisUnavailableError",
    "RedisUnreachableError",
    "RuntimeLimits",
    "SeparateFleet",
    "SessionInfo",
    "WorkerTotals",
    "connect",
    "is_credential",
    "key_id_in",
]


class Fleet:
    """Reads and changes a fleet without taking any lease, so reading never disturbs a session.

    It owns no connection. Credentials, which admission waits for, go on `control`. All else goes
    on `reads`, so that in a gateway no lease renewal waits behind a listing. Every call raises
    `RedisUnavailableError` while Redis is away, and can be made again.
    """

    def __init__(self, control: PipelinedConnection, reads: PipelinedConnection) -> None:
        self.workers = WorkerRegistry(reads)
        self.credentials = CredentialStore(control)
        self.limits = RuntimeLimits(reads)
        self.sessions = SessionDirectory(reads)
        self.recordings = RecordingStore(reads)
        self._reads = reads

    def tap(self, session_id: str) -> StreamTap:
        return StreamTap(self._reads, session_id)

    def timeline(self, session: SessionInfo) -> TimelineReader:
        return TimelineReader(self._reads, session)

    async def turns(self, session_id: str) -> list[Turn]:
        return await read_turns(self._reads, session_id)

    async def usage(self, tenant: str) -> UsageTotals:
        return await read_usage(self._reads, tenant)

    async def copy_to(self, target: "Fleet") -> CopyCounts:
        return await copy_fleet(self._reads, target._reads)

    async def job_backlog(self) -> JobBacklog:
        return await read_backlog(self._reads)

    async def redis_condition(self, is_dry_run: bool = False) -> RedisCondition:
        """Unlike the other calls, this one reports an outage instead of raising it.

        On a cluster it is that of control's primary, without which nobody is admitted.
        """
        return await read_condition(self._reads, is_dry_run)

    async def other_primaries_conditions(self) -> list[RedisCondition]:
        """The same for the rest of a cluster's primaries. Without a cluster there are none."""
        return await read_other_conditions(self._reads)

    async def redis_health(self) -> RedisHealth:
        return await read_redis_health(self._reads)

    async def cluster_health(self) -> ClusterHealth | None:
        return await read_cluster_health(self._reads)


class SeparateFleet(Fleet):
    """Another view of the same fleet, on a connection of its own, which works while `run` runs.

    A gateway serves its operator with one, so that no call waits behind a listing or an export.
    """

    def __init__(self, other: Fleet) -> None:
        connection = PipelinedConnection(other._reads.server, other._reads.keys)
        super().__init__(connection, connection)

    async def run(self) -> None:
        await self._reads.run()


@contextlib.asynccontextmanager
async def connect(settings: RedisSettings) -> AsyncIterator[Fleet]:
    """For a tool, on one connection of its own. Raises `SetupError` if Redis is unusable."""
    async with open_connection(settings) as connection:
        yield Fleet(connection, connection)
