"""arq, which hands queued jobs to runners, and runs each periodic task once in the fleet.

Only this module and `lua/lib/arq.lua` know of arq. Its own keys have no prefix, so every id that it
is given starts with the fleet's prefix. In this module a "worker" is arq's `Worker`: the loop that
polls one queue inside a runner.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC
from typing import Any

from arq import ArqRedis, Retry, Worker, cron, func
from arq.constants import abort_jobs_ss
from arq.jobs import Job as ArqJob
from redis.asyncio.client import Pipeline

from duplexfleet import json
from duplexfleet.plane.redis.connection import PipelinedConnection, RedisUnavailableError
from duplexfleet.plane.redis.server import FAILURES
from duplexfleet.process.tasks import first_of, wait_up_to

RunAttempt = Callable[[str, int], Awaitable[None]]  # Given a job's id and its attempt's number.
PeriodicTask = Callable[[], Awaitable[None]]

_POLL_S = 0.2
_PERIODIC_EVERY_S = 2
_PERIODIC_TIMEOUT_S = 300
# How long arq hides a job from other runners once one has picked it. This only has to last until
# the runner claims the job, which removes it from arq's queue.
_CLAIM_TIMEOUT_S = 5
# For arq's own timeout and number of tries. The real limits are in the job's record.
_UNLIMITED = 10**8
_MAX_CONNECTIONS = 64


def _serialize(payload: dict[str, Any]) -> bytes:
    """Write one of arq's jobs or results. The result ("r") of a failed job is its exception."""
    if isinstance(payload.get("r"), BaseException):
        payload = payload | {"r": repr(payload["r"])}
    return json.encode(payload)


SERIALIZERS: dict[str, Any] = {"job_serializer": _serialize, "job_deserializer": json.decode}


class _ArqTransaction(Pipeline):
    def zrem(self, name: Any, *values: Any) -> Any:
        """Leave out arq's set of jobs to abort. We never add to it, and its name has no hash tag,
        so a cluster would refuse the whole transaction."""
        return self if name == abort_jobs_ss else super().zrem(name, *values)


class _ArqClient(ArqRedis):
    def pipeline(self, transaction: bool = True, shard_hint: str | None = None) -> Pipeline:
        return _ArqTransaction(
            self.connection_pool, self.response_callbacks, transaction, shard_hint
        )

    async def enqueue_job(self, function: str, *args: Any, **options: Any) -> ArqJob | None:
        """Queue a periodic task, and let its keys expire. Only arq's cron calls this.

        arq sets no expiry on a queue, so it would stay in Redis after the last runner has gone.
        """
        job = await super().enqueue_job(function, *args, _expires=_PERIODIC_TIMEOUT_S, **options)
        await self.expire(options["_queue_name"], _PERIODIC_TIMEOUT_S)
        return job


class JobQueues:
    """One runner's side of the fleet's queues.

    There is a queue for each model that jobs ask for, and each has a worker of its own, so jobs
    that wait for one model hold up no other's. This object owns those workers and arq's
    connections. It outlasts Redis's failures, and `is_connected` is false during one.

    A queue's worker is retired once the fleet no longer lists the queue, which is when its last
    job has expired, and none of its jobs is running here.

    `lengths` has the number of jobs in each queue, as of the last poll.
    """

    def __init__(self, connection: PipelinedConnection, stopping: asyncio.Event) -> None:
        self.lengths: dict[str, int] = {}
        self.is_connected = False
        self._connection = connection
        self._stopping = stopping
        self._retirements: dict[str, asyncio.Event] = {}  # For each queue that has a worker.
        self._running: Counter[str] = Counter()  # The calls of `run`, by queue.
        self._client = _ArqClient(connection.server.pool(_MAX_CONNECTIONS), **SERIALIZERS)

    async def serve(
        self, run: RunAttempt, concurrency: int, periodic_tasks: Mapping[str, PeriodicTask]
    ) -> None:
        """Call `run` for queued jobs, up to `concurrency` at a time for each queue.

        Each periodic task runs every few seconds, on one of the runners that have it. Returns once
        `stopping` is set and every call of `run` has returned. If `run` raises
        `RedisUnavailableError`, the same attempt is offered again.
        """
        try:
            async with asyncio.TaskGroup() as tasks:
                for name, periodic_task in periodic_tasks.items():
                    make_worker = self._periodic_worker_factory(name, periodic_task)
                    tasks.create_task(self._run_workers(make_worker, tasks, self._stopping))
                while not self._stopping.is_set():
                    await self._refresh_lengths()
                    for name in self.lengths.keys() - self._retirements.keys():
                        make_worker = self._queue_worker_factory(name, run, concurrency)
                        self._retirements[name] = retired = asyncio.Event()
                        tasks.create_task(self._run_workers(make_worker, tasks, retired))
                    for name in self._retirements.keys() - self.lengths.keys():
                        self._retirements.pop(name).set()
                    await wait_up_to(self._stopping, _POLL_S)
        finally:
            await self._client.connection_pool.disconnect()

    async def _refresh_lengths(self) -> None:
        connection = self._connection
        try:
            listed = await connection.command("ZRANGE", connection.keys("job_queues"), 0, -1)
            names = {*self._running, *map(bytes.decode, listed)}
            self.lengths = {
                n: await connection.command("ZCARD", connection.keys("job_queue", n)) for n in names
            }
            self.is_connected = True
        except RedisUnavailableError:
            self.is_connected = False

    def _queue_worker_factory(
        self, name: str, run: RunAttempt, concurrency: int
    ) -> Callable[[], Worker]:
        # A worker that replaces a failed one does not count the jobs that the failed one still
        # runs. This semaphore is shared by both, so the limit holds.
        job_limit = asyncio.Semaphore(concurrency)

        async def run_attempt(ctx: dict[Any, Any], *args: Any, **_: Any) -> None:
            if job_limit.locked() or self._stopping.is_set():
                raise Retry
            self._running[name] += 1
            try:
                async with job_limit:
                    await run(*args)
            except RedisUnavailableError:
                raise Retry from None
            finally:
                self._running -= Counter([name])  # This drops a count that reaches 0.

        def make_worker() -> Worker:
            function = func(run_attempt, name="run", timeout=_UNLIMITED, max_tries=_UNLIMITED)
            queue = self._connection.keys("job_queue", name)
            worker = self._worker(queue, functions=[function], max_jobs=concurrency)
            worker.in_progress_timeout_s = _CLAIM_TIMEOUT_S
            return worker

        return make_worker

    def _periodic_worker_factory(self, name: str, task: PeriodicTask) -> Callable[[], Worker]:
        # Each task has its own queue, because a runner must not pick up a task that it lacks: only
        # those with `--recordings-dir` archive recordings.
        queue = self._connection.keys("periodic_task", name)

        async def do(ctx: dict[Any, Any], *_: Any, **__: Any) -> None:
            with contextlib.suppress(RedisUnavailableError):  # The task soon runs again anyway.
                await task()

        def make_worker() -> Worker:
            seconds = set(range(0, 60, _PERIODIC_EVERY_S))
            job = cron(
                do, name=queue, second=seconds, timeout=_PERIODIC_TIMEOUT_S, max_tries=_UNLIMITED
            )
            return self._worker(queue, cron_jobs=[job], max_jobs=1)

        return make_worker

    def _worker(self, queue: str, **options: Any) -> Worker:
        return Worker(
            queue_name=queue,
            redis_pool=self._client,
            handle_signals=False,
            poll_delay=_POLL_S,
            keep_result=0,
            health_check_interval=60,
            timezone=UTC,
            **SERIALIZERS,
            **options,
        )

    async def _run_workers(
        self, make: Callable[[], Worker], tasks: asyncio.TaskGroup, retired: asyncio.Event
    ) -> None:
        """Keep one worker running until `stopping` or `retired` is set.

        A worker's loop ends at the first failure of Redis, and leaves its count of running jobs
        wrong. So it is replaced by a new worker, while the jobs that it started go on in `tasks`.
        """
        while not self._stopping.is_set() and not retired.is_set():
            worker = make()
            with contextlib.suppress(*FAILURES):
                await first_of(worker.main(), self._end_when_unwanted(worker, retired))
            tasks.create_task(_wait_for_jobs_of(worker))
            await wait_up_to(self._stopping, _POLL_S)

    async def _end_when_unwanted(self, worker: Worker, retired: asyncio.Event) -> None:
        await first_of(self._stopping.wait(), retired.wait())
        # On Python 3.11, redis-py can swallow the cancellation that follows. A worker in burst mode
        # with no jobs left to take leaves its loop even then.
        worker.burst, worker.max_burst_jobs = True, 0


async def _wait_for_jobs_of(worker: Worker) -> None:
    await asyncio.gather(*worker.tasks.values(), return_exceptions=True)
