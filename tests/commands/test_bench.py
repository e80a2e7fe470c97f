"""The benchmarks run and count truly. Their figures are not judged here."""

import json

import pytest

from duplexfleet_ops.bench.plane import Caller, tally
from tests.support.llm_servers import SMOL_LM
from tests.support.processes import run


def test_plane_reports_each_process():
    result = run("bench", "plane", "--sessions", 10, "--seconds", 1, "--frame-ms", 100, "--json")
    report = json.loads(result.stdout)
    assert report["frames"] == {"sent": 200, "lost": 0, "repeated": 0, "reordered": 0}
    assert set(report["cpu_us_per_frame"]) == {"gateway", "redis", "worker", "generator"}
    assert 0 < report["round_trip_ms"]["p50"] <= report["round_trip_ms"]["p99"]


def test_video_times_interactions_and_watches_each_process():
    small = "--model preview --size 64x64 --seconds 4 --starts 1 --chunks 10"
    result = run("bench", "video", *small.split(), "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert 0 < report["to_affected_chunk_ms"]["max"] <= report["to_its_playback_ms"]["max"] + 1
    for process in ("worker", "gateway", "redis"):
        assert [mib > 0 for mib in report[f"{process}_mib_by_tenth"]] == [True] * 10


def test_the_tally_sees_each_kind_of_fault():
    caller = Caller(None, [0.0] * 5, b"", arrivals=[(number, 0.0) for number in (0, 2, 1, 1, 4)])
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
