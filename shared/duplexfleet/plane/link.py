"""A process's link to the fleet: all of its channels, on four Redis connections."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Generic, Self

from duplexfleet.envelope import SLICE_BYTES
from duplexfleet.limits import KIB
from duplexfleet.plane import notices, scripts
from duplexfleet.plane.channel import Channel, Received, Sent
from duplexfleet.plane.chores import Chore, Chores
from duplexfleet.plane.keeper import Keeper
from duplexfleet.plane.keys import Keys
from duplexfleet.plane.leases import Ending, Lease, Side
from duplexfleet.plane.notices import Notice
from duplexfleet.plane.pipe import Argument, Pipe, RedisUnavailableError
from duplexfleet.plane.server import RedisServer
from duplexfleet.plane.subscriber import Subscriber
from duplexfleet.process import new_process_id
from duplexfleet.settings import PlaneSettings
from duplexfleet.tasks import running

# Redis runs one command at a time, so each is kept to a few milliseconds.
_SESSIONS_PER_WRITE = 64
_BYTES_PER_WRITE = 512 * KIB
_SESSIONS_PER_FETCH = 4
_SESSIONS_PER_SYNC = 128
_ENTRIES_PER_FETCH = 8
_BEAT_SHARES = 16
_RETRY_PAUSE_S = 0.05
_MAX_EMPTY_FETCHES = 10  # A sync apart. Meanwhile the peer may be writing its stream again.


class Link(Generic[Sent, Received]):
    """Gateways and workers use the same link, each for its own side of its sessions.

    Pub/sub is the fast path and may lose anything. Each beat therefore syncs every channel: it
    renews the lease and learns how far the peer has written and read, and what is missing is
    then fetched from the stream.
    """

    def __init__(self, settings: PlaneSettings, side: Side) -> None:
        self.process_id = new_process_id(side.name)
        self.side = side
        self.keys = Keys(settings.redis_prefix)
        self.offered = asyncio.Event()
        self.asked_to_drain = asyncio.Event()
        self._settings = settings
        self._server = RedisServer(settings.redis_address)
        # Separate connections, so that leases and admission never queue behind media.
        self.control = Pipe(self._server, self.keys)
        self.reads = Pipe(self._server, self.keys)
        self._writes = Pipe(self._server, self.keys)
        self.keeper = Keeper(self.control, side, self.process_id, settings.lease_ttl_s)
        self.lease_ms, self.beat_s = self.keeper.lease_ms, self.keeper.beat_s
        self._channels: dict[str, Channel[Sent, Received]] = {}
        self._chores: Chores[Channel[Sent, Received]] = Chores()
        self._has_subscribed = False
        self._disturbed_at = -math.inf

    @property
    def is_settling(self) -> bool:
        """Redis was away a moment ago, and may not have heard from every process yet."""
        return time.monotonic() - self._disturbed_at < self._settings.lease_ttl_s

    @property
    def sessions_held(self) -> int:
        return sum(channel.is_ours and not channel.ending for channel in self._channels.values())

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[Self]:
        """Raises `SetupError` if Redis is unusable now. Later failures are retried."""
        doorbell = self.keys("doorbell", self.process_id)
        subscriber = Subscriber(
            self._server, doorbell, self._on_notices, self._on_subscribed, self._on_disturbed
        )
        try:
            await self._server.check()
            async with running(
                subscriber.run(),
                self.control.run(),
                self.reads.run(),
                self._writes.run(),
                self._keep_up(self._chores.write, self._write, _SESSIONS_PER_WRITE),
                self._keep_up(self._chores.fetch, self._fetch, _SESSIONS_PER_FETCH),
                self._keep_up(self._chores.sync, self.keeper.sync, _SESSIONS_PER_SYNC),
                self._beat(),
            ):
                yield self
        finally:
            await self._server.close()

    @contextlib.asynccontextmanager
    async def attach(self, lease: Lease) -> AsyncIterator[Channel[Sent, Received]]:
        """Hold this side of a session for as long as the block runs."""
        if earlier := self._channels.get(lease.session):  # It has come back to this process.
            earlier.end(Ending.REPLACED)
        channel = self._channels[lease.session] = Channel(lease, self.side, self._chores)
        self._chores.sync.add(channel)  # The peer may have written already.
        try:
            yield channel
        finally:
            if self._channels.get(lease.session) is channel:
                del self._channels[lease.session]
            for_good = channel.leaves_for_good and not channel.is_lost
            channel.end(Ending.LEASE_LOST)
            holder = self.side.name, self.process_id, lease.session, lease.fence
            retention_ms = round(self._settings.retention_s * 1000)
            ending = int(for_good), retention_ms, channel.outcome.code if channel.outcome else ""
            with contextlib.suppress(RedisUnavailableError):  # Then the lease lapses by itself.
                await self.control.script(scripts.LEAVE, *holder, *ending)

    def _on_notices(self, message: bytes) -> None:
        for kind, session, seq, body in notices.parse(message):
            if kind == Notice.OFFER:
                self.offered.set()
            elif kind == Notice.DRAIN:
                self.asked_to_drain.set()
            elif (channel := self._channels.get(session)) is None or not channel.is_ours:
                continue
            elif kind == Notice.ENTRY:
                channel.offer(seq, body)
            elif kind == Notice.READ:
                channel.peer_read(seq)
            elif kind == Notice.CHANGED:
                self._chores.sync.add(channel)
            elif kind == Notice.LEFT:
                channel.peer_wrote(seq)
                channel.end(Ending.PEER_LEFT)

    def _on_subscribed(self) -> None:
        if self._has_subscribed:
            self._on_disturbed()
        self._has_subscribed = True
        self.offered.set()
        for channel in self._channels.values():
            self._chores.sync.add(channel)

    def _on_disturbed(self) -> None:
        self._disturbed_at = time.monotonic()

    async def _beat(self) -> None:
        """A share of the channels at a time: all at once would hold up everyone's next frame."""
        due_at = time.monotonic()
        for share in itertools.cycle(range(_BEAT_SHARES)):
            due_at = max(due_at + self.beat_s / _BEAT_SHARES, time.monotonic() - self.beat_s)
            await asyncio.sleep(due_at - time.monotonic())
            given_up_before = time.monotonic() - self._settings.outage_timeout_s
            for session, channel in self._channels.items():
                if hash(session) % _BEAT_SHARES != share:
                    continue
                if channel.renewed_at < given_up_before:
                    channel.end(Ending.LEASE_LOST)
                else:
                    channel.beat()

    async def _keep_up(
        self,
        chore: Chore[Channel[Sent, Received]],
        do: Callable[[list[Channel[Sent, Received]]], Awaitable[None]],
        limit: int,
    ) -> None:
        """Do a chore for everyone who waits. Whoever comes meanwhile shares the next round trip."""
        while True:
            await chore.pending.wait()
            channels = [channel for channel in chore.take(limit) if not channel.is_lost]
            try:
                if channels:
                    await do(channels)
            except RedisUnavailableError:
                self._on_disturbed()
                for channel in channels:
                    chore.add(channel)
                await asyncio.sleep(_RETRY_PAUSE_S)

    async def _write(self, channels: list[Channel[Sent, Received]]) -> None:
        if in_doubt := [channel for channel in channels if channel.is_in_doubt]:
            await self._reassert(in_doubt)
        args: list[Argument] = []
        writes, size_bytes = {}, 0
        for channel in channels:
            if channel.is_in_doubt or channel.is_lost or not channel.is_ours:
                continue
            if size_bytes >= _BYTES_PER_WRITE:
                self._chores.write.add(channel)
            elif write := channel.writer.next_write():
                args += channel.lease.session, channel.lease.fence, *write.arguments()
                writes[channel] = write
                size_bytes += write.size_bytes
        if not writes:
            return
        next_write_at = time.monotonic() + self.side.write_gap_s
        refused = await self._writes.script(scripts.APPEND, self.side.name, self.process_id, *args)
        for channel, write in writes.items():
            if refused and channel.lease.session.encode() in refused:
                channel.doubt()
            else:
                channel.stored(write)
        if self.side.write_gap_s and size_bytes < SLICE_BYTES:  # Else there is enough to write.
            await asyncio.sleep(next_write_at - time.monotonic())

    async def _reassert(self, channels: list[Channel[Sent, Received]]) -> None:
        outcomes = await asyncio.gather(
            *map(self.keeper.reassert, channels), return_exceptions=True
        )
        for channel in channels:
            if not channel.is_in_doubt:
                self._chores.sync.add(channel)
        self.offered.set()  # A worker that Redis had forgotten may now advertise itself again.
        for outcome in filter(None, outcomes):
            raise outcome

    async def _fetch(self, channels: list[Channel[Sent, Received]]) -> None:
        starts = {c: c.inbox.next_seq for c in channels if c.inbox.wants_fetch}
        if not starts:
            return
        streams = {self.keys(self.side.reads, c.lease.session): c for c in starts}
        after = [f"{seq - 1}-0" for seq in starts.values()]
        reply = await self.reads.command(
            "XREAD", "COUNT", _ENTRIES_PER_FETCH, "STREAMS", *streams, *after
        )
        found = {stream.decode(): entries for stream, entries in reply or ()}
        for stream, channel in streams.items():
            for entry_id, (_, entry) in found.get(stream, ()):
                channel.offer(int(entry_id.partition(b"-")[0]), entry)
            if channel.inbox.next_seq > starts[channel] or not channel.inbox.wants_fetch:
                channel.empty_fetches = 0
            elif stream in found or channel.ending or channel.empty_fetches >= _MAX_EMPTY_FETCHES:
                channel.end(Ending.LEASE_LOST)  # Nobody has what the peer wrote any more.
            else:
                channel.empty_fetches += 1
                channel.inbox.forget_peer()
