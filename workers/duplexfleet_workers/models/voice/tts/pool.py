"""The threads that make speech beside a GPU, and the order in which clauses get them."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

from duplexfleet.media.audio import Samples
from duplexfleet_workers.sdk.batching import in_background, work_due_at

# After this long a chunk gives way to no newer one, so that it stays within its caller's timeout.
_MAX_DEFERRAL_S = 2.0
_MAX_BACKGROUND_DEFERRAL_S = 5.0


class _Request:
    """One chunk of speech, with what its task's context says of its urgency."""

    def __init__(self, synthesize: Callable[[], Samples]) -> None:
        self.synthesize = synthesize
        self.samples: asyncio.Future[Samples] = asyncio.get_running_loop().create_future()
        self._asked_at = monotonic()
        self._is_in_background = in_background.get()
        self._due_at = work_due_at.get()

    def priority(self, now: float) -> tuple[int, float]:
        """The least goes first. A reply has no due time until its first audio has been sent."""
        waited_s = now - self._asked_at
        if self._is_in_background:
            return 0 if waited_s > _MAX_BACKGROUND_DEFERRAL_S else 2, self._asked_at
        due_at = self._due_at() if self._due_at else None
        if due_at is None or waited_s > _MAX_DEFERRAL_S:
            return 0, self._asked_at
        return 1, due_at


class SynthesisPool:
    """Makes at most `size` chunks of speech at a time, for all sessions. Use it on the event loop.

    A free thread takes a reply's first clause, since that caller is waiting in silence. Next come
    the other clauses, in the order in which they are due, and last those of offline jobs. A reply
    asks for one chunk at a time, so the worker's slots bound the queue.

    A cancelled caller returns at once. Its chunk is dropped if it has not begun, and otherwise
    keeps its thread until it ends. An error fails only the chunk that raised it.
    """

    def __init__(self, size: int) -> None:
        self._threads = ThreadPoolExecutor(size, "speech")
        self._free_threads = size
        self._waiting: list[_Request] = []

    async def run(self, synthesize: Callable[..., Samples], *args: object) -> Samples:
        request = _Request(functools.partial(synthesize, *args))
        self._waiting.append(request)
        self._start_next()
        try:
            return await request.samples
        finally:
            if request in self._waiting:
                self._waiting.remove(request)

    def _start_next(self) -> None:
        # A cancelled request stays in the list until its task next runs.
        wanted = [request for request in self._waiting if not request.samples.cancelled()]
        if not (wanted and self._free_threads):
            return
        now = monotonic()
        request = min(wanted, key=lambda request: request.priority(now))
        self._waiting.remove(request)
        self._free_threads -= 1
        work = asyncio.get_running_loop().run_in_executor(self._threads, request.synthesize)
        work.add_done_callback(functools.partial(self._on_ended, request))

    def _on_ended(self, request: _Request, work: asyncio.Future[Samples]) -> None:
        self._free_threads += 1
        self._start_next()
        error = work.exception()
        if request.samples.cancelled():
            return
        if error is None:
            request.samples.set_result(work.result())
        else:
            request.samples.set_exception(error)
