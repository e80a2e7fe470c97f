"""The text decoder on random weights: a Qwen3-4B on a GPU, and a tiny one on a CPU."""

import itertools
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from duplexfleet_workers.models.common.buckets import logit_error, require_same_logits
from duplexfleet_workers.models.common.devices import pick_dtype
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.common.text.checkpoints import decoder_for
from duplexfleet_workers.models.common.text.decoder import Generation, TextDecoder
from duplexfleet_workers.models.common.text.preallocation import dictated_logits, preallocate
from duplexfleet_workers.models.common.text.sampling import sampler

QWEN3_4B = {
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
TINY_QWEN3 = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}

_CONTEXT_TOKENS = 4096
_TEMPERATURE = 0.7
_COMPARED_PROMPT_TOKENS = 300, 70, 20, 1
_COMPARED_NEW_TOKENS = 8
_PLAIN_STEPS = 20
_CALLERS = 1, 8, 16
_H100_TARGET_TOKENS_PER_S = 150  # For each of eight callers.


def measure(device: torch.device, checks: SelfChecks) -> dict[str, object]:
    """Compare a worker's decoder with the plain one, and return each caller's tokens a second.

    Every caller samples an answer to a prompt of its own. Only the steps in which all of them get
    a token are timed.
    """
    is_full_size, dtype = device.type == "cuda", pick_dtype("auto", device)
    prompt_tokens, steps = (1000, 200) if is_full_size else (70, 3)
    plain = _random_decoder(QWEN3_4B if is_full_size else TINY_QWEN3, device, dtype)
    compared = _COMPARED_PROMPT_TOKENS, _COMPARED_NEW_TOKENS
    expected = dictated_logits(plain, *compared)
    plain_speeds = _time(plain, max(_CALLERS), prompt_tokens, min(steps, _PLAIN_STEPS))
    began_at = time.perf_counter()
    decoder = preallocate(plain, max(_CALLERS), _CONTEXT_TOKENS, checks)
    warm_up_s = time.perf_counter() - began_at
    logits = dictated_logits(decoder, *compared)
    checks.passes("text decoder", lambda: require_same_logits(logits, expected, dtype))
    return {
        "model": "Qwen3-4B, random weights" if is_full_size else "tiny Qwen3, random weights",
        "prompt_tokens": prompt_tokens,
        "logit_error": logit_error(logits, expected),
        "warm_up_s": round(warm_up_s, 2),
        "runs": [_time(decoder, count, prompt_tokens, steps) for count in _CALLERS],
        "h100_target_tokens_per_s_each_of_8": _H100_TARGET_TOKENS_PER_S,
        "plain_run": plain_speeds,
    }


def _random_decoder(sizes: dict[str, Any], device: torch.device, dtype: torch.dtype) -> TextDecoder:
    torch.manual_seed(0)
    config = Qwen3Config(**sizes, max_position_embeddings=262_144, tie_word_embeddings=True)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.generation_config.eos_token_id = None
    return decoder_for(model.requires_grad_(False).eval(), model.model)


def _time(decoder: TextDecoder, callers: int, prompt_tokens: int, steps: int) -> dict[str, float]:
    choices, tokens = random.Random(0), range(decoder.vocabulary_size)
    room = decoder.context_tokens - prompt_tokens
    jobs = [
        Generation([choices.choices(tokens, k=prompt_tokens)], room, choose=sampler(_TEMPERATURE))
        for _ in range(callers)
    ]
    began_at = time.perf_counter()
    while _step(decoder, jobs) < callers:
        pass
    times = [time.perf_counter()]
    for _ in range(steps):
        _step(decoder, jobs)
        times.append(time.perf_counter())
    decoder.step([])
    step_s = statistics.median(end - start for start, end in itertools.pairwise(times))
    return {
        "callers": callers,
        "tokens_per_s_each": round(steps / (times[-1] - times[0]), 1),
        "median_step_ms": round(1000 * step_s, 2),
        "prefill_ms_each": round(1000 * (times[0] - began_at) / callers, 1),
    }


def _step(decoder: TextDecoder, jobs: Sequence[Generation]) -> int:
    """Return how many tokens the step gave. It ends with a read, so the device is idle then."""
    count = 0
    for outcome in decoder.step(jobs):
        if isinstance(outcome, Exception):
            raise outcome
        count += len(outcome[0])
    return count
