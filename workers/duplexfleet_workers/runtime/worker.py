"""The worker process: it advertises a warm model, serves the sessions offered to it, and drains."""

import asyncio
import contextlib
import logging
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

from msgspec.structs import replace

from duplexfleet.plane.worker import (
    Lease,
    RedisUnavailableError,
    WorkerChannel,
    WorkerDetails,
    WorkerLink,
    WorkerStatus,
)
from duplexfleet.process import logs
from duplexfleet.process.lifecycle import Shutdown, collecting_rarely, freeze_heap
from duplexfleet.process.monitor import Monitor
from duplexfleet.process.tasks import first_of, running, wait_up_to
from duplexfleet.tracing.tracer import Tracer, tracing
from duplexfleet_workers.runtime import lag
from duplexfleet_workers.runtime.metrics import WorkerMetrics, export_stage_health
from duplexfleet_workers.runtime.migration import HandoverLimit, Migration
from duplexfleet_workers.runtime.probation import Probation
from duplexfleet_workers.runtime.session_loop import SessionLoop
from duplexfleet_workers.runtime.settings import WorkerSettings
from duplexfleet_workers.runtime.tracing import SessionTrace
from duplexfleet_workers.sdk.batching import ModelThread, current_session, in_background
from duplexfleet_workers.sdk.model import Model
from duplexfleet_workers.sdk.session import THREADS_PER_SESSION
from duplexfleet_workers.sdk.settings import ModelSettings

log = logging.getLogger(__name__)

_RESPONSE_WAIT_S = 5.0  # How long a drain lets a response end before it moves the session.
_MAX_HURRY_S = 15.0
# A helper thread cannot be interrupted, and a vision hook is allowed 120 s on one.
_DEFAULT_CLOSE_TIMEOUT_S = 150.0


class Worker:
    """Serves one loaded model to the fleet. It owns the slots, and one task for each session.

    A session that fails ends alone. If a model step runs past `--step-timeout`, the worker stops
    advertising and gives its leases up, so the fleet moves its sessions as after a crash. It comes
    back by itself if the step ever ends, unless it is draining: then it exits.

    A session is stuck if its work has not stopped by `--close-timeout` after its end. Only a new
    process can get that slot back, so the worker fails its health check, drains and exits.

    While it is more than `--max-lag` behind, it takes no new caller, but still takes moving calls.
    While a stage of its model is down, it advertises that, and the fleet prefers other workers.
    """

    def __init__(
        self,
        kind: str,
        model: Model,
        thread: ModelThread,
        link: WorkerLink,
        settings: WorkerSettings,
        monitor: Monitor,
        tracer: Tracer,
    ) -> None:
        self._kind = kind
        self._model = model
        self._thread = thread
        self._link = link
        self._settings = settings
        self._tracer = tracer
        self._slots = settings.slots or model.spec.default_slots
        self._step_timeout_s = settings.step_timeout_s or model.spec.step_timeout_s
        self._close_timeout_s = settings.close_timeout_s or max(
            _DEFAULT_CLOSE_TIMEOUT_S, 2 * self._step_timeout_s
        )
        self._overload = lag.OverloadDetector(settings.max_lag_s or model.spec.max_lag_s)
        self._details = WorkerDetails(model.spec.description, voices=model.spec.voices)
        # There are enough threads for every session's share, so none waits for another's. They are
        # started only when they are needed.
        self._helper_threads = ThreadPoolExecutor(self._slots * THREADS_PER_SESSION, "helper")
        # Redis can offer a session before a lost one's work has stopped. The new one waits here.
        self._free_slots = asyncio.Semaphore(self._slots)
        self._sessions: dict[WorkerChannel, SessionLoop] = {}  # Those that have a slot.
        self._session_tasks: set[asyncio.Task[None]] = set()
        self._draining = asyncio.Event()
        self._drained = asyncio.Event()
        self._stopping = asyncio.Event()
        self._unhealthy = asyncio.Event()  # A session has been stuck. This is never cleared.
        self._step_was_stuck_at = 0.0
        self._is_advertised = False
        self._metrics = WorkerMetrics(monitor.registry, kind)
        export_stage_health(monitor.registry, kind, model.stage_health)
        self._metrics.sessions.set_function(lambda: len(self._session_tasks))
        self._metrics.lag_s.set_function(lambda: self._overload.lag_s)
        self._handovers = HandoverLimit(settings.max_handover_bytes, model.spec.handover_bytes)
        link.set_slots(self._slots)
        link.renew_only_while(self._is_making_progress)
        thread.on_step = self._metrics.on_step
        thread.has_callers = lambda: any(not channel.lease.is_job for channel in self._sessions)
        monitor.is_healthy = lambda: self._is_making_progress() and not self._unhealthy.is_set()
        monitor.is_ready = lambda: self._is_advertised and not self._draining.is_set()

    async def serve(self, shutdown: Shutdown) -> int:
        """Return the exit status, once the worker has left the fleet.

        A stuck session's task may outlive this.
        """
        link = self._link
        async with running(self._keep_advertising(), self._keep_sampling_lag(), link.usage.run()):
            await first_of(
                shutdown.requested.wait(), link.asked_to_drain.wait(), self._unhealthy.wait()
            )
            self._draining.set()
            link.should_advertise.set()
            if self._session_tasks and not shutdown.urgent.is_set():
                log.info("draining %d sessions", len(self._session_tasks))
            await first_of(self._wait_for_drain(), shutdown.urgent.wait())
            self._stopping.set()
            await wait_up_to(self._drained, self._settings.lease_ttl_s)
        with contextlib.suppress(RedisUnavailableError):
            await link.withdraw()
            await link.usage.report()
        self._helper_threads.shutdown(wait=False)
        return int(self._unhealthy.is_set())

    async def _wait_for_drain(self) -> None:
        timeout_s = self._settings.drain_timeout_s
        hurry_s = _hurry_s(timeout_s)
        await wait_up_to(self._drained, timeout_s - hurry_s)
        self._handovers.on_deadline_near()
        await wait_up_to(self._drained, hurry_s)

    def _is_making_progress(self) -> bool:
        return self._thread.busy_for_s() < self._step_timeout_s

    async def _keep_sampling_lag(self) -> None:
        while True:
            due_at = monotonic() + lag.SAMPLE_EVERY_S
            await asyncio.sleep(lag.SAMPLE_EVERY_S)
            now, waits_s = monotonic(), self._thread.longest_waits_s()
            samples = (
                session.sample_lag_s(now, waits_s.get(channel.lease.session_id, 0.0))
                for channel, session in self._sessions.items()
            )
            lags_s = [lag_s for lag_s in samples if lag_s is not None]
            # If the event loop is late for this timer, it is as late for every session.
            self._overload.add_sample(max(lag.shared_lag_s(lags_s), now - due_at))

    def _check_for_stuck_sessions(self) -> int:
        """Return how many there are. The first makes the worker unhealthy."""
        now, timeout_s = monotonic(), self._close_timeout_s
        # No session's work can stop during a stuck step, so that time does not count.
        if not self._is_making_progress():
            self._step_was_stuck_at = now
        stuck = [
            channel.lease.session_id
            for channel, session in self._sessions.items()
            if (since := session.stopping_since) is not None
            and now - max(since, self._step_was_stuck_at) > timeout_s
        ]
        if stuck and not self._unhealthy.is_set():
            message = "session %s ended over %g s ago, and its work has not stopped: draining"
            log.error(message, stuck[0], timeout_s, extra={"session": stuck[0]})
            self._unhealthy.set()
        return len(stuck)

    async def _keep_advertising(self) -> None:
        """Advertise at each heartbeat, and at once when Redis says that it has an offer."""
        accepted: list[Lease] = []
        step_was_stuck = False
        while True:
            self._link.should_advertise.clear()
            step_is_stuck = not self._is_making_progress()
            if step_is_stuck and not step_was_stuck:
                log.error("a step has run for %g s: giving up all sessions", self._step_timeout_s)
            step_was_stuck = step_is_stuck
            # This is read before advertising. Offers go on until an advertisement says "draining",
            # so an empty worker tries to send one before it counts itself as drained.
            says_draining = self._draining.is_set()
            with contextlib.suppress(RedisUnavailableError):
                if step_is_stuck:
                    await self._link.give_up_sessions()
                else:
                    accepted = await self._advertise_and_accept(accepted)
            # A stuck session keeps its task and its slot for good, so a drain does not wait for it.
            # Nor does it wait for a stuck step, whose sessions have just been given up.
            all_are_stuck = self._check_for_stuck_sessions() == len(self._session_tasks)
            if says_draining and (all_are_stuck or step_is_stuck):
                self._drained.set()
            await wait_up_to(self._link.should_advertise, self._link.heartbeat_s)

    async def _advertise_and_accept(self, accepted: list[Lease]) -> list[Lease]:
        # Redis counts a slot as free once its lease is lost, but the model may still be working on
        # that session. Such slots are left out until their work has stopped.
        lost_but_running = sum(channel.status.has_lost_side for channel in self._sessions)
        is_overloaded = self._overload.is_overloaded or self._model.is_overloaded()
        # `slots` is a total. An overloaded worker advertises a total of one, which admits no new
        # caller while it has any session, and opens it again as soon as it is empty.
        slots = max((1 if is_overloaded else self._slots) - lost_but_running, 0)
        recovery_slots = max(self._slots - lost_but_running, 0)
        accepting = not self._draining.is_set()
        spec = self._model.spec
        if is_overloaded and not self._details.is_overloaded:
            log.warning("overloaded: taking no new callers")
        elif self._details.is_overloaded and not is_overloaded:
            log.info("no longer overloaded")
        self._metrics.overloaded.set(is_overloaded)
        self._metrics.failed_self_checks.set(len(self._model.failed_self_checks))
        self._details = details = replace(
            self._details,
            step_ms=self._metrics.recent_step_ms(),
            lag_ms=round(self._overload.lag_s * 1000),
            is_overloaded=is_overloaded,
            down_stages=tuple(stage.name for stage in self._model.stage_health if not stage.is_up),
            failed_self_checks=tuple(self._model.failed_self_checks),
        )
        status = WorkerStatus(
            self._kind, spec.id, slots, accepting, details, spec.aliases, recovery_slots
        )
        offers = await self._link.advertise(status, accepted)
        if not self._is_advertised:  # Whoever waits for this line can call at once.
            log.info("serving %s with %d slots, as %s", spec.id, self._slots, self._link.process_id)
        self._is_advertised = True
        self._metrics.slots.set(slots if accepting else 0)
        for lease in offers:
            task = asyncio.create_task(self._serve_session(lease))
            self._session_tasks.add(task)
            task.add_done_callback(self._on_session_done)
        return offers

    async def _serve_session(self, lease: Lease) -> None:
        async with self._link.attach(lease) as (channel, handover):
            response_wait_s = min(_RESPONSE_WAIT_S, self._settings.drain_timeout_s / 2)
            migration = Migration(
                handover, channel, self._draining, response_wait_s, self._handovers
            )
            probation = Probation(handover, self._thread)
            session_loop = SessionLoop(
                self._model, channel, handover, migration, probation, self._helper_threads
            )

            def take_counts() -> dict[str, int]:
                self._metrics.on_usage(counts := session_loop.usage.take())
                return counts

            trace = SessionTrace(self._tracer, self._link, channel, self._kind, self._model.spec.id)
            await trace.begin()

            def on_serving() -> None:
                trace.on_serving()
                if lease.is_takeover:
                    self._metrics.moved.inc()

            in_background.set(lease.is_job)
            current_session.set(lease.session_id)
            async with self._free_slots:
                self._sessions[channel] = session_loop
                try:
                    with (
                        logs.about(lease.session_id, lease.tenant),
                        self._link.usage.counting(lease, take_counts),
                    ):
                        await session_loop.run(self._stopping, on_serving)
                finally:
                    del self._sessions[channel]
                    trace.end(has_taken_over=not handover.is_taking_over)

    def _on_session_done(self, task: asyncio.Task[None]) -> None:
        self._session_tasks.remove(task)
        if not task.cancelled() and task.exception():
            log.error("a session's loop failed", exc_info=task.exception())
        if self._draining.is_set():
            # This wakes `_keep_advertising`, which sets `_drained`.
            self._link.should_advertise.set()


def _hurry_s(drain_timeout_s: float) -> float:
    """The last part of a drain, which is for the sessions that still wait for their handover."""
    return min(_MAX_HURRY_S, drain_timeout_s / 2)


async def run_worker(
    kind: str,
    model_type: type[Model],
    model_settings: ModelSettings,
    settings: WorkerSettings,
    shutdown: Shutdown,
) -> int:
    """Load a model and serve it. Return the status with which the process should exit."""
    link = WorkerLink(settings, settings.max_unread_bytes)
    thread, monitor = ModelThread(), Monitor()
    async with (
        tracing(settings, "worker") as tracer,
        monitor.serving(settings),
        link.connected(),
        running(thread.run()),
    ):
        with collecting_rarely():
            model = await thread.load(model_type, model_settings, thread)
        async with running(model.run()):
            log.info("warming up")
            await model.warm_up()
            freeze_heap()
            shutdown.listen()  # Until now a signal simply ends the process, which has no sessions.
            worker = Worker(kind, model, thread, link, settings, monitor, tracer)
            return await worker.serve(shutdown)
