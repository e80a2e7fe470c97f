"""SmolVLM2's 8-bit picture encoder, on tiny random weights."""

import numpy as np
import pytest
import torch
from transformers import SmolVLMConfig, SmolVLMForConditionalGeneration

from duplexfleet_workers.models.vision.smolvlm_network import TorchFrameEncoder
from duplexfleet_workers.models.vision.smolvlm_onnx import OnnxFrameEncoder


# Like the 2.2B model's, the second picture is not a whole number of patches wide.
@pytest.mark.parametrize("size_px", [32, 34])
def test_embeddings_are_close_to_torchs_and_ignore_the_batch(tmp_path, size_px):
    torch.manual_seed(0)
    sizes = {"intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = SmolVLMConfig(
        vision_config={"hidden_size": 48, "image_size": size_px, "patch_size": 4, **sizes},
        text_config={"model_type": "llama", "hidden_size": 32, "vocab_size": 16, **sizes},
        scale_factor=2,
        pad_token_id=0,
    )
    config.save_pretrained(tmp_path)  # The cache tells checkpoints apart by their files.
    model = SmolVLMForConditionalGeneration(config).requires_grad_(False).eval()
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)  # Biases and norms start as no-ops.
    frames = list(np.random.default_rng(0).integers(0, 256, (2, size_px, size_px, 3), np.uint8))
    encode = OnnxFrameEncoder(model, str(tmp_path))
    embeddings, expected = encode(frames), TorchFrameEncoder(model)(frames)
    for embedding, exact in zip(embeddings, expected, strict=True):
        assert ((embedding - exact).norm(dim=-1) / exact.norm(dim=-1)).max() < 0.03
    assert torch.equal(encode(frames[1:])[0], embeddings[1])
