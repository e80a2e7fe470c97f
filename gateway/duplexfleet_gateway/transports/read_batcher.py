"""Handling the small reads of a gateway's sockets together."""

import asyncio
from collections.abc import Callable

# The wait saves CPU, of which a gateway with few calls has plenty. So it grows with their number.
_WAIT_S_PER_SESSION = 0.0001
_MAX_WAIT_S = 0.01


class ReadBatcher:
    """Gathers handlers for a few milliseconds, and then runs them in one pass of the event loop.

    A frame that is handled alone finds the processor's caches cold, and costs several times what it
    does right behind another. The frames of a batch also share one command to Redis, and so reach
    their workers together. A read that follows a quiet spell does not wait.

    It owns one timer, which ends by itself after a wait in which nothing was added.
    """

    def __init__(self, count_sessions: Callable[[], int]) -> None:
        self._count_sessions = count_sessions
        self._handlers: dict[Callable[[], None], None] = {}
        self._is_gathering = False

    def add(self, handler: Callable[[], None]) -> None:
        self._handlers[handler] = None
        if not self._is_gathering:
            self._run_batch()

    def _run_batch(self) -> None:
        handlers, self._handlers = self._handlers, {}
        self._is_gathering = bool(handlers)
        loop = asyncio.get_running_loop()
        for handler in handlers:
            loop.call_soon(handler)
        if handlers:
            wait_s = min(self._count_sessions() * _WAIT_S_PER_SESSION, _MAX_WAIT_S)
            loop.call_later(wait_s, self._run_batch)
