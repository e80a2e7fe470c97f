"""The order in which one side's entries and checkpoints reach Redis. No I/O here.

An event that a replay might not make again is held: it is stored only in one write with a
checkpoint that was taken after it. Any other is stored at once, ahead of a checkpoint that is on
its way. So beyond the stored checkpoint, a stream has only events that a replay can account for.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile

from duplexfleet.envelope import SLICE_BYTES
from duplexfleet.events import Event
from duplexfleet.plane.buffers import Numbered, Outbox
from duplexfleet.plane.checkpoints import Changes, Checkpoints, Commit

# The changes since it was last called, and the last input that the state holds.
Snapshot = Callable[[], tuple[Changes, int]]


@dataclass(slots=True)
class Write:
    first_seq: int
    entries: list[Numbered]
    commit: Commit | None = None  # The one that the puts belong to.
    puts: tuple[tuple[str, bytes], ...] = ()
    commits: bool = False

    def __bool__(self) -> bool:
        return bool(self.entries or self.puts or self.commits)

    @property
    def size_bytes(self) -> int:
        return sum(len(data) for _, data in (*self.entries, *self.puts))

    def arguments(self) -> list[bytes | str | int]:
        """As `append.lua` reads them."""
        words: list[bytes | str | int] = [self.first_seq, len(self.entries)]
        words += (entry for _, entry in self.entries)
        if (commit := self.commit) is None:
            return [*words, 0, 0, 0]
        words += commit.generation, 2 * len(self.puts)
        for put in self.puts:
            words += put
        ending: list[int | str] = [commit.read_seq, commit.wrote_seq, commit.field_count]
        ending += commit.drops
        return [*words, len(ending), *ending] if self.commits else [*words, 0]


class Writer:
    def __init__(self, window_bytes: int) -> None:
        self.outbox = Outbox(window_bytes)
        self.checkpoints = Checkpoints()
        self.is_checkpointed = False
        self.snapshot: Snapshot | None = None  # While there is none, no checkpoint is taken.
        self.is_due = False
        self._holds_from: int | None = None  # Until the next checkpoint is taken.
        self._saved_bytes = 0
        self.peer_read_seq = 0
        self._is_still = False

    @property
    def is_idle(self) -> bool:
        has_due = self.is_due and self.snapshot is not None
        return not (self.outbox.unsent or self.checkpoints.pending or has_due)

    @property
    def unsaved_bytes(self) -> int:
        return self.outbox.added_bytes - self._saved_bytes

    def add(self, event: Event, is_held: bool) -> None:
        self.outbox.add(event)
        if is_held:  # Its other slices mean nothing without the last.
            self.hold_from(self.outbox.last_seq)

    def hold_from(self, seq: int) -> None:
        self._holds_from = self._holds_from or seq
        self.is_due = True

    def take_checkpoint(self) -> None:
        """Call it only where the owner's state is whole: between its steps, never from within."""
        if self.snapshot is None or not self.is_due or self._is_still:
            return
        changes, read_seq = self.snapshot()
        if self.snapshot is not None:  # Its owner may have failed, and stopped.
            self.checkpoints.add(changes, read_seq, self.outbox.last_seq, self._holds_from)
            self.is_due, self._holds_from, self._saved_bytes = False, None, self.outbox.added_bytes

    def stop_checkpoints(self) -> None:
        """For a side that is closing: nobody will go on from it, so nothing is held any more."""
        self.snapshot, self._holds_from = None, None

    def next_write(self) -> Write:
        """About one slice of entries and one of the checkpoint: a session's share of a write."""
        pending, outbox = self.checkpoints.pending, self.outbox
        if not pending:  # Taken as late as this, one checkpoint covers all that has happened.
            self.take_checkpoint()
        holds = (commit.holds_from for commit in pending if commit.holds_from)
        limit = next(holds, self._holds_from) or math.inf
        write = Write(outbox.stored_seq + 1, outbox.next_entries(limit))
        if not pending:
            return write
        write.commit = commit = pending[0]
        size_bytes, puts = 0, []
        for put in commit.puts:
            if size_bytes >= SLICE_BYTES:
                break
            puts.append(put)
            size_bytes += len(put[1])
        write.puts = tuple(puts)
        next_seq = write.first_seq + len(write.entries)
        is_reached = next_seq > commit.wrote_seq or next_seq >= (commit.holds_from or math.inf)
        write.commits = is_reached and len(puts) == len(commit.puts)
        if write.commits and next_seq <= commit.wrote_seq:
            write.entries = list(takewhile(lambda n: n[0] <= commit.wrote_seq, outbox.unsent))
        return write

    def stored(self, write: Write) -> None:
        self.outbox.stored(write.first_seq + len(write.entries) - 1)
        if write.commit is not None:
            for _ in write.puts:
                write.commit.puts.popleft()
        if write.commits:
            self.checkpoints.committed()
        self.peer_read(self.peer_read_seq)

    def peer_read(self, seq: int) -> None:
        self.peer_read_seq = seq = max(self.peer_read_seq, seq)
        if self.is_checkpointed:  # The next holder needs all that follows it.
            seq = min(seq, self.checkpoints.stored.wrote_seq)
        if not self._is_still:
            self.outbox.release(seq)

    @contextlib.contextmanager
    def kept_still(self) -> Iterator[None]:
        """While Redis is asked where a `rewind` would start from, that must not change."""
        self._is_still = True
        try:
            yield
        finally:
            self._is_still = False

    def rewind(self) -> None:
        """Redis has lost this side: write all that is still needed again."""
        self.outbox.rewind()
        self.checkpoints.rewind()
