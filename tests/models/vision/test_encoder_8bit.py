"""SmolVLM2's 8-bit picture encoder, on tiny random weights."""

import numpy as np
import pytest
import torch
from transformers import SmolVLMConfig, SmolVLMForConditionalGeneration

from duplexfleet_workers.models.common.onnx import cache
from duplexfleet_workers.models.common.onnx.graph import writing_graph
from duplexfleet_workers.models.common.onnx.sessions import open_session
from duplexfleet_workers.models.vision.linear_8bit import linears_8bit, quantise_weight
from duplexfleet_workers.models.vision.smolvlm_network import TorchFrameEncoder
from duplexfleet_workers.models.vision.smolvlm_onnx import OnnxFrameEncoder


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def relative_errors(rows, expected):
    return (rows - expected).norm(dim=-1) / expected.norm(dim=-1)


@pytest.mark.parametrize("channels", [96, 40, 7])
def test_a_layer_is_close_on_rows_of_any_size_and_on_zeros(tmp_path, channels):
    layer = torch.nn.Linear(channels, 64).requires_grad_(False)
    layer.bias *= 1e-3
    with writing_graph(tmp_path / "layer.onnx") as graph:
        (result,) = linears_8bit(graph, graph.input("rows", np.float32, [1, 4, channels]), [layer])
        graph.node("Identity", result, outputs=[graph.output("result")])
    rows = torch.randn(1, 4, channels) * torch.tensor([0, 0.01, 1, 1000]).view(1, 4, 1)
    (result,) = open_session(tmp_path / "layer.onnx", 1).run(None, {"rows": rows.numpy()})
    assert relative_errors(torch.tensor(result), layer(rows)).max() < 0.02


def test_no_two_neighbouring_weights_overflow_16_bits_on_a_cpu_without_vnni():
    weight = torch.cat([torch.randn(500, 64), torch.ones(1, 64), torch.zeros(1, 64)])
    levels, scales = quantise_weight(weight)
    pairs = levels.int().unflatten(1, (-1, 2))
    for worst_inputs in (255 * (pairs > 0), 255 * (pairs < 0)):
        assert (pairs * worst_inputs).sum(-1).abs().max() < 2**15
    assert ((levels * scales[:, None] - weight).abs() <= 0.51 * scales[:, None]).all()


# Like the 2.2B model's, the second picture is not a whole number of patches wide.
@pytest.mark.parametrize("size_px", [32, 34])
def test_embeddings_are_close_to_torchs_and_ignore_the_batch(tmp_path, monkeypatch, size_px):
    monkeypatch.setattr(cache.constants, "HF_ASSETS_CACHE", tmp_path / "cache")
    sizes = {"intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = SmolVLMConfig(
        vision_config={"hidden_size": 48, "image_size": size_px, "patch_size": 4, **sizes},
        text_config={"model_type": "llama", "hidden_size": 32, "vocab_size": 16, **sizes},
        scale_factor=2,
        pad_token_id=0,
    )
    model = SmolVLMForConditionalGeneration(config).requires_grad_(False).eval()
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)  # Biases and norms start as no-ops.
    frames = list(np.random.default_rng(0).integers(0, 256, (2, size_px, size_px, 3), np.uint8))
    encode = OnnxFrameEncoder(model, str(tmp_path))
    embeddings, expected = encode(frames), TorchFrameEncoder(model)(frames)
    assert relative_errors(torch.stack(embeddings), torch.stack(expected)).max() < 0.03
    assert torch.equal(encode(frames[1:])[0], embeddings[1])
