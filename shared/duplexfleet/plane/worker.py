"""A worker's use of the plane: its entry in the registry, and its side of each session."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Literal, NamedTuple, Self

from duplexfleet.events import Input, Output
from duplexfleet.plane.admission import scripts
from duplexfleet.plane.admission.status import WorkerDetails, WorkerStatus
from duplexfleet.plane.channel.channel import Channel
from duplexfleet.plane.channel.checkpoints import Changes
from duplexfleet.plane.channel.envelope import EnvelopeError, readable_events
from duplexfleet.plane.channel.lease import Lease, worker_side
from duplexfleet.plane.channel.link import Link
from duplexfleet.plane.channel.status import ChannelEndedError, Ending
from duplexfleet.plane.failover.handover import Handover
from duplexfleet.plane.failover.scripts import SuccessorSearch, expire_worker
from duplexfleet.plane.redis.connection import RedisUnavailableError
from duplexfleet.plane.redis.keys import SessionField
from duplexfleet.plane.tenants.usage import UsageReporter
from duplexfleet.process.settings import PlaneSettings

__all__ = [
    "Changes",
    "ChannelEndedError",
    "Ending",
    "EnvelopeError",
    "Handover",
    "Lease",
    "Move",
    "RedisUnavailableError",
    "SuccessorSearch",
    "WorkerChannel",
    "WorkerDetails",
    "WorkerLink",
    "WorkerStatus",
    "readable_events",
]

WorkerChannel = Channel[Output, Input]


class Move(NamedTuple):
    """A move that is under way, as the session's hash shows it to the successor."""

    cause: Literal["failover", "drain"]
    last_worker: str
    last_lease_until_ms: int
    opened_at_ms: int


class WorkerLink:
    """What a worker needs in order to be offered sessions and to serve them.

    While `connected` runs, it owns four connections to each primary that it uses.
    Its own calls raise `RedisUnavailableError` while Redis is away; channels wait.
    """

    def __init__(self, settings: PlaneSettings, max_unread_bytes: int) -> None:
        self._link = link = Link(settings, worker_side(max_unread_bytes))
        self.process_id = link.owner.process_id
        self.heartbeat_s = link.heartbeat_s
        self.should_advertise = link.should_advertise  # Set when an offer may be waiting.
        self.asked_to_drain = link.asked_to_drain
        self.usage = UsageReporter(link.control, self.process_id)
        self._repeated_offers: list[Lease] = []

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[Self]:
        """Raises `SetupError` if Redis is unusable now. Later failures are retried."""
        async with self._link.connected():
            yield self

    def set_slots(self, slots: int) -> None:
        """After an outage, no more sessions than this are reacquired."""
        self._link.renewer.slots = slots

    def renew_only_while(self, is_healthy: Callable[[], bool]) -> None:
        """While `is_healthy` returns False, all leases are left to lapse."""
        self._link.renewer.may_renew = is_healthy

    async def advertise(self, status: WorkerStatus, accepted: Iterable[Lease] = ()) -> list[Lease]:
        """List this worker for one more lease period, and return the sessions offered to it.

        An offer is repeated until it comes back in `accepted`, so a lost reply loses no session.
        """
        link = self._link
        offers = await scripts.advertise(
            link.control,
            link.owner,
            status,
            lease_ms=link.lease_ms,
            owned_sessions=link.owned_sessions,
            accepted=[*accepted, *self._repeated_offers],
        )
        # After a failover, Redis may have lost an acceptance and offer a running session again. To
        # begin it afresh would throw away the only copy of what Redis has lost.
        self._repeated_offers = [lease for lease in offers if link.holds(lease)]
        return [lease for lease in offers if not link.holds(lease)]

    async def withdraw(self) -> None:
        """Leave the registry now, and not only when the last advertisement expires."""
        control = self._link.control
        await control.command("ZREM", control.keys("workers"), self.process_id)

    async def give_up_sessions(self) -> None:
        """Leave the registry and end all leases now, so that the sessions move as after a crash."""
        await expire_worker(self._link.control, self.process_id)

    async def describe_move(self, lease: Lease) -> Move | None:
        """For a successor that has yet to take over. Returns None if the session is gone."""
        partition = self._link.control.partition(lease.session_id)
        key = partition.keys("session", lease.session_id)
        fields = SessionField.PROBATION_LEVEL.value, "worker", "worker_until", "opened_at"
        level, worker, until, opened_at = await partition.command("HMGET", key, *fields)
        if None in (level, worker, until, opened_at):
            return None
        # Only a session that has lost its worker is put on probation.
        return Move(
            "failover" if int(level) else "drain", worker.decode(), int(until), int(opened_at)
        )

    @contextlib.asynccontextmanager
    async def attach(self, lease: Lease) -> AsyncIterator[tuple[WorkerChannel, Handover]]:
        """Keep the lease while the block runs. The session's slot is free once it has ended."""
        async with self._link.attach(lease) as endpoint:
            yield Channel(endpoint), Handover(self._link, endpoint)
