"""The benchmarks run and count truly. Their figures are not judged here."""

import json
import sys

import pytest

from duplexfleet_ops.bench.load import Step, next_count
from duplexfleet_ops.bench.long.tenths import ratio
from duplexfleet_ops.bench.tracks import Track, tally
from tests.commands.leaky import DELAY_MS, LEAK_MIB
from tests.support.duplex import MIRROR
from tests.support.llm_servers import SMOL_LM
from tests.support.processes import run


def test_plane_reports_each_process():
    result = run("bench", "plane", "--sessions", 10, "--seconds", 1, "--frame-ms", 100, "--json")
    report = json.loads(result.stdout)
    assert report["frames"] == {"sent": 200, "lost": 0, "repeated": 0, "reordered": 0}
    assert set(report["cpu_us_per_frame"]) == {"gateway", "redis", "worker", "generator"}
    assert 0 < report["round_trip_ms"]["p50"] <= report["round_trip_ms"]["p99"]


def beside(what, *flags):
    small = "--sessions", 20, "--seconds", 0.5, "--frame-ms", 100, "--json", *flags
    result = run("bench", "plane", "--beside", what, *small, PYTHONPATH=f"{sys.prefix}/oracles")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_plane_gives_the_peer_and_the_fleet_the_same_work():
    report = beside("peer")
    assert report["frames"] == {"sent": 3 * 300, "lost": 0, "repeated": 0, "reordered": 0}
    assert set(report["cpu_over_peer"]) == {"gateway", "all"}


def test_plane_loses_nothing_beside_a_flood():
    assert beside("flood", "--resume")["frames"]["sent"] == 2 * 300


def test_idle_sessions_need_no_more_connections():
    report = beside("idle")
    # Four for each process, the launcher's, and the one that listens.
    assert 0 < report["20_sessions"]["redis_sockets"] <= 10


def test_load_finds_what_a_fleet_admits_and_what_it_answers_too_late(fleet):
    workers = [
        fleet.worker(*kind, wait=False)
        for kind in (("echo", "--slots", 2), ("lockstep", *MIRROR[1:]))
    ]
    where = "--url", fleet.gateway("--auth-token", "sesame").url, "--seconds", 0.5, "--json"
    for worker in workers:
        worker.wait_for_line("serving ")

    def found(*flags):
        result = run("bench", "load", *where, "--auth-token", "sesame", "--callers", 2, *flags)
        report = json.loads(result.stdout)
        return report["callers_held"], report["limited_by"]

    assert found("--late-ms", 60_000) == (2, "admission")
    assert found("--model", "mirror", "--late-ms", 60_000, "--max-callers", 2) == (
        2,
        "--max-callers",
    )
    assert found("--late-ms", 0.001, "--callers", 1)[0] == 0
    assert "check the token" in run("bench", "load", *where).stderr


@pytest.mark.parametrize("capacity", [0, 1, 5, 77, 1000, 5000])
def test_the_search_ends_within_a_tenth_of_the_capacity(capacity):
    held, failed, count = 0, None, 4
    while count is not None:
        held, failed = (count, failed) if count <= capacity else (held, count)
        count = next_count(held, failed, 4096)
    assert 0.9 * min(capacity, 4096) <= held <= capacity


def test_frames_that_were_sent_late_are_blamed_on_the_generator():
    causes = [Step(9, 0, *shares, {}).limit(0.01) for shares in ((0, 0), (0.5, 0), (0.5, 0.4))]
    assert causes == [None, "generator", "latency"]


def test_video_times_interactions():
    small = "--model preview --size 64x64 --seconds 4 --starts 1"
    result = run("bench", "video", *small.split(), "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert 0 < report["to_affected_chunk_ms"]["max"] <= report["to_its_playback_ms"]["max"] + 1


def test_a_long_call_shows_what_an_adapter_piles_up():
    leaky = "--adapter", "tests.commands.leaky:LeakyEcho"
    result = run("bench", "long", "--kind", "echo", "--usual", 2, *leaky, "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert list(report["stretches"])[-2:] == ["tenth 10", "fresh call"]
    first, *_, last, _ = report["stretches"].values()
    # Only lower bounds, which a slow machine cannot break. 18 frames come before the last tenth.
    assert last["p50_ms"] > 18 * DELAY_MS
    assert last["worker_mib"] - first["worker_mib"] > 14 * LEAK_MIB
    growth = report["memory_last_over_first"]
    assert growth["worker"]["p50"] > max(growth["gateway"]["p50"], 1.1)
    assert first["redis_mib"] > 0


def test_a_ratio_pairs_units_by_their_place():
    assert ratio([2, 30, 400], [1, 10, 100]) == {"p50": 3, "p25": 2.5, "p75": 3.5}


def test_a_long_call_refuses_the_flags_of_another_kind():
    result = run("bench", "long", "--kind", "echo", "--window-size", 2)
    assert "--window-size is not a flag of echo" in result.stderr


def test_the_tally_sees_each_kind_of_fault():
    caller = Track([0.0] * 5, arrivals=[(number, 0.0) for number in (0, 2, 1, 1, 4)])
    assert tally([caller]) == {"sent": 5, "lost": 1, "repeated": 1, "reordered": 1}


@pytest.mark.slow
def test_vision_and_its_baseline_do_the_same_work(half_size_smolvlm):
    small = "--sessions 1 --windows 1 --window-size 2 --max-new-tokens 8 --device cpu"
    result = run("bench", "vision", *small.split(), "--model", half_size_smolvlm, "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["windows"], report["identical_remarks"]) == (1, 1)


@pytest.mark.slow
def test_voice_and_its_baseline_do_the_same_work():
    small = f"--callers 1 --turns 1 --max-new-tokens 6 --device cpu --model {SMOL_LM}"
    result = run("bench", "voice", *small.split(), "--asr-model", "openai/whisper-tiny", "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["reply"]["tokens"], report["identical_replies"]) == (6, "2 of 2")
    for shares in (report["fleet_shares"], report["baseline_shares"]):
        assert sum(shares.values()) == pytest.approx(1, abs=0.03)
