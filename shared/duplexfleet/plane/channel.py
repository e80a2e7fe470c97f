"""One end of a session: events go out and come in once each, in order, under flow control."""

import asyncio
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from duplexfleet.envelope import SLICE_BYTES, EnvelopeError
from duplexfleet.errors import Code
from duplexfleet.events import Error, Event
from duplexfleet.limits import KIB
from duplexfleet.plane.buffers import Inbox
from duplexfleet.plane.chores import Chores
from duplexfleet.plane.leases import ChannelEndedError, Ending, Lease, Side
from duplexfleet.plane.writer import Snapshot, Write, Writer

Sent = TypeVar("Sent", bound=Event)
Received = TypeVar("Received", bound=Event)

# After this much traffic the peer is told how far we are, so that its window moves on.
_REPORT_EVERY_BYTES = 256 * KIB

_DISMISSALS: dict[str, str] = {
    Code.KICKED: "an operator has ended the session",
    Code.PREEMPTED: "the job's slot was needed for a live caller",
}


class Channel(Generic[Sent, Received]):
    """No wait here outlasts an outage's time-out: the link ends a channel that it cannot renew."""

    def __init__(self, lease: Lease, side: Side, chores: "Chores[Channel[Sent, Received]]") -> None:
        self.lease = lease
        self.writer = Writer(side.window_bytes)
        self.outbox = self.writer.outbox
        self.inbox: Inbox[Received] = Inbox(side.events, side.buffer_bytes)
        self.on_arrival: Callable[[Received], None] | None = None  # Sees events ahead of the queue.
        self.ending: Ending | None = None
        self.ended = asyncio.Event()
        self.peer_missing = asyncio.Event()  # Its lease has lapsed; it may yet come back.
        self.leaves_for_good = True  # Else this side is left for another process to take.
        self.outcome: Error | None = None  # Noted in Redis when this side leaves, for operators.

        # The link's notes.
        self.is_ours = not lease.is_inherited  # Until then, it only keeps its lease alive.
        self.is_in_doubt = False
        self.renewed_at = time.monotonic()
        self.trusts_peer_until = 0.0
        self.peer_fence = 0
        self.empty_fetches = 0

        self._chores = chores
        self._reported_bytes = 0
        self._owes_a_report = False
        self._is_sealed = self._has_closed = False
        self._dismissal = ""
        self._is_dismissed = asyncio.Event()
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()

    @property
    def is_lost(self) -> bool:
        return self.ending in (Ending.REPLACED, Ending.LEASE_LOST)

    # For the session.

    def post(self, event: Sent, is_held: bool = False) -> None:
        """Queue `event` without waiting for room. An ended channel discards it.

        One that is held reaches the peer only with a checkpoint that was taken after it.
        """
        if self._is_sealed:
            return
        writer = self.writer
        writer.add(event, is_held)
        writer.is_due |= writer.unsaved_bytes >= _REPORT_EVERY_BYTES
        if is_held and writer.unsaved_bytes > SLICE_BYTES:  # Else one write might grow and grow.
            asyncio.get_running_loop().call_soon(writer.take_checkpoint)
        self._chores.write.add(self)

    def hold(self) -> None:
        """Whatever is posted from now on waits for a checkpoint."""
        self.writer.hold_from(self.outbox.last_seq + 1)
        self._chores.write.add(self)

    def keep_checkpoints(self, snapshot: Snapshot | None) -> None:
        """With `None`, none is taken for now, and what is held stays so."""
        self.writer.is_checkpointed = True
        self.writer.snapshot = None if self._has_closed else snapshot
        self._chores.write.add(self)

    def save(self) -> int:
        """Have a checkpoint taken soon, and return its generation."""
        self.writer.is_due = True
        self._chores.write.add(self)
        return self.writer.checkpoints.latest.generation + 1

    async def saved(self, generation: int) -> None:
        while self.writer.checkpoints.stored.generation < generation:
            if self.ending is not None and self.is_lost:
                raise ChannelEndedError(self.ending)
            await self._more_is_stored()

    def seal(self) -> None:
        """This side is closing: discard whatever is posted from now on."""
        self._is_sealed = self._has_closed = True
        self.writer.stop_checkpoints()
        self._chores.write.add(self)

    async def room(self) -> None:
        """Wait until the peer has consumed enough for one more event to be posted."""
        while not self.outbox.has_room and self.ending is None:
            await self._more_is_stored()

    async def flush(self) -> None:
        """Wait until Redis holds everything that was posted."""
        while not self.writer.is_idle and not self.is_lost:
            await self._more_is_stored()

    async def delivered(self) -> None:
        """Wait until the peer is done with everything that was posted, or has left."""
        while self.writer.peer_read_seq < self.outbox.last_seq and self.ending is None:
            await self._more_is_stored()

    async def receive(self) -> Received:
        """Return the next event. All that a peer wrote is delivered before its departure is.

        Raises `EnvelopeError` for an event that cannot be read; the next one may be fine.
        """
        while not self.inbox or self.ending is Ending.REPLACED:
            if self.ending is not None and (self.is_lost or not self.inbox.is_behind):
                raise ChannelEndedError(self.ending)
            self._readable.clear()
            await self._readable.wait()
        event = self.inbox.pop()
        if self.inbox.read_bytes - self._reported_bytes >= _REPORT_EVERY_BYTES:
            self._reported_bytes = self.inbox.read_bytes
            self.report()
        self._fetch_if_behind()
        if isinstance(event, EnvelopeError):
            raise event
        return event

    async def dismissal(self) -> Error:
        """Returns if a third party ends the session."""
        await self._is_dismissed.wait()
        return Error(self._dismissal, _DISMISSALS.get(self._dismissal, "the session was ended"))

    def report(self) -> None:
        """Tell the peer how far we have read, without waiting for the next beat."""
        if self.writer.snapshot is None:
            self._chores.sync.add(self)
        else:
            self._owes_a_report = True
            self.save()

    # For the link.

    @property
    def done_seq(self) -> int:
        """The last of the peer's entries that no holder of this side will need again."""
        writer = self.writer
        return writer.checkpoints.stored.read_seq if writer.is_checkpointed else self.inbox.read_seq

    def beat(self) -> None:
        latest = self.writer.checkpoints.latest
        if (latest.read_seq, latest.wrote_seq) != (self.inbox.read_seq, self.outbox.last_seq):
            self.report()
        self._chores.sync.add(self)

    def doubt(self) -> None:
        """Redis no longer agrees with us. Nothing is written until the lease is asserted again."""
        self.is_in_doubt = True
        self._chores.write.add(self)

    def dismiss(self, code: str) -> None:
        self._dismissal = code
        self._is_dismissed.set()

    def own(self) -> None:
        """An inherited side has been loaded, and is ours from now on."""
        self.is_ours = True
        self._chores.sync.add(self)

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
        self.writer.peer_read(seq)
        self._writable.set()

    def stored(self, write: Write) -> None:
        self.writer.stored(write)
        self._writable.set()
        if write.commits and self._owes_a_report and not self.writer.is_due:
            self._owes_a_report = False
            self._chores.sync.add(self)
        if not self.writer.is_idle:
            self._chores.write.add(self)

    def end(self, ending: Ending) -> None:
        if not self.is_lost:
            self.ending = ending
        self._is_sealed = True
        for event in (self._readable, self._writable, self.ended):
            event.set()

    async def _more_is_stored(self) -> None:
        self._writable.clear()
        await self._writable.wait()

    def _fetch_if_behind(self) -> None:
        if self.inbox.wants_fetch and not self.is_lost:
            self._chores.fetch.add(self)
