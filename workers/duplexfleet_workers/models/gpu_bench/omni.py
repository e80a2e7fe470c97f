"""Qwen3-Omni on random weights: one spoken reply to a spoken question."""

import contextlib
import copy
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import pre_tokenizers

from duplexfleet_workers.models.common.devices import pick_dtype
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.gpu_bench.harness import random_model
from duplexfleet_workers.models.voice.omni.network import CHUNK_FRAMES, OmniInput, OmniNetwork


@dataclass(frozen=True)
class OmniSizes:
    """What differs from the defaults of transformers' configuration for each part."""

    audio_encoder: dict[str, Any]
    thinker: dict[str, Any]
    talker: dict[str, Any]
    code_predictor: dict[str, Any]
    vocoder: dict[str, Any]


QWEN3_OMNI_30B = OmniSizes(
    audio_encoder={},
    thinker={
        "vocab_size": 152_064,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "head_dim": 128,
    },
    talker={"head_dim": 128, "num_experts_per_tok": 6, "shared_expert_intermediate_size": 768},
    code_predictor={},
    vocoder={},
)
_TINY_LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
}
_TINY_EXPERTS = _TINY_LAYERS | {"num_experts": 8, "moe_intermediate_size": 8}
TINY_OMNI = OmniSizes(
    audio_encoder={
        "encoder_layers": 1,
        "encoder_ffn_dim": 16,
        "d_model": 40,
        "downsample_hidden_size": 4,
    },
    thinker=_TINY_EXPERTS | {"vocab_size": 300},
    talker=_TINY_EXPERTS | {"shared_expert_intermediate_size": 8},
    code_predictor=_TINY_LAYERS,
    vocoder=_TINY_LAYERS | {"decoder_dim": 32},
)

_SPECIAL_TOKENS = {
    "im_start_token_id": "<|im_start|>",
    "im_end_token_id": "<|im_end|>",
    "tts_pad_token_id": "<tts_pad>",
    "tts_bos_token_id": "<tts_text_bos>",
    "tts_eos_token_id": "<tts_text_eod>",
}
_AUDIO_TOKENS = "<|audio_start|>", "<|audio_pad|>", "<|audio_end|>"
_CONTROL_CODES = "pad_id", "bos_id", "eos_token_id", "nothink_id", "think_bos_id", "think_eos_id"
_CODEBOOKS, _CODEBOOK_ENTRIES, _MEL_BINS = 16, 2048, 128
_VOICE = "ethan"
_QUESTION_SAMPLES = 5 * 16_000
_FRAME_MS = 80
_SPARE_GB = 3


def measure(device: torch.device, checks: SelfChecks) -> dict[str, object]:
    """Time the same reply before and after the code predictor gets its graph."""
    is_full_size = device.type == "cuda"
    sizes, chunks = (QWEN3_OMNI_30B, 10) if is_full_size else (TINY_OMNI, 2)
    network = random_omni(sizes, device, pick_dtype("auto", device))
    question = 0.1 * np.random.default_rng(0).standard_normal(_QUESTION_SAMPLES, np.float32)
    inputs = network.inputs([network.tokenize_turn("user", "", question)])
    _time_reply(network, inputs, chunks=2)  # This warms up.
    figures: dict[str, object] = {
        "model": f"{'Qwen3-Omni-30B-A3B' if is_full_size else 'tiny Qwen3-Omni'}, random weights",
        "playback_frame_ms": _FRAME_MS,
        "plain": _time_reply(network, inputs, chunks),
    }
    assert network.code_predictor is not None
    network.code_predictor.capture(checks)
    if checks.passed:
        figures["graphed"] = _time_reply(network, inputs, chunks)
    return figures


def random_omni(sizes: OmniSizes, device: torch.device, dtype: torch.dtype) -> OmniNetwork:
    """Neither its text nor its speech ever ends by itself. Its tokens are single bytes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = transformers.Qwen2Tokenizer(vocab={t: n for n, t in enumerate(alphabet)}, merges=[])
    tokenizer.add_tokens([*_SPECIAL_TOKENS.values(), *_AUDIO_TOKENS], special_tokens=True)
    config = _config(copy.deepcopy(sizes), tokenizer.get_vocab())

    def build() -> Any:
        model_class = transformers.Qwen3OmniMoeForConditionalGeneration
        model = model_class._from_config(config, dtype=dtype, attn_implementation="sdpa")
        del model.thinker.model.visual
        return model

    model = random_model(build, device, _SPARE_GB)
    for name, weight in model.named_parameters():
        if ".experts." in name or name.endswith(".gate.weight"):
            weight.normal_(0, 0.02)  # A router of zeros would send every token to the same experts.
    # A score of 0 is in the middle of the others, and only the highest can be sampled.
    model.thinker.lm_head.weight[config.im_end_token_id] = 0
    model.talker.codec_head.weight[config.talker_config.codec_eos_token_id] = 0
    return OmniNetwork(model, tokenizer, transformers.WhisperFeatureExtractor(_MEL_BINS))


def _config(sizes: OmniSizes, token_ids: dict[str, int]) -> Any:
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [24, 20, 20]}
    width = sizes.thinker["hidden_size"]
    thinker = {
        "audio_token_id": token_ids["<|audio_pad|>"],
        "text_config": sizes.thinker | {"rope_parameters": dict(rope)},
        "audio_config": sizes.audio_encoder | {"output_dim": width},
        "vision_config": {"depth": 0, "deepstack_visual_indexes": []},  # A worker drops it.
    }
    talker = {
        **{f"codec_{name}": _CODEBOOK_ENTRIES + n for n, name in enumerate(_CONTROL_CODES)},
        "speaker_id": {_VOICE: _CODEBOOK_ENTRIES + len(_CONTROL_CODES)},
        "num_code_groups": _CODEBOOKS,
        "thinker_hidden_size": width,
        "accept_hidden_layer": sizes.thinker["num_hidden_layers"] // 2,
        "spatial_merge_size": 2,
        "text_config": sizes.talker | {"rope_parameters": dict(rope)},
        "code_predictor_config": sizes.code_predictor | {"num_code_groups": _CODEBOOKS},
    }
    return transformers.Qwen3OmniMoeConfig(
        thinker_config=thinker,
        talker_config=talker,
        code2wav_config=sizes.vocoder,
        **{name: token_ids[token] for name, token in _SPECIAL_TOKENS.items()},
    )


def _time_reply(network: OmniNetwork, inputs: OmniInput, chunks: int) -> dict[str, float]:
    """Every timed frame comes with a text token, as at a reply's start, which is its worst case."""
    started_at, chunks_at = time.perf_counter(), list[float]()
    steps = network.generate(inputs, chunks * CHUNK_FRAMES + 1, 0.7, _VOICE, seed=0)
    with contextlib.closing(steps):
        while len(chunks_at) < chunks:
            if next(steps).waveform is not None:
                chunks_at.append(time.perf_counter())
    frame_s = (chunks_at[-1] - chunks_at[0]) / ((chunks - 1) * CHUNK_FRAMES)
    return {
        "first_audio_ms": round(1000 * (chunks_at[0] - started_at), 1),
        "frame_ms": round(1000 * frame_s, 1),
    }
