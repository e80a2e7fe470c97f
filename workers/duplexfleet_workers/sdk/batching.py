"""The model's thread, and the batchers through which all sessions' work reaches it.

A work item is one piece of work for a batcher, such as a prompt to continue. `Batcher.call` and
`Batcher.stream` take it as `job`, but it is unrelated to the fleet's offline jobs.
"""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from duplexfleet.process.tasks import wait_uninterrupted, wait_up_to

WorkItem = TypeVar("WorkItem")
Result = TypeVar("Result")

# A step takes the items that are in the batch now. For each it returns what the item has produced
# and whether it is finished, or an exception that fails that item alone.
Step = Callable[[Sequence[WorkItem]], Sequence[tuple[Sequence[Result], bool] | Exception]]

# True in the tasks of a session that an offline job runs. No live caller waits for such a session,
# so its work has a lower priority on the model's thread.
in_background: ContextVar[bool] = ContextVar("in_background", default=False)
_MAX_BACKGROUND_WAIT_S = 5.0  # Background work that has waited this long runs all the same.
_BACKGROUND_SHARE = (
    0.05  # Of the thread's time, for work that can pause, while callers want it all.
)
# A caller's next stage usually reaches the thread a few milliseconds after its last one has left.
# Background work that can pause stays off the thread for this long, or it would slip into each of
# those gaps. Other work does not: beside a model that ticks, it would never find a long enough gap.
_BACKGROUND_DELAY_S = 0.05
# In a session's tasks, its id. It tells whose work is waiting for the model's thread.
current_session: ContextVar[str] = ContextVar("current_session", default="")
# A task may set this to a function that tells, by `time.monotonic`, when its caller needs the work
# that it asks for. That only orders the work. Without a time, work is due once it is asked for.
work_due_at: ContextVar[Callable[[], float | None] | None] = ContextVar("work_due_at", default=None)
_MAX_DEFERRAL_S = 2.0  # No item gives way for longer, so that it stays within its caller's timeout.
_DUE_PRECISION_S = 0.1  # Batchers whose work is due this close together share the thread by time.
# Work that is behind a time of its own gets this many times the usual share. If it had the whole
# thread, one reply that is made more slowly than it plays would keep every other caller waiting.
_LATE_WORK_WEIGHT = 8
# A share does not protect it from one long step, such as another caller's prompt. So once it is
# this far behind it is overdue, and other work gives way to it, for a bounded time from when that
# work was asked for.
_OVERDUE_AFTER_S = 1.0
_MAX_GIVING_WAY_S = 1.0
_BETWEEN_STAGES_S = 0.05  # Overdue work is expected back for this long, for its next stage.


class _PendingItem(Generic[WorkItem, Result]):
    """An item in a batcher, with the results that its caller has not read yet."""

    def __init__(self, item: WorkItem) -> None:
        self.item = item
        self.results: deque[Result] = deque()
        self.is_finished = False
        self.error: Exception | None = None
        self.progressed = asyncio.Event()
        self.in_flight: asyncio.Future[Any] | None = None
        self.is_in_background = in_background.get()
        self.session_id = current_session.get()
        # Unless it can pause, an item that has been in one step must be in every later one. A step
        # function takes a missing item for one that has left, and frees its state.
        self.has_joined = False
        self.asked_at = self.waiting_since = time.monotonic()
        self._work_due_at = work_due_at.get()

    @property
    def own_due_at(self) -> float | None:
        return self._work_due_at() if self._work_due_at and not self.is_in_background else None

    @property
    def due_at(self) -> float:
        if (due_at := self.own_due_at) is None:
            return self.waiting_since
        return min(due_at, self.waiting_since + _MAX_DEFERRAL_S)

    def is_overdue(self, now: float) -> bool:
        return (due_at := self.own_due_at) is not None and now - due_at > _OVERDUE_AFTER_S

    def gives_way(self, now: float) -> bool:
        """Whether it waits while other work is overdue."""
        return now - self.asked_at < _MAX_GIVING_WAY_S and not self.is_overdue(now)


class Batcher(Generic[WorkItem, Result]):
    """A continuous batch: items join and leave it between steps, in the order that they are due.

    Get one from `ModelThread.batcher` or `ModelThread.mapper`, and use it on the event loop. If the
    step function raises, every item of that step fails with the error, and later items run as
    usual.

    After an item leaves unfinished there is always one more step without it, if need be with an
    empty batch, so a step function can release the item's memory by noticing that it is gone.

    With `can_pause`, each item holds its own state instead, and may miss any step. Background items
    then leave the batch for as long as callers need it, and there is no step for an item's leaving.
    """

    def __init__(
        self,
        step: Step[WorkItem, Result],
        max_batch: int,
        wake: asyncio.Event,
        can_pause: bool = False,
    ) -> None:
        self.used_s = 0.0  # Time on the thread for each item. The batcher with the least goes next.
        # How many rows a step with these items computes. A step of 0 rows is left out of the
        # metrics.
        self.rows_of: Callable[[Sequence[WorkItem]], int] = len
        self._step = step
        self._max_batch = max_batch
        self._wake = wake
        self.can_pause = can_pause
        self._pending: list[_PendingItem[WorkItem, Result]] = []
        self._needs_cleanup_step = False
        # Of the latest step that had a background item: when it ended, and how long it took.
        self._background_ran_at = 0.0
        self._background_step_s = 0.0

    @property
    def item_count(self) -> int:
        return len(self._pending)

    @property
    def has_work(self) -> bool:
        return bool(self._pending) or self._needs_cleanup_step

    @property
    def has_live_work(self) -> bool:
        return any(not pending.is_in_background for pending in self._pending)

    @property
    def is_urgent(self) -> bool:
        """Whether this batcher goes ahead of those whose work is in the background and can wait."""
        return self._needs_cleanup_step or self.has_live_work or self._is_background_overdue()

    def has_overdue_work(self, now: float) -> bool:
        return any(pending.is_overdue(now) for pending in self._pending)

    def gives_way(self, now: float) -> bool:
        """Whether all of its work waits while other work is overdue."""
        return not self._needs_cleanup_step and all(p.gives_way(now) for p in self._pending)

    def spare_s(self, now: float) -> float:
        """How long it is until any of its work is due, rounded up to `_DUE_PRECISION_S`."""
        if self._needs_cleanup_step or self._is_background_overdue():
            return 0.0
        live = (pending.due_at for pending in self._pending if not pending.is_in_background)
        spare_s = max(min(live, default=now) - now, 0.0)
        return math.ceil(spare_s / _DUE_PRECISION_S) * _DUE_PRECISION_S

    def share(self, now: float) -> int:
        """Its claim on the thread's time, beside the other batchers whose work is due."""
        times = (pending.own_due_at for pending in self._pending)
        is_late = any(due_at is not None and due_at < now for due_at in times)
        return max(self.item_count, 1) * (_LATE_WORK_WEIGHT if is_late else 1)

    def waiting_items(self) -> Iterator[tuple[str, float]]:
        """For each item that is not in a running step: its session, and since when it is late."""
        waiting = (pending for pending in self._pending if pending.in_flight is None)
        return ((p.session_id, max(p.waiting_since, p.due_at)) for p in waiting)

    async def call(self, job: WorkItem) -> Result:
        """Run an item that has exactly one result."""
        async with contextlib.aclosing(self.stream(job)) as results:
            return await anext(results)

    async def stream(self, job: WorkItem) -> AsyncGenerator[Result, None]:
        """Yield an item's results as they come. They queue if unread, so an item must be finite.

        Closing the generator takes the item out of the batch, and returns when the model has
        really stopped working on it.
        """
        pending: _PendingItem[WorkItem, Result] = _PendingItem(job)
        self._pending.append(pending)
        self._wake.set()
        try:
            while pending.results or not pending.is_finished:
                if pending.results:
                    yield pending.results.popleft()
                else:
                    pending.progressed.clear()
                    await pending.progressed.wait()
            if pending.error is not None:
                raise pending.error
        finally:
            if not pending.is_finished:
                self._remove(pending)
                self._needs_cleanup_step = not self.can_pause
                if pending.in_flight is not None:
                    with contextlib.suppress(Exception):
                        await wait_uninterrupted(pending.in_flight)

    async def take_step(
        self, submit: Callable[..., asyncio.Future[Any]], has_callers: bool, is_work_overdue: bool
    ) -> int:
        """Run one step, and return its count of rows.

        With `has_callers`, background items wait. With `is_work_overdue`, no item joins that gives
        way to such work.
        """
        batch = self._next_batch(has_callers, is_work_overdue)
        self._needs_cleanup_step = False
        items = [pending.item for pending in batch]
        began_at, work = time.monotonic(), submit(self._step, items)
        for pending in batch:
            pending.in_flight, pending.has_joined = work, True
        try:
            outcomes = list(zip(batch, await work, strict=True))
        except Exception as error:
            outcomes = [(pending, error) for pending in batch]
        if any(pending.is_in_background for pending in batch):
            self._background_ran_at = time.monotonic()
            self._background_step_s = self._background_ran_at - began_at
        for pending, outcome in outcomes:
            pending.in_flight, pending.waiting_since = None, time.monotonic()
            pending.progressed.set()
            if isinstance(outcome, Exception):
                pending.error, is_finished = outcome, True
            else:
                results, is_finished = outcome
                pending.results.extend(results)
            if is_finished:
                self._remove(pending)
        return self.rows_of(items) if items else 0

    def _next_batch(
        self, has_callers: bool, is_work_overdue: bool
    ) -> list[_PendingItem[WorkItem, Result]]:
        joined = [pending for pending in self._pending if pending.has_joined]
        waiting = [pending for pending in self._pending if not pending.has_joined]
        if is_work_overdue:
            waiting = [pending for pending in waiting if not pending.gives_way(time.monotonic())]
        waiting.sort(key=lambda pending: pending.due_at)
        batch = self._with_live_work_first(joined, waiting) if has_callers else joined + waiting
        return batch[: self._max_batch]

    def _with_live_work_first(
        self,
        joined: list[_PendingItem[WorkItem, Result]],
        waiting: list[_PendingItem[WorkItem, Result]],
    ) -> list[_PendingItem[WorkItem, Result]]:
        """Choose the items of a step, on a worker that has live callers.

        Background items run one at a time, so that their steps are short, and only if they are
        overdue or would be alone. One that cannot pause stays in the batch until it is finished.
        """
        live = [pending for pending in joined + waiting if not pending.is_in_background]
        oldest = [pending for pending in joined + waiting if pending.is_in_background][:1]
        may_run = not live or self._is_background_overdue()
        if self.can_pause:
            return oldest if may_run else live
        joins = oldest if may_run and not any(p.is_in_background for p in joined) else []
        return joined + [pending for pending in waiting if pending in live or pending in joins]

    def _is_background_overdue(self) -> bool:
        oldest = next((pending for pending in self._pending if pending.is_in_background), None)
        if oldest is None:
            return False
        allowed_s = _MAX_BACKGROUND_WAIT_S
        if self.can_pause:
            allowed_s = min(allowed_s, self._background_step_s / _BACKGROUND_SHARE)
        # Time spent behind other background items does not count. If it did, a queue of them would
        # all be overdue at once.
        return time.monotonic() - max(oldest.waiting_since, self._background_ran_at) > allowed_s

    def _remove(self, pending: _PendingItem[WorkItem, Result]) -> None:
        if not pending.is_finished:
            pending.is_finished = True
            self._pending.remove(pending)


class ModelThread:
    """The one thread that touches the weights, and the scheduler of its batchers.

    Batchers share the thread by time, in proportion to their items. If they took one step each in
    rotation, a 2 s image encoding between every two 50 ms decoding steps would bring everyone's
    text to a standstill. A batcher with no work that is due yet (see `work_due_at`) gives way,
    and so for a moment does new work while other work is overdue.

    While the worker has callers, background work gets only the time that they leave, and a small
    share besides so that it always ends.

    An error in a step fails only that step's items. A running step cannot be interrupted: the
    worker watches `busy_for_s` to notice one that hangs.
    """

    def __init__(self) -> None:
        self.on_step: Callable[[float, int], None] = lambda step_s, rows: None
        self.has_callers: Callable[[], bool] = lambda: False
        self._executor = ThreadPoolExecutor(1, "model")
        self._batchers: list[Batcher[Any, Any]] = []
        self._wake = asyncio.Event()
        self._step_began_at: float | None = None
        self._live_step_ended_at = -math.inf
        self._expects_overdue_until = -math.inf

    def batcher(
        self, step: Step[WorkItem, Result], max_batch: int, can_pause: bool = False
    ) -> Batcher[WorkItem, Result]:
        """Make a batcher for items that take any number of steps, like generating text."""
        batcher = Batcher(step, max_batch, self._wake, can_pause)
        self._batchers.append(batcher)
        return batcher

    def mapper(
        self, function: Callable[[Sequence[WorkItem]], Sequence[Result]], max_batch: int
    ) -> Batcher[WorkItem, Result]:
        """Make a batcher for one-step items. If a batch fails, its items are retried one by one."""

        def step(items: Sequence[WorkItem]) -> list[tuple[Sequence[Result], bool] | Exception]:
            try:
                return [([result], True) for result in function(items)] if items else []
            except Exception as error:
                if len(items) == 1:
                    return [error]
            return [outcome for item in items for outcome in step([item])]

        return self.batcher(step, max_batch)

    async def load(self, function: Callable[..., Result], *args: object) -> Result:
        """Run set-up work on the thread. Unlike a step, it may take as long as it needs."""
        result: Result = await self._submit(function, *args)
        return result

    async def step_ended(self) -> None:
        """Wait until the step that is running, if any, has ended."""
        await self._submit(lambda: None)

    def busy_for_s(self) -> float:
        """Return how long the current step has been running, or 0 between steps."""
        return 0.0 if self._step_began_at is None else time.monotonic() - self._step_began_at

    def longest_waits_s(self) -> dict[str, float]:
        """For each session that has an item waiting for its next step: the longest such wait."""
        now = time.monotonic()
        waits_s: dict[str, float] = {}
        for batcher in self._batchers:
            for session_id, since in batcher.waiting_items():
                waits_s[session_id] = max(waits_s.get(session_id, 0.0), now - since)
        return waits_s

    async def run(self) -> None:
        try:
            while True:
                self._wake.clear()
                waiting = [batcher for batcher in self._batchers if batcher.has_work]
                now = time.monotonic()
                if any(batcher.has_overdue_work(now) for batcher in waiting):
                    self._expects_overdue_until = now + _BETWEEN_STAGES_S
                is_work_overdue = now < self._expects_overdue_until
                able = [b for b in waiting if not (is_work_overdue and b.gives_way(now))]
                urgent = [batcher for batcher in able if batcher.is_urgent]
                delay_s = self._live_step_ended_at + _BACKGROUND_DELAY_S - now
                if ready := urgent or [b for b in able if delay_s <= 0 or not b.can_pause]:
                    batcher = min(ready, key=lambda b: (b.spare_s(now), b.used_s))
                    await self._take_step(batcher, is_work_overdue)
                elif waiting:
                    giving_way_s = self._expects_overdue_until - now
                    await wait_up_to(self._wake, giving_way_s if is_work_overdue else delay_s)
                else:
                    await self._wake.wait()
        finally:
            self._executor.shutdown(wait=False)

    async def _take_step(self, batcher: Batcher[Any, Any], is_work_overdue: bool) -> None:
        # Bring idle batchers up to this one's time. Otherwise one that had been idle for long would
        # have the thread to itself until it had caught up.
        for other in self._batchers:
            other.used_s = max(other.used_s, batcher.used_s)
        self._step_began_at = time.monotonic()
        share, is_live = batcher.share(self._step_began_at), batcher.has_live_work
        serves_overdue_work = batcher.has_overdue_work(self._step_began_at)
        if rows := await batcher.take_step(self._submit, self.has_callers(), is_work_overdue):
            self.on_step(self.busy_for_s(), rows)
        batcher.used_s += self.busy_for_s() / share
        self._step_began_at = None
        if serves_overdue_work:
            self._expects_overdue_until = time.monotonic() + _BETWEEN_STAGES_S
        if is_live:
            self._live_step_ended_at = time.monotonic()

    def _submit(self, function: Callable[..., Any], *args: object) -> asyncio.Future[Any]:
        return asyncio.get_running_loop().run_in_executor(self._executor, function, *args)
