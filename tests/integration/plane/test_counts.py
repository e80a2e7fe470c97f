"""The counts that an operator sees agree with what admission does."""

import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duplexfleet.plane.admission import scripts
from duplexfleet.plane.admission.pools import count_pools
from duplexfleet.plane.admission.status import WorkerDetails, WorkerStatus
from duplexfleet.plane.channel.lease import Lease, SessionRecord
from duplexfleet.plane.channel.scripts import Owner, leave
from tests.support.plane import BlockingConnection
from tests.support.tenants import scrape
from tests.support.wire import dial

WORKERS = {"w1": ("voice", "big", 2), "w2": ("voice", "small", 3), "w3": ("video", "film", 2)}
GATEWAY, LEASE_MS = Owner("gateway", "g"), 50_000
LIMITS = "max_sessions", "model:voice", "model:small", "model:film"
NAMES = st.sampled_from(["voice", "big", "small", "video"])


@pytest.mark.parametrize("kind", ["voice", "video"])
def test_free_slots_are_the_callers_who_would_be_admitted(fleet, kind):
    @settings(max_examples=25, deadline=None, derandomize=True)
    @given(
        st.lists(st.tuples(NAMES, st.booleans(), st.booleans()), max_size=6),
        st.dictionaries(st.sampled_from(LIMITS), st.integers(0, 4)),
        st.integers(0, 5),
    )
    def check(earlier, limits, flag):
        connection = BlockingConnection(fleet.redis.client, fleet.prefix + uuid.uuid4().hex)
        call = connection.call

        def admit(model, is_job=False):
            session = uuid.uuid4().hex
            record = SessionRecord(session, 1, max_sessions=flag, is_job=int(is_job))
            outcome = call(scripts.admit, GATEWAY, session, model, record, lease_ms=LEASE_MS)
            return outcome if isinstance(outcome, Lease) else None

        for worker, offer in WORKERS.items():
            status = WorkerStatus(*offer, True, WorkerDetails())
            owner = Owner("worker", worker)
            call(scripts.advertise, owner, status, lease_ms=LEASE_MS, owned_sessions=0)
        still_open = 0
        for model, is_job, hangs_up in earlier:
            if (lease := admit(model, is_job)) and hangs_up:
                call(leave, GATEWAY, lease, closes=True, retention_ms=LEASE_MS)
            elif lease:
                still_open += lease.record.kind == kind
        for name, limit in limits.items():
            fleet.redis.client.hset(connection.keys("limits"), name, limit)
        if flag:
            call(scripts.announce_limit, flag, LEASE_MS)

        readers = scripts.summarize_workers, scripts.count_waiting, scripts.count_sessions
        readings = map(call, readers)
        (pool,) = (pool for pool in count_pools(*readings, limits) if pool.kind == kind)
        admitted = len(list(iter(lambda: admit(kind), None)))
        assert (pool.sessions, pool.free_slots) == (still_open, admitted)

    check()


async def test_commands_know_the_gateways_limit_and_the_gauge_ignores_it(fleet):
    fleet.worker("echo", "--slots", 8)
    gateway = fleet.gateway("--max-sessions", 1)
    async with dial(gateway, model="echo"):
        pool_row = fleet.command("top").stdout.splitlines()[3]
        assert pool_row.split() == ["echo", "1", "1", "8", "0", "0", "0"]
        gauges = await scrape(gateway.url)
    assert (gauges["fleet_free_slots", "echo"], gauges["fleet_sessions", "echo"]) == (7, 1)
