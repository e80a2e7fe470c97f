"""`bench chaos` passes on the fleet as it is, and fails on one that is broken on purpose."""

import json

import pytest

from duplexfleet.plane.redis.connection import open_connection
from duplexfleet.process.settings import RedisSettings
from duplexfleet_bench.chaos.faults import FAULTS
from duplexfleet_bench.chaos.records import leftovers
from tests.support.cluster import Cluster
from tests.support.processes import run

SMALL = "--sessions", 6, "--lease-ttl", 1, "--json"
ECHO_ONLY = "--lockstep-sessions", 0, "--video-sessions", 0

UNFENCED = """
import hashlib
from duplexfleet.plane.channel.scripts import APPEND

fence = "owner ~= process or tonumber(owner_fence) ~= fence or "
assert fence in APPEND.source
APPEND.source = APPEND.source.replace(fence, "")
APPEND.sha = hashlib.sha1(APPEND.source.encode()).hexdigest()
"""

REPEATING = """
from duplexfleet_workers.sdk.response import DeltasToSkip

DeltasToSkip.skip_if_sent = lambda self, content: False
"""


def broken_run(bench, folder, patch, kind):
    """Every gateway and worker runs `patch` as it starts. The run stops at the first harm."""
    (folder / "sitecustomize.py").write_text(patch)
    flags = *ECHO_ONLY, "--kinds", kind, "--faults", 5
    result = bench("chaos", *SMALL, *flags, PYTHONPATH=str(folder))
    assert result.returncode == 1, result.stderr
    return json.loads(result.stdout)


@pytest.mark.timeout(600)  # It restarts some thirty processes, which is slow on a busy machine.
def test_every_call_comes_through_every_kind_of_fault():
    result = run("bench", "chaos", *SMALL, "--faults", len(FAULTS))
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert list(report["events_by_kind_of_call"]) == ["echo", "lockstep", "video"]
    for events in report["events"], *report["events_by_kind_of_call"].values():
        assert events.pop("sent") > 0
        assert {report["calls_lost"], report["keys_left"], *events.values()} == {0}
    assert 0 < report["stock_calls"]["ended_with_their_socket"] < report["stock_calls"]["opened"]

    echo, lockstep, video = (
        report[f"longest_{kind}_delay_ms_per_touched_call"]
        for kind in report["events_by_kind_of_call"]
    )
    assert list(echo) == list(FAULTS)
    assert echo["worker_killed"]["p50"] <= echo["worker_killed"]["p99"]
    assert min(lockstep["worker_frozen"]["calls"], video["worker_sigterm"]["calls"]) > 0
    untouched = {f for f in FAULTS if not any(kind[f]["calls"] for kind in (echo, lockstep, video))}
    # The poison may have had its workers to itself, and the first gateway may have had no call.
    assert untouched <= {"poison_session", "gateway_cut_off"}


@pytest.mark.timeout(180)
def test_every_call_comes_through_a_clusters_faults(bench):
    kinds = ["redis_failover", "slots_moved", "node_added", "worker_killed_in_move"]
    faults = "--kinds", ",".join(kinds), "--faults", len(kinds)
    result = bench("chaos", "--cluster", *SMALL, *ECHO_ONLY, *faults)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert report["events"].pop("sent") > 0
    assert {report["calls_lost"], report["keys_left"], *report["events"].values()} == {0}
    assert set(report["longest_echo_delay_ms_per_touched_call"]) == set(kinds)


async def test_a_key_that_is_left_on_any_primary_is_found(tmp_path):
    with Cluster(tmp_path, has_replicas=False) as cluster:
        async with open_connection(RedisSettings(redis_url=cluster.url)) as connection:
            tags = connection.server.cluster.primaries.values()
            keys = [connection.shard(tag).keys("input", tag) for tag in tags]
            keys.append(connection.keys("name", "a-call"))
            for key in keys:
                cluster.client.set(key, "")
            assert sorted(await leftovers(connection)) == sorted(keys)


def test_it_fails_when_a_replaced_worker_can_write(bench, tmp_path):
    report = broken_run(bench, tmp_path, UNFENCED, "worker_frozen")
    assert report["events"]["from_replaced_workers"] > 0


def test_it_fails_when_a_replay_skips_nothing(bench, tmp_path):
    assert broken_run(bench, tmp_path, REPEATING, "worker_killed")["events"]["repeated"] > 0
