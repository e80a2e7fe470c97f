"""The one loop that drives the engine: ticks for all calls together, and prefill in between."""

import asyncio
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from time import monotonic

from duplexfleet.lockstep import FRAME_S
from duplexfleet.media.audio import Samples
from duplexfleet_workers.models.common.thread_calls import ModelThreadCalls
from duplexfleet_workers.models.lockstep.engine.datatypes import (
    CallSnapshot,
    OutputFrame,
    Sampling,
    SystemPrompt,
)
from duplexfleet_workers.models.lockstep.engine.protocol import LockstepEngine
from duplexfleet_workers.models.lockstep.history import CallHistory
from duplexfleet_workers.models.lockstep.queues import CallQueues
from duplexfleet_workers.sdk.batching import Batcher, ModelThread

_InputFrames = dict[int, Samples]  # By row.

# While a live call has this many frames waiting, prefill is put off, for at most the gap below.
_BEHIND_FRAMES = 4
_MAX_PREFILL_GAP_S = 0.5
# A tick and the prefill that follows it may take this long together, so no call falls behind.
_CYCLE_BUDGET_S = 0.9 * FRAME_S
_MAX_CONSECUTIVE_FAILURES = 3
_TICK_AVERAGE_WEIGHT = 0.2  # Of the newest tick, in the moving average of their durations.
# How long `is_overloaded` stays true after that average was last over the limit.
_OVERLOADED_FOR_S = 2.0


class Scheduler:
    """Assigns the engine's rows to calls, and decides what the engine does next.

    A call is one lockstep session, and a row is its position in the engine's batch. A tick is one
    step of the engine, which takes a frame from each call that has one and gives a frame back.

    `join` and `leave` return at once. The engine's row is started or stopped later, between two
    steps, in the order of the requests.

    A step that raises fails the calls in it, and the others go on. After three failures with no
    good tick in between, `run` raises, so that the worker exits and is started afresh.
    """

    def __init__(self, engine: LockstepEngine, thread: ModelThread, max_tick_s: float) -> None:
        self._engine = engine
        self._max_tick_s = max_tick_s
        self._on_thread = ModelThreadCalls(thread, is_in_metrics=False).run
        # `_tick` makes the batch: one item already holds a frame from every call that is ready. The
        # batcher only puts that item on the model's thread, hence `max_batch=1`.
        self._ticks: Batcher[_InputFrames, dict[int, OutputFrame]] = thread.mapper(
            self._tick_each, max_batch=1
        )
        self._ticks.rows_of = lambda ticks: len(ticks[0])
        self._calls: dict[int, CallQueues] = {}
        self._row_changes: list[tuple[CallQueues, Callable[[], None]]] = []
        self._wake = asyncio.Event()
        self._average_tick_s = 0.0
        self._chunk_s = 0.0  # How long the last chunk of prefill took.
        self._failures = 0
        self._ticked_at = self._prefilled_at = self._overloaded_at = -math.inf

    @property
    def is_overloaded(self) -> bool:
        return monotonic() - self._overloaded_at < _OVERLOADED_FOR_S

    def join(
        self,
        prompt: SystemPrompt,
        sampling: Sampling,
        snapshot: CallSnapshot | None,
        is_live: bool,
        history: CallHistory,
    ) -> CallQueues:
        # A tick computes every row up to the highest in use, so take the lowest free one.
        row = min(set(range(self._engine.rows)) - self._calls.keys())
        self._calls[row] = call = CallQueues(row, is_live, history, self._wake.set)
        self._queue_row_change(
            call, functools.partial(self._start, row, prompt, sampling, snapshot)
        )
        return call

    def leave(self, call: CallQueues) -> None:
        if self._calls.get(call.row) is call:
            del self._calls[call.row]
            self._queue_row_change(call, functools.partial(self._engine.stop, call.row))

    async def codec_state(self, call: CallQueues) -> bytes:
        return await self._on_thread(self._engine.codec_state, call.row)

    async def run(self) -> None:
        """Drive the engine. A tick takes the calls that have a frame, and waits for no other."""
        while True:
            self._wake.clear()
            ready = [call for call in self._calls.values() if call.can_tick]
            if self._row_changes:
                await self._apply_row_change(*self._row_changes.pop(0))
            elif self._engine.has_prefill and (not ready or self._should_prefill(ready)):
                await self._prefill()
            elif ready:
                await self._tick(ready)
            else:
                await self._wake.wait()

    def _start(
        self, row: int, prompt: SystemPrompt, sampling: Sampling, snapshot: CallSnapshot | None
    ) -> None:
        if snapshot is not None and snapshot.codec is not None:
            try:
                return self._engine.start(row, prompt, sampling, snapshot)
            except ValueError:
                # Another release may lay the codec's state out differently. Without it, the engine
                # rebuilds that state from the recent audio.
                snapshot = dataclasses.replace(snapshot, codec=None)
        return self._engine.start(row, prompt, sampling, snapshot)

    def _should_prefill(self, ready: list[CallQueues]) -> bool:
        """After a tick, do one chunk, and as many more as fit in the cycle's budget.

        While a live call is falling behind, do only one now and then.
        """
        now, is_first = monotonic(), self._prefilled_at <= self._ticked_at
        if any(call.is_live and len(call.waiting) >= _BEHIND_FRAMES for call in ready):
            return is_first and now - self._prefilled_at > _MAX_PREFILL_GAP_S
        return is_first or now + self._chunk_s - self._ticked_at <= _CYCLE_BUDGET_S

    async def _tick(self, calls: list[CallQueues]) -> None:
        self._ticked_at = monotonic()
        frames = {call.row: call.take_input() for call in calls}
        try:
            outputs = await self._ticks.call(frames)
        except Exception as error:
            self._fail(calls, error)
            return
        self._failures = 0
        for call in calls:
            call.add_output(outputs[call.row])
        tick_s = monotonic() - self._ticked_at
        self._average_tick_s += _TICK_AVERAGE_WEIGHT * (tick_s - self._average_tick_s)
        if self._average_tick_s > self._max_tick_s:
            self._overloaded_at = monotonic()

    def _tick_each(self, ticks: Sequence[_InputFrames]) -> list[dict[int, OutputFrame]]:
        return [self._engine.tick(frames) for frames in ticks]

    async def _prefill(self) -> None:
        self._prefilled_at = monotonic()
        calls = self._calls.copy()  # A row may pass to another call while the chunk runs.
        call = calls[self._engine.next_prefill_row]
        try:
            ready_rows = await self._on_thread(self._engine.prefill)
        except Exception as error:
            self._fail([call], error)
            ready_rows = []
        self._chunk_s = monotonic() - self._prefilled_at
        for row in calls.keys() & ready_rows:
            calls[row].is_row_ready = True
            calls[row].notify()
        call.notify()

    async def _apply_row_change(self, call: CallQueues, change: Callable[[], None]) -> None:
        try:
            await self._on_thread(change)
        except Exception as error:
            self._fail([call], error)

    def _queue_row_change(self, call: CallQueues, change: Callable[[], None]) -> None:
        # Starting and stopping both wipe the row, so only a row's last change counts.
        self._row_changes = [old for old in self._row_changes if old[0].row != call.row]
        self._row_changes.append((call, change))
        self._wake.set()

    def _fail(self, calls: list[CallQueues], error: Exception) -> None:
        for call in calls:
            self.leave(call)
            call.fail(error)
        # A `ValueError` means that one call's arguments were bad, not that the engine is broken.
        self._failures += not isinstance(error, ValueError)
        if self._failures >= _MAX_CONSECUTIVE_FAILURES:
            raise RuntimeError("the engine keeps failing, as after an error on a GPU") from error
