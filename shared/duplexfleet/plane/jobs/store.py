"""The way in to a fleet's jobs, for gateways and runners."""

import asyncio
import contextlib
import itertools
import re
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Self

import msgspec

from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet.kinds import BUILT_IN_KINDS
from duplexfleet.plane.admission.registry import WorkerRegistry
from duplexfleet.plane.jobs import scripts
from duplexfleet.plane.jobs.backlog import announce_runner
from duplexfleet.plane.jobs.formats import Job, JobLimits, JobResult, Part, Spec
from duplexfleet.plane.jobs.queues import JobQueues
from duplexfleet.plane.jobs.recordings import RecordingExports
from duplexfleet.plane.jobs.writers import JobClaim, JobDraft, JobLostError, StorageFullError
from duplexfleet.plane.redis.connection import PipelinedConnection, RedisUnavailableError
from duplexfleet.plane.redis.keys import Keys
from duplexfleet.plane.redis.server import RedisServer
from duplexfleet.plane.redis.startup import checked
from duplexfleet.plane.tenants.credentials import Caller
from duplexfleet.process.settings import RedisSettings
from duplexfleet.process.tasks import running

JOB_ID = re.compile(r"job_[0-9a-f]{32}")


class JobStore:
    """Creates, reads, cancels and sweeps jobs, and makes the objects that write and serve them.

    It owns a Redis connection that carries nothing else, so no session's frame waits behind a
    file. Use it inside `connected`. While Redis is away, calls raise `RedisUnavailableError`; the
    connection is made again by the next call.
    """

    def __init__(self, settings: RedisSettings) -> None:
        self._server = RedisServer(settings.redis_address, needs_primary=True)
        self._connection = PipelinedConnection(self._server, Keys(settings.redis_prefix))
        self.recordings = RecordingExports(self._connection)

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[Self]:
        async with checked(self._server), running(self._connection.run()):
            yield self

    @contextlib.asynccontextmanager
    async def draft(self, caller: Caller, limits: JobLimits) -> AsyncIterator[JobDraft]:
        """Begin a job. If the block raises before the draft is submitted, the draft is deleted.

        Raises `StorageFullError` if there is no room for even the job's record.
        """
        # Ids sort by age, so a listing can go on after a job that has expired meanwhile.
        draft = JobDraft(
            self._connection, f"job_{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"
        )
        if refusal := await scripts.draft(
            self._connection, draft.job_id, draft.token, caller, limits
        ):
            raise StorageFullError(refusal)
        try:
            yield draft
        except Exception:
            # If Redis is away, the draft is left to expire.
            with contextlib.suppress(RedisUnavailableError):
                await self.delete(draft.job_id)
            raise

    async def kind_for(self, spec: Spec, caller: Caller) -> str:
        """Return the kind of the spec's model.

        Raises `FleetError` if the job could never be admitted to that model, so that the client
        learns of it at once and not from a failed job.
        """
        kind = await WorkerRegistry(self._connection).kind_of(spec.model, caller)
        # We cannot know what a plug-in's kind can do, so it is offered any type of job.
        if kind in BUILT_IN_KINDS and kind not in spec.kinds:
            needed = " or ".join(spec.kinds)
            message = f"{excerpt(spec.model)} is a {kind} model, and this job needs {needed}"
            raise FleetError(Code.INVALID_EVENT, message, "model")
        return kind

    async def find(self, job_id: str) -> Job | None:
        if not JOB_ID.fullmatch(job_id):
            return None
        record = await self._connection.command("HGETALL", self._connection.keys("job", job_id))
        return Job.from_record(job_id, record)

    async def page(
        self, tenant: str | None, after: str, limit: int
    ) -> tuple[list[Job], str | None]:
        """Return jobs, newest first, and the `after` of the next page if there is one.

        A `tenant` of `None` lists the jobs of all tenants.
        """
        connection = self._connection
        index = (
            connection.keys("jobs") if tenant is None else connection.keys("tenant_jobs", tenant)
        )
        bounds = f"({after}" if after else "+", "-", "BYLEX", "REV", "LIMIT", 0, limit + 1
        ids = [member.decode() for member in await connection.command("ZRANGE", index, *bounds)]
        found = await asyncio.gather(*map(self.find, ids[:limit]))
        return [job for job in found if job], ids[limit - 1] if len(ids) > limit else None

    async def spec_of(self, job_id: str) -> Spec:
        """Raises `JobLostError` once the job has finished, since its upload is then deleted."""
        spec: Spec = msgspec.json.decode(await self._field(job_id, "upload", "spec"), type=Spec)
        return spec

    async def result_of(self, job_id: str) -> JobResult:
        """Raises `JobLostError` if the job has no result."""
        return msgspec.json.decode(await self._field(job_id, "result", "summary"), type=JobResult)

    async def slices(self, job_id: str, part: Part) -> AsyncGenerator[bytes, None]:
        """Yield the file of a job's upload or result.

        A file that is deleted meanwhile looks like one that has ended. So that nobody takes it for
        whole, `JobLostError` is raised at the end if the file is gone.
        """
        key, numbers = self._connection.keys(f"job_{part}", job_id), itertools.count()
        while data := await self._connection.command("HGET", key, next(numbers)):
            yield data
        if not await self._connection.command("EXISTS", key):
            raise JobLostError

    async def cancel(self, job_id: str) -> Job | None:
        """Cancel a job unless it has finished, and return it as it now stands."""
        return await scripts.cancel(self._connection, job_id)

    async def delete(self, job_id: str) -> None:
        """Delete a draft or a finished job. A job that is queued or running is left alone."""
        await scripts.delete(self._connection, job_id)

    def queues(self, stopping: asyncio.Event) -> JobQueues:
        """For a runner: the queues from which it gets jobs, until `stopping` is set."""
        return JobQueues(self._connection, stopping)

    def claim(self, job_id: str) -> JobClaim:
        """For a runner: a claim on the job, which is not in force until it is taken."""
        return JobClaim(self._connection, job_id)

    async def announce_runner(self) -> None:
        """Say that a runner is live, for the metrics and `doctor`. Call this every few seconds."""
        await announce_runner(self._connection)

    async def sweep(self, max_tries: int) -> dict[str, str]:
        """Delete expired jobs, fail overdue ones, and take back those whose claims have lapsed.

        Returns the new status of each job that was overdue or had lost its runner.
        """
        return await scripts.sweep(self._connection, max_tries)

    async def _field(self, job_id: str, part: Part, field: str) -> bytes:
        key = self._connection.keys(f"job_{part}", job_id)
        stored: bytes | None = await self._connection.command("HGET", key, field)
        if stored is None:
            raise JobLostError
        return stored
