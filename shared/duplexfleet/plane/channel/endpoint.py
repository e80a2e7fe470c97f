"""The state of one side of one session, which the link and the session's channel share."""

from collections.abc import Callable
from typing import Any, Generic

from duplexfleet.limits import KIB, MIB
from duplexfleet.plane.channel.buffers import Inbox
from duplexfleet.plane.channel.envelope import EnvelopeError, EventT
from duplexfleet.plane.channel.lease import Lease, LeaseState, LeaseTracker, SideConfig
from duplexfleet.plane.channel.queues import LinkQueues
from duplexfleet.plane.channel.status import SideStatus
from duplexfleet.plane.channel.writer import Write, Writer
from duplexfleet.process.tasks import Wakeup

_MAX_EXEMPT_BACKLOG_BYTES = 4 * MIB  # More than live audio gathers in the longest pause.
# A writer can release entries only behind its own checkpoint and the peer's `done_seq`. Both move
# with each heartbeat, and also after this much traffic, or a fast session would fill its window.
CHECKPOINT_EVERY_BYTES = _MAX_UNREPORTED_BYTES = 256 * KIB


class Endpoint(Generic[EventT]):
    """Owns one side's inbox, writer, lease state and status. It does no I/O itself.

    The link calls the `on_` methods with what Redis has said. The session's `Channel` and
    `Checkpointer` change the inbox and the writer, and call the `request_` methods, which put the
    endpoint in one of the link's queues. Nothing outside the plane sees an endpoint.
    """

    def __init__(self, lease: Lease, side: SideConfig, queues: "LinkQueues[Endpoint[Any]]") -> None:
        self.lease = lease
        self.lease_tracker = LeaseTracker(
            LeaseState.TAKING_OVER if lease.is_takeover else LeaseState.VALID
        )
        self.status = SideStatus(self._wake_all)
        self.writer = Writer(side.window_bytes)
        self.inbox: Inbox[EventT] = Inbox(side.events, side.buffer_bytes)
        self.arrival_hook: Callable[[EventT], None] | None = None
        self.empty_fetches = 0  # In a row.
        self.lacks_memory_since: float | None = None  # While Redis has no room for its backlog.
        self.has_news_to_read = Wakeup()
        # Redis has stored more, the peer is done with more, or the side has ended.
        self.has_write_progress = Wakeup()
        self._is_gateway = side.name == "gateway"
        self._queues = queues
        self._syncs_after_commit = False
        self._reported_bytes = self._popped_bytes_at_heartbeat = 0

    @property
    def is_taking_over(self) -> bool:
        return self.lease_tracker.state is LeaseState.TAKING_OVER

    @property
    def done_seq(self) -> int:
        """The last of the peer's entries that neither we nor a successor will need again."""
        writer = self.writer
        return (
            writer.checkpoints.stored.read_seq
            if writer.may_have_successor
            else self.inbox.popped_seq
        )

    def next_write(self) -> Write:
        """The writer's next write, which may be let past a Redis that is short of memory.

        A side is done with an entry only once a checkpoint says so, and a checkpoint is stored only
        after the entries before it. If both sides' backlogs were stopped, as after a pause,
        each would wait for the other for ever. So while a gateway's checkpoint holds the worker
        up, its backlog is not counted.
        """
        write = self.writer.next_write()
        has_checkpoints = self._is_gateway and self.writer.may_have_successor
        holds_worker_up = has_checkpoints and self.done_seq < self.inbox.popped_seq
        if holds_worker_up and write.backlog_bytes < _MAX_EXEMPT_BACKLOG_BYTES:
            write.backlog_bytes = 0
        return write

    def request_write(self) -> None:
        self._queues.write.add(self)

    def request_sync(self) -> None:
        self._queues.sync.add(self)

    def request_fetch_if_behind(self) -> None:
        if self.inbox.wants_fetch and not self.status.has_lost_side:
            self._queues.fetch.add(self)

    def request_checkpoint(self) -> None:
        self.writer.is_checkpoint_due = True
        self.request_write()

    def request_done_report(self) -> None:
        """Have the peer told our `done_seq`, so that it can release those entries.

        While checkpoints are being taken, only a new one can raise `done_seq`. So this then asks
        for a checkpoint, and the report follows its commit.
        """
        if self.writer.snapshot is None:
            self.request_sync()
        else:
            self._syncs_after_commit = True
            self.request_checkpoint()

    def on_popped(self) -> None:
        inbox = self.inbox
        if inbox.popped_bytes - self._reported_bytes >= _MAX_UNREPORTED_BYTES:
            self._reported_bytes = inbox.popped_bytes
            self.request_done_report()
        self.request_fetch_if_behind()

    def on_heartbeat(self) -> None:
        """Renew the lease, and take a checkpoint if either stream has moved.

        The peer learns what that checkpoint frees at the next heartbeat, which saves a second sync.
        """
        latest, outbox = self.writer.checkpoints.latest, self.writer.outbox
        has_moved = (latest.read_seq, latest.wrote_seq) != (self.inbox.popped_seq, outbox.last_seq)
        if has_moved and self.writer.snapshot is not None:
            self.request_checkpoint()
        # This report covers at least what was read before the last heartbeat.
        self._reported_bytes = max(self._reported_bytes, self._popped_bytes_at_heartbeat)
        self._popped_bytes_at_heartbeat = self.inbox.popped_bytes
        self.request_sync()

    def on_entry(self, seq: int, entry: bytes) -> None:
        event = self.inbox.add(seq, entry)
        if self.arrival_hook and event is not None and not isinstance(event, EnvelopeError):
            self.arrival_hook(event)
        self.has_news_to_read.wake()
        self.request_fetch_if_behind()

    def on_peer_wrote(self, seq: int) -> None:
        self.inbox.on_peer_wrote(seq)
        self.request_fetch_if_behind()

    def on_peer_done(self, seq: int) -> None:
        self.writer.on_peer_done(seq)
        self.has_write_progress.wake()

    def on_stored(self, write: Write) -> None:
        self.writer.on_stored(write)
        self.lacks_memory_since = None
        self.has_write_progress.wake()
        if write.is_commit and self._syncs_after_commit and not self.writer.is_checkpoint_due:
            self._syncs_after_commit = False
            self.request_sync()
        if not self.writer.is_idle:
            self.request_write()

    def _wake_all(self) -> None:
        self.has_news_to_read.wake()
        self.has_write_progress.wake()
