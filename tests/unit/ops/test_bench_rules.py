"""The benchmarks' arithmetic and plans, with no fleet."""

import json
import math
import subprocess
import sys

import pytest

from duplexfleet.errors import SetupError
from duplexfleet_bench.catalog import BENCHMARKS
from duplexfleet_bench.chaos.campaign import ChaosBenchSettings, plan
from duplexfleet_bench.chaos.faults import CLUSTER_FAULTS, FAULTS
from duplexfleet_bench.frame_times import FrameTimes, count_frames
from duplexfleet_bench.harness import perplexity_ratio
from duplexfleet_bench.load import LoadStep, next_count
from duplexfleet_bench.long.soak import ratio
from duplexfleet_bench.plane.on_cluster import redis_figures
from duplexfleet_bench.voice import conversations
from duplexfleet_bench.voice.conversations import Search, Step
from duplexfleet_bench.voice.turns import MeasuredTurn, Playback
from tests.support.in_process import run_in_process


@pytest.mark.parametrize("capacity", [0, 1, 5, 77, 1000, 5000])
def test_the_search_ends_within_a_tenth_of_the_capacity(capacity):
    sustained, failed, count = 0, None, 4
    while count is not None:
        sustained, failed = (count, failed) if count <= capacity else (sustained, count)
        count = next_count(sustained, failed, 4096)
    assert 0.9 * min(capacity, 4096) <= sustained <= capacity


def test_frames_that_were_sent_late_are_blamed_on_the_generator():
    causes = [LoadStep(9, 0, *shares, {}).limit(0.01) for shares in ((0, 0), (0.5, 0), (0.5, 0.4))]
    assert causes == [None, "generator", "latency"]


def test_a_ratio_pairs_units_by_their_place():
    assert ratio([2, 30, 400], [1, 10, 100]) == {"p50": 3, "p25": 2.5, "p75": 3.5}


def test_frame_counts_show_each_kind_of_fault():
    caller = FrameTimes([0.0] * 5, arrivals=[(number, 0.0) for number in (0, 2, 1, 1, 4)])
    assert count_frames([caller]) == {"sent": 5, "lost": 1, "repeated": 1, "reordered": 1}


def test_the_shared_keys_cost_what_their_node_uses_beyond_an_idle_one():
    cpu_us = {
        "gateway": 99,
        "primary_1": 50,
        "primary_2": 45,
        "shared_keys_node": 30,
        "idle_node": 25,
    }
    assert redis_figures(cpu_us, primaries=2) == {
        "redis_total_us_per_frame": 100,
        "busiest_percent": 55,
        "shared_keys_percent": 5,
        "shared_keys_with_idle_cost_percent": 24,
    }


def test_the_seed_decides_the_order_and_no_kind_is_left_out():
    first, again, other = (plan(ChaosBenchSettings(seed=seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert (len(first), set(first)) == (100, set(FAULTS))
    assert len(set(plan(ChaosBenchSettings(faults=14)))) == 14
    with pytest.raises(SetupError, match="need as many --faults"):
        plan(ChaosBenchSettings(faults=3))


def test_each_setup_of_redis_gets_only_the_faults_that_it_can_have():
    assert set(plan(ChaosBenchSettings(cluster=True))) == set(CLUSTER_FAULTS)
    with pytest.raises(SetupError, match="only with --cluster"):
        plan(ChaosBenchSettings(kinds="slots_moved"))
    with pytest.raises(SetupError, match="only without --cluster"):
        plan(ChaosBenchSettings(kinds="redis_address_moved", cluster=True))


@pytest.mark.parametrize("flags", [{"kinds": "redis_cut,meteor"}, {"lease_ttl_s": "0.1"}])
def test_a_bad_flag_is_named(flags):
    with pytest.raises(SetupError, match=r"--(kinds|lease-ttl) is not valid"):
        ChaosBenchSettings.load(flags)


@pytest.mark.parametrize(
    "report",
    [
        {"seed": 2**70},
        {"p99_ms": {"max": math.inf, "min": -math.inf}},
        {"model": "caf\u00e9\udcff"},
    ],
)
def test_a_report_keeps_its_values_as_json(monkeypatch, report):
    async def run(flags):
        return report, False

    monkeypatch.setitem(BENCHMARKS, "plane", BENCHMARKS["plane"]._replace(run=run))
    result = run_in_process("bench", "plane", "--json")
    assert (result.returncode, json.loads(result.stdout)) == (1, report)
    assert result.stdout.isascii()


def test_playback_has_a_gap_only_when_audio_comes_after_the_last_has_been_played():
    playback = Playback()
    for length_s, now in (1, 10), (2, 11), (1, 11.1):
        playback.add(length_s, now)
    assert playback.gap_s == 0
    playback.add(1, 14.55)
    assert (playback.gap_s, playback.ends_at) == pytest.approx((0.5, 15.55))


@pytest.mark.parametrize(("late", "gap_s", "is_held"), [(1, 0, True), (2, 0, False), (0, 1, False)])
def test_callers_are_held_with_no_gap_and_a_tenth_of_turns_late(late, gap_s, is_held):
    turns = [MeasuredTurn("", "", 1, [1 + 2 * (n < late)], Playback()) for n in range(10)]
    turns[-1].playback.gap_s = gap_s
    assert Step(2, late_s=2, turns=turns).is_held == is_held


async def test_each_round_finds_each_sides_most_callers(monkeypatch):
    most, tried = {"fleet": [5, 7, 6], "baseline": [1, 2, 1]}, []

    async def step(_, side, count, round_number):
        tried.append((side, count))
        wait_s = 1 if count <= most[side][round_number - 1] else 3
        return Step(count, 2, [MeasuredTurn("", "", 1, [wait_s], Playback())])

    monkeypatch.setattr(Search, "_step", step)
    monkeypatch.setattr(conversations, "_PAUSE_S", 0)
    report = await Search({side: side for side in most}, [], 1, 2, 8).report(rounds=3)
    assert report["callers_held"] == most
    assert report["callers_ratio"] == {"median": 5, "best": 6, "worst": 3.5}
    assert tried[:4] == [("fleet", 2), ("baseline", 2), ("fleet", 4), ("baseline", 1)]


def test_the_benchmarks_load_without_any_extra():
    absent = ["huggingface_hub", "onnx", "onnxruntime", "piper", "torch", "transformers"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); "
    script += "import duplexfleet_bench.catalog"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_perplexity_ratio_has_the_interval_of_the_paired_differences():
    # The differences are 0.1 and 0.3, so their mean is 0.2 and its standard error 0.1.
    ratio = perplexity_ratio([2.1, 5.3], [2.0, 5.0])
    assert ratio == {"mean": 1.2214, "low": 1.004, "high": 1.4859}
    assert perplexity_ratio([2.1], [2.0]) == {"mean": 1.1052}
