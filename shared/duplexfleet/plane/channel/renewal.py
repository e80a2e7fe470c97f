"""Keeping a process's leases: renewing them, and reacquiring them after an outage."""

import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from duplexfleet.plane.channel import scripts
from duplexfleet.plane.channel.endpoint import Endpoint
from duplexfleet.plane.channel.lease import LeaseState
from duplexfleet.plane.channel.scripts import LeaseClaim, Owner, PeerReport, Reacquisition
from duplexfleet.plane.channel.status import Ending
from duplexfleet.plane.redis.connection import PipelinedConnection, RedisUnavailableError
from duplexfleet.process.settings import PlaneSettings

_HEARTBEATS_PER_LEASE = 3
_MAX_HEARTBEAT_S = 1.0
# A lease lasts three heartbeats or more, and is renewed at each. So an outage that makes a peer's
# lease lapse interrupts our own renewals for two heartbeats at least. This value leaves a margin.
_OUTAGE_HEARTBEATS = 1.8
_PEER_GRACE_LEASES = 2
# Slots and reservations last one lease period longer than the lease. When Redis stalls, all leases
# lapse together. Without the margin, a new caller could then be admitted into the slot of a session
# whose owner is about to reacquire it.
_CAPACITY_LEASES = 2
# On a cluster they are all on one primary, whose load must hardly grow with the calls in progress.
# So there they are renewed only this often, and they last for `--outage-timeout` beyond that, since
# no renewal gets past a partition that is away. Whichever side of a session outlives the other
# frees them, so they are left to lapse only if both die.
CLUSTER_CAPACITY_EVERY_S = 15.0
_MAX_CAPACITY_MS = 60_000  # The sets that hold them live no longer than this after a renewal.


class LeaseRenewer:
    """Moves each endpoint's lease between its states, and passes on what Redis says of the peer.

    Its calls raise `RedisUnavailableError`, and the link makes them again. While `may_renew` is
    false it does nothing: a worker whose model is stuck lets its leases lapse, so its sessions
    move.
    """

    def __init__(
        self, connection: PipelinedConnection, owner: Owner, settings: PlaneSettings
    ) -> None:
        lease_ttl_s, self._outage_timeout_s = settings.lease_ttl_s, settings.outage_timeout_s
        self.lease_ms = round(lease_ttl_s * 1000)
        self.heartbeat_s = min(_MAX_HEARTBEAT_S, lease_ttl_s / _HEARTBEATS_PER_LEASE)
        self.may_renew: Callable[[], bool] = lambda: True
        self.slots = 0  # A worker reacquires no more sessions than this. A gateway leaves it at 0.
        self.owner = owner
        self._connection = connection
        self._endpoints = weakref.WeakSet[Endpoint[Any]]()  # Those in the next round.
        self._next_round_at = 0.0

    async def sync(self, endpoints: Sequence[Endpoint[Any]]) -> None:
        """Renew the leases, and learn what each peer has written and is done with."""
        if not self.may_renew():
            return
        # A takeover may finish while this call is under way. The report then describes the session
        # as it was before, and is not used.
        were_taking_over = [endpoint.is_taking_over for endpoint in endpoints]
        claims = list(map(_claim_of, endpoints))
        now, trackers = time.monotonic(), [endpoint.lease_tracker for endpoint in endpoints]
        every_s, capacity_ms = self._capacity_terms()
        if every_s:
            self._renew_capacity_together(endpoints, now, every_s)
        due = trackers if any(tracker.capacity_due_at <= now for tracker in trackers) else []
        # This comes before the call, so that a request for another renewal meanwhile stands.
        for tracker in due:
            tracker.capacity_due_at = self._next_round_at
        try:
            reports = await scripts.sync(
                self._connection, self.owner, self.lease_ms, capacity_ms if due else 0, claims
            )
        except RedisUnavailableError:
            for tracker in due:
                tracker.capacity_due_at = 0.0
            raise
        for endpoint, was_taking_over, report in zip(
            endpoints, were_taking_over, reports, strict=True
        ):
            if report is not None:
                self._on_renewed(endpoint, was_invalid=False)
                if not was_taking_over:
                    _apply_report(endpoint, report)
            elif not endpoint.is_taking_over:
                self.invalidate_lease(endpoint)
            else:
                endpoint.status.end(Ending.TAKEOVER_FAILED)

    def invalidate_lease(self, endpoint: Endpoint[Any]) -> None:
        """Stop writing. The link's write loop reacquires the lease before the next write."""
        endpoint.lease_tracker.state = LeaseState.INVALID
        endpoint.request_write()

    async def reacquire(self, endpoint: Endpoint[Any]) -> None:
        """Only the write loop may call this, since a rewind must not overlap a write."""
        if not self.may_renew():
            return
        writer = endpoint.writer
        with writer.pinned():
            outcome = await scripts.reacquire(
                self._connection,
                self.owner,
                _claim_of(endpoint),
                lease_ms=self.lease_ms,
                slots=self.slots,
                base_seq=writer.outbox.released_seq,
                base_generation=writer.checkpoints.base_generation,
                record=endpoint.lease.record,
            )
            if outcome is Reacquisition.REWRITE:
                writer.rewind()
        if outcome is Reacquisition.REPLACED:
            endpoint.status.end(Ending.REPLACED)
        elif outcome is Reacquisition.LOST:
            endpoint.status.end(Ending.LEASE_LOST)
        else:
            endpoint.lease_tracker.state = LeaseState.VALID
            endpoint.lease_tracker.capacity_due_at = 0.0
            self._on_renewed(endpoint, was_invalid=True)

    def _renew_capacity_together(
        self, syncing: Sequence[Endpoint[Any]], now: float, every_s: float
    ) -> None:
        """Have all of this process's sessions synced at once, if a round of renewals is due.

        Their renewals then share a few calls of control, which cost far less than one for each.
        """
        if now >= self._next_round_at:
            self._next_round_at = now + every_s
            for endpoint in set(self._endpoints).difference(syncing):
                if not endpoint.status.ending:
                    endpoint.request_sync()
        self._endpoints.update(syncing)

    def _capacity_terms(self) -> tuple[float, int]:
        """How often slots and reservations are renewed, and for how many milliseconds."""
        margin_ms = _CAPACITY_LEASES * self.lease_ms
        if not self._connection.server.cluster:
            return 0.0, margin_ms
        lasts_ms = round((CLUSTER_CAPACITY_EVERY_S + self._outage_timeout_s) * 1000) + margin_ms
        return CLUSTER_CAPACITY_EVERY_S, min(lasts_ms, _MAX_CAPACITY_MS)

    def _on_renewed(self, endpoint: Endpoint[Any], was_invalid: bool) -> None:
        tracker, now = endpoint.lease_tracker, time.monotonic()
        if was_invalid or now - tracker.renewed_at > _OUTAGE_HEARTBEATS * self.heartbeat_s:
            # Whatever kept us from Redis has probably kept the peer away too. It gets time to
            # reacquire its lease, or every outage would set off a failover of every session.
            tracker.trusts_peer_until = now + _PEER_GRACE_LEASES * self.lease_ms / 1000
            endpoint.status.peer_missing.clear()
        tracker.renewed_at = now


def _claim_of(endpoint: Endpoint[Any]) -> LeaseClaim:
    lease, writer = endpoint.lease, endpoint.writer
    return LeaseClaim(
        lease.session_id,
        lease.fence,
        endpoint.done_seq,
        writer.outbox.stored_seq,
        writer.checkpoints.stored.generation,
        endpoint.lease_tracker.peer_fence,
    )


def _apply_report(endpoint: Endpoint[Any], report: PeerReport) -> None:
    status = endpoint.status
    if report.termination_code:
        status.terminate(report.termination_code)
    endpoint.lease_tracker.peer_fence = report.fence
    endpoint.on_peer_wrote(report.wrote_seq)
    endpoint.on_peer_done(report.done_seq)
    if report.presence == "closed":
        status.end(Ending.PEER_CLOSED)
    elif report.presence == "present":
        status.peer_missing.clear()
        status.peer_present.set()
    elif report.presence == "left" or time.monotonic() > endpoint.lease_tracker.trusts_peer_until:
        status.peer_present.clear()
        status.peer_missing.set()
