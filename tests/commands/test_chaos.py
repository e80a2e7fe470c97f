"""`bench chaos` passes on the fleet as it is, and fails on one that is broken on purpose."""

import json

import pytest

from duplexfleet.errors import SetupError
from duplexfleet_ops.bench.chaos.campaign import ChaosBenchSettings, plan
from duplexfleet_ops.bench.chaos.faults import FAULTS
from tests.support.processes import run

SMALL = "--sessions", 6, "--lease-ttl", 1, "--json"

UNFENCED = """
import hashlib
from duplexfleet.plane.scripts import APPEND

fence = "holder ~= process or own_fence ~= fence or "
assert fence in APPEND.source
APPEND.source = APPEND.source.replace(fence, "")
APPEND.sha = hashlib.sha1(APPEND.source.encode()).hexdigest()
"""

REPEATING = """
from duplexfleet_workers.runtime.response import Repeats

Repeats.take = lambda self, content: False
"""


def broken_run(folder, patch, kind):
    """Python runs `patch` at the start of every process. The run stops at the first harm."""
    (folder / "sitecustomize.py").write_text(patch)
    result = run("bench", "chaos", *SMALL, "--kinds", kind, "--faults", 5, PYTHONPATH=str(folder))
    assert result.returncode == 1, result.stderr
    return json.loads(result.stdout)


def test_every_call_comes_through_every_kind_of_fault():
    result = run("bench", "chaos", *SMALL, "--faults", len(FAULTS))
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert report["events"].pop("sent") > 0
    assert {report["calls_lost"], report["keys_left"], *report["events"].values()} == {0}
    pauses = report["longest_echo_delay_ms_per_touched_call"]
    assert list(pauses) == list(FAULTS)
    del pauses["poison_session"]  # It may have had its workers to itself.
    assert all(pause["calls"] > 0 and pause["p50"] <= pause["p99"] for pause in pauses.values())


def test_it_fails_when_a_replaced_worker_can_write(tmp_path):
    assert broken_run(tmp_path, UNFENCED, "worker_frozen")["events"]["from_replaced_workers"] > 0


def test_it_fails_when_a_replay_skips_nothing(tmp_path):
    assert broken_run(tmp_path, REPEATING, "worker_killed")["events"]["repeated"] > 0


def test_the_seed_decides_the_order_and_no_kind_is_left_out():
    first, again, other = (plan(ChaosBenchSettings(seed=seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert (len(first), set(first)) == (100, set(FAULTS))
    with pytest.raises(SetupError, match="need as many --faults"):
        plan(ChaosBenchSettings(faults=3))


@pytest.mark.parametrize("flags", [{"kinds": "redis_cut,meteor"}, {"lease_ttl_s": "0.1"}])
def test_a_bad_flag_is_named(flags):
    with pytest.raises(SetupError, match=r"--(kinds|lease-ttl) is not valid"):
        ChaosBenchSettings.load(flags)
