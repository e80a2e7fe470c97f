"""What the stages know of the caller's wait for a reply."""

import asyncio
from collections.abc import Callable
from time import monotonic

from duplexfleet.timing.turn import FIRST_CLAUSE, FIRST_TOKEN
from duplexfleet_workers.sdk.stopwatch import Stopwatch

# A guess is always this far from being due. So its steps come after those of a caller who is
# waiting, unless the two share a batch, and before those of callers with plenty of audio in hand.
_GUESS_SPARE_S = 0.25


class CallerWait:
    """Links a reply to the response that waits for it. A guess has no such response at first.

    The response's stopwatch is charged only for the stages that are left when it arrives.
    """

    def __init__(self, is_guess: bool = False) -> None:
        self._stopwatch = Stopwatch()
        self._due_at: Callable[[], float | None] = lambda: monotonic() + _GUESS_SPARE_S
        self._has_first_token = False
        self._has_begun = asyncio.Event()
        if not is_guess:
            self._has_begun.set()

    @property
    def has_begun(self) -> bool:
        return self._has_begun.is_set()

    def due_at(self) -> float | None:
        """When the reply's next piece is needed, by `monotonic`, or `None` for at once."""
        return self._due_at()

    def begin(self, stopwatch: Stopwatch, due_at: Callable[[], float | None]) -> None:
        self._stopwatch, self._due_at = stopwatch, due_at
        stopwatch.begin(FIRST_CLAUSE if self._has_first_token else FIRST_TOKEN)
        self._has_begun.set()

    async def until_begun(self) -> None:
        """This needs no deadline: a guess that no response takes is cancelled."""
        await self._has_begun.wait()

    def note_token(self) -> None:
        """A spoken response sees its first token only with that token's clause, so it is told."""
        self._has_first_token = True
        if self._stopwatch.stage == FIRST_TOKEN:
            self._stopwatch.begin(FIRST_CLAUSE)
