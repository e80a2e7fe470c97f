"""Keys, limits, the line and jobs together, against a real Redis, under any order of events."""

import json
from collections import Counter
from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from duplexfleet.plane import scripts
from duplexfleet.plane.keys import Keys
from duplexfleet.plane.leases import Record

WORKERS = {"w1": ("big", 1), "w2": ("small", 1), "w3": ("small", 2)}
KEYS = {"one": {"max_sessions": 2}, "picky": {"models": ["big"]}, "any": {}}
SMALL_LIMIT, MAX_WAITING, LEASE_MS = 2, 3, 50_000
WISHES = st.tuples(
    *map(st.sampled_from, (["kind", "big", "small"], list(KEYS), [False, False, True]))
)
PICK = st.integers(0, 99)


@dataclass(eq=False)
class Wish:
    id: str
    wanted: str
    key: str
    is_job: bool
    arrival: str = ""
    line: str = ""
    model: str = ""

    def can_use(self, model):
        return self.wanted in ("kind", model) and model in KEYS[self.key].get("models", [model])


class Fleet(RuleBasedStateMachine):
    def __init__(self, client, prefix, seen):
        super().__init__()
        self.client, self.keys, self.seen = client, Keys(prefix), seen
        self.count, self.waiting, self.served = 0, [], []
        client.flushall()
        client.hset(self.keys("keys"), mapping={k: json.dumps(v) for k, v in KEYS.items()})
        client.hset(self.keys("limits"), "model:small", SMALL_LIMIT)
        for worker, (model, slots) in WORKERS.items():
            self.run(scripts.ADVERTISE, worker, LEASE_MS, "kind", model, slots, 1, "{}", "", 0)

    def run(self, script, *args):
        source = script.source.replace("line), BLOCKED_MS)", "line), 60000)")  # See `pass_time`.
        return self.client.eval(source, 0, self.keys.prefix, *args)

    def field(self, wish, name):
        return (self.client.hget(self.keys("session", wish.id), name) or b"").decode()

    def ask(self, wish):
        terms = json.dumps(
            {"arrival_us": wish.arrival, "line": wish.line, "max_waiting": MAX_WAITING}
        )
        record = Record(wish.id, int(wish.id), key=wish.key, is_job=int(wish.is_job))
        args = scripts.ADMIT, wish.id, wish.wanted, "g", LEASE_MS, terms, *record.fields()
        self.run(*args)  # As if its reply were lost.
        verdict, *rest = self.run(*args)
        self.seen[verdict] += 1
        if verdict == b"waiting":
            wish.arrival, wish.line = rest[2].decode(), rest[3].decode()
            self.waiting += [wish] * (wish not in self.waiting)
            return False
        earlier = self.waiting[: self.waiting.index(wish)] if wish in self.waiting else None
        earlier = self.waiting if earlier is None or wish.is_job else earlier
        self.waiting = [other for other in self.waiting if other is not wish]
        if verdict != b"admitted":
            self.run(scripts.GIVE_UP, wish.id, wish.line, wish.key)
            return False
        wish.model = self.field(wish, "model")
        self.served.append(wish)
        assert wish.can_use(wish.model)
        passed = [other for other in earlier if not other.is_job and other.can_use(wish.model)]
        assert len(passed) <= sum(self.free(w) for w in WORKERS if WORKERS[w][0] == wish.model)
        return True

    def free(self, worker):
        return WORKERS[worker][1] - self.client.zcard(self.keys("worker_leases", worker))

    @rule(wishes=st.lists(WISHES, min_size=1, max_size=4))
    def arrive(self, wishes):
        for wish in wishes:
            self.count += 1
            self.ask(Wish(f"{self.count:032}", *wish))

    @rule(number=PICK)
    def ask_again(self, number):
        start = number % max(len(self.waiting), 1)
        for wish in self.waiting[start:] + self.waiting[:start]:
            self.seen["waited"] += self.ask(wish)

    @rule(number=PICK)
    def give_up(self, number):
        if self.waiting:
            wish = self.waiting.pop(number % len(self.waiting))
            self.run(scripts.GIVE_UP, wish.id, wish.line, wish.key)

    @rule(number=PICK)
    def hang_up(self, number):
        if self.served:
            self.leave(self.served[number % len(self.served)])
        if number % 2:
            self.pass_time()
            self.ask_again(number // 2)

    def leave(self, wish):
        self.served.remove(wish)
        for side in ("gateway", "worker"):
            self.run(scripts.LEAVE, side, self.field(wish, side), wish.id, 1, 1, 60_000)

    @rule()
    def pass_time(self):
        self.client.delete(*(self.keys("line_blocked", name) for name in ("kind", "big", "small")))

    @invariant()
    def never_over_a_limit(self):
        callers = [wish for wish in self.served if not wish.is_job]
        in_line = [wish for wish in self.waiting if not wish.is_job]
        assert min(map(self.free, WORKERS)) >= 0
        assert sum(wish.model == "small" for wish in callers) <= SMALL_LIMIT
        assert sum(wish.key == "one" for wish in callers + in_line) <= 2
        assert not any(self.field(wish, "dismissal") for wish in callers)
        counted = {kind: waiting for kind, *waiting in self.run(scripts.WAITING)}[b"kind"]
        assert counted == [len(in_line), len(self.waiting) - len(in_line)]

    def teardown(self):
        """Jobs give way and everyone is served in the end, and then nothing is left."""
        while self.waiting or self.served:
            self.seen["preempted"] += any(self.field(wish, "dismissal") for wish in self.served)
            for wish in list(self.served):
                self.leave(wish)
            self.pass_time()
            assert not self.waiting or any([self.ask(wish) for wish in list(self.waiting)])  # noqa: C419
        for pattern in ("*leases", "waiting*", "line:*"):
            assert list(self.client.scan_iter(self.keys.prefix + pattern, count=10_000)) == []


def test_limits_hold_and_nobody_is_passed_or_forgotten(disposable_fleet):
    seen, fleet = Counter(), disposable_fleet
    run_state_machine_as_test(
        lambda: Fleet(fleet.redis.client, fleet.prefix, seen),
        settings=settings(max_examples=40, stateful_step_count=25),
    )
    outcomes = b"at_capacity", b"too_many_sessions", b"model_not_allowed", "waited", "preempted"
    assert [outcome for outcome in outcomes if not seen[outcome]] == []
