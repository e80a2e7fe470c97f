"""Sharing the model's thread between videos: the one whose viewer will run dry first goes first."""

import sys
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from duplexfleet_workers.runtime.batching import ModelThread

T = TypeVar("T")

_Outcome = tuple[Sequence[Any], bool] | Exception


@dataclass(frozen=True, eq=False)
class _Work:
    due_at: float
    steps: Generator[None, None, Any]


class Turns:
    """The choice is made again at every step, so a long chunk holds up an urgent one by no more."""

    def __init__(self, thread: ModelThread) -> None:
        self._batcher = thread.batcher(self._step, sys.maxsize)  # The slots bound it.
        self._begun: set[_Work] = set()

    async def run(self, steps: Generator[None, None, T], due_at: float) -> T:
        result: T = await self._batcher.call(_Work(due_at, steps))
        return result

    async def call(self, function: Callable[..., T], *args: object) -> T:
        """For something short that a caller is waiting for. It goes ahead of all chunks."""

        def at_once() -> Generator[None, None, T]:
            yield from ()
            return function(*args)

        return await self.run(at_once(), due_at=0)

    def _step(self, jobs: Sequence[_Work]) -> list[_Outcome]:
        for abandoned in self._begun.difference(jobs):  # Its clean-up belongs on this thread.
            self._begun.remove(abandoned)
            abandoned.steps.close()
        first = min(jobs, key=lambda job: job.due_at, default=None)
        return [self._advance(job) if job is first else ((), False) for job in jobs]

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
