"""A runner's threads for decoding. They are few, since each may hold hundreds of megabytes."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from threading import Event
from typing import Literal, TypeVar, get_args

from duplexfleet.tasks import see_through

T = TypeVar("T")

_THREADS_PER_POOL = 2

Pool = Literal["audio", "video", "photos"]  # Apart, so that no photo waits for an hour of audio.
Pools = dict[Pool, Executor]


@contextlib.contextmanager
def open_pools() -> Iterator[Pools]:
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(ThreadPoolExecutor(_THREADS_PER_POOL, name))
            for name in get_args(Pool)
        }


class Decoding:
    """One turn's use of the pools."""

    def __init__(self, pools: Pools) -> None:
        self._pools = pools
        self._is_cancelled = Event()

    def check(self) -> None:
        """Work that may take long calls this often."""
        if self._is_cancelled.is_set():
            raise CancelledError

    async def run(self, pool: Pool, function: Callable[..., T], *args: object) -> T:
        """If it is cancelled, it ends once the thread has let go of the work."""
        work = self._pools[pool].submit(function, *args)
        outcome = asyncio.wrap_future(work)
        try:
            await asyncio.wait([outcome])
        except asyncio.CancelledError:
            self._is_cancelled.set()
            work.cancel()
            await see_through(asyncio.gather(outcome, return_exceptions=True))
            raise
        return outcome.result()
