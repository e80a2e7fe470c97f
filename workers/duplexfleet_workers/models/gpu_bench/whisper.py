"""Whisper on random weights: encoding a batch of phrases, and decoding them."""

import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers

from duplexfleet_workers.models.common.devices import pick_dtype
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.voice.stt.whisper_batch import WhisperBatch, WhisperJob, WhisperRow
from duplexfleet_workers.models.voice.stt.whisper_network import FRAMES_PER_POSITION
from duplexfleet_workers.models.voice.stt.whisper_pool import preallocate_on_gpu
from duplexfleet_workers.models.voice.stt.whisper_torch import TorchWhisper

LARGE_V3_TURBO = {
    "vocab_size": 51_866,
    "num_mel_bins": 128,
    "d_model": 1280,
    "encoder_layers": 32,
    "decoder_layers": 4,
    "encoder_attention_heads": 20,
    "decoder_attention_heads": 20,
    "encoder_ffn_dim": 5120,
    "decoder_ffn_dim": 5120,
}
TINY_WHISPER = {
    "vocab_size": 68,
    "num_mel_bins": 80,
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "max_source_positions": 20,
    "max_target_positions": 200,
    "init_std": 0.3,
}
_SPECIAL_TOKENS = 8
_PHRASES, _NEW_TOKENS, _ROUNDS = 8, 24, 3


def measure(device: torch.device, checks: SelfChecks) -> dict[str, object]:
    sizes: dict[str, Any] = LARGE_V3_TURBO if device.type == "cuda" else TINY_WHISPER
    with TemporaryDirectory() as folder:
        save_random_whisper(Path(folder), sizes, device)
        network = TorchWhisper(folder, device, pick_dtype("auto", device))
    shape = _PHRASES, sizes["num_mel_bins"], FRAMES_PER_POSITION * network.window_positions
    features = np.random.default_rng(0).standard_normal(shape, np.float32)
    jobs = [WhisperJob(each, "en", (), _NEW_TOKENS) for each in features]
    figures: dict[str, object] = {"phrases": _PHRASES, "max_tokens_each": _NEW_TOKENS}
    pool = preallocate_on_gpu(network, checks)
    for path, used_pool in ({"plain": None} | ({"pooled": pool} if pool else {})).items():
        batch = WhisperBatch(network, used_pool)
        steps_ms = [_time_steps_ms(batch, jobs) for _ in range(_ROUNDS)][-1]
        figures[f"{path}_all_phrases_ms"] = round(sum(steps_ms), 1)
        figures[f"{path}_median_step_ms"] = round(statistics.median(steps_ms), 2)
    return figures


def save_random_whisper(folder: Path, sizes: dict[str, Any], device: torch.device) -> None:
    """Its special tokens are the last of its vocabulary, and its tokenizer knows only two marks."""
    end = sizes["vocab_size"] - _SPECIAL_TOKENS
    ids = {"eos_token_id": end, "pad_token_id": end, "decoder_start_token_id": end + 1}
    config = transformers.WhisperConfig(
        **sizes, **ids, bos_token_id=end, begin_suppress_tokens=None
    )
    torch.manual_seed(0)
    with device:
        model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=True,
        lang_to_id={"<|en|>": end + 2, "<|de|>": end + 3},
        task_to_id={"transcribe": end + 4},
        prev_sot_token_id=end + 5,
        no_timestamps_token_id=end + 7,
        **ids,
    )
    model.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(sizes["num_mel_bins"]).save_pretrained(folder)
    transformers.WhisperTokenizer(vocab={".": 0, "?": 1}, merges=[]).save_pretrained(folder)


def _time_steps_ms(batch: WhisperBatch, jobs: list[WhisperJob]) -> list[float]:
    rows, steps_ms = [WhisperRow(job) for job in jobs], []
    while rows:
        started_at = time.perf_counter()
        outcomes = batch.step(rows)
        steps_ms.append(1000 * (time.perf_counter() - started_at))
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        rows = [row for row in rows if row.outcome is None]
    return steps_ms
