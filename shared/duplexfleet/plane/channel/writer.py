"""The order in which one side's entries and checkpoints reach Redis. No I/O here.

A successor goes on from the stored checkpoint and replays the input after it. Whatever the peer got
beyond that checkpoint must therefore be something that the replay makes again and can leave out.
Any other event is deferred: it is stored only in the same command as a checkpoint that was taken
after it. An event that is not deferred waits for no checkpoint, only behind an earlier deferred
event.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile

from duplexfleet.events import Event
from duplexfleet.plane.channel.buffers import NumberedEntry, Outbox
from duplexfleet.plane.channel.checkpoints import Changes, CheckpointCommit, Checkpoints
from duplexfleet.plane.channel.envelope import SLICE_BYTES

# Returns how the state has changed since the last call, and the last of the peer's entries that the
# state includes. It returns None if it has failed.
Snapshot = Callable[[], tuple[Changes, int] | None]


@dataclass(slots=True)
class Write:
    """One session's share of one call of `append.lua`."""

    first_seq: int
    entries: list[NumberedEntry]
    checkpoint: CheckpointCommit | None = None  # The checkpoint that `puts` belong to.
    puts: tuple[tuple[str, bytes], ...] = ()  # Some of its fields, with their values.
    is_commit: bool = False  # Whether this write makes that checkpoint the stored one.
    backlog_bytes: int = 0  # What the side has in Redis already, and the peer is not done with.

    def __bool__(self) -> bool:
        return bool(self.entries or self.puts or self.is_commit)

    @property
    def size_bytes(self) -> int:
        size_bytes = 0
        for _, data in (*self.entries, *self.puts):
            size_bytes += len(data)
        return size_bytes


class Writer:
    """Owns a side's outbox and checkpoints, and says what to write next.

    `next_write` changes nothing that depends on Redis, and `on_stored` moves on once Redis has
    confirmed. So a write that fails is simply made again.
    """

    def __init__(self, window_bytes: int) -> None:
        self.outbox = Outbox(window_bytes)
        self.checkpoints = Checkpoints()
        self.may_have_successor = False  # Whether a successor could go on from this side.
        self.snapshot: Snapshot | None = None  # While there is none, no checkpoint is taken.
        self.is_checkpoint_due = False
        self.is_sealed = False
        self.peer_done_seq = 0
        self._deferred_from_seq: int | None = None  # The first since the latest checkpoint.
        self._bytes_at_checkpoint = 0
        self._is_pinned = False

    @property
    def is_idle(self) -> bool:
        has_checkpoint_to_take = self.is_checkpoint_due and self.snapshot is not None
        return not (self.outbox.unsent or self.checkpoints.pending or has_checkpoint_to_take)

    @property
    def bytes_since_checkpoint(self) -> int:
        return self.outbox.added_bytes - self._bytes_at_checkpoint

    def add(self, event: Event, is_deferred: bool) -> None:
        self.outbox.add(event)
        if is_deferred:
            # Only a large event's last slice has to wait: a reader cannot decode it without that.
            self.defer_from(self.outbox.last_seq)

    def defer_from(self, seq: int) -> None:
        self._deferred_from_seq = self._deferred_from_seq or seq
        self.is_checkpoint_due = True

    def take_checkpoint(self) -> None:
        """Take one if it is due. Call this only where the session's state is whole, as at an
        await."""
        if self.snapshot is None or not self.is_checkpoint_due or self._is_pinned:
            return
        if (collected := self.snapshot()) is not None:
            changes, read_seq = collected
            self.checkpoints.add(changes, read_seq, self.outbox.last_seq, self._deferred_from_seq)
            self.is_checkpoint_due, self._deferred_from_seq = False, None
            self._bytes_at_checkpoint = self.outbox.added_bytes

    def checkpoint_deferred_events(self) -> None:
        """Take the checkpoint that deferred events wait for, before a large event is added.

        A deferred event reaches Redis in one command with every entry up to its checkpoint. If the
        large event came before that checkpoint, all its slices would be in that command.
        """
        if self._deferred_from_seq is not None:
            self.take_checkpoint()

    def seal(self) -> None:
        """No more checkpoints will be taken, so no event may wait for one. A successor that finds
        `Closed` in the stream only finishes leaving."""
        self.is_sealed, self.snapshot, self._deferred_from_seq = True, None, None

    def next_write(self) -> Write:
        """About one slice of entries and one of a checkpoint, so that sessions share a command."""
        pending, outbox = self.checkpoints.pending, self.outbox
        if not pending:  # A checkpoint is taken as late as this so that one covers many events.
            self.take_checkpoint()
        first_deferred_seq = self._deferred_from_seq
        for commit in reversed(pending):
            first_deferred_seq = commit.deferred_from_seq or first_deferred_seq
        write = Write(outbox.stored_seq + 1, outbox.next_entries(first_deferred_seq or math.inf))
        write.backlog_bytes = outbox.backlog_bytes
        if pending:
            self._add_checkpoint(write, pending[0])
        return write

    def _add_checkpoint(self, write: Write, commit: CheckpointCommit) -> None:
        """Add the checkpoint's next fields, and commit it if nothing else has to come first."""
        size_bytes, puts = 0, []
        for put in commit.puts:
            if size_bytes >= SLICE_BYTES:
                break
            puts.append(put)
            size_bytes += len(put[1])
        write.checkpoint, write.puts = commit, tuple(puts)
        next_seq = write.first_seq + len(write.entries)
        # The commit goes once the stream has reached the checkpoint, or cannot go on without it.
        is_stream_behind = next_seq <= commit.wrote_seq
        is_at_deferred_entry = next_seq >= (commit.deferred_from_seq or math.inf)
        has_all_fields = len(puts) == len(commit.puts)
        write.is_commit = has_all_fields and (is_at_deferred_entry or not is_stream_behind)
        if write.is_commit and is_stream_behind:
            # A stored checkpoint must never be ahead of the stream, so its entries go with it.
            unsent = self.outbox.unsent
            write.entries = list(takewhile(lambda entry: entry[0] <= commit.wrote_seq, unsent))

    def on_stored(self, write: Write) -> None:
        self.outbox.on_stored(write.first_seq + len(write.entries) - 1)
        if write.checkpoint is not None:
            for _ in write.puts:
                write.checkpoint.puts.popleft()
        if write.is_commit:
            self.checkpoints.on_committed()
        # The peer's report can overtake the reply to the write that it is about.
        if write.is_commit or self.peer_done_seq >= write.first_seq:
            self._release_entries()

    def on_peer_done(self, seq: int) -> None:
        self.peer_done_seq = max(self.peer_done_seq, seq)
        self._release_entries()

    def _release_entries(self) -> None:
        """Entries after the stored checkpoint are kept even once the peer is done with them. If
        Redis loses them, we write them again, and a successor learns from them what was already
        sent."""
        seq = self.peer_done_seq
        self.outbox.on_peer_done(seq)
        if self.may_have_successor:
            seq = min(seq, self.checkpoints.stored.wrote_seq)
        if not self._is_pinned:
            self.outbox.release(seq)

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """Release no entry and take no checkpoint during the block.

        A process that reacquires its lease tells Redis where a `rewind` would start. If that point
        moved before the reply came, the rewritten entries would leave a gap, and be refused.
        """
        self._is_pinned = True
        try:
            yield
        finally:
            self._is_pinned = False

    def rewind(self) -> None:
        """Redis has lost this side's data, so write again all that is still needed."""
        self.outbox.rewind()
        self.checkpoints.rewind()
