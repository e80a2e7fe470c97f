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

from duplexfleet.plane import scripts
from duplexfleet.plane.keys import Keys
from duplexfleet.plane.leases import Record
from duplexfleet.plane.writer import Write

SLOTS = {"w1": 1, "w2": 2, "w3": 2}
LIMIT = 3
LEASE_MS = 50_000
TERMS = '{"arrival_us": "", "max_waiting": 0}'
PICK = st.integers(0, 99)


@dataclass(eq=False)
class Claim:
    """What one process believes that it holds."""

    side: str
    process: str
    session: str
    fence: int
    is_heir: bool = False
    peer_fence: int = 0

    @property
    def holder(self):
        return self.side, self.process, self.session, self.fence


class Fleet(RuleBasedStateMachine):
    def __init__(self, client, prefix, seen):
        super().__init__()
        self.client, self.keys, self.seen = client, Keys(prefix), seen
        self.claims, self.sessions = [], []
        self.forget()

    def run(self, script, *args):
        return self.client.eval(script.source, 0, self.keys.prefix, *args)

    def record(self, session):
        return Record(session, 0, LIMIT, 30_000, "digest", "model")

    def fields(self, session):
        stored = self.client.hgetall(self.keys("session", session))
        return {name.decode(): value.decode() for name, value in stored.items()}

    def live(self, key):
        return {member.decode() for member in self.client.zrangebyscore(key, 1000, "+inf")}

    def pick(self, number, **wanted):
        found = [c for c in self.claims if all(getattr(c, k) == v for k, v in wanted.items())]
        return found[number % len(found)] if found else None

    def may_write(self, claim):
        return not self.run(scripts.APPEND, *claim.holder, *Write(1, []).arguments())

    @rule()
    def advertise(self):
        for worker, slots in SLOTS.items():
            held = sum(c.process == worker and not c.is_heir for c in self.claims)
            advert = worker, LEASE_MS, "kind", "model", slots, 1, "{}", "", held
            offers = self.run(scripts.ADVERTISE, *advert)
            for session, fence, is_heir, *_ in offers:
                self.claims = [
                    c for c in self.claims if c.holder[1:3] != (worker, session.decode())
                ]
                self.claims.append(Claim("worker", worker, session.decode(), fence, bool(is_heir)))
            self.run(scripts.ADVERTISE, *advert, *(session for session, *_ in offers))

    @rule(gateway=st.sampled_from(["g1", "g2"]))
    def admit(self, gateway):
        self.advertise()
        session = f"{len(self.sessions):032}"
        args = session, "model", gateway, LEASE_MS, TERMS, *self.record(session).fields()
        verdict, *_ = self.run(scripts.ADMIT, *args)
        self.seen[verdict] += 1
        if verdict == b"admitted":
            self.sessions.append(session)
            self.claims.append(Claim("gateway", gateway, session, 1))
            self.advertise()

    @precondition(lambda self: self.claims)
    @rule(number=PICK)
    def renew(self, number):
        claim = self.pick(number)
        side, process, session, fence = claim.holder
        state = 0, 0, 0, claim.peer_fence
        (synced,) = self.run(scripts.SYNC, side, process, LEASE_MS, session, fence, *state)
        if synced:
            claim.peer_fence = synced[3]
            return
        verdict = b"lost"
        if not claim.is_heir:
            record = self.record(session).fields() if side == "gateway" else ()
            slots = SLOTS.get(process, 0)
            args = *claim.holder, LEASE_MS, slots, *state, 0, 0, *record
            self.seen[verdict := self.run(scripts.REASSERT, *args)] += 1
        if verdict in (b"lost", b"replaced"):
            self.leave_as(claim, for_good=0)

    @precondition(lambda self: self.claims)
    @rule(number=PICK, dies=st.booleans())
    def lapse(self, number, dies):
        claim = self.pick(number)
        fields, role = self.fields(claim.session), "heir" if claim.is_heir else claim.side
        if (fields.get(role), fields.get(f"{role}_fence")) == (claim.process, str(claim.fence)):
            self.client.hset(self.keys("session", claim.session), f"{role}_until", 1)
            is_its_own_heir = role == "worker" and fields.get("heir") == claim.process
            places = [] if is_its_own_heir else [self.keys("worker_leases", claim.process)]
            for key in places if claim.side == "worker" else [self.keys("leases")]:
                self.client.zadd(key, {claim.session: 1}, xx=True)
        if dies:
            self.claims.remove(claim)

    @rule(number=PICK, side=st.sampled_from(["gateway", "worker"]))
    def name_an_heir(self, number, side):
        if claim := self.pick(number, side=side, is_heir=False):
            self.seen[self.run(scripts.PLACE, *claim.holder, 0, 0)] += 1
            self.advertise()

    @precondition(lambda self: self.pick(0, is_heir=True))
    @rule(number=PICK)
    def succeed(self, number):
        claim = self.pick(number, is_heir=True)
        self.run(scripts.INHERIT, *claim.holder)
        if self.run(scripts.SUCCEED, *claim.holder[1:], 0, 0):
            self.seen["succeeded"] += 1
            claim.is_heir = False
            assert self.may_write(claim)
        else:
            self.leave_as(claim, for_good=0)

    @precondition(lambda self: self.sessions)
    @rule(number=PICK, gateway=st.sampled_from(["g1", "g2"]))
    def resume(self, number, gateway):
        session = self.sessions[number % len(self.sessions)]
        if "gateway" in self.fields(session):
            self.client.hset(self.keys("session", session), "gateway_saved", 0)
        attempt = sum(self.seen.values())
        verdict, *_ = self.run(scripts.RESUME, gateway, session, "digest", attempt, 0, LEASE_MS)
        self.seen[verdict] += 1
        if verdict == b"resumed":
            self.claims = [c for c in self.claims if c.holder[1:3] != (gateway, session)]
            fence = int(self.fields(session)["gateway_fence"])
            self.claims.append(Claim("gateway", gateway, session, fence))

    @precondition(lambda self: self.claims)
    @rule(number=PICK, for_good=st.sampled_from([0, 1]))
    def leave(self, number, for_good):
        self.leave_as(self.pick(number), for_good)

    def leave_as(self, claim, for_good):
        self.run(scripts.LEAVE, *claim.holder, for_good, 60_000)
        self.claims.remove(claim)
        assert not self.may_write(claim)

    @precondition(lambda self: len(self.claims) > 3)
    @rule()
    def forget(self):
        for key in self.client.scan_iter(self.keys.prefix + "*", count=10_000):
            self.client.delete(key)

    @invariant()
    def never_two_owners_and_never_over_a_limit(self):
        writers = [claim for claim in self.claims if self.may_write(claim)]
        assert max(Counter((c.side, c.session) for c in writers).values(), default=0) <= 1
        assert not any(claim.is_heir for claim in writers)
        assert len(self.live(self.keys("leases"))) <= LIMIT
        for worker, slots in SLOTS.items():
            occupied = self.live(self.keys("worker_leases", worker))
            assert len(occupied) <= slots
            assert {claim.session for claim in writers if claim.process == worker} <= occupied

    @invariant()
    def no_slot_is_leaked(self):
        for worker in SLOTS:
            for session in self.live(self.keys("worker_leases", worker)):
                assert self.pick(0, process=worker, session=session)
        for key in self.client.scan_iter(self.keys.prefix + "*", count=10_000):
            assert self.client.pttl(key) > 0, key


def test_leases_fences_and_admission(disposable_fleet):
    seen, fleet = Counter(), disposable_fleet
    run_state_machine_as_test(
        lambda: Fleet(fleet.redis.client, fleet.prefix, seen),
        settings=settings(max_examples=60, stateful_step_count=50),
    )
    outcomes = b"at_capacity", b"placed", "succeeded", b"resumed", b"kept", b"rewrite", b"replaced"
    assert [outcome for outcome in outcomes if not seen[outcome]] == []
