"""One call's queues, between its session and the ticker."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterator

from duplexfleet.media.audio import Samples
from duplexfleet_workers.models.lockstep.engine.calls import Frame
from duplexfleet_workers.models.lockstep.trail import Trail

QUEUE_FRAMES = 50


class Line:
    def __init__(self, row: int, is_live: bool, trail: Trail, wake: Callable[[], None]) -> None:
        self.row = row
        self.is_live = is_live
        self.trail = trail
        self.is_primed = False
        self.waiting: deque[Samples] = deque()
        self.taken: deque[Samples] = deque()  # By the engine. `answers` has those that are back.
        self.answers: deque[Frame] = deque()
        self.unwanted_answers = 0  # The first few, after a cancel.
        self._is_paused = False
        self._wake = wake
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    @property
    def can_tick(self) -> bool:
        """A caller that does not read holds up only itself."""
        has_room = len(self.answers) < QUEUE_FRAMES
        return self.is_primed and not self._is_paused and bool(self.waiting) and has_room

    @property
    def is_idle(self) -> bool:
        return not self.waiting and not self.taken

    @property
    def unanswered(self) -> list[Samples]:
        """What the caller has had no answer to, and so is not in the trail."""
        return [*self.taken, *self.waiting][self.unwanted_answers :]

    # For the session.

    def offer(self, frame: Samples, repeats: int = 0) -> int:
        """Return how many frames it has pushed out. Only a live line drops any.

        The first `repeats` unanswered frames only catch up after a move, and are beyond the bound.
        """
        self.waiting.append(frame)
        self._wake()
        spared = max(repeats - len(self.taken), 0)
        if is_over := self.is_live and len(self.waiting) - spared > QUEUE_FRAMES:
            del self.waiting[spared]
        return int(is_over)

    def take_over(self, frames: list[Samples]) -> None:
        """Another line had accepted them, so none is dropped."""
        self.waiting.extend(frames)
        self._wake()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False
            self._wake()

    def cancel(self) -> None:
        self.waiting.clear()
        self.unwanted_answers = len(self.taken)

    def delivered(self) -> None:
        """The first of the `answers` has been dealt with."""
        self.unwanted_answers = max(self.unwanted_answers - 1, 0)
        self.trail.add(self.taken.popleft(), self.answers.popleft())
        self.notify()
        self._wake()

    async def until(self, condition: Callable[[], object]) -> None:
        """Raises what the engine did, if it failed. The worker's step deadline bounds the wait."""
        while self._error is None and not condition():
            self._changed.clear()
            await self._changed.wait()
        if self._error is not None:
            raise self._error

    # For the ticker.

    def take(self) -> Samples:
        self.taken.append(self.waiting.popleft())
        return self.taken[-1]

    def answer(self, frame: Frame) -> None:
        self.answers.append(frame)
        self.notify()

    def fail(self, error: Exception) -> None:
        self._error = error
        self.notify()

    def notify(self) -> None:
        self._changed.set()
