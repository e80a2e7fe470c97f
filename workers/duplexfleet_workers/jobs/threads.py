"""A runner's threads for decoding. They are few, since each may hold hundreds of megabytes."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from threading import Event
from typing import NamedTuple, TypeVar

from duplexfleet.tasks import see_through

T = TypeVar("T")

_THREADS_PER_POOL = 2


class Pools(NamedTuple):
    """Apart, so that a photo never waits for an hour of audio."""

    audio: Executor
    video: Executor
    photos: Executor


@contextlib.contextmanager
def open_pools() -> Iterator[Pools]:
    with contextlib.ExitStack() as stack:
        pools = (ThreadPoolExecutor(_THREADS_PER_POOL, name) for name in Pools._fields)
        yield Pools(*map(stack.enter_context, pools))


class Decoding:
    """One turn's use of the pools."""

    def __init__(self, pools: Pools) -> None:
        self.pools = pools
        self._is_cancelled = Event()

    def check(self) -> None:
        """Work that may take long calls this often."""
        if self._is_cancelled.is_set():
            raise CancelledError

    async def run(self, pool: Executor, function: Callable[..., T], *args: object) -> T:
        """If it is cancelled, it ends once the thread has let go of the work."""
        work = pool.submit(function, *args)
        outcome = asyncio.wrap_future(work)
        try:
            await asyncio.wait([outcome])
        except asyncio.CancelledError:
            self._is_cancelled.set()
            work.cancel()
            await see_through(asyncio.gather(outcome, return_exceptions=True))
            raise
        return outcome.result()
