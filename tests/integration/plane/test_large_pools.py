"""Pools with more workers than an admission on a cluster reads."""

import contextlib
import uuid
from collections import Counter

import pytest

from duplexfleet.errors import Code
from duplexfleet.plane.admission import scripts
from duplexfleet.plane.admission.status import WorkerDetails, WorkerStatus
from duplexfleet.plane.channel.lease import Lease, SessionRecord
from duplexfleet.plane.channel.scripts import Owner, leave
from duplexfleet.plane.failover.scripts import SuccessorSearch, choose_successor, expire_worker
from duplexfleet.plane.redis.keys import CONTROL, SessionField
from tests.support.plane import BlockingConnection

GATEWAY, LEASE_MS = Owner("gateway", "g"), 50_000
MANY = 20


class Pools:
    def __init__(self, servers, prefix):
        connection = BlockingConnection(servers.client, prefix)
        self.client, self.keys, self.call = servers.client, connection.keys, connection.call

    def add(self, count, name="w", model="big", slots=1, recovery_slots=0, **status):
        ids = [f"{name}{number:03}" for number in range(count)]
        status = {"accepting": True, "details": WorkerDetails()} | status
        status = WorkerStatus("kind", model, slots, recovery_slots=recovery_slots, **status)
        for worker in ids:
            owner = Owner("worker", worker)
            self.call(scripts.advertise, owner, status, lease_ms=LEASE_MS, owned_sessions=0)
        return ids

    def admit(self, model="kind", max_waiting=0, **fields):
        session = uuid.uuid4().hex
        terms = {"lease_ms": LEASE_MS, "max_waiting": max_waiting}
        record = SessionRecord(session, 1, **fields)
        return self.call(scripts.admit, GATEWAY, session, model, record, **terms)

    def field(self, lease, name):
        return (self.client.hget(self.keys("session", lease.session_id), name) or b"").decode()

    def close(self, lease):
        for owner in (GATEWAY, Owner("worker", self.field(lease, "worker"))):
            self.call(leave, owner, lease, closes=True, retention_ms=LEASE_MS)

    def fail_over(self, lease):
        self.call(expire_worker, self.field(lease, "worker"))
        terms = {"gateway_received_seq": 0, "only_make_room": False}
        return self.call(choose_successor, GATEWAY, lease, **terms)


@pytest.fixture
def pools(fleet):
    return Pools(fleet.redis, fleet.prefix)


def test_every_slot_is_used_evenly_and_a_freed_one_is_found(pools):
    workers = pools.add(MANY, slots=2)
    for _ in range(2):
        leases = [pools.admit() for _ in workers]
        assert Counter(pools.field(lease, "worker") for lease in leases) == Counter(workers)
    assert pools.admit() is Code.AT_CAPACITY
    last = max(leases, key=lambda lease: pools.field(lease, "worker"))
    pools.close(last)
    assert pools.field(pools.admit(), "worker") == workers[-1]


def test_a_live_worker_is_found_behind_many_that_died_left_or_drain(pools):
    for worker in pools.add(MANY, "dead"):
        pools.client.delete(pools.keys("worker", worker))
    pools.client.zrem(pools.keys("workers"), *pools.add(MANY, "gone"))
    pools.add(MANY, "leaving")
    pools.add(MANY, "leaving", accepting=False)
    (live,) = pools.add(1, "live")
    assert pools.field(pools.admit(), "worker") == live
    assert pools.admit() is Code.AT_CAPACITY


def test_a_small_pool_is_found_beside_a_large_one(pools):
    pools.add(MANY)
    (small,) = pools.add(1, "x", model="small", slots=9)
    (able,) = pools.add(1, "y", aliases=("alias",))
    assert pools.field(pools.admit("small"), "worker") == small
    assert pools.field(pools.admit(required_alias="alias"), "worker") == able
    pools.client.hset(pools.keys("limits"), "model:big", 0)
    assert pools.field(pools.admit(), "worker") == small


def test_a_newcomer_passes_a_long_line_only_if_the_whole_pool_has_enough_slots(pools):
    for _ in range(2 * MANY - 1):
        pools.add(1, slots=0)
        assert not isinstance(pools.admit(max_waiting=99), Lease | Code)
    pools.add(MANY, slots=2)
    assert isinstance(pools.admit(), Lease)
    assert pools.admit() is Code.AT_CAPACITY


def test_a_caller_preempts_a_job_on_any_worker(pools):
    for _ in pools.add(MANY):
        pools.admit()
    pools.add(1, "z")
    job = pools.admit(is_job=1)
    assert pools.admit().position == 0
    assert pools.field(job, SessionField.TERMINATION) == "preempted"


def test_a_failover_finds_the_one_recovery_slot_of_a_full_pool(pools):
    leases = [pools.admit() for _ in pools.add(MANY, recovery_slots=1)]
    (overloaded,) = pools.add(1, "z", recovery_slots=2)
    pools.admit()
    assert pools.fail_over(leases[0]) is SuccessorSearch.APPOINTED
    assert pools.field(leases[0], SessionField.SUCCESSOR) == overloaded
    assert pools.fail_over(leases[1]) is SuccessorSearch.NO_SLOT


def test_totals_add_workers_up(pools):
    pools.add(3, slots=2)
    pools.admit()
    pools.add(1, "x", slots=2, details=WorkerDetails(voices=("ada",)))
    rows = pools.call(scripts.summarize_workers)
    totals = {t.status.details.voices: (t.workers, t.taken_slots, t.empty_slots) for t in rows}
    assert totals == {(): (3, 1, 5), ("ada",): (1, 0, 2)}


def test_on_a_cluster_the_work_does_not_grow_with_the_workers(cluster, monkeypatch):
    monkeypatch.setattr(scripts, "MIN_WORKERS_TO_KEEP_TOTALS", MANY)
    monkeypatch.setattr(scripts, "TOTALS_KEPT_MS_PER_WORKER", 1000)
    control = cluster.owner(CONTROL).client

    def workers_read():
        return control.info("commandstats").get("cmdstat_zcount", {"calls": 0})["calls"]

    @contextlib.contextmanager
    def counted(counts, name):
        before = workers_read()
        yield
        counts[name] = workers_read() - before

    def work_among(workers):
        pools, counts = Pools(cluster, uuid.uuid4().hex), {}
        pools.add(workers)
        with counted(counts, "admission"):
            lease = pools.admit()
        with counted(counts, "move"):
            assert pools.fail_over(lease) is SuccessorSearch.APPOINTED
        pools.add(workers, slots=0)
        with counted(counts, "refusal"):
            assert pools.admit() is Code.AT_CAPACITY
        pools.call(scripts.summarize_workers)
        with counted(counts, "second scrape"):
            assert sum(t.workers for t in pools.call(scripts.summarize_workers)) == workers
        return counts

    assert work_among(MANY) == work_among(3 * MANY)
