"""A process's link to the fleet: all of its channels, on four Redis connections."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Generic, Self

from duplexfleet.limits import KIB
from duplexfleet.plane import notices, scripts
from duplexfleet.plane.channel import Channel, Chore, Chores, Ending, Lease, Received, Sent, Side
from duplexfleet.plane.keys import Keys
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
_RETRY_PAUSE_S = 0.05


class Link(Generic[Sent, Received]):
    """Gateways and workers use the same link, each for its own side of its sessions.

    Pub/sub is the fast path and may lose anything. Each beat therefore syncs every channel: it
    renews the lease and learns how far the peer has written and read, and what is missing is
    then fetched from the stream.
    """

    def __init__(self, settings: PlaneSettings, side: Side) -> None:
        self.process_id = new_process_id(side.name)
        self.lease_ms = round(settings.lease_ttl_s * 1000)
        self.beat_s = min(1.0, settings.lease_ttl_s / 3)
        self.keys = Keys(settings.redis_prefix)
        self.offered = asyncio.Event()
        self.may_renew: Callable[[], bool] = lambda: True
        self._side = side
        self._server = RedisServer(settings.redis_url)
        # Separate connections, so that leases and admission never queue behind media.
        self.control = Pipe(self._server, self.keys)
        self._writes = Pipe(self._server, self.keys)
        self._fetches = Pipe(self._server, self.keys)
        self._channels: dict[str, Channel[Sent, Received]] = {}
        self._chores: Chores[Channel[Sent, Received]] = Chores()

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[Self]:
        """Raises `SetupError` if Redis is unusable now. Later failures are retried."""
        doorbell = self.keys("doorbell", self.process_id)
        try:
            await self._server.check()
            async with running(
                Subscriber(self._server, doorbell, self._on_notices, self._on_subscribed).run(),
                self.control.run(),
                self._writes.run(),
                self._fetches.run(),
                self._keep_up(self._chores.write, self._write, _SESSIONS_PER_WRITE),
                self._keep_up(self._chores.fetch, self._fetch, _SESSIONS_PER_FETCH),
                self._keep_up(self._chores.sync, self._sync, _SESSIONS_PER_SYNC),
                self._beat(),
            ):
                yield self
        finally:
            await self._server.close()

    @contextlib.asynccontextmanager
    async def attach(self, lease: Lease) -> AsyncIterator[Channel[Sent, Received]]:
        """Hold this side of a session for as long as the block runs."""
        channel = self._channels[lease.session] = Channel(lease, self._side, self._chores)
        self._chores.sync.add(channel)  # The peer may have written already.
        try:
            yield channel
        finally:
            del self._channels[lease.session]
            channel.end(Ending.LEASE_LOST)
            with contextlib.suppress(RedisUnavailableError):  # Then the lease lapses by itself.
                await self.control.script(
                    scripts.LEAVE, self._side.name, lease.session, lease.fence
                )

    def _on_notices(self, message: bytes) -> None:
        for kind, session, seq, body in notices.parse(message):
            if kind == Notice.OFFER:
                self.offered.set()
            elif (channel := self._channels.get(session)) is None:
                continue
            elif kind == Notice.ENTRY:
                channel.offer(seq, body)
            elif kind == Notice.READ:
                channel.peer_read(seq)
            elif kind == Notice.LEFT:
                channel.peer_wrote(seq)
                channel.end(Ending.PEER_LEFT)

    def _on_subscribed(self) -> None:
        self.offered.set()
        for channel in self._channels.values():
            self._chores.sync.add(channel)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(self.beat_s)
            lapsed_before = time.monotonic() - self.lease_ms / 1000
            for channel in self._channels.values():
                if channel.renewed_at < lapsed_before:
                    channel.end(Ending.LEASE_LOST)
                else:
                    self._chores.sync.add(channel)

    async def _keep_up(
        self,
        chore: Chore[Channel[Sent, Received]],
        do: Callable[[list[Channel[Sent, Received]]], Awaitable[None]],
        limit: int,
    ) -> None:
        """Do a chore for everyone who waits. Whoever comes meanwhile shares the next round trip."""
        while True:
            await chore.pending.wait()
            channels = [c for c in chore.take(limit) if c.ending is not Ending.LEASE_LOST]
            try:
                if channels:
                    await do(channels)
            except RedisUnavailableError:
                for channel in channels:
                    chore.add(channel)
                await asyncio.sleep(_RETRY_PAUSE_S)

    async def _write(self, channels: list[Channel[Sent, Received]]) -> None:
        args: list[Argument] = []
        last_seqs, size_bytes = {}, 0
        for channel in channels:
            if size_bytes >= _BYTES_PER_WRITE:
                self._chores.write.add(channel)
                continue
            for seq, entry in channel.outbox.next_entries():
                args += channel.lease.session, channel.lease.fence, seq, entry
                last_seqs[channel] = seq
                size_bytes += len(entry)
        refused = await self._writes.script(scripts.APPEND, self._side.name, *args)
        for channel, seq in last_seqs.items():
            if refused and channel.lease.session.encode() in refused:
                self._chores.sync.add(channel)  # It finds out why, and ends the channel.
            else:
                channel.stored(seq)

    async def _fetch(self, channels: list[Channel[Sent, Received]]) -> None:
        starts = {c: c.inbox.next_seq for c in channels if c.inbox.wants_fetch}
        if not starts:
            return
        streams = {self.keys(self._side.reads, c.lease.session): c for c in starts}
        after = [f"{seq - 1}-0" for seq in starts.values()]
        reply = await self._fetches.command(
            "XREAD", "COUNT", _ENTRIES_PER_FETCH, "STREAMS", *streams, *after
        )
        found = {stream.decode(): entries for stream, entries in reply or ()}
        for stream, channel in streams.items():
            for entry_id, (_, entry) in found.get(stream, ()):
                channel.offer(int(entry_id.partition(b"-")[0]), entry)
            if channel.inbox.next_seq == starts[channel] and channel.inbox.wants_fetch:
                channel.end(Ending.LEASE_LOST)  # Redis no longer has what the peer wrote.

    async def _sync(self, channels: list[Channel[Sent, Received]]) -> None:
        if not self.may_renew():
            return
        args: list[Argument] = []
        for channel in channels:
            args += channel.lease.session, channel.lease.fence, channel.inbox.read_seq
        states = await self.control.script(scripts.SYNC, self._side.name, self.lease_ms, *args)
        now = time.monotonic()
        for channel, state in zip(channels, states, strict=True):
            if not state:
                channel.end(Ending.LEASE_LOST)
                continue
            peer_is_present, peer_wrote, peer_read = state
            channel.renewed_at = now
            channel.peer_wrote(peer_wrote)
            channel.peer_read(peer_read)
            if not peer_is_present:
                channel.end(Ending.PEER_LEFT)
