"""The scripts, against a real Redis, under any order of events that hypothesis can think of.

Time passes by moving a lease's end into the past, and Redis forgets by having its keys deleted.
"""

from collections import Counter
from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from duplexfleet.errors import Code
from duplexfleet.plane.admission.scripts import admit, advertise
from duplexfleet.plane.admission.status import WorkerDetails, WorkerStatus
from duplexfleet.plane.channel.lease import Lease, SessionRecord
from duplexfleet.plane.channel.scripts import (
    LeaseClaim,
    Owner,
    Reacquisition,
    append,
    leave,
    reacquire,
    sync,
)
from duplexfleet.plane.channel.writer import Write
from duplexfleet.plane.failover.scripts import (
    SuccessorSearch,
    choose_successor,
    locate_checkpoint,
    resume,
    take_ownership,
)
from duplexfleet.plane.redis.keys import SessionField
from tests.support.plane import BlockingConnection

SLOTS = {"w1": 1, "w2": 2, "w3": 2}
LIMIT = 3
LEASE_MS = 50_000
PICK = st.integers(0, 99)


@dataclass(eq=False)
class Belief:
    """A lease that one process believes it has."""

    side: str
    process: str
    session: str
    fence: int
    is_successor: bool = False
    peer_fence: int = 0

    @property
    def owner(self):
        return Owner(self.side, self.process)

    @property
    def lease(self):
        return Lease(self.session, self.fence)


class Fleet(RuleBasedStateMachine):
    def __init__(self, client, prefix, seen):
        super().__init__()
        connection = BlockingConnection(client, prefix)
        self.client, self.keys, self.call, self.seen = (
            client,
            connection.keys,
            connection.call,
            seen,
        )
        self.all_keys = connection.all_keys
        self.beliefs, self.sessions = [], []
        self.forget()

    def record(self, session):
        return SessionRecord(session, 1, LIMIT, 30_000, "digest", "model")

    def fields(self, session):
        stored = self.client.hgetall(self.keys("session", session))
        return {name.decode(): value.decode() for name, value in stored.items()}

    def live(self, key):
        return {member.decode() for member in self.client.zrangebyscore(key, 1000, "+inf")}

    def pick(self, number, **wanted):
        found = [b for b in self.beliefs if all(getattr(b, k) == v for k, v in wanted.items())]
        return found[number % len(found)] if found else None

    def replace_belief(self, new):
        others = [b for b in self.beliefs if (b.process, b.session) != (new.process, new.session)]
        self.beliefs = [*others, new]

    def may_write(self, belief):
        return not self.call(append, belief.owner, [(belief.lease, Write(1, []))])

    @rule()
    def advertise(self):
        for worker, slots in SLOTS.items():
            owned = sum(b.process == worker and not b.is_successor for b in self.beliefs)
            args = (
                Owner("worker", worker),
                WorkerStatus("kind", "model", slots, True, WorkerDetails()),
            )
            offers = self.call(advertise, *args, lease_ms=LEASE_MS, owned_sessions=owned)
            for offer in offers:
                self.replace_belief(
                    Belief("worker", worker, offer.session_id, offer.fence, offer.is_takeover)
                )
            self.call(advertise, *args, lease_ms=LEASE_MS, owned_sessions=owned, accepted=offers)

    @rule(gateway=st.sampled_from(["g1", "g2"]))
    def admit(self, gateway):
        self.advertise()
        session = f"{len(self.sessions):03}".ljust(32, "0")  # Each is in a partition of its own.
        args = Owner("gateway", gateway), session, "model", self.record(session)
        if isinstance(outcome := self.call(admit, *args, lease_ms=LEASE_MS), Lease):
            self.sessions.append(session)
            self.beliefs.append(Belief("gateway", gateway, session, outcome.fence))
            self.advertise()
        else:
            self.seen[outcome] += 1

    @precondition(lambda self: self.beliefs)
    @rule(number=PICK)
    def renew(self, number):
        belief = self.pick(number)
        claim = LeaseClaim(belief.session, belief.fence, peer_fence=belief.peer_fence)
        (report,) = self.call(sync, belief.owner, LEASE_MS, LEASE_MS, [claim])
        if report:
            belief.peer_fence = report.fence
            return
        outcome = Reacquisition.LOST
        if not belief.is_successor:
            outcome = self.call(
                reacquire,
                belief.owner,
                claim,
                lease_ms=LEASE_MS,
                slots=SLOTS.get(belief.process, 0),
                base_seq=0,
                base_generation=0,
                record=self.record(belief.session) if belief.side == "gateway" else None,
            )
            self.seen[outcome] += 1
        if outcome in (Reacquisition.LOST, Reacquisition.REPLACED):
            self.leave_as(belief, closes=False)

    @precondition(lambda self: self.beliefs)
    @rule(number=PICK, dies=st.booleans())
    def lapse(self, number, dies):
        belief = self.pick(number)
        fields = self.fields(belief.session)
        role = SessionField.SUCCESSOR if belief.is_successor else belief.side
        if (fields.get(role), fields.get(f"{role}_fence")) == (belief.process, str(belief.fence)):
            self.client.hset(self.keys("session", belief.session), f"{role}_until", 1)
            succeeds_itself = (
                role == "worker" and fields.get(SessionField.SUCCESSOR) == belief.process
            )
            slots = [] if succeeds_itself else [self.keys("worker_slots", belief.process)]
            for key in slots if belief.side == "worker" else [self.keys("fleet_reservations")]:
                self.client.zadd(key, {belief.session: 1}, xx=True)
        if dies:
            self.beliefs.remove(belief)

    @rule(number=PICK, side=st.sampled_from(["gateway", "worker"]))
    def choose_successor(self, number, side):
        if belief := self.pick(number, side=side, is_successor=False):
            args = belief.owner, belief.lease
            self.seen[
                self.call(choose_successor, *args, gateway_received_seq=0, only_make_room=False)
            ] += 1
            self.advertise()

    @precondition(lambda self: self.pick(0, is_successor=True))
    @rule(number=PICK)
    def take_over(self, number):
        belief = self.pick(number, is_successor=True)
        args = belief.owner, belief.lease
        self.call(locate_checkpoint, *args)
        if self.call(take_ownership, *args, generation=0, only_if_worker_lost=False):
            self.seen["took over"] += 1
            belief.is_successor = False
            assert self.may_write(belief)
        else:
            self.leave_as(belief, closes=False)

    @precondition(lambda self: self.sessions)
    @rule(number=PICK, gateway=st.sampled_from(["g1", "g2"]))
    def resume(self, number, gateway):
        session = self.sessions[number % len(self.sessions)]
        if "gateway" in self.fields(session):
            self.client.hset(self.keys("session", session), "gateway_saved", 0)
        outcome = self.call(
            resume,
            Owner("gateway", gateway),
            session,
            token_digest="digest",
            request_id=str(self.seen.total()),
            attempt=0,
            lease_ms=LEASE_MS,
        )
        self.seen["resumed" if isinstance(outcome, Lease) else outcome] += 1
        if isinstance(outcome, Lease):
            assert outcome.fence == int(self.fields(session)["gateway_fence"])
            self.replace_belief(Belief("gateway", gateway, session, outcome.fence))

    @precondition(lambda self: self.beliefs)
    @rule(number=PICK, closes=st.booleans())
    def leave(self, number, closes):
        self.leave_as(self.pick(number), closes)

    def leave_as(self, belief, closes):
        self.call(leave, belief.owner, belief.lease, closes=closes, retention_ms=60_000)
        self.beliefs.remove(belief)
        assert not self.may_write(belief)

    @precondition(lambda self: len(self.beliefs) > 3)
    @rule()
    def forget(self):
        for key in self.all_keys():
            self.client.delete(key)

    @invariant()
    def never_two_owners_and_never_over_a_limit(self):
        writers = [belief for belief in self.beliefs if self.may_write(belief)]
        assert max(Counter((b.side, b.session) for b in writers).values(), default=0) <= 1
        assert not any(belief.is_successor for belief in writers)
        assert len(self.live(self.keys("fleet_reservations"))) <= LIMIT
        for worker, slots in SLOTS.items():
            occupied = self.live(self.keys("worker_slots", worker))
            assert len(occupied) <= slots
            assert {belief.session for belief in writers if belief.process == worker} <= occupied

    @invariant()
    def no_slot_is_leaked(self):
        for worker in SLOTS:
            for session in self.live(self.keys("worker_slots", worker)):
                assert self.pick(0, process=worker, session=session)
        for key in self.all_keys():
            assert self.client.pttl(key) > 0, key


def test_leases_fences_and_admission(empty_fleet):
    seen, fleet = Counter(), empty_fleet
    run_state_machine_as_test(
        lambda: Fleet(fleet.redis.client, fleet.prefix, seen),
        settings=settings(max_examples=60, stateful_step_count=50),
    )
    outcomes = (
        *(Code.AT_CAPACITY, SuccessorSearch.APPOINTED, "took over", "resumed"),
        *(Reacquisition.KEPT, Reacquisition.REWRITE, Reacquisition.REPLACED),
    )
    assert [outcome for outcome in outcomes if not seen[outcome]] == []
