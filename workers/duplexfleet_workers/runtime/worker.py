"""The worker: it advertises a warm model, claims the sessions placed on it, and drains."""

import asyncio
import contextlib
import logging
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from duplexfleet import logs
from duplexfleet.events import Input, Output
from duplexfleet.limits import MIB
from duplexfleet.monitor import Monitor
from duplexfleet.plane import registry
from duplexfleet.plane.channel import Channel
from duplexfleet.plane.handover import Handover
from duplexfleet.plane.leases import Lease, Side
from duplexfleet.plane.link import Link
from duplexfleet.plane.pipe import RedisUnavailableError
from duplexfleet.plane.usage import Ledger
from duplexfleet.process import Shutdown, collecting_rarely, settle_heap
from duplexfleet.tasks import first_of, running, wait_up_to
from duplexfleet_workers.runtime.batching import ModelThread, in_background
from duplexfleet_workers.runtime.driver import Driver
from duplexfleet_workers.runtime.metrics import WorkerMetrics
from duplexfleet_workers.runtime.moves import Moves
from duplexfleet_workers.runtime.seam import Model
from duplexfleet_workers.runtime.session import THREADS_PER_SESSION
from duplexfleet_workers.runtime.settings import ModelSettings, WorkerSettings

log = logging.getLogger(__name__)

_REPLY_PATIENCE_S = 5.0  # For a reply to end, before its session is moved all the same.


def worker_side(settings: WorkerSettings) -> Side:
    # Above the gateway's window, so that all queued input is in sight and a cancel can overtake it.
    return Side("worker", "input", Input, settings.max_unread_bytes, buffer_bytes=64 * MIB)


class Worker:
    def __init__(
        self,
        kind: str,
        model: Model,
        thread: ModelThread,
        link: Link[Output, Input],
        settings: WorkerSettings,
        monitor: Monitor,
    ) -> None:
        self._kind = kind
        self._model = model
        self._thread = thread
        self._link = link
        self._settings = settings
        self._slots = settings.slots or model.spec.default_slots
        self._step_timeout_s = settings.step_timeout_s or model.spec.step_timeout_s
        self._details = registry.Details(model.spec.description, voices=model.spec.voices)
        # Started on demand. With a share each, no session waits for another's thread.
        self._threads = ThreadPoolExecutor(self._slots * THREADS_PER_SESSION, "helper")
        self._free_slots = asyncio.Semaphore(self._slots)
        self._channels: set[Channel[Output, Input]] = set()
        self._sessions: set[asyncio.Task[None]] = set()
        self._draining = asyncio.Event()
        self._drained = asyncio.Event()
        self._stop = asyncio.Event()
        link.keeper.slots = self._slots
        link.keeper.may_renew = self._is_making_progress
        self._ledger = Ledger(link.control, link.process_id)
        self._is_advertised = False
        self._metrics = WorkerMetrics(monitor.registry, kind)
        self._metrics.sessions.set_function(lambda: len(self._sessions))
        thread.on_step = self._metrics.stepped
        thread.has_callers = lambda: any(not channel.lease.is_job for channel in self._channels)
        monitor.is_healthy = self._is_making_progress
        monitor.is_ready = lambda: self._is_advertised and not self._draining.is_set()

    async def serve(self, shutdown: Shutdown) -> None:
        """Returns when the worker has left the fleet. A stuck session's task may outlive it."""
        name = self._link.process_id
        log.info("serving %s with %d slots, as %s", self._model.spec.id, self._slots, name)
        async with running(self._advertise(), self._ledger.run()):
            await first_of(shutdown.requested.wait(), self._link.asked_to_drain.wait())
            self._draining.set()
            self._link.offered.set()
            if self._sessions and not shutdown.urgent.is_set():
                log.info("draining %d sessions", len(self._sessions))
            await first_of(
                wait_up_to(self._drained, self._settings.drain_timeout_s), shutdown.urgent.wait()
            )
            self._stop.set()
            await wait_up_to(self._drained, self._link.lease_ms / 1000)
        with contextlib.suppress(RedisUnavailableError):
            await registry.withdraw(self._link)
            await self._ledger.report()
        self._threads.shutdown(wait=False)

    def _is_making_progress(self) -> bool:
        return self._thread.busy_for_s() < self._step_timeout_s

    async def _advertise(self) -> None:
        taken: list[Lease] = []
        was_stuck = False
        while True:
            self._link.offered.clear()
            is_stuck = not self._is_making_progress()
            if is_stuck and not was_stuck:
                log.error("a step has run for %g s: giving up all sessions", self._step_timeout_s)
            was_stuck = is_stuck
            # Once Redis has heard that, no more offers come.
            told_to_drain = self._draining.is_set()
            if not is_stuck:
                with contextlib.suppress(RedisUnavailableError):
                    taken = await self._claim(taken)
            if told_to_drain and not self._sessions:
                self._drained.set()
            await wait_up_to(self._link.offered, self._link.beat_s)

    async def _claim(self, taken: list[Lease]) -> list[Lease]:
        # Redis takes a slot whose lease has lapsed for free, but it is not until its work stops.
        lingering = sum(channel.is_lost for channel in self._channels)
        # With one slot, a worker that is overloaded is open again as soon as it is empty.
        slots = max((1 if self._model.is_overloaded() else self._slots) - lingering, 0)
        accepting = not self._draining.is_set()
        spec = self._model.spec
        details = replace(self._details, step_ms=self._metrics.recent_step_ms())
        advert = registry.Advert(self._kind, spec.id, slots, accepting, details, spec.aliases)
        offers = await registry.advertise(self._link, advert, taken)
        self._is_advertised = True
        self._metrics.slots.set(slots * accepting)
        for lease in offers:
            task = asyncio.create_task(self._serve_session(lease))
            self._sessions.add(task)
            task.add_done_callback(self._reap)
        return offers

    async def _serve_session(self, lease: Lease) -> None:
        async with self._link.attach(lease) as channel, self._free_slots:
            self._channels.add(channel)
            try:
                patience_s = min(_REPLY_PATIENCE_S, self._settings.drain_timeout_s / 2)
                handover = Handover(self._link, channel)
                moves = Moves(handover, channel, self._thread, self._draining, patience_s)
                await self._drive(Driver(self._model, channel, self._threads, moves), lease)
            finally:
                self._channels.remove(channel)

    async def _drive(self, driver: Driver, lease: Lease) -> None:
        def take_counts() -> dict[str, int]:
            self._metrics.used(counts := driver.tally.take())
            return counts

        in_background.set(lease.is_job)
        self._metrics.moved.inc(lease.is_inherited)
        with logs.about(lease.session, lease.tenant), self._ledger.counting(lease, take_counts):
            await driver.run(self._stop)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._sessions.remove(task)
        if not task.cancelled() and task.exception():
            log.error("a session's loop failed", exc_info=task.exception())
        if self._draining.is_set():
            self._link.offered.set()


async def run_worker(
    kind: str,
    model_type: type[Model],
    model_settings: ModelSettings,
    settings: WorkerSettings,
    shutdown: Shutdown,
) -> None:
    link: Link[Output, Input] = Link(settings, worker_side(settings))
    thread, monitor = ModelThread(), Monitor()
    async with monitor.serving(settings), link.connected(), running(thread.run()):
        with collecting_rarely():
            model = await thread.load(model_type, model_settings, thread)
        async with running(model.run()):
            log.info("warming up")
            await model.warm_up()
            settle_heap()
            shutdown.listen()  # Until now a signal simply ends the process: nothing is to drain.
            await Worker(kind, model, thread, link, settings, monitor).serve(shutdown)
