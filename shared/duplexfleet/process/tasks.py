"""Small asyncio helpers. None of them lets a task outlive its caller."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


async def first_of(*coroutines: Coroutine[Any, Any, T]) -> T:
    """Run the coroutines together, and return or raise as the first to end does.

    The others are cancelled, and have ended before this returns. Of several that end at the same
    time, the earliest argument wins.
    """
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_and_wait(tasks)
    return next(task for task in tasks if task in done).result()


async def cancel_and_wait(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel `tasks` and wait until they have really ended."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await wait_uninterrupted(asyncio.gather(*tasks, return_exceptions=True))


async def wait_uninterrupted(work: asyncio.Future[T]) -> T:
    """Await work that cannot be interrupted, such as a thread's.

    If the calling task is cancelled, the cancellation is raised only after the work has ended. So
    whoever waits for that task knows that none of its work is still running.
    """
    cancelled: asyncio.CancelledError | None = None
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is not None:
        if not work.cancelled():
            # The cancellation replaces any error from the work. Reading that error keeps asyncio
            # from logging it as never retrieved.
            work.exception()
        raise cancelled
    return work.result()


@contextlib.asynccontextmanager
async def running(*coroutines: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run background tasks until the block ends. If one fails, the block fails with its error."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
            yield
            for task in tasks:
                task.cancel()
    except BaseExceptionGroup as errors:
        if len(errors.exceptions) > 1:
            raise
        error = errors.exceptions[0]
        raise error from error.__cause__


class Spawner:
    """Owns background tasks that are started on demand, for as long as `run` runs.

    If one fails, `run` fails. Work that is spawned before `run` has begun waits for it.
    """

    def __init__(self) -> None:
        self._unstarted: asyncio.Queue[Callable[[], Coroutine[Any, Any, None]]] = asyncio.Queue()

    def spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._unstarted.put_nowait(work)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task((await self._unstarted.get())())


class Wakeup:
    """Wakes whichever tasks are waiting at that moment. Each then looks at its own condition.

    An `asyncio.Event` that is cleared before each wait does the same with three times as many
    calls, which matters where a task waits for every frame.
    """

    __slots__ = ("_loop", "_waiters")

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiters: list[asyncio.Future[None]] = []

    @property
    def is_awaited(self) -> bool:
        return bool(self._waiters) and not self._waiters[-1].done()

    def wait(self) -> asyncio.Future[None]:
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
        if self._waiters:  # Those that were cancelled must not pile up.
            self._waiters = [waiter for waiter in self._waiters if not waiter.done()]
        self._waiters.append(waiter := self._loop.create_future())
        return waiter

    def wake(self) -> None:
        if waiters := self._waiters:
            self._waiters = []
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)


def raise_if_cancelling() -> None:
    """Call this after code that can swallow a cancellation, as redis-py can on Python 3.11."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


async def wait_up_to(event: asyncio.Event, timeout_s: float) -> bool:
    """Wait for `event`, and return whether it was set in time."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    return event.is_set()
