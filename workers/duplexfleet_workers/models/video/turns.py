"""Sharing the model's thread between videos: the one whose viewer will run dry first goes first."""

import sys
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from duplexfleet_workers.runtime.batching import ModelThread

T = TypeVar("T")

# A session's calls come one at a time. Without a moment for the next to arrive, each would wait
# for a whole denoising step, and the camera's events behind them.
_LINGER_S = 0.003
_MAX_RUN_OF_CALLS_S = 0.25
_AT_ONCE = 0.0

_Outcome = tuple[Sequence[Any], bool] | Exception


@dataclass(frozen=True, eq=False)
class _Work:
    due_at: float
    steps: Generator[None, None, Any]


class Turns:
    """The choice is made again at every step, so a long chunk holds up an urgent one by no more."""

    def __init__(self, thread: ModelThread) -> None:
        self._batcher = thread.batcher(self._step, sys.maxsize)  # The slots bound it.
        self._batcher.rows_of = lambda _: 1
        self._begun: set[_Work] = set()
        self._calls_s = 0.0  # Spent on calls since a chunk last had a step.
        self._has_just_called = False

    async def run(self, steps: Generator[None, None, T], due_at: float) -> T:
        result: T = await self._batcher.call(_Work(due_at, steps))
        return result

    async def call(self, function: Callable[..., T], *args: object) -> T:
        """For something short that a caller is waiting for. It goes ahead of all chunks."""

        def at_once() -> Generator[None, None, T]:
            yield from ()
            return function(*args)

        return await self.run(at_once(), due_at=_AT_ONCE)

    def _step(self, jobs: Sequence[_Work]) -> list[_Outcome]:
        for abandoned in self._begun.difference(jobs):  # Its clean-up belongs on this thread.
            self._begun.remove(abandoned)
            abandoned.steps.close()
        first = min(jobs, key=lambda job: job.due_at, default=None)
        began_at, is_call = time.monotonic(), first is not None and first.due_at == _AT_ONCE
        lingers = self._has_just_called and not is_call and self._calls_s < _MAX_RUN_OF_CALLS_S
        if lingers:
            time.sleep(_LINGER_S)
        chosen = None if lingers else first
        outcomes = [self._advance(job) if job is chosen else ((), False) for job in jobs]
        self._has_just_called = is_call
        self._calls_s = self._calls_s + time.monotonic() - began_at if is_call or lingers else 0.0
        return outcomes

    def _advance(self, job: _Work) -> _Outcome:
        self._begun.discard(job)
        try:
            next(job.steps)
        except StopIteration as end:
            return [end.value], True
        except Exception as error:
            return error
        self._begun.add(job)
        return (), False
