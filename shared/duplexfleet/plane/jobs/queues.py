"""arq, which hands queued jobs to runners and runs periodic chores once in the fleet.

Only this module and `lua/jobs/arq.lua` know of it. arq's own keys have no prefix, so every id that
it is given starts with the fleet's.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC
from typing import Any

import msgspec
from arq import ArqRedis, Retry, Worker, cron, func
from arq.jobs import Job as ArqJob

from duplexfleet.plane.pipe import Pipe, RedisUnavailableError
from duplexfleet.plane.server import FAILURES, RedisServer
from duplexfleet.settings import RedisSettings
from duplexfleet.tasks import first_of, wait_up_to

RunTurn = Callable[[str, int], Awaitable[None]]  # Given a job's id and the number of its turn.
Chore = Callable[[], Awaitable[None]]

_POLL_S = 0.2
_CHORE_EVERY_S = 2
_CHORE_TIMEOUT_S = 300
_CLAIM_S = 5  # Between arq's taking a job and the claim. From then on, the job's own lease holds.
_NEVER = 10**8  # As arq's limit on seconds and on tries: a job's record has the real ones.
_MAX_CONNECTIONS = 64
_SERIALIZERS: dict[str, Any] = {
    "job_serializer": msgspec.json.Encoder(enc_hook=repr).encode,  # A result may be an exception.
    "job_deserializer": msgspec.json.decode,
}


class _Client(ArqRedis):
    async def enqueue_job(self, function: str, *args: Any, **options: Any) -> ArqJob | None:
        """Only cron calls this. arq itself would leave a queue for ever."""
        job = await super().enqueue_job(function, *args, _expires=_CHORE_TIMEOUT_S, **options)
        await self.expire(options["_queue_name"], _CHORE_TIMEOUT_S)
        return job


class Queues:
    """There is a queue for each model that jobs ask for, and each is served on its own, so jobs
    that wait for one model hold up no other's."""

    def __init__(self, settings: RedisSettings, pipe: Pipe, stopping: asyncio.Event) -> None:
        self.lengths: dict[str, int] = {}
        self.is_connected = False
        self._pipe = pipe
        self._stopping = stopping
        self._server = RedisServer(settings.redis_address)
        self._client = _Client(self._server.pool(_MAX_CONNECTIONS), **_SERIALIZERS)

    async def serve(self, run: RunTurn, concurrency: int, chores: Mapping[str, Chore]) -> None:
        """Returns once it is stopping, and every call of `run` has returned.

        If `run` raises `RedisUnavailableError`, the turn is offered again.
        """
        try:
            async with asyncio.TaskGroup() as tasks:
                for name, chore in chores.items():
                    tasks.create_task(self._keep_working(self._for_chore(name, chore), tasks))
                while not self._stopping.is_set():
                    for name in await self._new_queues():
                        make_worker = self._for_queue(name, run, concurrency)
                        tasks.create_task(self._keep_working(make_worker, tasks))
                    await wait_up_to(self._stopping, _POLL_S)
        finally:
            await self._client.connection_pool.disconnect()
            await self._server.close()

    async def _new_queues(self) -> set[str]:
        pipe = self._pipe
        try:
            listed = await pipe.command("ZRANGE", pipe.keys("job_queues"), 0, -1)
            names = {*self.lengths, *map(bytes.decode, listed)}
            lengths = {n: await pipe.command("ZCARD", pipe.keys("job_queue", n)) for n in names}
        except RedisUnavailableError:
            self.is_connected = False
            return set()
        new, self.lengths, self.is_connected = names - self.lengths.keys(), lengths, True
        return new

    def _for_queue(self, name: str, run: RunTurn, concurrency: int) -> Callable[[], Worker]:
        places = asyncio.Semaphore(concurrency)  # A worker does not count its forerunner's jobs.

        async def take_turn(ctx: dict[Any, Any], *args: Any, **_: Any) -> None:
            if places.locked() or self._stopping.is_set():
                raise Retry
            try:
                async with places:
                    await run(*args)
            except RedisUnavailableError:
                raise Retry from None

        def make_worker() -> Worker:
            function = func(take_turn, name="run", timeout=_NEVER, max_tries=_NEVER)
            queue = self._pipe.keys("job_queue", name)
            worker = self._worker(queue, functions=[function], max_jobs=concurrency)
            worker.in_progress_timeout_s = _CLAIM_S
            return worker

        return make_worker

    def _for_chore(self, name: str, chore: Chore) -> Callable[[], Worker]:
        queue = self._pipe.keys("chore", name)  # Its own, since not every runner does every chore.

        async def do(ctx: dict[Any, Any], *_: Any, **__: Any) -> None:
            with contextlib.suppress(RedisUnavailableError):  # The next round is near.
                await chore()

        def make_worker() -> Worker:
            seconds = set(range(0, 60, _CHORE_EVERY_S))
            job = cron(do, name=queue, second=seconds, timeout=_CHORE_TIMEOUT_S, max_tries=_NEVER)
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
            **_SERIALIZERS,
            **options,
        )

    async def _keep_working(self, make: Callable[[], Worker], tasks: asyncio.TaskGroup) -> None:
        """A worker ends at Redis's first failure, with its counts wrong. Its jobs go on."""
        while not self._stopping.is_set():
            worker = make()
            with contextlib.suppress(*FAILURES):
                await first_of(worker.main(), self._halt(worker))
            tasks.create_task(_outlast(worker))
            await wait_up_to(self._stopping, _POLL_S)

    async def _halt(self, worker: Worker) -> None:
        await self._stopping.wait()
        # On Python 3.11 redis-py can swallow a cancellation. This ends the loop all the same.
        worker.burst, worker.max_burst_jobs = True, 0


async def _outlast(worker: Worker) -> None:
    await asyncio.gather(*worker.tasks.values(), return_exceptions=True)
