"""The runner: it takes turns at jobs under a lease, and decides what becomes of each."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import NoReturn

from duplexfleet import logs
from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Input, Output
from duplexfleet.media.clips import NoVideoError
from duplexfleet.monitor import Monitor
from duplexfleet.plane.jobs import formats
from duplexfleet.plane.jobs.backlog import announce_runner
from duplexfleet.plane.jobs.exports import announce_archiver
from duplexfleet.plane.jobs.formats import Failure
from duplexfleet.plane.jobs.queues import Chore, Queues
from duplexfleet.plane.jobs.store import Claim, JobLostError, JobStore, StorageFullError, Verdict
from duplexfleet.plane.leases import GATEWAY_SIDE
from duplexfleet.plane.link import Link
from duplexfleet.plane.pipe import RedisUnavailableError, open_pipe
from duplexfleet.process import Shutdown, settle_heap
from duplexfleet.tasks import first_of, running, wait_up_to
from duplexfleet_workers.jobs import pictures, recordings, speech
from duplexfleet_workers.jobs.metrics import LOST, RunnerMetrics
from duplexfleet_workers.jobs.settings import RunnerSettings
from duplexfleet_workers.jobs.threads import Pools, open_pools
from duplexfleet_workers.jobs.turn import Product, Turn

log = logging.getLogger(__name__)

_RECAST = "recast"
_ANNOUNCE_EVERY_S = 2.0
_ROOM_WAIT_S = 60.0  # For a result. Meanwhile its job takes the place of another tenant's.

# Any other error would only come again, and fails the job. That includes `session_crashed`.
_VERDICTS: dict[str, Verdict] = {
    _RECAST: Verdict.RETURNED,
    Code.PREEMPTED: Verdict.RETURNED,
    Code.REDIS_UNAVAILABLE: Verdict.RETURNED,
    Code.SHUTTING_DOWN: Verdict.RETURNED,
    Code.NO_WORKER: Verdict.DEFERRED,  # The key of a job behind it may allow a model that has one.
    Code.JOB_STORAGE_FULL: Verdict.DEFERRED,
    Code.DUPLICATE_SESSION: Verdict.RETRIED,
    Code.INTERNAL_ERROR: Verdict.RETRIED,
    Code.MODEL_ERROR: Verdict.RETRIED,
    Code.RESPONSE_FAILED: Verdict.RETRIED,
    Code.SESSION_RESUME_EXPIRED: Verdict.RETRIED,
    Code.WORKER_LOST: Verdict.RETRIED,
}


class Runner:
    def __init__(
        self,
        settings: RunnerSettings,
        link: Link[Input, Output],
        store: JobStore,
        pools: Pools,
        metrics: RunnerMetrics,
        stopping: asyncio.Event,
    ) -> None:
        self._settings = settings
        self._link = link
        self._store = store
        self._pools = pools
        self._metrics = metrics
        self._stopping = stopping

    async def run(self, job_id: str, turn_number: int) -> None:
        claim, began_at = Claim(self._store.pipe, job_id), monotonic()
        if (job := await claim.take(turn_number, self._link.lease_ms)) is None:
            return
        turn = Turn(job, self._store, self._link, self._pools, self._settings.max_result_bytes)
        metrics = self._metrics
        with logs.about(turn.session_name, job.tenant):
            log.info("job %s: taken, to %s", job.id, job.type)
            with metrics.held.labels(job.type).track_inprogress():
                outcome, cause = await self._take_turn(claim, turn)
            metrics.turns.labels(job.type, outcome).inc()
            if outcome == Verdict.COMPLETED:
                metrics.completion_s.labels(job.type).observe(monotonic() - began_at)
            log.info("job %s: %s%s", job.id, outcome, cause and f" ({cause})")

    async def sweep(self) -> None:
        if self._link.is_settling:  # Runners that live may not have renewed their leases yet.
            return
        for job_id, status in (await self._store.sweep(self._settings.job_tries)).items():
            self._metrics.swept.inc()
            log.warning("job %s: overdue, or its runner is lost; now %s", job_id, status)

    async def announce(self) -> None:
        with contextlib.suppress(RedisUnavailableError):
            await announce_runner(self._store.pipe)
            if self._settings.recordings_dir and (
                count := await announce_archiver(self._store.pipe)
            ):
                self._metrics.unrecorded.inc(count)
                log.warning("%d sessions were not recorded: raise --max-recordings", count)

    async def keep_announcing(self) -> None:
        while not await wait_up_to(self._stopping, _ANNOUNCE_EVERY_S):
            await self.announce()

    async def _take_turn(self, claim: Claim, turn: Turn) -> tuple[str, str]:
        """Returns how it ended, and the code of the error that it ended with, if any."""
        try:
            failure = await self._attempt(claim, turn)
            verdict = _VERDICTS.get(failure.code, Verdict.FAILED) if failure else Verdict.COMPLETED
            await self._persist(partial(claim.settle, verdict, failure, self._settings.job_tries))
        except JobLostError:
            return LOST, ""
        except RedisUnavailableError as error:  # The sweep will find it.
            return LOST, error.code
        return verdict, failure.code if failure else ""

    async def _attempt(self, claim: Claim, turn: Turn) -> Failure | None:
        try:
            await first_of(self._produce(claim, turn), self._renew(claim, turn), self._give_back())
        except JobLostError:
            raise
        except FleetError as error:
            return Failure(str(error.code), error.message, error.field)
        except Exception:
            log.exception("job %s: the runner failed", claim.job_id)
            return Failure(Code.INTERNAL_ERROR, "the runner failed; its log has the details")
        return None

    async def _produce(self, claim: Claim, turn: Turn) -> None:
        try:
            product = await _perform(turn, await self._store.spec_of(claim.job_id))
        except NoVideoError:
            if not turn.job.is_guess:
                raise
            await claim.recast(formats.Transcribe(), "voice")
            raise FleetError(_RECAST, "the file has no video, so it is transcribed") from None
        give_up_at = monotonic() + _ROOM_WAIT_S
        while True:
            try:
                return await self._persist(partial(claim.put_result, product.result, product.file))
            except StorageFullError:
                if monotonic() > give_up_at:
                    raise
            await asyncio.sleep(self._link.beat_s)

    async def _renew(self, claim: Claim, turn: Turn) -> NoReturn:
        while True:
            await asyncio.sleep(self._link.beat_s / 2)
            with contextlib.suppress(RedisUnavailableError):
                await claim.renew(self._link.lease_ms, turn.progress)

    async def _give_back(self) -> NoReturn:
        await self._stopping.wait()
        raise FleetError(Code.SHUTTING_DOWN, "the runner is shutting down")

    async def _persist(self, write: Callable[[], Awaitable[None]]) -> None:
        """Work that is done outlasts an outage for as long as a session would."""
        give_up_at = monotonic() + self._settings.outage_timeout_s
        while True:
            try:
                return await write()
            except RedisUnavailableError:
                if monotonic() > give_up_at or await wait_up_to(self._stopping, self._link.beat_s):
                    raise


def _perform(turn: Turn, spec: formats.Spec) -> Awaitable[Product]:
    match spec:
        case formats.Transcribe():
            return speech.transcribe(turn, spec)
        case formats.Answer():
            return speech.answer(turn, spec)
        case formats.Describe():
            return pictures.describe(turn, spec)
        case formats.Render():
            return pictures.render(turn, spec)
        case formats.Export():
            return recordings.export(turn, spec)


async def run_jobs(settings: RunnerSettings, shutdown: Shutdown) -> None:
    settings.make_recordings_dir()
    link: Link[Input, Output] = Link(settings, GATEWAY_SIDE)
    monitor, stopping = Monitor(), shutdown.requested
    metrics = RunnerMetrics(monitor.registry)
    with open_pools() as pools:
        async with monitor.serving(settings), link.connected(), open_pipe(settings) as pipe:
            runner = Runner(settings, link, JobStore(pipe), pools, metrics, stopping)
            chores: dict[str, Chore] = {"sweep": runner.sweep}
            if settings.recordings_dir is not None:
                chores["export"] = partial(recordings.archive, pipe, settings.recordings_dir)
            queues = Queues(settings, pipe, stopping)
            metrics.queued.set_function(lambda: sum(queues.lengths.values()))
            monitor.is_ready = lambda: queues.is_connected and not stopping.is_set()
            settle_heap()
            shutdown.listen()
            await runner.announce()
            log.info("running jobs")
            async with running(runner.keep_announcing()):
                await queues.serve(runner.run, settings.job_concurrency, chores)
