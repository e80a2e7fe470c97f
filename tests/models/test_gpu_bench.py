"""The benchmarks of the GPU's paths, as far as a CPU can run them."""

import contextlib
import json
import subprocess
import sys
import time
import weakref

import pytest
import torch

from duplexfleet_bench import kv_cache
from duplexfleet_workers.models.gpu_bench import harness, helios, omni, pictures, report
from duplexfleet_workers.models.video.helios.network import HeliosNetwork
from duplexfleet_workers.models.vision.smolvlm_network import TorchFrameEncoder
from tests.support.bare_machine import run_module_with_only
from tests.support.decode_budgets import OperationLog

pytestmark = pytest.mark.filterwarnings("ignore:__array_wrap__")  # diffusers' scheduler causes it.

META = torch.device("meta")


def measured(*parts, budget_s=3600):
    return report.measure("cpu", parts, time.monotonic() + budget_s)


def billions(model):
    assert {tensor.device for tensor in (*model.parameters(), *model.buffers())} == {META}
    return round(sum(weight.numel() for weight in model.parameters()) / 1e9, 1)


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
    assert written["smolvlm"]["checks_passed"] == ["picture encoder"]
    assert [run["frames"] for run in written["smolvlm"]["runs"]] == [1, 8, 64]
    assert written["omni"]["plain"]["frame_ms"] > 0
    assert "needs diffusers" in written["helios"]["skipped"]
    assert "code in its checkpoint" in written["mage"]["skipped"]


def test_helios_is_timed_where_there_is_diffusers():
    figures, is_valid = measured("helios")
    assert (is_valid, figures["helios"]["eager"]["chunk_ms"] > 0) == (True, True)


def test_a_picture_encoder_that_mixes_its_frames_up_fails_its_check(monkeypatch):
    encode = TorchFrameEncoder.__call__
    monkeypatch.setattr(TorchFrameEncoder, "__call__", lambda *given: encode(*given)[::-1])
    figures, is_valid = measured("smolvlm")
    assert (is_valid, figures["smolvlm"]["checks_failed"]) == (False, ["picture encoder"])


def test_the_full_size_picture_encoder_gives_81_tokens_a_frame():
    model = pictures.random_smolvlm(pictures.SMOLVLM2_2B, META, torch.bfloat16).model
    assert billions(model) == 0.4
    states = torch.empty(1, model.vision_model.embeddings.num_patches, 1152, device=META)
    states = model.vision_model.encoder(states.bfloat16()).last_hidden_state
    assert model.connector(states).shape == (1, 81, 2048)


def test_the_full_size_helios_takes_a_chunk_of_the_default_size(monkeypatch):
    # diffusers turns autocast off, which the meta device does not know.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    parts = helios.random_helios(helios.HELIOS_14B, META, torch.bfloat16)
    assert (billions(parts.transformer), billions(parts.text_encoder)) == (14.3, 5.7)
    assert (parts.text_encoder.dtype, parts.vae.dtype) == (torch.bfloat16, torch.float32)
    assert sum(weight.nbytes for weight in parts.transformer.parameters()) < 29e9
    del parts.transformer.blocks[1:]  # They are all alike.
    network = HeliosNetwork(parts, META, torch.bfloat16)
    chunk, anchor, history = (
        torch.empty(1, network.channels, frames, 48, 80, device=META, dtype=torch.bfloat16)
        for frames in (9, 1, 19)
    )
    prompt = chunk.new_empty(1, 512, parts.text_encoder.config.d_model)
    timestep = torch.tensor(500, device=META)
    assert network.predict_flow(chunk, timestep, prompt, anchor, history).shape == chunk.shape


def test_the_full_size_omni_fits_an_h100_and_its_graph_would_stay_on_the_device():
    network = omni.random_omni(omni.QWEN3_OMNI_30B, META, torch.bfloat16)
    assert billions(network._model) == 34.7
    assert {weight.dtype for weight in network._model.parameters()} == {torch.bfloat16}
    del network.code_predictor._body.layers[1:]  # They are all alike.
    with OperationLog() as log:
        network.code_predictor._run_frame()  # The meta device refuses any read on the host.
    assert (log.devices, network.code_predictor._codes.shape) == ({"meta"}, (15,))


def test_a_model_that_does_not_fit_is_skipped_before_it_is_built(monkeypatch):
    monkeypatch.setattr(harness, "free_gpu_bytes", lambda device: 24e9)
    with pytest.raises(harness.CannotRunError, match="needs 43 GB more, and 24 GB are free"):
        harness.random_model(lambda: torch.nn.Linear(10**5, 10**5), torch.device("cuda"), 3)


def test_the_budget_stops_a_part_even_in_a_self_check_and_no_other_begins(monkeypatch):
    monkeypatch.setitem(report.PARTS, "slow", lambda _, c: c.passes("x", lambda: time.sleep(200)))
    figures, is_valid = measured("slow", "attention", budget_s=0.2)
    assert (is_valid, figures["slow"]["checks_failed"]) == (False, [])
    assert all("the time was up" in figures[part]["error"] for part in ("slow", "attention"))


def test_a_part_that_fails_leaves_no_weights_to_the_next(monkeypatch):
    built = []

    def build_and_fail(*_):
        built.append(weakref.ref(model := torch.nn.Linear(1, 1)))
        model.cycle = [model]
        raise MemoryError

    monkeypatch.setattr(report.log, "disabled", True)  # pytest would keep the logged traceback.
    monkeypatch.setitem(report.PARTS, "first", build_and_fail)
    monkeypatch.setitem(report.PARTS, "next", lambda *_: {"left": built[0]()})
    assert measured("first", "next")[0]["next"]["left"] is None


@pytest.mark.parametrize(
    "part", [lambda *_: 1 / 0, lambda _, c: {"x": c.passes("x", lambda: 1 / 0)}]
)
def test_a_failed_part_or_check_makes_the_run_unsound_and_the_rest_still_run(part, monkeypatch):
    monkeypatch.setitem(report.PARTS, "broken", part)
    figures, is_valid = measured("broken", "attention")
    assert (is_valid, figures["attention"]["int8_plain_gb_per_s"] >= 0) == (False, True)
    with pytest.raises(ValueError, match="there is no part 'tea'"):
        measured("tea")


@pytest.mark.slow
async def test_8_bits_hardly_change_a_real_models_perplexity():
    flags = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "passages": 2, "tokens": 128}
    figures, _ = await kv_cache.run(flags)
    assert 0 < abs(figures["perplexity"]["int8"] / figures["perplexity"]["exact"] - 1) < 0.02
