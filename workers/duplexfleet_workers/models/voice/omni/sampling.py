"""Sampling Qwen3-Omni's tokens and codes on the device, with a reply's own random generator.

The noise is drawn on the CPU beforehand, just as `torch.multinomial` would draw it there. So a CUDA
graph can sample, and a seed gives what it gives in transformers' `generate` on a CPU.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import LogitsProcessor

from duplexfleet_workers.models.common.text.sampling import NO_TOKEN


def draw_noise(samples: int, choices: int, generator: torch.Generator) -> Tensor:
    """Return [sample, choice]. One draw for all the rows would give other numbers."""
    noise = torch.empty(samples, choices)
    for row in noise:
        row.exponential_(generator=generator)
    return noise


def sample(
    logits: Tensor,
    processors: Sequence[LogitsProcessor],
    noise: Tensor,
    earlier: Tensor | None = None,
) -> Tensor:
    """Return a choice for each row of `logits`, or `NO_TOKEN` where they are not numbers.

    It reads no value on the host. On CUDA, a NaN in `torch.multinomial` would also trip an
    assertion that leaves the device unusable for every caller.
    """
    scores = logits.float()
    for processor in processors:
        scores = processor(earlier, scores)
    # The CPU's noise can be 0, and a choice that has been ruled out must not win with 0 / 0.
    divisors = noise.to(scores.device).clamp(min=torch.finfo(noise.dtype).tiny)
    best = (scores.softmax(dim=-1) / divisors).max(dim=-1)
    return best.indices.where(best.values.isfinite(), NO_TOKEN)


def read_choices(choices: Tensor) -> list[int]:
    """Bring what `sample` gave to the host. Raises `RuntimeError` if any sample failed."""
    values: list[int] = choices.tolist()
    if NO_TOKEN in values:
        raise RuntimeError("the model's scores are not numbers")
    return values
