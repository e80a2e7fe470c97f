"""Helios-Distilled on random weights: a chunk of the default size, eager and then compiled."""

import importlib.util
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForTextEncoding, T5Tokenizer, UMT5Config

from duplexfleet_workers.models.common.devices import pick_dtype
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.gpu_bench.harness import CannotRunError, median_ms, random_model
from duplexfleet_workers.models.video.helios.chunks import ChunkLoop
from duplexfleet_workers.models.video.helios.denoising import DenoisingConfig
from duplexfleet_workers.models.video.helios.network import HeliosNetwork, HeliosParts


@dataclass(frozen=True)
class HeliosSizes:
    text_encoder: dict[str, Any]
    transformer: dict[str, Any]
    vae: dict[str, Any]
    width_px: int
    height_px: int


# The defaults of diffusers' transformer and VAE are the published sizes.
HELIOS_14B = HeliosSizes(
    text_encoder={
        "vocab_size": 256_384,
        "d_model": 4096,
        "d_ff": 10_240,
        "num_layers": 24,
        "num_heads": 64,
    },
    transformer={},
    vae={},
    width_px=640,
    height_px=384,
)
TINY_HELIOS = HeliosSizes(
    text_encoder={"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2},
    transformer={
        "num_attention_heads": 2,
        "attention_head_dim": 12,
        "rope_dim": (4, 4, 4),
        "in_channels": 4,
        "out_channels": 4,
        "text_dim": 16,
        "freq_dim": 16,
        "ffn_dim": 16,
        "num_layers": 1,
    },
    # It takes pixels 2 by 2, which saves the costliest level and keeps the real ratios.
    vae={
        "patch_size": 2,
        "in_channels": 12,
        "out_channels": 12,
        "base_dim": 8,
        "z_dim": 4,
        "dim_mult": [1, 1, 1],
        "temperal_downsample": [True, True],
        "num_res_blocks": 0,
        "latents_mean": [0.3, -0.2, 0.1, -0.4],
        "latents_std": [1.5, 0.8, 1.2, 2.0],
    },
    width_px=64,
    height_px=64,
)

# A worker's defaults for the distilled checkpoint, from its second chunk on.
_DISTILLED = DenoisingConfig(
    stage_steps=(1, 1, 1),
    is_pyramid=True,
    is_distilled=True,
    amplifies_first_chunk=False,
    guidance_scale=1.0,
    uses_optimized_scale=False,
    zero_init_steps=0,
)
_PLAYBACK_FPS = 16
_PROMPT = "a field"
_ROUNDS = 2
_SPARE_GB = 24  # For the text encoder, and for the activations of the transformer and the VAE.


def measure(device: torch.device, checks: SelfChecks) -> dict[str, object]:
    """As in a worker, the blocks are compiled and checked only on CUDA."""
    is_full_size = device.type == "cuda"
    sizes = HELIOS_14B if is_full_size else TINY_HELIOS
    dtype = pick_dtype("auto", device)
    network = HeliosNetwork(random_helios(sizes, device, dtype), device, dtype)
    figures: dict[str, object] = {
        "model": f"{'Helios-Distilled' if is_full_size else 'tiny Helios'}, random weights",
        "size": f"{sizes.width_px}x{sizes.height_px}",
        "playback_frames_per_s": _PLAYBACK_FPS,
        "prompt_ms": median_ms(partial(network.encode_text, _PROMPT), _ROUNDS),
        "eager": _time_chunks(network, sizes),
    }
    compile_blocks = partial(network.compile_blocks, sizes.width_px, sizes.height_px)
    started_at = time.perf_counter()
    if is_full_size and checks.passes("compiled Helios blocks", compile_blocks):
        figures["compile_s"] = round(time.perf_counter() - started_at, 1)
        figures["compiled"] = _time_chunks(network, sizes)
    return figures


def random_helios(sizes: HeliosSizes, device: torch.device, dtype: torch.dtype) -> HeliosParts:
    if importlib.util.find_spec("diffusers") is None:
        raise CannotRunError("it needs diffusers, which is not installed")
    import diffusers

    def build_transformer() -> Any:
        default_dtype = torch.get_default_dtype()
        torch.set_default_dtype(dtype)  # In float32 it would first take twice the memory.
        try:
            model = diffusers.HeliosTransformer3DModel(**sizes.transformer)
        finally:
            torch.set_default_dtype(default_dtype)
        for name, weight in model.named_parameters():
            if set(name.split(".")) & set(model._keep_in_fp32_modules):  # As when it is loaded.
                weight.data = weight.data.float()
        return model

    pieces = "<pad>", "</s>", "<unk>", "▁"
    tokenizer = T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    text_config = UMT5Config(**{"vocab_size": len(pieces)} | sizes.text_encoder)
    build_text_encoder = partial(AutoModelForTextEncoding.from_config, text_config, dtype=dtype)
    return HeliosParts(
        transformer=random_model(build_transformer, device, _SPARE_GB),
        text_encoder=random_model(build_text_encoder, device),
        vae=random_model(partial(diffusers.AutoencoderKLWan, **sizes.vae), device),
        scheduler=diffusers.HeliosDMDScheduler(use_dynamic_shifting=True),
        tokenizer=tokenizer,
    )


def _time_chunks(network: HeliosNetwork, sizes: HeliosSizes) -> dict[str, float]:
    loop = ChunkLoop(
        network,
        _DISTILLED,
        width_px=sizes.width_px,
        height_px=sizes.height_px,
        seed=0,
        negative_prompt="",
    )
    prompt = network.encode_text(_PROMPT)
    chunk_ms = median_ms(lambda: list(loop.next_chunk(prompt)), _ROUNDS)
    return {"chunk_ms": chunk_ms, "frames_per_s": round(1000 * network.chunk_frames / chunk_ms, 1)}
