"""Where a caller's audio stands against the clock."""

import asyncio
from time import monotonic

from duplexfleet.lockstep import FRAME_S
from duplexfleet_workers.models.lockstep.line import QUEUE_FRAMES

_LATE_S = 0.5  # With its audio this far overdue, a caller has stopped sending.


class Pace:
    def __init__(self) -> None:
        self.heard = asyncio.Event()  # Audio has come since the caller last stopped.
        self._heard_until = 0.0  # When the audio so far would end, if it were played.

    def note(self, frames: int) -> None:
        self.heard.set()
        now = monotonic()
        ahead_s = max(self._heard_until - now, 0) + frames * FRAME_S
        self._heard_until = now + min(ahead_s, QUEUE_FRAMES * FRAME_S)

    async def stopped(self) -> None:
        """Return once the caller has sent audio, and then stopped."""
        await self.heard.wait()
        while (early_s := self._heard_until + _LATE_S - monotonic()) > 0:
            await asyncio.sleep(early_s)
        self.heard.clear()

    def is_late(self, unanswered_frames: int) -> bool:
        """A frame may wait out one tick, and take another. This is about the oldest."""
        heard_at = self._heard_until - unanswered_frames * FRAME_S
        return monotonic() - heard_at > 2 * FRAME_S
