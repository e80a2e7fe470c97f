"""The loops that serve a process's sessions on one shard of Redis."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from duplexfleet.errors import Code
from duplexfleet.limits import KIB
from duplexfleet.plane.admission.scripts import kick
from duplexfleet.plane.channel import scripts
from duplexfleet.plane.channel.endpoint import Endpoint
from duplexfleet.plane.channel.lease import LeaseState, SideConfig
from duplexfleet.plane.channel.queues import LinkQueues, UniqueQueue
from duplexfleet.plane.channel.renewal import LeaseRenewer
from duplexfleet.plane.channel.status import Ending
from duplexfleet.plane.redis.connection import PipelinedConnection, RedisUnavailableError
from duplexfleet.plane.redis.notifications import NotificationReader, OnNotification
from duplexfleet.plane.redis.subscriber import Subscriber
from duplexfleet.process.settings import PlaneSettings
from duplexfleet.process.tasks import running

log = logging.getLogger(__name__)

# Redis runs one command at a time, so these bounds keep each command to a few milliseconds.
_SESSIONS_PER_WRITE = 64
_BYTES_PER_WRITE = 512 * KIB
_SESSIONS_PER_FETCH = 4
_ENTRIES_PER_FETCH = 8
_SESSIONS_PER_SYNC = 128

_RETRY_PAUSE_S = 0.05
# After Redis has lost its data, a stream is empty until the peer has written it again. A fetch that
# finds nothing is tried again after the next sync, this many times.
_MAX_EMPTY_FETCHES = 10
# A session ends if Redis has had no memory for its backlog for this many times `--outage-timeout`.
# The usual cause is a client that has stopped reading. By default it is disconnected after 30 s and
# held for 30 s more, so the memory that it has taken is free again within this wait.
_MEMORY_WAIT_OUTAGES = 2

Endpoints = list[Endpoint[Any]]


class Connections(NamedTuple):
    """They are separate so that leases and admission, on `control`, never queue behind media."""

    control: PipelinedConnection
    reads: PipelinedConnection
    writes: PipelinedConnection


class ShardLink:
    """Does the Redis I/O of the endpoints in `queues`, whose keys all have the hash tag `tag`.

    While `run` runs, it owns these loops:

        write      appends entries and checkpoints, and reacquires leases that are invalid
        subscribe  takes the peers' entries from pub/sub, the fast path, which may lose any message
        sync       renews leases, and learns what each peer has written and is done with
        fetch      reads from a stream the entries that pub/sub did not bring

    The write, sync and fetch loops each serve a batch of endpoints in one command. While the shard
    is away they retry, and no other shard's loops wait for them. An error that comes from one
    session's keys ends that session, and no other.
    """

    def __init__(
        self,
        tag: str,
        settings: PlaneSettings,
        side: SideConfig,
        connections: Connections,
        renewer: LeaseRenewer,
        should_advertise: asyncio.Event,
    ) -> None:
        self.queues: LinkQueues[Endpoint[Any]] = LinkQueues()
        self.failures = 0
        self._settings, self._side = settings, side
        self._control, self._reads, self._writes = (each.shard(tag) for each in connections)
        self._renewer, self._owner = renewer, renewer.owner
        self._should_advertise = should_advertise
        self._has_subscribed = False
        self._last_outage_at = -math.inf

    @property
    def is_after_outage(self) -> bool:
        """Whether it was away so recently that other processes may not have reached it again."""
        return time.monotonic() - self._last_outage_at < self._settings.lease_ttl_s

    async def run(self, on_notification: OnNotification, on_subscribed: Callable[[], None]) -> None:
        """After `on_subscribed`, ask Redis for all that may have been published before."""

        def subscribed() -> None:
            if self._has_subscribed:
                self._on_outage()
            self._has_subscribed = True
            on_subscribed()

        def unsubscribed() -> None:
            self._on_outage()
            # A worker with no subscription looks dead unless it advertises, and gets no offers.
            self._should_advertise.set()

        control = self._control
        reader, process_id = NotificationReader(on_notification), self._owner.process_id
        on_messages = {
            control.keys("notifications", process_id): reader.on_notifications,
            control.keys("entries", process_id): reader.on_entry,
        }
        subscriber = Subscriber(control.server, control.tag, on_messages, subscribed, unsubscribed)
        async with running(
            self._serve_queue(self.queues.write, self._write, _SESSIONS_PER_WRITE),
            self._serve_queue(self.queues.fetch, self._fetch, _SESSIONS_PER_FETCH),
            self._serve_queue(self.queues.sync, self._renewer.sync, _SESSIONS_PER_SYNC),
        ):
            await subscriber.run()

    def _on_outage(self) -> None:
        self.failures += 1
        self._last_outage_at = time.monotonic()

    async def _serve_queue(
        self,
        queue: UniqueQueue[Endpoint[Any]],
        serve: Callable[[Endpoints], Awaitable[None]],
        batch_size: int,
    ) -> None:
        """Endpoints that are queued during one round trip share the next, so batches grow with
        load."""
        while True:
            endpoints = [e for e in await queue.take(batch_size) if not e.status.has_lost_side]
            try:
                if endpoints:
                    await self._serve_batch(serve, endpoints)
            except RedisUnavailableError:
                self._on_outage()
                for endpoint in endpoints:
                    queue.add(endpoint)
                await asyncio.sleep(_RETRY_PAUSE_S)

    async def _serve_batch(
        self, serve: Callable[[Endpoints], Awaitable[None]], endpoints: Endpoints
    ) -> None:
        """One session's damaged keys fail the command for its whole batch. Since every command is
        safe to repeat, the batch is then served one session at a time, to find which it is."""
        try:
            await serve(endpoints)
        except RedisUnavailableError as error:
            if not error.is_about_data:
                raise
            if len(endpoints) == 1:
                endpoints[0].status.end(Ending.DATA_DAMAGED)
                await self._terminate(endpoints[0], Code.INTERNAL_ERROR, f"{error.refusal}")
            else:
                for endpoint in endpoints:
                    await self._serve_batch(serve, [endpoint])

    async def _terminate(self, endpoint: Endpoint[Any], code: Code, cause: str) -> None:
        """Have both sides end the session. Another worker would only meet the same trouble."""
        session = endpoint.lease.session_id
        log.error("session %s failed in Redis: %s", session, cause, extra={"session": session})
        with contextlib.suppress(RedisUnavailableError):
            await kick(self._control, session, code)

    async def _write(self, endpoints: Endpoints) -> None:
        if invalid := [e for e in endpoints if e.lease_tracker.state is LeaseState.INVALID]:
            await self._reacquire(invalid)
        writes, size_bytes = {}, 0
        for endpoint in endpoints:
            if (
                endpoint.lease_tracker.state is not LeaseState.VALID
                or endpoint.status.has_lost_side
            ):
                continue
            if size_bytes >= _BYTES_PER_WRITE:
                endpoint.request_write()
            elif write := endpoint.next_write():
                writes[endpoint] = write
                size_bytes += write.size_bytes
        if not writes:
            return
        batch = [(endpoint.lease, write) for endpoint, write in writes.items()]
        failures = await scripts.append(self._writes, self._owner, batch)
        for endpoint, write in writes.items():
            if (failure := failures.get(endpoint.lease.session_id)) is None:
                endpoint.on_stored(write)
            elif failure is scripts.WriteFailure.REFUSED:
                self._renewer.invalidate_lease(endpoint)
            else:
                await self._wait_for_memory(endpoint)

    async def _wait_for_memory(self, endpoint: Endpoint[Any]) -> None:
        """Leave the write for the heartbeat to ask for again, unless it has waited too long."""
        now, limit_s = time.monotonic(), _MEMORY_WAIT_OUTAGES * self._settings.outage_timeout_s
        endpoint.lacks_memory_since = endpoint.lacks_memory_since or now
        if now - endpoint.lacks_memory_since > limit_s:
            endpoint.lacks_memory_since = None
            cause = f"there was no memory for its backlog for {limit_s:g} s"
            await self._terminate(endpoint, Code.REDIS_UNAVAILABLE, cause)

    async def _reacquire(self, endpoints: Endpoints) -> None:
        failures = await asyncio.gather(
            *map(self._renewer.reacquire, endpoints), return_exceptions=True
        )
        for endpoint in endpoints:
            if endpoint.lease_tracker.state is LeaseState.VALID:
                endpoint.request_sync()
        # advertise.lua keeps a worker unlisted until it has reacquired its sessions, so try now.
        self._should_advertise.set()
        for failure in filter(None, failures):
            raise failure

    async def _fetch(self, endpoints: Endpoints) -> None:
        first_seqs = {e: e.inbox.next_seq for e in endpoints if e.inbox.wants_fetch}
        if not first_seqs:
            return
        streams = {self._reads.keys(self._side.reads, e.lease.session_id): e for e in first_seqs}
        after_ids = [f"{seq - 1}-0" for seq in first_seqs.values()]
        reply = await self._reads.command(
            "XREAD", "COUNT", _ENTRIES_PER_FETCH, "STREAMS", *streams, *after_ids
        )
        found = {stream.decode(): entries for stream, entries in reply or ()}
        for stream, endpoint in streams.items():
            for entry_id, (_, entry) in found.get(stream, ()):
                endpoint.on_entry(int(entry_id.partition(b"-")[0]), entry)
            if endpoint.inbox.next_seq > first_seqs[endpoint] or not endpoint.inbox.wants_fetch:
                endpoint.empty_fetches = 0
            else:
                _on_entry_not_found(endpoint, has_later_entries=stream in found)


def _on_entry_not_found(endpoint: Endpoint[Any], has_later_entries: bool) -> None:
    """The peer may yet write the entry again, unless its stream starts later, or it has left."""
    if has_later_entries or endpoint.status.ending or endpoint.empty_fetches >= _MAX_EMPTY_FETCHES:
        endpoint.status.end(Ending.ENTRIES_LOST)
    else:
        endpoint.empty_fetches += 1
        endpoint.inbox.pause_fetching()
