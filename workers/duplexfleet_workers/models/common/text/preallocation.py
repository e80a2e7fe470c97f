"""From a plain decoder to one for a GPU, as far as its memory and its self-checks allow."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from duplexfleet_workers.models.common.attention.cache import DecodeAttention
from duplexfleet_workers.models.common.attention.choice import choose_attention
from duplexfleet_workers.models.common.buckets import Capture, require_same_logits
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.common.slots import free_gpu_bytes
from duplexfleet_workers.models.common.text.decoder import Generation, TextDecoder
from duplexfleet_workers.models.common.text.fused_layers import fuse_layers
from duplexfleet_workers.models.common.text.network import head_channels
from duplexfleet_workers.models.common.text.pool import KVPool, slot_bytes
from duplexfleet_workers.models.common.text.pooled_decoder import PooledDecoder
from duplexfleet_workers.models.common.text.runner import PassRunner
from duplexfleet_workers.models.common.text.torch_network import TorchNetwork

log = logging.getLogger(__name__)

MAX_SLOTS = 64

# The rest is for prompts, the graphs, the other models of this worker, and openings.
_SHARE_OF_FREE_MEMORY = 0.6
_GB = 1e9
_CHECK_PROMPT_TOKENS = 90, 20, 3
_CHECK_NEW_TOKENS = 4


@dataclass(frozen=True)
class CacheBudget:
    context_tokens: int  # Of each slot, unless the model's own context is shorter.
    size_gb: float | None = None  # By default, a share of the memory that is free.
    default_max_slots: int = MAX_SLOTS  # Without `size_gb`, more than these would be a waste.

    def slots(self, bytes_per_slot: int, free_bytes: int) -> int:
        """Raises `ValueError` for a `size_gb` that is not free, or that holds no slot."""
        if self.size_gb is None:
            fitting = int(free_bytes * _SHARE_OF_FREE_MEMORY) // bytes_per_slot
            return min(fitting, self.default_max_slots)
        if not bytes_per_slot <= self.size_gb * _GB <= free_bytes:
            raise ValueError(
                f"--kv-cache-gb {self.size_gb:g} must be between the {bytes_per_slot / _GB:.2f} GB "
                f"that one slot of --context-tokens takes and the {free_bytes / _GB:.2f} GB that "
                "are free"
            )
        return min(int(self.size_gb * _GB) // bytes_per_slot, MAX_SLOTS)


def preallocate_on_gpu(plain: TextDecoder, budget: CacheBudget, checks: SelfChecks) -> TextDecoder:
    """Return the decoder to use in place of `plain`, which is `plain` itself without CUDA."""
    network = plain.network
    if network.device.type != "cuda":
        return plain
    context_tokens = min(budget.context_tokens, plain.context_tokens)
    bytes_per_slot = slot_bytes(network, context_tokens)
    slots = budget.slots(bytes_per_slot, free_gpu_bytes(network.device))
    size = f"{context_tokens} tokens and {bytes_per_slot / _GB:.2f} GB"
    if not slots:
        log.warning(
            "the GPU has no room for a cache slot of %s, so text is decoded on the slower plain "
            "path: lower --context-tokens",
            size,
        )
        return plain
    log.info("the language model's cache has %d slots of %s each", slots, size)
    return preallocate(plain, slots, context_tokens, checks)


def preallocate(
    plain: TextDecoder,
    slots: int,
    context_tokens: int,
    checks: SelfChecks,
    attention: DecodeAttention | None = None,
    capture: Capture | None = None,
) -> TextDecoder:
    """Return a `PooledDecoder` with the weights of `plain`, or `plain` if the two disagree.

    The kernel, the fused layers and the graphs are each left out if they fail their own check.
    """
    network, config = plain.network, plain.network.config
    assert isinstance(network, TorchNetwork)
    heads = config.num_attention_heads, config.num_key_value_heads, head_channels(config)
    chosen = attention or choose_attention(checks, network.device, network.dtype, *heads)
    prompt_tokens = [min(n, context_tokens - _CHECK_NEW_TOKENS) for n in _CHECK_PROMPT_TOKENS]
    expected = dictated_logits(plain, prompt_tokens, _CHECK_NEW_TOKENS)
    passed: list[tuple[PassRunner, PooledDecoder]] = []

    def compare(decoder: TextDecoder) -> None:
        logits = dictated_logits(decoder, prompt_tokens, _CHECK_NEW_TOKENS)
        require_same_logits(logits, expected, network.dtype)

    def build_and_compare() -> None:
        pool = KVPool(network, slots, context_tokens)
        runner = PassRunner(network, pool, chosen, plain.slice_tokens)
        pooled = PooledDecoder(runner, plain.stop_tokens, plain.slice_tokens)
        compare(pooled)
        passed.append((runner, pooled))

    fuse_layers(network.body, checks, lambda: compare(plain))
    if not checks.passes("text cache", build_and_compare):
        return plain
    ((runner, pooled),) = passed
    runner.capture(checks, capture)
    return pooled


def dictated_logits(decoder: TextDecoder, prompt_tokens: Sequence[int], new_tokens: int) -> Tensor:
    """Return the logits of a batch of jobs, whose prompts and answers are the same at every call.

    The answers are dictated, so that a near tie cannot send two decoders different ways.
    """
    choices = random.Random(0)
    tokens = [token for token in range(decoder.vocabulary_size) if token not in decoder.stop_tokens]

    def job_for(length: int, seen: list[Tensor]) -> Generation:
        answer = choices.choices(tokens, k=new_tokens)

        def dictate(logits: Tensor) -> int:
            seen.append(logits.float().cpu())
            return answer[len(seen) - 1]

        return Generation([choices.choices(tokens, k=length)], new_tokens, choose=dictate)

    seen_by_job: list[list[Tensor]] = [[] for _ in prompt_tokens]
    jobs = [job_for(*pair) for pair in zip(prompt_tokens, seen_by_job, strict=True)]
    while jobs:
        unfinished = []
        for job, outcome in zip(jobs, decoder.step(jobs), strict=True):
            if isinstance(outcome, Exception):
                decoder.step([])
                raise outcome
            unfinished += [] if outcome[1] else [job]
        jobs = unfinished
    return torch.stack([logits for seen in seen_by_job for logits in seen])
