"""The one loop that drives the engine: ticks for all calls together, and prefill in between."""

import asyncio
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from time import monotonic

from duplexfleet.media.audio import Samples
from duplexfleet_workers.models.errands import Errands
from duplexfleet_workers.models.lockstep.engine.calls import Frame, Past, Priming, Sampling
from duplexfleet_workers.models.lockstep.engine.engine import Engine
from duplexfleet_workers.models.lockstep.line import Line
from duplexfleet_workers.models.lockstep.trail import Trail
from duplexfleet_workers.runtime.batching import Batcher, ModelThread

_Heard = dict[int, Samples]  # By row.

_BEHIND_FRAMES = 4  # With a live call this far behind, prefill gives way,
_MAX_PREFILL_GAP_S = 0.5  # but not for longer than this.
_MAX_FAILURES_IN_A_ROW = 3  # Then the worker exits, to be started afresh.
_SMOOTHING = 0.2
_LATE_FOR_S = 2.0


class Ticker:
    """Joining and leaving take effect here at once, and reach the engine in order between steps."""

    def __init__(self, engine: Engine, thread: ModelThread, max_tick_s: float) -> None:
        self._engine = engine
        self._max_tick_s = max_tick_s
        self._on_thread = Errands(thread, is_in_metrics=False).run
        self._ticks: Batcher[_Heard, dict[int, Frame]] = thread.mapper(self._tick_each, max_batch=1)
        self._ticks.rows_of = lambda jobs: len(jobs[0])
        self._lines: dict[int, Line] = {}
        self._changes: list[tuple[Line, Callable[[], None]]] = []
        self._wake = asyncio.Event()
        self._tick_s = 0.0
        self._failures = 0
        self._ticked_at = self._prefilled_at = self._late_at = -math.inf

    @property
    def is_late(self) -> bool:
        return monotonic() - self._late_at < _LATE_FOR_S

    def join(
        self, priming: Priming, sampling: Sampling, past: Past | None, is_live: bool, trail: Trail
    ) -> Line:
        # The engine runs the rows up to the highest in use.
        row = min(set(range(self._engine.rows)) - self._lines.keys())
        self._lines[row] = line = Line(row, is_live, trail, self._wake.set)
        self._change(line, functools.partial(self._start, row, priming, sampling, past))
        return line

    def leave(self, line: Line) -> None:
        if self._lines.get(line.row) is line:
            del self._lines[line.row]
            self._change(line, functools.partial(self._engine.stop, line.row))

    async def codec_state(self, line: Line) -> bytes:
        return await self._on_thread(self._engine.codec_state, line.row)

    async def run(self) -> None:
        """A tick waits for nobody: it takes the frames that came during the one before."""
        while True:
            self._wake.clear()
            ready = [line for line in self._lines.values() if line.can_tick]
            if self._changes:
                await self._apply(*self._changes.pop(0))
            elif self._engine.has_prefill and (not ready or self._is_prefills_turn(ready)):
                await self._prefill()
            elif ready:
                await self._tick(ready)
            else:
                await self._wake.wait()

    def _start(self, row: int, priming: Priming, sampling: Sampling, past: Past | None) -> None:
        if past is not None and past.codec is not None:
            try:
                return self._engine.start(row, priming, sampling, past)
            except ValueError:  # Another release may lay the codec's state out differently.
                past = dataclasses.replace(past, codec=None)
        return self._engine.start(row, priming, sampling, past)

    def _is_prefills_turn(self, ready: list[Line]) -> bool:
        if self._prefilled_at > self._ticked_at:
            return False
        is_behind = any(line.is_live and len(line.waiting) >= _BEHIND_FRAMES for line in ready)
        return not is_behind or monotonic() - self._prefilled_at > _MAX_PREFILL_GAP_S

    async def _tick(self, lines: list[Line]) -> None:
        self._ticked_at = monotonic()
        frames = {line.row: line.take() for line in lines}
        try:
            answers = await self._ticks.call(frames)
        except Exception as error:
            self._fail(lines, error)
            return
        self._failures = 0
        for line in lines:
            line.answer(answers[line.row])
        self._tick_s += _SMOOTHING * (monotonic() - self._ticked_at - self._tick_s)
        if self._tick_s > self._max_tick_s:
            self._late_at = monotonic()

    def _tick_each(self, jobs: Sequence[_Heard]) -> list[dict[int, Frame]]:
        return [self._engine.tick(frames) for frames in jobs]

    async def _prefill(self) -> None:
        self._prefilled_at = monotonic()
        line = self._lines[self._engine.next_prefill_row]
        try:
            line.is_primed = bool(await self._on_thread(self._engine.prefill))
        except Exception as error:
            self._fail([line], error)
        line.notify()

    async def _apply(self, line: Line, change: Callable[[], None]) -> None:
        try:
            await self._on_thread(change)
        except Exception as error:
            self._fail([line], error)

    def _change(self, line: Line, change: Callable[[], None]) -> None:
        # Starting and stopping both wipe the row, so only a row's last change counts.
        self._changes = [old for old in self._changes if old[0].row != line.row]
        self._changes.append((line, change))
        self._wake.set()

    def _fail(self, lines: list[Line], error: Exception) -> None:
        for line in lines:
            self.leave(line)
            line.fail(error)
        self._failures += not isinstance(error, ValueError)  # That one is about a call's arguments.
        if self._failures >= _MAX_FAILURES_IN_A_ROW:
            raise RuntimeError("the engine keeps failing, as after an error on a GPU") from error
