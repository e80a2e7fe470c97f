"""The vision kind's picture encoders. Its language models run on the decoder that `text` times."""

from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, SmolVLMConfig

from duplexfleet_workers.models.common.buckets import logit_error, require_same_logits
from duplexfleet_workers.models.common.devices import pick_dtype
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.gpu_bench.harness import CannotRunError, median_ms, random_model
from duplexfleet_workers.models.vision.smolvlm_network import (
    HALF_PIXEL_RANGE,
    Pixels,
    TorchFrameEncoder,
)

SMOLVLM2_2B = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 384,
    "patch_size": 14,
}
TINY_SMOLVLM = SMOLVLM2_2B | {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "image_size": 84,
}
# Of the language model, only its width matters to the encoder.
_TEXT_SIZES = {"model_type": "llama", "hidden_size": 2048, "num_hidden_layers": 0, "vocab_size": 8}
_BATCH_FRAMES = 1, 8, 64  # The last is the most that a worker encodes in a step.
_COMPARED_FRAMES, _ROUNDS = 4, 3


def measure_smolvlm(device: torch.device, checks: SelfChecks) -> dict[str, object]:
    """Time the worker's encoder, and compare a batch with single frames in float32."""
    is_full_size, dtype = device.type == "cuda", pick_dtype("auto", device)
    sizes = SMOLVLM2_2B if is_full_size else TINY_SMOLVLM
    model = random_smolvlm(sizes, device, dtype)
    shape = max(_BATCH_FRAMES), sizes["image_size"], sizes["image_size"], 3
    frames = list(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    encoder = TorchFrameEncoder(model)

    def encode(count: int) -> None:
        encoder(frames[:count])[-1].cpu()

    runs = [{"frames": n, "ms": median_ms(partial(encode, n), _ROUNDS)} for n in _BATCH_FRAMES]
    embeddings = torch.cat(encoder(frames[:_COMPARED_FRAMES]))
    model.float().set_attn_implementation("eager")
    expected = torch.cat([_encode_plainly(model, frame) for frame in frames[:_COMPARED_FRAMES]])
    checks.passes("picture encoder", lambda: require_same_logits(embeddings, expected, dtype))
    return {
        "model": f"{'SmolVLM2-2.2B' if is_full_size else 'tiny SmolVLM2'}, random weights",
        "embedding_error": logit_error(embeddings, expected),
        "runs": runs,
    }


def measure_mage(device: torch.device, checks: SelfChecks) -> NoReturn:
    raise CannotRunError(
        "Mage-VL's encoder and gate exist only as code in its checkpoint, and this benchmark "
        "downloads nothing"
    )


def random_smolvlm(sizes: dict[str, int], device: torch.device, dtype: torch.dtype) -> Any:
    config = SmolVLMConfig(vision_config=sizes, text_config=dict(_TEXT_SIZES), scale_factor=3)
    build = partial(AutoModelForImageTextToText.from_config, config, dtype=dtype)
    return random_model(build, device)


@torch.inference_mode()
def _encode_plainly(model: Any, frame: Pixels) -> Tensor:
    values = torch.from_numpy(frame).to(model.device).permute(2, 0, 1) / HALF_PIXEL_RANGE - 1
    embedding: Tensor = model.get_image_features(values[None, None]).pooler_output[0]
    return embedding
