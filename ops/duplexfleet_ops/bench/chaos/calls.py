"""The calls that have to survive, and what their callers see."""

import asyncio
import bisect
import logging
from dataclasses import dataclass
from time import monotonic

from duplexfleet.client import ClientSession
from duplexfleet.errors import FleetError
from duplexfleet.events import Audio, Delta, ResponseStarted
from duplexfleet.tasks import first_of
from duplexfleet_ops.bench.chaos.model import STALE
from duplexfleet_ops.bench.lines import NUMBER
from duplexfleet_ops.bench.tracks import Track

log = logging.getLogger(__name__)

FRAME_MS = 80


@dataclass(eq=False)
class Call(Track):
    """It begins with one frame in `due_at`, and adds the next until it is told to stop."""

    session: ClientSession
    samples: bytes
    is_stopping: bool = False
    is_lost: bool = False
    stale: int = 0  # Events from a worker that had been replaced.
    unexpected: int = 0  # Any other event but the response's start and an intact echo.
    _is_in_order: bool = True

    @property
    def name(self) -> str:
        return self.session.opened.session_id

    @property
    def is_harmed(self) -> bool:
        return bool(self.is_lost or self.stale or self.unexpected or not self._is_in_order)

    def has_caught_up(self, moment: float) -> bool:
        """Whether the echo has come of the last frame that was due by then."""
        needed = bisect.bisect(self.due_at, moment)
        is_scheduled = self.is_stopping or needed < len(self.due_at)
        echoed = self.arrivals[-1][0] + 1 if self.arrivals else 0
        return is_scheduled and echoed >= needed

    def longest_delay_s(self, began_at: float, ended_at: float) -> float:
        """From when a frame was due to when its echo came, among those under way in this time."""
        first = bisect.bisect(self.arrivals, began_at, key=lambda arrival: arrival[1])
        times = ((self.due_at[number], at) for number, at in self.arrivals[first:])
        return max((at - due_at for due_at, at in times if due_at <= ended_at), default=0)

    async def talk(self) -> None:
        """Returns only if the call is lost."""
        try:
            await first_of(self._keep_sending(), self._keep_listening())
            log.error("%s was closed by the fleet", self.name)
        except FleetError as error:
            log.error("%s is lost: %s (%s)", self.name, error.message, error.code)
        self.is_lost = True

    def stop_sending(self) -> None:
        """Frames that are due are still sent, however long they have had to wait."""
        while self.due_at[-1] < monotonic():
            self._schedule_a_frame()
        self.is_stopping = True

    def _schedule_a_frame(self) -> None:
        self.due_at.append(self.due_at[0] + len(self.due_at) * FRAME_MS / 1000)

    async def _keep_sending(self) -> None:
        number = 0
        while number < len(self.due_at):
            await asyncio.sleep(self.due_at[number] - monotonic())
            await self.session.send_audio(NUMBER.pack(number) + self.samples)
            number += 1
            if not self.is_stopping:
                self._schedule_a_frame()
        await asyncio.Future()

    async def _keep_listening(self) -> None:
        has_started = False
        async for event in self.session:
            content = event.content if isinstance(event, Delta) else None
            if isinstance(content, Audio) and content.data[NUMBER.size :] == self.samples:
                (number,) = NUMBER.unpack_from(content.data)
                self._is_in_order &= number == len(self.arrivals)
                self.arrivals.append((number, monotonic()))
            elif content == STALE:
                self.stale += 1
            elif isinstance(event, ResponseStarted) and not has_started:
                has_started = True
            else:
                log.error("%s did not expect %.200r", self.name, event)
                self.unexpected += 1
