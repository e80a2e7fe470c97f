"""The queues through which all of a process's sessions share its round trips to Redis."""

from itertools import islice
from typing import Generic, TypeVar

from duplexfleet.process.tasks import Wakeup

T = TypeVar("T")


class UniqueQueue(Generic[T]):
    """A first-in, first-out queue. Adding an item that is waiting already changes nothing, so the
    queue is never longer than the number of sessions."""

    def __init__(self) -> None:
        self._items: dict[T, None] = {}
        self._has_items = Wakeup()

    def add(self, item: T) -> None:
        if not self._items:
            self._has_items.wake()
        self._items[item] = None

    async def take(self, limit: int) -> list[T]:
        """Wait until there is an item."""
        while not self._items:
            await self._has_items.wait()
        taken = list(islice(self._items, limit))
        for item in taken:
            del self._items[item]
        return taken


class LinkQueues(Generic[T]):
    """The endpoints that wait for the link's write, fetch and sync loops."""

    def __init__(self) -> None:
        self.write: UniqueQueue[T] = UniqueQueue()
        self.fetch: UniqueQueue[T] = UniqueQueue()
        self.sync: UniqueQueue[T] = UniqueQueue()
