"""A session's control over the checkpoints of its side."""

from collections.abc import Mapping
from typing import Any

from duplexfleet.plane.channel.checkpoints import Changes
from duplexfleet.plane.channel.endpoint import Endpoint
from duplexfleet.plane.channel.envelope import SLICE_BYTES
from duplexfleet.plane.channel.status import ChannelEndedError
from duplexfleet.plane.channel.writer import Snapshot


class Checkpointer:
    """Decides whether checkpoints are taken, and lets a session ask and wait for one.

    The session supplies a `Snapshot` function. The link calls it while the session is at an await,
    about once a heartbeat and whenever a deferred event waits. That call is in a task which serves
    every session, so the function must not raise: if it fails, it calls `pause` or seals the
    channel, and returns None.

    A side on which neither `retain_input` nor `start` is called has no checkpoints, and no
    successor.
    """

    def __init__(self, endpoint: Endpoint[Any]) -> None:
        self._endpoint = endpoint
        self._writer = endpoint.writer
        self._snapshot: Snapshot | None = None

    def retain_input(self) -> None:
        """Before there is any state to checkpoint: make the peer keep all its entries, so that a
        successor could start from the first."""
        self._writer.may_have_successor = True

    def start(self, snapshot: Snapshot) -> None:
        self.retain_input()
        self._snapshot = snapshot
        self.unpause()

    def pause(self) -> None:
        """Take no checkpoint for now. Deferred events wait, and the peer's entries are kept."""
        self._use(None)

    def unpause(self) -> None:
        self._use(self._snapshot)

    def request(self) -> int:
        """Have a checkpoint taken soon, and return its generation."""
        self._endpoint.request_checkpoint()
        return self._writer.checkpoints.latest.generation + 1

    def take_last(self) -> int:
        """Take a checkpoint at once, `pause`, and return the generation of the latest one."""
        self._endpoint.request_checkpoint()
        self._writer.take_checkpoint()
        self.pause()
        return self._writer.checkpoints.latest.generation

    def defer_later_events(self) -> None:
        """Make whatever is posted from now on wait for the next checkpoint."""
        self._writer.defer_from(self._writer.outbox.last_seq + 1)
        self._endpoint.request_write()

    def prepare_for_event(self, size_bytes: int) -> None:
        """Call this before an event that may be large, at a point where the state is whole."""
        if size_bytes > SLICE_BYTES:
            self._writer.checkpoint_deferred_events()

    async def wait_stored(self, generation: int) -> None:
        """Raises `ChannelEndedError` if the side stops first."""
        status = self._endpoint.status
        while self._writer.checkpoints.stored.generation < generation:
            if status.ending is not None and status.has_lost_side:
                raise ChannelEndedError(status.ending)
            await self._endpoint.has_write_progress.wait()

    def changes_to(self, parts: Mapping[str, bytes]) -> Changes:
        """For a snapshot that has all of its parts at hand: how they differ from the latest."""
        return self._writer.checkpoints.changes_to(parts)

    def _use(self, snapshot: Snapshot | None) -> None:
        self._writer.snapshot = None if self._writer.is_sealed else snapshot
        self._endpoint.request_write()
