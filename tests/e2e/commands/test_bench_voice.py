"""`bench voice` runs and counts truly. One small fleet stands for both it and its baseline."""

import contextlib
import json
import types

import pytest

from duplexfleet_bench.voice import beside_jobs, command
from tests.support.llm_servers import SMOL_LM

pytestmark = pytest.mark.slow

SMALL = f"--max-new-tokens 6 --device cpu --model {SMOL_LM} --asr-model openai/whisper-tiny".split()


@pytest.fixture(scope="module")
def url(module_in_process_fleet):
    module_in_process_fleet.worker("voice", "--slots", 8, "--max-lag", 3600, *SMALL)
    module_in_process_fleet.runner()
    return module_in_process_fleet.gateway().url


@pytest.fixture
def measure(bench, url, monkeypatch):
    fleet = types.SimpleNamespace(url=url)
    monkeypatch.setattr(command, "fleet_of", lambda *_: contextlib.nullcontext(fleet))
    for name in ("EVERYDAY", "LONG_ANSWERS"):
        monkeypatch.setattr(command, name, ["Who are you?"])

    def report_of(flags):
        result = bench("voice", *SMALL, "--turns", 1, "--callers", 1, *flags.split(), "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return report_of


def test_both_sides_answer_a_persons_question_alike(measure, url):
    report = measure(f"--release {url} --part tuning --tuned-baseline")
    assert (report["reply"]["tokens"], report["identical_replies"]) == (6, "1 of 1")
    assert min(report["first_audio_s"].values()) > 0.4  # No side skips the closing silence.
    assert report["speedup"] > 0
    assert report["speech"] == "human"
    for shares in (report["fleet_shares"], report["baseline_shares"]):
        assert sum(shares.values()) == pytest.approx(1, abs=0.03)


def test_a_caller_who_waits_too_long_is_not_held(measure):
    report = measure(
        "--release none --measure conversations --speech piper --seconds 1 --rounds 1 --late 0.1"
    )
    assert report["callers_held"] == {"fleet": [0]}
    assert report["steps"]["round 1, fleet, 1 callers"]["late"] == 1


def test_jobs_run_beside_a_caller_and_finish(measure, monkeypatch):
    monkeypatch.setattr(beside_jobs, "JOBS", 1)
    monkeypatch.setattr(beside_jobs, "_POLL_S", 0.05)
    report = measure("--measure jobs --speech piper --seconds 2")
    assert report["beside_jobs_over_alone"]["fleet"]["median"] > 0
    assert report["jobs_done_in_s"]["fleet"]["beside_a_caller"] > 0
