"""Where a session's output goes."""

import asyncio

from duplexfleet.events import Delta, Dropped, Input, Output, Priming
from duplexfleet.plane.channel import Channel
from duplexfleet_workers.runtime.tally import Tally

# These go out at once. After a crash, deltas are counted and the others may come twice.
_UNHELD = Delta, Dropped, Priming


class ChannelOutlet:
    """It is shut while the session opens, and keeps what is said meanwhile. The greeting has to
    come first, and an heir may say nothing until it has taken over."""

    def __init__(self, channel: Channel[Output, Input], tally: Tally) -> None:
        self.has_sent_a_delta = asyncio.Event()
        self._channel = channel
        self._tally = tally
        self._early: list[Output] = []
        self._is_open = asyncio.Event()

    def open(self, *first: Output) -> None:
        self._is_open.set()
        self._channel.hold()
        for event in (*first, *self._early):
            self.post(event)
        self._early.clear()

    def post(self, event: Output) -> None:
        if not self._is_open.is_set():
            self._early.append(event)
            return
        self._tally.sent(event)
        self._channel.post(event, is_held=not isinstance(event, _UNHELD))
        if isinstance(event, Delta):
            self.has_sent_a_delta.set()

    def hold(self) -> None:
        self._channel.hold()

    async def room(self) -> None:
        if not self._is_open.is_set():
            await self._is_open.wait()
        await self._channel.room()
