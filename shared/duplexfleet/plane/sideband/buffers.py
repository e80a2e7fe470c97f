"""A sideband's text frames as numbered stream entries. No I/O here.

An entry is a stored format: one byte that says whether its frame ends with it, and then a slice of
the frame's UTF-8.
"""

import itertools
from collections import deque
from typing import NamedTuple

from duplexfleet.limits import KIB

# Redis runs one command at a time, so these bounds keep each command to a few milliseconds.
SLICE_BYTES = 16 * KIB
ENTRIES_PER_BATCH = 32

_CONTINUES, _ENDS = b"+", b"."
_ENTRY_OVERHEAD_BYTES = 64  # So that a bound on bytes also bounds a flood of empty frames.


class Batch(NamedTuple):
    backlog_bytes: int  # Of all the entries that the peer is not known to have read.
    base_seq: int  # The last entry that it has read.
    first_seq: int
    entries: list[bytes]


class FrameOutbox:
    """Keeps each entry until the peer has read it, so that what Redis loses is written again."""

    def __init__(self) -> None:
        self.backlog_bytes = 0
        self.stored_seq = 0
        self._base_seq = 0
        self._entries: deque[bytes] = deque()

    @property
    def is_stored(self) -> bool:
        return self.stored_seq == self._base_seq + len(self._entries)

    def add(self, frame: str) -> None:
        data = frame.encode()
        for start in range(0, len(data) or 1, SLICE_BYTES):
            end = start + SLICE_BYTES
            self._entries.append(
                entry := (_CONTINUES if end < len(data) else _ENDS) + data[start:end]
            )
            self.backlog_bytes += len(entry) + _ENTRY_OVERHEAD_BYTES

    def next_batch(self) -> Batch:
        start = self.stored_seq - self._base_seq
        entries = list(itertools.islice(self._entries, start, start + ENTRIES_PER_BATCH))
        return Batch(self.backlog_bytes, self._base_seq, self.stored_seq + 1, entries)

    def on_report(self, stored_seq: int, peer_read_seq: int) -> None:
        """Either number may be lower than before, if Redis has lost writes."""
        while self._entries and self._base_seq < peer_read_seq:
            self._base_seq += 1
            self.backlog_bytes -= len(self._entries.popleft()) + _ENTRY_OVERHEAD_BYTES
        self.stored_seq = max(stored_seq, self._base_seq)


class FrameInbox:
    """Joins the peer's entries into `frames`. It takes each entry once, and only in order."""

    def __init__(self) -> None:
        self.frames: deque[str] = deque()
        self.read_seq = 0
        self._unfinished = bytearray()

    def add(self, seq: int, entry: bytes) -> None:
        if seq != self.read_seq + 1:
            return
        self.read_seq = seq
        self._unfinished += entry[1:]
        if entry.startswith(_ENDS):
            self.frames.append(self._unfinished.decode(errors="replace"))
            self._unfinished = bytearray()
