"""The two halves of a channel, as plain state: no I/O, no clock."""

from collections import deque
from typing import Any, Generic, NamedTuple

from duplexfleet import envelope
from duplexfleet.envelope import EnvelopeError, EventT
from duplexfleet.events import Event

# What an entry costs beyond its bytes, so that a flood of tiny events meets the bounds too.
_ENTRY_OVERHEAD_BYTES = 256


def _cost(entry: bytes) -> int:
    return len(entry) + _ENTRY_OVERHEAD_BYTES


class Outbox:
    """Numbers outgoing entries, holds them until Redis has them, and tracks what is unread."""

    def __init__(self, window_bytes: int) -> None:
        self.unsent: deque[tuple[int, bytes]] = deque()
        self._window_bytes = window_bytes
        self._last_seq = 0
        self._unread_costs: deque[int] = deque()
        self._unread_bytes = 0

    @property
    def has_room(self) -> bool:
        """One more event may be added, whatever its size."""
        return self._unread_bytes < self._window_bytes

    def add(self, event: Event) -> None:
        for entry in envelope.pack(event):
            self._last_seq += 1
            self.unsent.append((self._last_seq, entry))
            self._unread_costs.append(_cost(entry))
            self._unread_bytes += _cost(entry)

    def next_entries(self) -> list[tuple[int, bytes]]:
        """The oldest unsent entries, up to about one slice: a session's share of one write."""
        entries, size = [], 0
        for numbered in self.unsent:
            entries.append(numbered)
            size += _cost(numbered[1])
            if size >= envelope.SLICE_BYTES:
                break
        return entries

    def stored(self, seq: int) -> None:
        while self.unsent and self.unsent[0][0] <= seq:
            self.unsent.popleft()

    def peer_read(self, seq: int) -> None:
        while len(self._unread_costs) > max(self._last_seq - seq, 0):
            self._unread_bytes -= self._unread_costs.popleft()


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
        self._peer_seq = 0
        self._unpacker: envelope.Unpacker[EventT] = envelope.Unpacker(events)
        self._arrivals: deque[_Arrival[EventT]] = deque()
        self._free_bytes = buffer_bytes
        self._partial_bytes = 0

    def __len__(self) -> int:
        return len(self._arrivals)

    @property
    def is_behind(self) -> bool:
        return self.next_seq <= self._peer_seq

    @property
    def wants_fetch(self) -> bool:
        return self.is_behind and self._free_bytes > 0

    def peer_wrote(self, seq: int) -> None:
        self._peer_seq = max(self._peer_seq, seq)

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
