"""The model's thread, and the batchers through which all sessions' work reaches it."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from duplexfleet.tasks import see_through

Job = TypeVar("Job")
Result = TypeVar("Result")

# A step takes the jobs that are in the batch now. For each it returns what the job has produced
# and whether it is finished, or an exception that fails that job alone.
Step = Callable[[Sequence[Job]], Sequence[tuple[Sequence[Result], bool] | Exception]]

# True in the tasks of a session that nobody is listening to, whose work gives way to callers'.
in_background: ContextVar[bool] = ContextVar("in_background", default=False)
_MAX_YIELD_S = 5.0


class _Ticket(Generic[Job, Result]):
    def __init__(self, job: Job) -> None:
        self.job = job
        self.results: deque[Result] = deque()
        self.is_finished = False
        self.error: Exception | None = None
        self.progressed = asyncio.Event()
        self.in_flight: asyncio.Future[Any] | None = None
        self.is_in_background = in_background.get()
        self.has_joined = False  # From then on it is in every step, or it would count as gone.
        self.waiting_since = time.monotonic()

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() - self.waiting_since > _MAX_YIELD_S


def _let_in_beside_callers(
    waiting: list[_Ticket[Job, Result]], joined: list[_Ticket[Job, Result]]
) -> list[_Ticket[Job, Result]]:
    """Background work joins one piece at a time: when it is overdue, or the batch is empty."""
    live = [ticket for ticket in waiting if not ticket.is_in_background]
    oldest = next((ticket for ticket in waiting if ticket.is_in_background), None)
    if oldest is None or any(ticket.is_in_background for ticket in joined):
        return live
    if not oldest.is_overdue and (live or joined):
        return live
    return [ticket for ticket in waiting if ticket is oldest or not ticket.is_in_background]


class Batcher(Generic[Job, Result]):
    """A continuous batch: jobs join and leave it between steps, first come first served.

    After a job leaves unfinished there is always one more step without it, if need be with an
    empty batch, so a step function can release the job's memory by noticing that it is gone.
    """

    def __init__(self, step: Step[Job, Result], max_batch: int, wake: asyncio.Event) -> None:
        self.used_s = 0.0
        # How many rows a step with these jobs computes. One of 0 rows is left out of the metrics.
        self.rows_of: Callable[[Sequence[Job]], int] = len
        self._step = step
        self._max_batch = max_batch
        self._wake = wake
        self._tickets: list[_Ticket[Job, Result]] = []
        self._owes_a_step = False

    @property
    def jobs(self) -> int:
        return len(self._tickets)

    @property
    def has_work(self) -> bool:
        return bool(self._tickets) or self._owes_a_step

    @property
    def is_urgent(self) -> bool:
        """Of background work only the oldest counts: the rest waits for its own sort."""
        if self._owes_a_step or any(not ticket.is_in_background for ticket in self._tickets):
            return True
        return bool(self._tickets) and self._tickets[0].is_overdue

    async def call(self, job: Job) -> Result:
        """Run a job that has exactly one result."""
        async with contextlib.aclosing(self.stream(job)) as results:
            return await anext(results)

    async def stream(self, job: Job) -> AsyncGenerator[Result, None]:
        """Yield a job's results as they come. They queue if unread, so a job must be finite.

        Closing the generator takes the job out of the batch, and returns when the model has
        really stopped working on it.
        """
        ticket: _Ticket[Job, Result] = _Ticket(job)
        self._tickets.append(ticket)
        self._wake.set()
        try:
            while ticket.results or not ticket.is_finished:
                if ticket.results:
                    yield ticket.results.popleft()
                else:
                    ticket.progressed.clear()
                    await ticket.progressed.wait()
            if ticket.error is not None:
                raise ticket.error
        finally:
            if not ticket.is_finished:
                self._remove(ticket)
                self._owes_a_step = True
                if ticket.in_flight is not None:
                    with contextlib.suppress(Exception):
                        await see_through(ticket.in_flight)

    async def take_step(self, submit: Callable[..., asyncio.Future[Any]], is_shared: bool) -> int:
        """Return its count of rows. `is_shared` says that there are callers to give way to."""
        batch = self._next_batch(is_shared)
        self._owes_a_step = False
        jobs = [ticket.job for ticket in batch]
        work = submit(self._step, jobs)
        for ticket in batch:
            ticket.in_flight, ticket.has_joined = work, True
        try:
            outcomes = list(zip(batch, await work, strict=True))
        except Exception as error:
            outcomes = [(ticket, error) for ticket in batch]
        for ticket, outcome in outcomes:
            ticket.in_flight, ticket.waiting_since = None, time.monotonic()
            ticket.progressed.set()
            if isinstance(outcome, Exception):
                ticket.error, is_finished = outcome, True
            else:
                results, is_finished = outcome
                ticket.results.extend(results)
            if is_finished:
                self._remove(ticket)
        return self.rows_of(jobs) if jobs else 0

    def _next_batch(self, is_shared: bool) -> list[_Ticket[Job, Result]]:
        joined = [ticket for ticket in self._tickets if ticket.has_joined]
        waiting = [ticket for ticket in self._tickets if not ticket.has_joined]
        if is_shared:
            waiting = _let_in_beside_callers(waiting, joined)
        return (joined + waiting)[: self._max_batch]

    def _remove(self, ticket: _Ticket[Job, Result]) -> None:
        if not ticket.is_finished:
            ticket.is_finished = True
            self._tickets.remove(ticket)


class ModelThread:
    """The one thread that touches the weights.

    Batchers share it by time, in proportion to their jobs. With turns, a 2 s image encoding between
    every two 50 ms decoding steps would bring everyone's text to a standstill.
    """

    def __init__(self) -> None:
        self.on_step: Callable[[float, int], None] = lambda step_s, rows: None
        self.has_callers: Callable[[], bool] = lambda: False
        self._executor = ThreadPoolExecutor(1, "model")
        self._batchers: list[Batcher[Any, Any]] = []
        self._wake = asyncio.Event()
        self._step_began_at: float | None = None

    def batcher(self, step: Step[Job, Result], max_batch: int) -> Batcher[Job, Result]:
        """For jobs that take any number of steps, like generating text."""
        batcher = Batcher(step, max_batch, self._wake)
        self._batchers.append(batcher)
        return batcher

    def mapper(
        self, function: Callable[[Sequence[Job]], Sequence[Result]], max_batch: int
    ) -> Batcher[Job, Result]:
        """For jobs that take one step. If a batch fails, its jobs are tried one at a time."""

        def step(jobs: Sequence[Job]) -> list[tuple[Sequence[Result], bool] | Exception]:
            try:
                return [([result], True) for result in function(jobs)] if jobs else []
            except Exception as error:
                if len(jobs) == 1:
                    return [error]
            return [outcome for job in jobs for outcome in step([job])]

        return self.batcher(step, max_batch)

    async def load(self, function: Callable[..., Result], *args: object) -> Result:
        """Run set-up work on the thread. Unlike a step, it may take as long as it needs."""
        result: Result = await self._submit(function, *args)
        return result

    async def step_ended(self) -> None:
        """Return once the step that is running, if any, has."""
        await self._submit(lambda: None)

    def busy_for_s(self) -> float:
        return 0.0 if self._step_began_at is None else time.monotonic() - self._step_began_at

    async def run(self) -> None:
        try:
            while True:
                if waiting := [batcher for batcher in self._batchers if batcher.has_work]:
                    urgent = [batcher for batcher in waiting if batcher.is_urgent]
                    await self._take_step(
                        min(urgent or waiting, key=lambda batcher: batcher.used_s)
                    )
                else:
                    self._wake.clear()
                    await self._wake.wait()
        finally:
            self._executor.shutdown(wait=False)

    async def _take_step(self, batcher: Batcher[Any, Any]) -> None:
        for other in self._batchers:  # Time that a batcher did not want cannot be saved up.
            other.used_s = max(other.used_s, batcher.used_s)
        self._step_began_at = time.monotonic()
        jobs = max(batcher.jobs, 1)
        if rows := await batcher.take_step(self._submit, self.has_callers()):
            self.on_step(self.busy_for_s(), rows)
        batcher.used_s += self.busy_for_s() / jobs
        self._step_began_at = None

    def _submit(self, function: Callable[..., Any], *args: object) -> asyncio.Future[Any]:
        return asyncio.get_running_loop().run_in_executor(self._executor, function, *args)
