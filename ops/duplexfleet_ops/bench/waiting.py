"""Waiting for a condition, and never for ever."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable

from duplexfleet.errors import SetupError
from duplexfleet.plane.pipe import RedisUnavailableError

# Beyond the fleet's own time-outs, so that a call which cannot go on has been told so by then.
PATIENCE_S = 90.0
_POLL_S = 0.05


class RunError(SetupError):
    """The run cannot go on. The message says why."""


@contextlib.asynccontextmanager
async def deadline(awaited: str, patience_s: float = PATIENCE_S) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(patience_s):
            yield
    except TimeoutError:
        raise RunError(f"waited {patience_s:g} s for {awaited}") from None


async def until(
    awaited: str, condition: Callable[[], bool | Awaitable[bool]], patience_s: float = PATIENCE_S
) -> None:
    """A condition that cannot reach Redis does not hold yet."""
    async with deadline(awaited, patience_s):
        while True:
            with contextlib.suppress(RedisUnavailableError):
                answer = condition()
                if await answer if inspect.isawaitable(answer) else answer:
                    return
            await asyncio.sleep(_POLL_S)
