"""Drawing Qwen3-Omni's tokens and codes from a reply's own source of chance."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import LogitsProcessor


def draw(
    logits: Tensor,
    rules: Sequence[LogitsProcessor],
    chance: torch.Generator,
    earlier: Sequence[int] = (),
) -> int:
    """Sample from `logits`, which are [1, vocabulary], after `rules` have shaped them.

    It is done on the CPU, where a NaN raises an error. On CUDA it would trip an assertion that
    leaves the device unusable for every caller.
    """
    scores = logits.float().cpu()
    history = torch.tensor([earlier], dtype=torch.long)
    for rule in rules:
        scores = rule(history, scores)
    return int(torch.multinomial(scores.softmax(dim=-1), 1, generator=chance))
