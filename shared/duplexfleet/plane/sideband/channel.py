"""One end of a sideband: text frames both ways between two gateways, through Redis."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Self

from duplexfleet.errors import Code
from duplexfleet.events import Error
from duplexfleet.limits import MIB
from duplexfleet.plane.channel.link import Link
from duplexfleet.plane.redis.connection import RedisUnavailableError
from duplexfleet.plane.sideband import scripts
from duplexfleet.plane.sideband.buffers import ENTRIES_PER_BATCH, FrameInbox, FrameOutbox
from duplexfleet.process.tasks import Wakeup, running, wait_up_to

MAX_BACKLOG_BYTES = 4 * MIB
RETRY_PAUSE_S = 0.1

_PEER_LOST = Error(Code.CONNECTION_LOST, "the call's gateway was lost")
_REDIS_LOST = Error(Code.REDIS_UNAVAILABLE, "the sideband could not reach Redis")


class SidebandEndedError(Exception):
    """No more frames will come. `error` is None if the other end has closed normally."""

    def __init__(self, error: Error | None) -> None:
        super().__init__(error)
        self.error = error


class SidebandChannel:
    """Carries frames in order, each exactly once, through outages of Redis and its failovers.

    While `open` runs, it owns one task. That task calls Redis when there is something to write,
    when pub/sub says that there is something to read, and at each heartbeat. It reads only while
    no frame waits for `receive`, so a slow reader shows at the other end as a lack of room.

    It ends when the other end closes or is lost, or after `outage_timeout_s` with no Redis.
    """

    def __init__(self, link: Link, end: scripts.End, outage_timeout_s: float) -> None:
        self.closing_error: Error | None = None  # What the other end is told as this one leaves.
        self._link = link
        self._end = end
        self._outage_timeout_s = outage_timeout_s
        self._connection = link.reads.low_priority()
        self._outbox, self._inbox = FrameOutbox(), FrameInbox()
        self._is_sync_due = asyncio.Event()
        self._has_changed = Wakeup()
        self._peer_wrote_seq = 0
        self._peer_missing_since: float | None = None
        self._is_peer_gone = False  # What it has written may still be unread.
        self._has_ended = False
        self._error: Error | None = None

    @property
    def lease_ms(self) -> int:
        return round(self._outage_timeout_s * 1000) + self._link.lease_ms

    @property
    def has_room(self) -> bool:
        return self._outbox.backlog_bytes < MAX_BACKLOG_BYTES or self._is_peer_gone

    async def wait_for_room(self) -> None:
        while not self.has_room:
            await self._has_changed.wait()

    def post(self, frame: str) -> None:
        """Queue `frame` at once, or discard it if nobody is left to read it. Mind `has_room`."""
        if not self._is_peer_gone:
            self._outbox.add(frame)
            self._is_sync_due.set()

    async def receive(self) -> str:
        """Raises `SidebandEndedError` after the last frame."""
        frames = self._inbox.frames
        while not frames:
            if self._has_ended:
                raise SidebandEndedError(self._error)
            await self._has_changed.wait()
        if len(frames) == 1 and self._is_behind:
            self._is_sync_due.set()
        return frames.popleft()

    def abort(self, error: Error) -> None:
        """End the channel from this side. The other end is told `error` once `open` is left."""
        self.closing_error = error
        self._finish(error)

    @contextlib.asynccontextmanager
    async def open(self, flush_timeout_s: float) -> AsyncIterator[Self]:
        """On leaving, what has been posted gets `flush_timeout_s` in which to reach Redis."""
        end = self._end
        try:
            with self._link.watch(end.sideband_id, scripts.END_TOPICS[end.name], self._is_sync_due):
                async with running(self._run()):
                    yield self
        finally:
            # If this fails, the lease lapses and the keys expire.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(flush_timeout_s):
                    await self._leave()

    @property
    def _is_behind(self) -> bool:
        return self._inbox.read_seq < self._peer_wrote_seq

    async def _run(self) -> None:
        synced_at = time.monotonic()
        while not self._has_ended:
            self._is_sync_due.clear()
            try:
                await self._sync(0 if self._inbox.frames else ENTRIES_PER_BATCH)
            except RedisUnavailableError as error:
                self._peer_missing_since = None
                if error.is_about_data or time.monotonic() - synced_at > self._outage_timeout_s:
                    self._is_peer_gone = True
                    self.abort(_REDIS_LOST)
                await asyncio.sleep(RETRY_PAUSE_S)
            else:
                synced_at = time.monotonic()
                await wait_up_to(self._is_sync_due, self._link.heartbeat_s)

    async def _sync(self, max_read: int) -> None:
        outbox, inbox = self._outbox, self._inbox
        stored_seq, read_seq = outbox.stored_seq, inbox.read_seq
        report = await scripts.sync_sideband(
            self._connection,
            self._end,
            outbox.next_batch(),
            process_id=self._link.owner.process_id,
            lease_ms=self.lease_ms,
            read_seq=read_seq,
            max_read=max_read,
        )
        outbox.on_report(report.stored_seq, report.peer_read_seq)
        for seq, entry in report.entries:
            inbox.add(seq, entry)
        self._peer_wrote_seq = report.peer_wrote_seq

        # A write that Redis has no memory for, and a read of entries that it has lost, make no
        # progress. They wait for the heartbeat.
        has_more_to_write = not outbox.is_stored and outbox.stored_seq != stored_seq
        has_more_to_read = self._is_behind and (not max_read or inbox.read_seq != read_seq)
        if has_more_to_write or (has_more_to_read and not inbox.frames):
            self._is_sync_due.set()
        if self._has_peer_ended(report):
            self._is_peer_gone = True
            if not has_more_to_read:
                self._finish(report.peer_error if report.peer_presence == "closed" else _PEER_LOST)
        self._has_changed.wake()

    def _has_peer_ended(self, report: scripts.SidebandReport) -> bool:
        """After an outage a live peer is missing too, so it gets a lease's time to come back."""
        if report.peer_presence != "missing":
            self._peer_missing_since = None
            return report.peer_presence == "closed"
        self._peer_missing_since = self._peer_missing_since or time.monotonic()
        return (time.monotonic() - self._peer_missing_since) * 1000 > self._link.lease_ms

    def _finish(self, error: Error | None) -> None:
        if not self._has_ended:
            self._has_ended, self._error = True, error
            self._has_changed.wake()

    async def _leave(self) -> None:
        while True:
            stored_seq = self._outbox.stored_seq
            try:
                if self._outbox.is_stored or self._is_peer_gone:
                    await scripts.leave_sideband(self._connection, self._end, self.closing_error)
                    return
                await self._sync(max_read=0)
            except RedisUnavailableError as error:
                if error.is_about_data:
                    return
            if self._outbox.stored_seq == stored_seq:
                await asyncio.sleep(RETRY_PAUSE_S)
