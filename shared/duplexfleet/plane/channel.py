"""One end of a session: events go out and come in once each, in order, under flow control."""

import asyncio
import enum
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from duplexfleet.envelope import EnvelopeError
from duplexfleet.events import Event
from duplexfleet.limits import KIB
from duplexfleet.plane.buffers import Inbox, Outbox

Sent = TypeVar("Sent", bound=Event)
Received = TypeVar("Received", bound=Event)
ChannelT = TypeVar("ChannelT")

_REPORT_EVERY_BYTES = 256 * KIB


@dataclass(frozen=True)
class Side:
    """What differs between the gateway's end of a session and the worker's."""

    name: Literal["gateway", "worker"]
    reads: Literal["input", "output"]
    events: Any  # The union type of the events that it reads.
    window_bytes: int  # How much it may write beyond what the peer has consumed.
    buffer_bytes: int  # How much unconsumed input it holds in memory.


@dataclass(frozen=True)
class Lease:
    """The right to write to one session. Redis refuses any write under an older `fence`."""

    session: str
    fence: int


class Ending(enum.Enum):
    PEER_LEFT = enum.auto()  # On purpose, or by letting its lease lapse.
    LEASE_LOST = enum.auto()


class ChannelEndedError(Exception):
    def __init__(self, ending: Ending) -> None:
        super().__init__(ending.name)
        self.ending = ending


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


class Channel(Generic[Sent, Received]):
    """No wait here outlasts the lease: the link ends a channel that it cannot renew."""

    def __init__(self, lease: Lease, side: Side, chores: "Chores[Channel[Sent, Received]]") -> None:
        self.lease = lease
        self.outbox = Outbox(side.window_bytes)
        self.inbox: Inbox[Received] = Inbox(side.events, side.buffer_bytes)
        self.renewed_at = time.monotonic()
        self.ending: Ending | None = None
        self.ended = asyncio.Event()
        self.on_arrival: Callable[[Received], None] | None = None  # Sees events ahead of the queue.
        self._chores = chores
        self._reported_bytes = 0
        self._is_sealed = False
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()

    # For the session.

    def post(self, event: Sent) -> None:
        """Queue `event` without waiting for room. An ended channel discards it."""
        if not self._is_sealed:
            self.outbox.add(event)
            self._chores.write.add(self)

    def seal(self) -> None:
        """Discard whatever is posted from now on."""
        self._is_sealed = True

    async def room(self) -> None:
        """Wait until the peer has consumed enough for one more event to be posted."""
        while not self.outbox.has_room and self.ending is None:
            self._writable.clear()
            await self._writable.wait()

    async def flush(self) -> None:
        """Wait until Redis holds everything that was posted."""
        while self.outbox.unsent:
            self._writable.clear()
            await self._writable.wait()

    async def receive(self) -> Received:
        """Return the next event. All that a peer wrote is delivered before its departure is.

        Raises `EnvelopeError` for an event that cannot be read; the next one may be fine.
        """
        while not self.inbox:
            if self.ending is Ending.LEASE_LOST or (self.ending and not self.inbox.is_behind):
                raise ChannelEndedError(self.ending)
            self._readable.clear()
            await self._readable.wait()
        event = self.inbox.pop()
        if self.inbox.read_bytes - self._reported_bytes >= _REPORT_EVERY_BYTES:
            self._reported_bytes = self.inbox.read_bytes
            self._chores.sync.add(self)
        self._fetch_if_behind()
        if isinstance(event, EnvelopeError):
            raise event
        return event

    # For the link.

    def offer(self, seq: int, entry: bytes) -> None:
        event = self.inbox.offer(seq, entry)
        if self.on_arrival and event is not None and not isinstance(event, EnvelopeError):
            self.on_arrival(event)
        self._readable.set()
        self._fetch_if_behind()

    def peer_wrote(self, seq: int) -> None:
        self.inbox.peer_wrote(seq)
        self._fetch_if_behind()

    def peer_read(self, seq: int) -> None:
        self.outbox.peer_read(seq)
        self._writable.set()

    def stored(self, seq: int) -> None:
        self.outbox.stored(seq)
        if self.outbox.unsent:
            self._chores.write.add(self)
        else:
            self._writable.set()

    def end(self, ending: Ending) -> None:
        if self.ending is not Ending.LEASE_LOST:
            self.ending = ending
        self.seal()
        self.outbox.unsent.clear()
        for event in (self._readable, self._writable, self.ended):
            event.set()

    def _fetch_if_behind(self) -> None:
        if self.inbox.wants_fetch and self.ending is not Ending.LEASE_LOST:
            self._chores.fetch.add(self)
