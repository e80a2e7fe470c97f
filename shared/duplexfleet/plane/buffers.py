"""The two halves of a channel, as plain state: no I/O, no clock."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

from duplexfleet import envelope
from duplexfleet.envelope import EnvelopeError, EventT
from duplexfleet.events import Event

# What an entry costs beyond its bytes, so that a flood of tiny events meets the bounds too.
_ENTRY_OVERHEAD_BYTES = 256

Numbered = tuple[int, bytes]


def _cost(entry: bytes) -> int:
    return len(entry) + _ENTRY_OVERHEAD_BYTES


class Outbox:
    """Numbers outgoing entries, and keeps each until it is released, in case Redis loses it."""

    def __init__(self, window_bytes: int) -> None:
        self.unsent: deque[Numbered] = deque()
        self.last_seq = 0
        self.stored_seq = 0
        self.added_bytes = 0
        self._window_bytes = window_bytes
        self._stored: deque[Numbered] = deque()
        self._released_bytes = 0

    @property
    def has_room(self) -> bool:
        """One more event may be added, whatever its size."""
        return self.added_bytes - self._released_bytes < self._window_bytes

    def add(self, event: Event) -> None:
        for entry in envelope.pack(event):
            self.last_seq += 1
            self.unsent.append((self.last_seq, entry))
            self.added_bytes += _cost(entry)

    def adopt(self, entries: Sequence[Numbered], last_seq: int) -> None:
        """Go on from another writer, of whose entries these are still needed."""
        self._stored.extend(entries)
        self.added_bytes += sum(_cost(entry) for _, entry in entries)
        self.last_seq = self.stored_seq = last_seq

    def next_entries(self, before_seq: float = math.inf) -> list[Numbered]:
        """The oldest unsent entries, up to about one slice: a session's share of one write."""
        entries, size = [], 0
        for numbered in self.unsent:
            if numbered[0] >= before_seq or size >= envelope.SLICE_BYTES:
                break
            entries.append(numbered)
            size += _cost(numbered[1])
        return entries

    def stored(self, seq: int) -> None:
        while self.unsent and self.unsent[0][0] <= seq:
            self._stored.append(self.unsent.popleft())
        self.stored_seq = max(self.stored_seq, seq)

    def release(self, seq: int) -> None:
        while self._stored and self._stored[0][0] <= seq:
            self._released_bytes += _cost(self._stored.popleft()[1])

    @property
    def released_seq(self) -> int:
        return self.stored_seq - len(self._stored)

    def rewind(self) -> None:
        """All that is kept counts as unsent again."""
        self.stored_seq = self.released_seq
        self.unsent.extendleft(reversed(self._stored))
        self._stored.clear()


class _Arrival(NamedTuple, Generic[EventT]):
    event: EventT | EnvelopeError
    last_seq: int
    cost_bytes: int


class Inbox(Generic[EventT]):
    """Makes entries that come late, twice or not at all into each event once, in order.

    Past `buffer_bytes` it takes nothing more. The rest waits in the stream, and is fetched like
    any other entry that was missed.
    """

    def __init__(self, events: Any, buffer_bytes: int) -> None:
        self.next_seq = 1
        self.read_seq = 0
        self.read_bytes = 0
        self.peer_seq = 0
        self._unpacker: envelope.Unpacker[EventT] = envelope.Unpacker(events)
        self._arrivals: deque[_Arrival[EventT]] = deque()
        self._free_bytes = buffer_bytes
        self._partial_bytes = 0

    def __len__(self) -> int:
        return len(self._arrivals)

    @property
    def is_behind(self) -> bool:
        return self.next_seq <= self.peer_seq

    @property
    def wants_fetch(self) -> bool:
        return self.is_behind and self._free_bytes > 0

    def start_after(self, seq: int) -> None:
        self.read_seq, self.next_seq = seq, seq + 1

    def forget_peer(self) -> None:
        """Redis does not have what the peer was said to have written. A sync will tell again."""
        self.peer_seq = self.next_seq - 1

    def peer_wrote(self, seq: int) -> None:
        self.peer_seq = max(self.peer_seq, seq)

    def offer(self, seq: int, entry: bytes) -> EventT | EnvelopeError | None:
        """Take entry `seq` if it is the next one and there is room. Return what it completes."""
        self.peer_wrote(seq)
        if seq != self.next_seq or not entry or self._free_bytes <= 0:
            return None
        self.next_seq += 1
        self._partial_bytes += _cost(entry)
        event: EventT | EnvelopeError | None
        try:
            event = self._unpacker.feed(entry)
        except EnvelopeError as error:
            event = error
        if event is not None:
            self._arrivals.append(_Arrival(event, seq, self._partial_bytes))
            self._free_bytes -= self._partial_bytes
            self._partial_bytes = 0
        return event

    def pop(self) -> EventT | EnvelopeError:
        event, self.read_seq, cost_bytes = self._arrivals.popleft()
        self._free_bytes += cost_bytes
        self.read_bytes += cost_bytes
        return event
