"""Top-k sampling, of one row on the host or of a whole batch on the device."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from duplexfleet_workers.models.common.text.decoder import Chooser

NO_TOKEN = -1

_TOP_K = 50  # As in transformers: the long tail is mostly nonsense.
_MIN_TEMPERATURE = 1e-4


@dataclass(frozen=True)
class TopKSampler:
    """A chooser that a decoder may replace with `sample_batch`, since it keeps no state."""

    temperature: float

    def __call__(self, logits: Tensor) -> int:
        best = logits.float().topk(min(_TOP_K, len(logits)))
        # On a GPU, a NaN in `multinomial` would end CUDA for the whole process.
        scores = (best.values - best.values[0]).cpu() / max(self.temperature, _MIN_TEMPERATURE)
        return int(best.indices[int(torch.multinomial(scores.softmax(-1), 1))])


def sampler(temperature: float) -> Chooser | None:
    """Return a top-k sampler, or `None` at a temperature of 0: the decoder is greedy by default."""
    return TopKSampler(temperature) if temperature else None


def not_stopping_at_once(choose: Chooser | None, stop_tokens: Collection[int]) -> Chooser:
    """Return a chooser like `choose`, whose first token is none of `stop_tokens`."""
    forbidden = list(stop_tokens)

    def choose_more(logits: Tensor) -> int | None:
        logits = logits.clone()
        logits[forbidden] = -torch.inf
        forbidden.clear()
        return choose(logits) if choose else int(logits.argmax())

    return choose_more


def sample_batch(logits: Tensor, temperatures: Tensor, draws: Tensor) -> Tensor:
    """Return a token for each row, or `NO_TOKEN` where the logits are not numbers.

    `draws` are uniform between 0 and 1. This uses no generator and reads no value on the host, so
    a CUDA graph can capture it. A row with a temperature of 0 gets its likeliest token.
    """
    highest, likeliest = logits.max(-1)
    best = logits.topk(min(_TOP_K, logits.shape[-1]))
    scores = best.values.float() - highest.float()[:, None]
    cumulative = (scores / temperatures.clamp(min=_MIN_TEMPERATURE)[:, None]).softmax(-1).cumsum(-1)
    ranks = (cumulative < draws[:, None] * cumulative[:, -1:]).sum(-1, keepdim=True)
    sampled = best.indices.gather(1, ranks.clamp(max=cumulative.shape[-1] - 1))[:, 0]
    return torch.where(temperatures > 0, sampled, likeliest).where(highest.isfinite(), NO_TOKEN)
