"""The decoder on ONNX Runtime, against transformers in float32, on tiny random language models."""

import logging
import os

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants
from hypothesis import given, settings
from hypothesis import strategies as st

from duplexfleet_workers.models.common.onnx.graph import writing_graph
from duplexfleet_workers.models.common.onnx.linear import (
    blockwise_linears,
    quantise_in_pairs,
    rowwise_linears,
)
from duplexfleet_workers.models.common.onnx.sessions import open_session
from duplexfleet_workers.models.common.text import onnx_graph
from duplexfleet_workers.models.common.text.decoder import Generation, PromptCache
from duplexfleet_workers.models.common.text.onnx_network import OnnxNetwork
from duplexfleet_workers.models.common.text.torch_network import TorchNetwork
from duplexfleet_workers.models.voice.llm.loading import load_decoder
from tests.models.common.test_decoder import decode

CPU = torch.device("cpu")
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def save(folder, family="Llama", **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 96, "intermediate_size": 80, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    rest = {"max_position_embeddings": 400, "initializer_range": 0.1}
    tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    config = getattr(transformers, f"{family}Config")(**sizes | heads | rest | tokens | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim == 1:  # Norms begin as ones and biases as zeros, which would hide a mix-up.
            weight += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


def load(folder, is_quantised=True):
    return load_decoder(str(folder), CPU, torch.float32, is_quantised)


def logits_of(decoder, prompt, count=4):
    """The logits after `prompt`, and after each of the tokens 1, 2, 3 and so on that follow it."""
    seen = []

    def choose(logits):
        seen.append(logits.clone())
        return len(seen)

    _, finished = decode(decoder, {Generation([prompt], count, choose=choose): (0, 999)})
    assert list(finished.values()) == [True]
    return torch.stack(seen)


@pytest.fixture(params=["AVX2", "AVX512"])
def either_cpu(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: request.param)


@pytest.fixture
def assets(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Llama", {"tie_word_embeddings": True}),
        ("Llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE}),
        ("Mistral", {"sliding_window": None}),
        ("Qwen2", {}),
        ("Qwen3", {}),
        ("SmolLM3", {"no_rope_layers": [1, 0]}),
    ],
)
def test_each_architecture_gives_nearly_the_logits_of_float32(
    tmp_path, either_cpu, family, options
):
    stock = save(tmp_path, family, **options)
    prompt = np.random.default_rng(0).integers(1, 50, 254).tolist()  # The cache grows after it.
    expected = stock(torch.tensor([[*prompt, 1, 2, 3]])).logits[0, -4:]
    errors = (logits_of(load(tmp_path), prompt) - expected).norm(dim=1) / expected.norm(dim=1)
    assert 0.001 < errors.min() <= errors.max() < 0.06


@pytest.mark.parametrize(
    ("family", "options", "is_quantised"),
    [
        ("Llama", {}, False),
        ("Llama", {"hidden_act": "gelu"}, True),
        ("Llama", {"head_dim": 8}, True),
        ("Llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, True),
        ("Olmo2", {}, True),
    ],
)
def test_float32_and_what_has_no_graph_stay_exact(tmp_path, family, options, is_quantised):
    stock, decoder = save(tmp_path, family, **options), load(tmp_path, is_quantised)
    assert isinstance(decoder.network, TorchNetwork)
    expected = stock(torch.tensor([[5, 6, 1, 2, 3]])).logits[0, -4:]
    torch.testing.assert_close(logits_of(decoder, [5, 6]), expected, atol=1e-4, rtol=0)


PROMPTS = st.lists(st.integers(1, 49), min_size=1, max_size=20)
TURNS = st.tuples(PROMPTS, st.integers(0, 4), st.sampled_from([1, 3, 999]))


def test_a_conversation_is_the_same_alone_as_among_callers_who_join_and_cancel(
    tmp_path, either_cpu
):
    save(tmp_path)
    decoder = load(tmp_path)
    assert isinstance(decoder.network, OnnxNetwork)

    @settings(max_examples=25)
    @given(st.lists(st.lists(TURNS, min_size=2, max_size=2), min_size=2, max_size=4))
    def check(callers):
        histories, caches = [[] for _ in callers], [PromptCache() for _ in callers]
        for turns in zip(*callers, strict=True):
            schedule = {
                Generation([history + added], 6, cache): (start, start + stay)
                for (added, start, stay), history, cache in zip(
                    turns, histories, caches, strict=True
                )
            }
            said, finished = decode(decoder, schedule)
            for job in schedule:
                alone = Generation(job.prompt, 6)
                expected = decode(decoder, {alone: (0, 999)})[0][alone]
                assert said[job] == expected[: None if job in finished else len(said[job])]
            histories = [job.prompt[0] + said[job] for job in schedule]

    check()


def test_a_bad_prompt_fails_alone(tmp_path, either_cpu):
    save(tmp_path)
    decoder, good = load(tmp_path), Generation([[5, 6, 7]], 8)
    expected = decode(decoder, {good: (0, 999)})[0][good]
    wrong_width = Generation([torch.zeros(3, 7)], 1)
    poison = Generation([torch.full((9, 96), torch.nan)], 4)
    said, finished = decode(decoder, {good: (0, 999), wrong_width: (1, 999), poison: (2, 999)})
    assert isinstance(finished[wrong_width], Exception)
    assert said[good] == expected


def test_a_checkpoint_is_converted_once_and_again_when_it_changes(tmp_path, assets, monkeypatch):
    save(folder := tmp_path / "model")
    first = logits_of(load(folder), [5])
    with monkeypatch.context() as patch:
        patch.delattr(onnx_graph, "write_graph")
        assert torch.equal(logits_of(load(folder), [5]), first)
    save(folder, initializer_range=0.2)
    os.utime(folder / "model.safetensors", (1, 1))
    assert not torch.equal(logits_of(load(folder), [5]), first)
    assert len(list(assets.glob("duplexfleet/*/*"))) == 2


def test_a_model_runs_where_its_graph_cannot_be_kept(tmp_path, assets, caplog):
    save(folder := tmp_path / "model")
    assets.write_text("No folder can be made here, even by root.")
    with caplog.at_level(logging.WARNING):
        assert logits_of(load(folder), [5]).isfinite().all()
    assert "cannot keep the converted model" in caplog.text


def test_what_a_killed_conversion_left_is_deleted_but_not_one_in_progress(tmp_path, assets):
    save(tmp_path / "first")
    load(tmp_path / "first")
    (graphs,) = assets.glob("duplexfleet/*")
    for name in ("killed", "running"):
        (graphs / f"converting-{name}" / "staged").mkdir(parents=True)
    os.utime(graphs / "converting-killed", (1, 1))
    save(tmp_path / "second")
    load(tmp_path / "second")
    assert [folder.name for folder in graphs.glob("converting-*")] == ["converting-running"]


def test_a_damaged_graph_says_what_to_delete(tmp_path, assets):
    save(folder := tmp_path / "model")
    load(folder)
    (graph,) = assets.rglob("*.onnx")
    graph.write_bytes(graph.read_bytes()[:100])
    with pytest.raises(ValueError, match=f"delete {graph.parent} to have it converted again"):
        load(folder)


@pytest.mark.parametrize("linears", [blockwise_linears, rowwise_linears])
def test_8_bit_layers_bear_huge_values_and_round_each_row_alone(tmp_path, linears):
    torch.manual_seed(0)
    layer = torch.nn.Linear(200, 40).requires_grad_(False)
    with writing_graph(file := tmp_path / "graph.onnx") as graph:
        (result,) = linears(graph, graph.input("rows", np.float32, [1, "row", 200]), [layer])
        graph.node("Identity", result, outputs=[graph.output("result")])
    session = open_session(file, 1)
    rows = torch.randn(1, 4, 200) * torch.tensor([1, 1000, 1, 0])[:, None]
    rows[0, 2, 7] = 30
    (together,) = session.run(None, {"rows": rows.numpy()})
    errors = (torch.from_numpy(together) - layer(rows)).norm(dim=-1) / layer(rows).norm(dim=-1)
    assert errors.max() < 0.03
    assert np.array_equal(session.run(None, {"rows": rows[:, :1].numpy()})[0], together[:, :1])


def test_a_huge_value_does_not_drown_the_others_of_its_block(tmp_path):
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 40, bias=False).requires_grad_(False)
    layer.weight[:, 7] = 0
    with writing_graph(file := tmp_path / "graph.onnx") as graph:
        rows_name = graph.input("rows", np.float32, [1, "row", 64])
        (result,) = blockwise_linears(graph, rows_name, [layer])
        graph.node("Identity", result, outputs=[graph.output("result")])
    rows = torch.randn(1, 16, 64)
    rows[..., 7] = 100
    (result,) = open_session(file, 1).run(None, {"rows": rows.numpy()})
    # Without the rotation the error is 22%.
    assert (torch.from_numpy(result) - layer(rows)).norm() / layer(rows).norm() < 0.12


def test_no_two_neighbouring_weights_can_overflow_16_bits():
    torch.manual_seed(0)
    levels, _ = quantise_in_pairs(torch.randn(500, 64).abs())
    assert 120 * 255 < levels.int().unflatten(1, (-1, 2)).sum(2).max() * 255 < 2**15
