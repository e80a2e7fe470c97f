"""A side's outgoing and incoming entries, as plain state: no I/O, no clock."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any, Generic

from msgspec import Struct

from duplexfleet.events import Event
from duplexfleet.limits import MIB
from duplexfleet.plane.channel import envelope
from duplexfleet.plane.channel.envelope import EnvelopeError, EventT

# Each entry counts as this much larger than it is, so that a flood of tiny events is bounded too.
_ENTRY_OVERHEAD_BYTES = 256
# Redis trims a stream only behind a stored checkpoint, and a checkpoint is stored only once the
# stream has reached it. So a producer that ran far ahead of the writes would make Redis keep all of
# that stretch, however fast the peer read. This is more than a minute of audio.
_MAX_UNSENT_BYTES = 4 * MIB
# The peer cannot be done with an event until all its slices are stored. So the slices that are
# stored already count as backlog only beyond this, or one picture could stall a call that keeps up.
_PARTIAL_EVENT_BYTES = 4 * MIB

NumberedEntry = tuple[int, bytes]  # An entry's sequence number, and its bytes.


def _cost_bytes(entry: bytes) -> int:
    return len(entry) + _ENTRY_OVERHEAD_BYTES


class Outbox:
    """Numbers a side's outgoing entries from 1, and keeps each for as long as anyone may need it.

    An entry is unsent until Redis confirms it. It is then stored, and still kept here in case Redis
    loses it. It is released once the peer is done with it and, on a side that takes checkpoints,
    the stored one includes it. `has_room` is false while `window_bytes` or more are unreleased, or
    too many are unsent. `add` never refuses, so a caller that must not overrun checks first.
    """

    def __init__(self, window_bytes: int) -> None:
        self.unsent: deque[NumberedEntry] = deque()
        self.last_seq = 0
        self.stored_seq = 0
        self.added_bytes = 0
        self._backlog: deque[NumberedEntry] = deque()
        self._backlog_bytes = 0
        self._partial_event_bytes = 0
        self._unsent_bytes = 0
        self._window_bytes = window_bytes
        self._stored: deque[NumberedEntry] = deque()
        self._released_bytes = 0

    @property
    def has_room(self) -> bool:
        """Whether one more event may be added, whatever its size."""
        unreleased_bytes = self.added_bytes - self._released_bytes
        return unreleased_bytes < self._window_bytes and self._unsent_bytes < _MAX_UNSENT_BYTES

    @property
    def backlog_bytes(self) -> int:
        """What is stored, and the peer could have been done with but is not."""
        # After a rewind, the peer can be done with the stored slices of an event that is not whole.
        return max(self._backlog_bytes - min(self._partial_event_bytes, _PARTIAL_EVENT_BYTES), 0)

    @property
    def released_seq(self) -> int:
        return self.stored_seq - len(self._stored)

    def add(self, event: Event) -> None:
        for entry in envelope.pack(event):
            self.last_seq += 1
            self.unsent.append((self.last_seq, entry))
            self.added_bytes += (cost_bytes := _cost_bytes(entry))
            self._unsent_bytes += cost_bytes

    def adopt(self, entries: Sequence[NumberedEntry], last_seq: int) -> None:
        """Go on after a former owner's `last_seq`, and keep those of its entries that are
        needed."""
        self._stored.extend(entries)
        self._backlog.extend(entries)
        self._backlog_bytes = sum(_cost_bytes(entry) for _, entry in entries)
        self.added_bytes += self._backlog_bytes
        self.last_seq = self.stored_seq = last_seq

    def next_entries(self, before_seq: float = math.inf) -> list[NumberedEntry]:
        """The oldest unsent entries, up to about one slice in all."""
        entries, size_bytes = [], 0
        for numbered in self.unsent:
            if numbered[0] >= before_seq or size_bytes >= envelope.SLICE_BYTES:
                break
            entries.append(numbered)
            size_bytes += _cost_bytes(numbered[1])
        return entries

    def on_stored(self, seq: int) -> None:
        while self.unsent and self.unsent[0][0] <= seq:
            self._stored.append(numbered := self.unsent.popleft())
            self._backlog.append(numbered)
            self._backlog_bytes += (cost_bytes := _cost_bytes(numbered[1]))
            self._unsent_bytes -= cost_bytes
            self._partial_event_bytes += cost_bytes
            if envelope.ends_an_event(numbered[1]):
                self._partial_event_bytes = 0
        self.stored_seq = max(self.stored_seq, seq)

    def on_peer_done(self, seq: int) -> None:
        while self._backlog and self._backlog[0][0] <= seq:
            self._backlog_bytes -= _cost_bytes(self._backlog.popleft()[1])

    def release(self, seq: int) -> None:
        while self._stored and self._stored[0][0] <= seq:
            self._released_bytes += _cost_bytes(self._stored.popleft()[1])

    def rewind(self) -> None:
        """Count every entry that has not been released as unsent again."""
        self.stored_seq = self.released_seq
        self.unsent.extendleft(reversed(self._stored))
        self._stored.clear()
        self._backlog.clear()
        self._backlog_bytes = self._partial_event_bytes = 0
        self._unsent_bytes = self.added_bytes - self._released_bytes


class _BufferedEvent(Struct, Generic[EventT], gc=False):
    event: EventT | EnvelopeError
    last_seq: int
    written_us: int
    cost_bytes: int


class Inbox(Generic[EventT]):
    """Turns the peer's entries, which may come late, twice or not at all, into events in order.

    It takes only the entry that it expects next, and none while `buffer_bytes` or more are unread.
    Any other entry stays in the stream, and `wants_fetch` tells the link to read it from there. An
    event that cannot be decoded keeps its place in the order, as an `EnvelopeError`.
    """

    def __init__(self, events: Any, buffer_bytes: int) -> None:
        self.next_seq = 1  # The entry that it expects next.
        self.popped_seq = 0  # The last entry of the last event that was popped.
        self.popped_written_us = 0  # When the peer posted that event, on the peer's clock.
        self.popped_bytes = 0
        self.peer_wrote_seq = 0  # The last entry that the peer is known to have written.
        self.unread: deque[_BufferedEvent[EventT]] = deque()
        self._unpacker: envelope.Unpacker[EventT] = envelope.Unpacker(events)
        self._free_bytes = buffer_bytes
        # An event's slices are charged only once it is whole. Otherwise an event larger than the
        # buffer could never be completed.
        self._partial_bytes = 0

    @property
    def is_behind(self) -> bool:
        return self.next_seq <= self.peer_wrote_seq

    @property
    def newest_written_us(self) -> int:
        """When the peer posted the newest of the unread events. There must be one."""
        return self.unread[-1].written_us

    @property
    def wants_fetch(self) -> bool:
        return self.next_seq <= self.peer_wrote_seq and self._free_bytes > 0

    def start_after(self, seq: int) -> None:
        self.popped_seq, self.next_seq = seq, seq + 1

    def pause_fetching(self) -> None:
        """Stop fetching until a sync or a notification says again that the peer has written
        more."""
        self.peer_wrote_seq = self.next_seq - 1

    def on_peer_wrote(self, seq: int) -> None:
        self.peer_wrote_seq = max(self.peer_wrote_seq, seq)

    def add(self, seq: int, entry: bytes) -> EventT | EnvelopeError | None:
        """Take entry `seq` if it is the next and there is room. Return the event that it completes.

        `entry` is empty if it was too large to be published, and has to be fetched.
        """
        if seq > self.peer_wrote_seq:
            self.peer_wrote_seq = seq
        if seq != self.next_seq or not entry or self._free_bytes <= 0:
            return None
        self.next_seq += 1
        self._partial_bytes += _cost_bytes(entry)
        event: EventT | EnvelopeError | None
        try:
            event, written_us = self._unpacker.feed(entry), envelope.written_us(entry)
        except EnvelopeError as error:
            event, written_us = error, 0
        if event is not None:
            self.unread.append(_BufferedEvent(event, seq, written_us, self._partial_bytes))
            self._free_bytes -= self._partial_bytes
            self._partial_bytes = 0
        return event

    def pop(self) -> EventT | EnvelopeError:
        buffered = self.unread.popleft()
        self.popped_seq, self.popped_written_us = buffered.last_seq, buffered.written_us
        self._free_bytes += buffered.cost_bytes
        self.popped_bytes += buffered.cost_bytes
        return buffered.event
