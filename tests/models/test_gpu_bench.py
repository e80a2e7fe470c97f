"""The benchmarks of the GPU's paths, as far as a CPU can run them."""

import json
import subprocess
import sys

import pytest

from duplexfleet_bench import kv_cache
from duplexfleet_workers.models.gpu_bench import report
from tests.support.bare_machine import run_module_with_only


def test_the_module_runs_on_a_bare_machine_and_writes_one_report(tmp_path):
    script = run_module_with_only("duplexfleet_workers.models.gpu_bench", "transformers")
    command = [sys.executable, "-c", script, "--device=cpu", "--output", tmp_path / "gpu.json"]
    subprocess.run(command, check=True)
    written = json.loads((tmp_path / "gpu.json").read_text())
    assert written.keys() > report.PARTS.keys()
    assert written["sizes"].startswith("tiny")
    assert [run["callers"] for run in written["text"]["runs"]] == [1, 8, 16]
    assert "text decoder" in written["text"]["checks_passed"]
    assert written["whisper"]["plain_all_phrases_ms"] > 0
    int8 = written["lockstep_int8"]
    assert 0 < int8["all_ready_after_crash_s"] <= int8["all_context_rebuilt_s"]


@pytest.mark.parametrize(
    "part", [lambda *_: 1 / 0, lambda _, c: {"x": c.passes("x", lambda: 1 / 0)}]
)
def test_a_failed_part_or_check_makes_the_run_unsound_and_the_rest_still_run(part, monkeypatch):
    monkeypatch.setitem(report.PARTS, "broken", part)
    figures, is_valid = report.measure("cpu", ["broken", "attention"])
    assert (is_valid, figures["attention"]["int8_plain_gb_per_s"] >= 0) == (False, True)
    with pytest.raises(ValueError, match="there is no part 'tea'"):
        report.measure("cpu", ["tea"])


@pytest.mark.slow
async def test_8_bits_hardly_change_a_real_models_perplexity():
    flags = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "passages": 2, "tokens": 128}
    figures, _ = await kv_cache.run(flags)
    assert 0 < abs(figures["perplexity"]["int8"] / figures["perplexity"]["exact"] - 1) < 0.02
