"""Keys, limits, the line and jobs together, against a real Redis, under any order of events."""

import json
from collections import Counter
from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from duplexfleet.errors import Code
from duplexfleet.plane.admission import scripts
from duplexfleet.plane.admission.status import WorkerDetails, WorkerStatus
from duplexfleet.plane.channel.lease import Lease, SessionRecord
from duplexfleet.plane.channel.scripts import Owner, leave
from duplexfleet.plane.redis.keys import SessionField
from tests.support.plane import BlockingConnection

WORKERS = {"w1": ("big", 1), "w2": ("small", 1), "w3": ("small", 2)}
KEYS = {"one": {"max_sessions": 2}, "picky": {"models": ["big"]}, "any": {}}
SMALL_LIMIT, MAX_WAITING, LEASE_MS = 2, 3, 50_000
REQUESTS = st.tuples(
    *map(st.sampled_from, (["kind", "big", "small"], list(KEYS), [False, False, True]))
)
PICK = st.integers(0, 99)


@dataclass(eq=False)
class Request:
    id: str
    wanted: str
    key: str
    is_job: bool
    waiting_at: scripts.LinePosition | None = None
    model: str = ""

    def can_use(self, model):
        return self.wanted in ("kind", model) and model in KEYS[self.key].get("models", [model])


def blocked_until_time_passes(source):
    """A blocked line is opened by the rule `pass_time`, and not by the real clock."""
    return source.replace("local BLOCKED_MS = 100", "local BLOCKED_MS = 60000")


class Fleet(RuleBasedStateMachine):
    def __init__(self, client, prefix, seen):
        super().__init__()
        connection = BlockingConnection(client, prefix, blocked_until_time_passes)
        self.client, self.keys, self.call, self.seen = (
            client,
            connection.keys,
            connection.call,
            seen,
        )
        self.all_keys = connection.all_keys
        self.count, self.waiting, self.served = 0, [], []
        client.flushall()
        client.hset(self.keys("api_keys"), mapping={k: json.dumps(v) for k, v in KEYS.items()})
        client.hset(self.keys("limits"), "model:small", SMALL_LIMIT)
        for worker, (model, slots) in WORKERS.items():
            status = WorkerStatus("kind", model, slots, True, WorkerDetails())
            owner = Owner("worker", worker)
            self.call(scripts.advertise, owner, status, lease_ms=LEASE_MS, owned_sessions=0)

    def field(self, request, name):
        return (self.client.hget(self.keys("session", request.id), name) or b"").decode()

    def stop_waiting(self, request):
        line = request.waiting_at.line if request.waiting_at else ""
        self.call(scripts.stop_waiting, request.id, line, request.key)

    def ask(self, request):
        record = SessionRecord(
            request.id, int(request.id[3:]), key=request.key, is_job=int(request.is_job)
        )
        args = scripts.admit, Owner("gateway", "g"), request.id, request.wanted, record
        terms = {"lease_ms": LEASE_MS, "max_waiting": MAX_WAITING, "waiting_at": request.waiting_at}
        self.call(*args, **terms)  # As if its reply were lost.
        outcome = self.call(*args, **terms)
        if isinstance(outcome, scripts.LinePosition):
            request.waiting_at = outcome
            self.waiting += [request] * (request not in self.waiting)
            return False
        earlier = self.waiting[: self.waiting.index(request)] if request in self.waiting else None
        earlier = self.waiting if earlier is None or request.is_job else earlier
        self.waiting = [other for other in self.waiting if other is not request]
        if not isinstance(outcome, Lease):
            self.seen[outcome] += 1
            self.stop_waiting(request)
            return False
        request.model = self.field(request, "model")
        self.served.append(request)
        assert request.can_use(request.model)
        passed = [other for other in earlier if not other.is_job and other.can_use(request.model)]
        assert len(passed) <= sum(self.free(w) for w in WORKERS if WORKERS[w][0] == request.model)
        return True

    def free(self, worker):
        return WORKERS[worker][1] - self.client.zcard(self.keys("worker_slots", worker))

    @rule(requests=st.lists(REQUESTS, min_size=1, max_size=4))
    def arrive(self, requests):
        for request in requests:
            self.count += 1
            self.ask(Request(f"{self.count:03}{self.count:029}", *request))

    @rule(number=PICK)
    def ask_again(self, number):
        start = number % max(len(self.waiting), 1)
        for request in self.waiting[start:] + self.waiting[:start]:
            self.seen["waited"] += self.ask(request)

    @rule(number=PICK)
    def give_up(self, number):
        if self.waiting:
            request = self.waiting.pop(number % len(self.waiting))
            self.stop_waiting(request)

    @rule(number=PICK)
    def hang_up(self, number):
        if self.served:
            self.leave(self.served[number % len(self.served)])
        if number % 2:
            self.pass_time()
            self.ask_again(number // 2)

    def leave(self, request):
        self.served.remove(request)
        for side in ("gateway", "worker"):
            owner = Owner(side, self.field(request, side))
            self.call(leave, owner, Lease(request.id, 1), closes=True, retention_ms=60_000)

    @rule()
    def pass_time(self):
        self.client.delete(*(self.keys("line_blocked", name) for name in ("kind", "big", "small")))

    @invariant()
    def never_over_a_limit(self):
        callers = [request for request in self.served if not request.is_job]
        in_line = [request for request in self.waiting if not request.is_job]
        assert min(map(self.free, WORKERS)) >= 0
        assert sum(request.model == "small" for request in callers) <= SMALL_LIMIT
        assert sum(request.key == "one" for request in callers + in_line) <= 2
        assert not any(self.field(request, SessionField.TERMINATION) for request in callers)
        counted = {kind: waiting for kind, *waiting in self.call(scripts.count_waiting)}["kind"]
        assert counted == [len(in_line), len(self.waiting) - len(in_line)]

    def teardown(self):
        """Jobs give way and everyone is served in the end, and then nothing is left."""
        while self.waiting or self.served:
            self.seen["preempted"] += any(
                self.field(request, SessionField.TERMINATION) for request in self.served
            )
            for request in list(self.served):
                self.leave(request)
            self.pass_time()
            assert not self.waiting or any([self.ask(request) for request in list(self.waiting)])  # noqa: C419
        for pattern in ("*leases", "waiting*", "line:*"):
            assert self.all_keys(pattern) == []


def test_limits_hold_and_nobody_is_passed_or_forgotten(empty_fleet):
    seen, fleet = Counter(), empty_fleet
    run_state_machine_as_test(
        lambda: Fleet(fleet.redis.client, fleet.prefix, seen),
        settings=settings(max_examples=40, stateful_step_count=25),
    )
    outcomes = (
        Code.AT_CAPACITY,
        Code.TOO_MANY_SESSIONS,
        Code.MODEL_NOT_ALLOWED,
        "waited",
        "preempted",
    )
    assert [outcome for outcome in outcomes if not seen[outcome]] == []
