"""The queues through which all of a process's channels share its round trips to Redis."""

import asyncio
from typing import Generic, TypeVar

ChannelT = TypeVar("ChannelT")


class Chore(Generic[ChannelT]):
    """The channels that are waiting for one of the link's loops, oldest first, each once."""

    def __init__(self) -> None:
        self._channels: dict[ChannelT, None] = {}
        self.pending = asyncio.Event()

    def add(self, channel: ChannelT) -> None:
        self._channels[channel] = None
        self.pending.set()

    def take(self, limit: int) -> list[ChannelT]:
        taken = [channel for channel, _ in zip(self._channels, range(limit), strict=False)]
        for channel in taken:
            del self._channels[channel]
        if not self._channels:
            self.pending.clear()
        return taken


class Chores(Generic[ChannelT]):
    def __init__(self) -> None:
        self.write: Chore[ChannelT] = Chore()
        self.fetch: Chore[ChannelT] = Chore()
        self.sync: Chore[ChannelT] = Chore()
