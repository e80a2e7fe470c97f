"""One side of a session, as the session's own code uses it."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

from duplexfleet.events import Event
from duplexfleet.plane.channel.checkpointer import Checkpointer
from duplexfleet.plane.channel.endpoint import CHECKPOINT_EVERY_BYTES, Endpoint
from duplexfleet.plane.channel.envelope import SLICE_BYTES, EnvelopeError
from duplexfleet.plane.channel.status import ChannelEndedError, Ending

Sent = TypeVar("Sent", bound=Event)
Received = TypeVar("Received", bound=Event)


class Channel(Generic[Sent, Received]):
    """Sends events to the peer and receives the peer's: each once, in order, under flow control.

    A channel hides the loss of pub/sub messages, of connections and of Redis's data. When it cannot
    go on, `status` says why: `receive` then raises `ChannelEndedError`, `post` discards its event,
    and the other waits return. The link ends a channel whose lease it cannot renew, so no wait here
    outlasts `--outage-timeout` in an outage.
    """

    def __init__(self, endpoint: Endpoint[Received]) -> None:
        self.lease = endpoint.lease
        self.status = endpoint.status
        self.checkpointer = Checkpointer(endpoint)
        self._endpoint = endpoint
        self._writer = endpoint.writer
        self._inbox = endpoint.inbox

    # Sending.

    @property
    def has_room(self) -> bool:
        """Whether the outbox has released enough entries for one more event to be posted."""
        return self._writer.outbox.has_room

    def post(self, event: Sent, is_deferred: bool = False) -> None:
        """Queue `event`, whether or not there is room.

        A deferred event reaches the peer only together with a checkpoint that was taken after it.
        """
        writer = self._writer
        if writer.is_sealed or self.status.ending is not None:
            return
        writer.add(event, is_deferred)
        new_bytes = writer.bytes_since_checkpoint
        writer.is_checkpoint_due |= new_bytes >= CHECKPOINT_EVERY_BYTES
        if is_deferred and new_bytes > SLICE_BYTES:
            # A deferred event, and every entry between it and its checkpoint, must reach Redis in
            # one command. While an earlier checkpoint is being written, so many could gather that
            # the command stalled Redis. So we take the checkpoint at the session's next await.
            asyncio.get_running_loop().call_soon(writer.take_checkpoint)
        self._endpoint.request_write()

    def seal(self) -> None:
        """Begin to close: discard later events, take no more checkpoints, and defer nothing."""
        self._writer.seal()
        self._endpoint.request_write()

    async def wait_for_room(self) -> None:
        while not self.has_room and self.status.ending is None:
            await self._endpoint.has_write_progress.wait()

    async def flush(self) -> None:
        """Wait until Redis has everything that was posted, and any checkpoint that is due."""
        while not self._writer.is_idle and not self.status.has_lost_side:
            await self._endpoint.has_write_progress.wait()

    async def wait_delivered(self) -> None:
        """Wait until the peer is done with everything that was posted."""
        writer = self._writer
        while writer.peer_done_seq < writer.outbox.last_seq and self.status.ending is None:
            await self._endpoint.has_write_progress.wait()

    # Receiving.

    @property
    def popped_seq(self) -> int:
        """The last entry of the last event that `receive` has returned."""
        return self._inbox.popped_seq

    @property
    def popped_written_us(self) -> int:
        """When the peer posted that event, in Unix time on the peer's clock."""
        return self._inbox.popped_written_us

    @property
    def arrived_written_us(self) -> int:
        """The same for the event that the hook of `watch_arrivals` is being called with."""
        return self._inbox.newest_written_us

    @property
    def peer_wrote_seq(self) -> int:
        """The last entry that the peer is known to have written."""
        return self._inbox.peer_wrote_seq

    async def receive(self) -> Received:
        """Return the next event. All that a peer wrote is returned before its leaving is raised.

        Raises `EnvelopeError` for an event that this version cannot read. The next may be fine.
        """
        inbox, status = self._inbox, self.status
        # Once the side is replaced, even buffered events are the new owner's to handle.
        while not inbox.unread or status.ending is Ending.REPLACED:
            if status.ending is not None and (status.has_lost_side or not inbox.is_behind):
                raise ChannelEndedError(status.ending)
            await self._endpoint.has_news_to_read.wait()
        event = inbox.pop()
        self._endpoint.on_popped()
        if isinstance(event, EnvelopeError):
            raise event
        return event

    def acknowledge(self) -> None:
        """Tell the peer what we are done with, without waiting for the next heartbeat.

        On a side that takes checkpoints, this takes one first.
        """
        self._endpoint.request_done_report()

    def watch_arrivals(self, hook: Callable[[Received], None]) -> None:
        """Have `hook` called with each event as it arrives, before `receive` gets to it.

        The hook runs in a task that serves every session, so it must not raise.
        """
        self._endpoint.arrival_hook = hook
