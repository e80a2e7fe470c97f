"""A process's link to the fleet: all of its sessions, on four connections to each primary."""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, Self

from duplexfleet.errors import SetupError
from duplexfleet.plane.channel import scripts
from duplexfleet.plane.channel.endpoint import Endpoint
from duplexfleet.plane.channel.lease import Lease, LeaseState, SideConfig
from duplexfleet.plane.channel.renewal import LeaseRenewer
from duplexfleet.plane.channel.shard_link import Connections, ShardLink
from duplexfleet.plane.channel.status import Ending
from duplexfleet.plane.redis.condition import read_condition
from duplexfleet.plane.redis.connection import PipelinedConnection, RedisUnavailableError
from duplexfleet.plane.redis.keys import Keys, partition_of
from duplexfleet.plane.redis.notifications import Notification
from duplexfleet.plane.redis.server import RedisServer
from duplexfleet.plane.redis.startup import checked
from duplexfleet.process.lifecycle import new_process_id
from duplexfleet.process.settings import PlaneSettings
from duplexfleet.process.tasks import Spawner, first_of, running

_HEARTBEAT_GROUPS = 8
_IDLE_PARTITION_S = 60.0  # A partition's loops end once it has had no endpoint for about this long.


class Link:
    """Does all the Redis I/O of a process's sessions. Gateways and workers use the same class.

    It owns the connections, the endpoints that are attached, and a `ShardLink` for control and for
    each partition in which it has sessions. Without a cluster, those are all one. Its heartbeat has
    every endpoint synced about once a second. An endpoint whose lease has not been renewed for
    `--outage-timeout` ends with `LEASE_LOST`.
    """

    def __init__(self, settings: PlaneSettings, side: SideConfig) -> None:
        self.side = side
        self.owner = scripts.Owner(side.name, new_process_id(side.name))
        self.should_advertise = asyncio.Event()  # For a worker: Redis may have an offer for it.
        self.asked_to_drain = asyncio.Event()
        self._settings = settings
        self.server = RedisServer(settings.redis_address, needs_primary=True)
        keys = Keys(settings.redis_prefix)
        self._connections = Connections(*(PipelinedConnection(self.server, keys) for _ in range(3)))
        self.control, self.reads = self._connections.control, self._connections.reads
        # A crowd's credentials and admissions must not delay the renewals of calls in progress.
        self.admissions = self.control.low_priority()
        self.renewer = LeaseRenewer(self.control, self.owner, settings)
        self.lease_ms, self.heartbeat_s = self.renewer.lease_ms, self.renewer.heartbeat_s
        self._endpoints: dict[str, Endpoint[Any]] = {}
        self._watches: dict[tuple[str, int], asyncio.Event] = {}
        self._shards: dict[str, ShardLink] = {}
        self._tasks = Spawner()

    @property
    def outages(self) -> int:
        """A count that rises whenever control fails, or has a new primary."""
        return self._shard(self.control.tag).failures + self.server.switches

    def is_after_outage(self, session_id: str = "") -> bool:
        """Whether control, or that session's partition, was away so recently that other processes
        may not have reached it again."""
        tags = self.control.tag, *([self._tag_of(session_id)] if session_id else [])
        return any(self._shards[tag].is_after_outage for tag in tags if tag in self._shards)

    @property
    def owned_sessions(self) -> int:
        return sum(not e.is_taking_over and not e.status.ending for e in self._endpoints.values())

    def holds(self, lease: Lease) -> bool:
        """Whether this process is serving the session already, under this fence or a later one."""
        endpoint = self._endpoints.get(lease.session_id)
        if endpoint is None or endpoint.status.has_lost_side:
            return False
        return endpoint.lease.fence >= lease.fence

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[Self]:
        """Raises `SetupError` if Redis is unusable now. Later failures are retried."""
        async with checked(self.server), running(*(each.run() for each in self._connections)):
            await self._prove_access()
            self._shard(self.control.tag)
            async with running(self._tasks.run(), self._heartbeat()):
                yield self

    async def _prove_access(self) -> None:
        """Without this, a process under a faulty ACL would look well and refuse every caller."""
        condition = await read_condition(self.control)
        if condition.status == "redis_refused":
            raise SetupError(f"{condition.message}: see its log, and the ACL in docs/redis.md")

    @contextlib.asynccontextmanager
    async def attach(self, lease: Lease) -> AsyncIterator[Endpoint[Any]]:
        """Keep the lease for as long as the block runs, and then leave the session."""
        if earlier := self._endpoints.get(lease.session_id):
            # The session has come back to this process, under a newer fence.
            earlier.status.end(Ending.REPLACED)
        queues = self._shard(self._tag_of(lease.session_id)).queues
        endpoint = self._endpoints[lease.session_id] = Endpoint[Any](lease, self.side, queues)
        endpoint.request_sync()  # The peer may have written before we listened for this session.
        try:
            yield endpoint
        finally:
            await self._detach(endpoint)

    @contextlib.contextmanager
    def watch(self, identifier: str, topic: int, has_news: asyncio.Event) -> Iterator[None]:
        """Set `has_news` at each `WAKE` for this id and topic, and whenever one may have been lost.

        The id is a session's, or begins as one does.
        """
        self._shard(self._tag_of(identifier))
        self._watches[identifier, topic] = has_news
        try:
            yield
        finally:
            del self._watches[identifier, topic]

    def start_streams(self, endpoint: Endpoint[Any]) -> None:
        """End a takeover: from now on the endpoint reads and writes."""
        endpoint.lease_tracker.state = LeaseState.VALID
        endpoint.request_sync()

    async def _detach(self, endpoint: Endpoint[Any]) -> None:
        lease, status = endpoint.lease, endpoint.status
        if self._endpoints.get(lease.session_id) is endpoint:
            del self._endpoints[lease.session_id]
        closes = status.closes_session_on_exit and not status.has_lost_side
        status.end(Ending.DETACHED)
        leave = functools.partial(
            scripts.leave,
            self.control,
            self.owner,
            lease,
            closes=closes,
            retention_ms=round(self._settings.retention_s * 1000),
            error_code=status.error.code if status.error else "",
        )
        try:
            await leave()
        except RedisUnavailableError as error:
            # The lease lapses by itself. On a cluster its slot would stay taken for much longer.
            if self.server.cluster and not error.is_about_data:
                self._tasks.spawn(functools.partial(self._retry, leave))

    async def _retry(self, leave: Callable[[], Awaitable[None]]) -> None:
        give_up_at = time.monotonic() + self._settings.outage_timeout_s
        while time.monotonic() < give_up_at:
            await asyncio.sleep(self.heartbeat_s / 2)
            with contextlib.suppress(RedisUnavailableError):
                await leave()
                return

    def _on_notification(self, kind: int, session: str, seq: int, body: bytes) -> None:
        if (endpoint := self._endpoints.get(session)) and endpoint.is_taking_over:
            endpoint = None
        if endpoint and kind == Notification.ENTRY:
            endpoint.on_entry(seq, body)
        elif endpoint and kind == Notification.DONE:
            endpoint.on_peer_done(seq)
        elif endpoint and kind == Notification.CHANGED:
            endpoint.request_sync()
        elif endpoint and kind == Notification.CLOSED:
            endpoint.on_peer_wrote(seq)
            endpoint.status.end(Ending.PEER_CLOSED)
        elif kind == Notification.OFFER:
            self.should_advertise.set()
        elif kind == Notification.DRAIN:
            self.asked_to_drain.set()
        elif kind == Notification.WAKE and (has_news := self._watches.get((session, seq))):
            has_news.set()

    def _tag_of(self, session_id: str) -> str:
        return partition_of(session_id) if self.server.cluster else ""

    def _endpoints_in(self, tag: str) -> list[Endpoint[Any]]:
        return [e for session, e in self._endpoints.items() if self._tag_of(session) == tag]

    def _watches_in(self, tag: str) -> list[asyncio.Event]:
        return [event for (name, _), event in self._watches.items() if self._tag_of(name) == tag]

    def _shard(self, tag: str) -> ShardLink:
        if tag not in self._shards:
            self._shards[tag] = ShardLink(
                tag,
                self._settings,
                self.side,
                self._connections,
                self.renewer,
                self.should_advertise,
            )
            self._tasks.spawn(functools.partial(self._run_shard, tag))
        return self._shards[tag]

    async def _run_shard(self, tag: str) -> None:
        on_subscribed = functools.partial(self._on_subscribed, tag)
        await first_of(
            self._shards[tag].run(self._on_notification, on_subscribed), self._retire_if_idle(tag)
        )

    async def _retire_if_idle(self, tag: str) -> None:
        while True:
            await asyncio.sleep(_IDLE_PARTITION_S)
            if tag != self.control.tag and not (self._endpoints_in(tag) or self._watches_in(tag)):
                del self._shards[tag]
                return

    def _on_subscribed(self, tag: str) -> None:
        """Ask Redis for all that may have been published while we were not subscribed."""
        for has_news in self._watches_in(tag):
            has_news.set()
        if tag != self.control.tag:
            for endpoint in self._endpoints_in(tag):
                endpoint.request_sync()
            return
        self.should_advertise.set()
        for endpoint in self._endpoints.values():
            # Control may have lost slots and reservations, so they are renewed with this sync.
            endpoint.lease_tracker.capacity_due_at = 0.0
            endpoint.request_sync()

    async def _heartbeat(self) -> None:
        """Visit the endpoints a group at a time. Checkpointing and syncing them all at once would
        delay every session's next frame."""
        due_at = time.monotonic()
        for group in itertools.cycle(range(_HEARTBEAT_GROUPS)):
            # After a stall, this catches up on one round of groups at most.
            earliest_at = time.monotonic() - self.heartbeat_s
            due_at = max(due_at + self.heartbeat_s / _HEARTBEAT_GROUPS, earliest_at)
            await asyncio.sleep(due_at - time.monotonic())
            oldest_renewal_at = time.monotonic() - self._settings.outage_timeout_s
            for session, endpoint in self._endpoints.items():
                if endpoint.lacks_memory_since is not None:
                    endpoint.request_write()
                if hash(session) % _HEARTBEAT_GROUPS != group:
                    continue
                if endpoint.lease_tracker.renewed_at < oldest_renewal_at:
                    endpoint.status.end(Ending.LEASE_LOST)
                else:
                    endpoint.on_heartbeat()
