"""The WebRTC benchmarks run. Their figures are not judged here."""

import json

import pytest


def report_of(bench, *arguments):
    result = bench(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_plane_reports_webrtc_calls_and_websocket_calls_beside_them(bench):
    report = report_of(bench, "plane", "--transport", "webrtc", "--sessions", 2, "--seconds", 1.6)

    assert set(report["core_percent_each"]) == {"gateway", "redis", "worker", "generator"}
    assert report["core_percent_each"]["gateway"] > 0
    assert bool(report["calls_for_a_gateway_core"]) == bool(report["rounds_in_real_time"])
    assert report["calls_ended"] == 0
    assert report["websocket_frames"] == {"sent": 640, "lost": 0, "repeated": 0, "reordered": 0}


@pytest.mark.slow
def test_loss_hears_speech_and_times_a_call_on_both_paths(bench):
    small = "--sentences", 1, "--seconds", 2, "--asr-model", "openai/whisper-tiny"
    report = report_of(bench, "loss", *small, "--part", "tuning", "--device", "cpu")

    assert set(report["words_said"]) == {"all", "en", "es", "fr"}
    assert set(report["word_error_percent"]) == {"clean", "lossy"}
    assert report["clean_call"]["packets_lost_percent"] == 0 < report["packets_lost_percent"]
    assert len(report["lossy_call"]["median_ms_by_fifth"]) == 5


def test_webrtc_is_measured_on_one_redis_and_beside_nothing_else(bench):
    assert "neither --beside" in bench("plane", "--transport", "webrtc", "--cluster").stderr
