"""Checks and times the text decoder on random weights: a Qwen3-4B on a GPU, a tiny one on a CPU.

It needs only torch, numpy and transformers, and triton for the kernel:

    python -m duplexfleet_workers.models.common.text.bench --callers 1 8
"""

import argparse
import itertools
import json
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from duplexfleet_workers.models.common.buckets import logit_error, require_same_logits
from duplexfleet_workers.models.common.devices import pick_device, pick_dtype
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


def bench_text_decoder(
    device: torch.device,
    callers: Sequence[int] = (1, 8, 16),
    prompt_tokens: int = 1000,
    steps: int = 200,
) -> dict[str, Any]:
    """Return whether a worker's decoder equals the plain one, and each caller's tokens a second.

    Every caller samples an answer to a prompt of its own. Only the steps in which all of them get
    a token are timed. On a CPU nothing is captured, and the times say nothing of a GPU.
    """
    is_full_size, dtype = device.type == "cuda", pick_dtype("auto", device)
    plain = _random_decoder(QWEN3_4B if is_full_size else TINY_QWEN3, device, dtype)
    compared = _COMPARED_PROMPT_TOKENS, _COMPARED_NEW_TOKENS
    expected = dictated_logits(plain, *compared)
    plain_speeds = _time(plain, max(callers), prompt_tokens, min(steps, _PLAIN_STEPS))
    checks, began_at = SelfChecks(), time.perf_counter()
    context_tokens = max(_CONTEXT_TOKENS, 2 * (prompt_tokens + steps))
    decoder = preallocate(plain, max(callers), context_tokens, checks)
    warm_up_s = time.perf_counter() - began_at
    logits = dictated_logits(decoder, *compared)
    checks.passes("text decoder", lambda: require_same_logits(logits, expected, dtype))
    return {
        "model": "Qwen3-4B, random weights" if is_full_size else "tiny Qwen3, random weights",
        "device": torch.cuda.get_device_name(device) if is_full_size else device.type,
        "dtype": str(dtype).removeprefix("torch."),
        "prompt_tokens": prompt_tokens,
        "equals_plain": not checks.failed,
        "logit_error": logit_error(logits, expected),
        "failed_self_checks": list(checks.failed),
        "warm_up_s": round(warm_up_s, 2),
        "runs": [_time(decoder, count, prompt_tokens, steps) for count in callers],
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


def main() -> int:
    parser = argparse.ArgumentParser(description="Check and time the text decoder.")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--callers", type=_positive, nargs="+", default=[1, 8, 16])
    parser.add_argument("--prompt-tokens", type=_positive, default=1000)
    parser.add_argument("--steps", type=_positive, default=200)
    flags = parser.parse_args()
    try:
        device = pick_device(flags.device)
    except (RuntimeError, ValueError) as error:
        parser.error(f"--device {flags.device}: {error}")
    report = bench_text_decoder(device, flags.callers, flags.prompt_tokens, flags.steps)
    print(json.dumps(report, indent=2))
    return 0 if report["equals_plain"] else 1


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("give a number of at least 1")
    return int(text)


if __name__ == "__main__":
    raise SystemExit(main())
