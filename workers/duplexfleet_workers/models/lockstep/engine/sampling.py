"""Top-k sampling with no generator state: the noise is a function of seed, frame and stream.

The token taken is the one whose logit is highest once Gumbel noise is added. Noise belongs to a
token, not to its rank, so a rounding error in the logits hardly ever changes the choice.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from duplexfleet_workers.models.lockstep.engine.calls import Sampling
from duplexfleet_workers.models.lockstep.engine.depth import Choose
from duplexfleet_workers.models.lockstep.engine.mimi import CODEBOOKS
from duplexfleet_workers.models.lockstep.engine.streams import SAMPLED_STREAMS, TEXT

DRAW_FIELDS = 4
TEMPERATURE, TOP_K, STRIDE, OFFSET = range(DRAW_FIELDS)
NO_LIMIT = 2**15  # More than any vocabulary.

_NOISE_ENTRIES = 1_048_573  # A prime, so that any stride gives each token an entry of its own.


def plan_draws(samplings: Sequence[Sampling], frames: Sequence[int]) -> NDArray[np.float64]:
    """All that the device needs to sample one frame of each call, as [call, stream, field]."""
    repeats = (1, CODEBOOKS)
    settings = [
        ((s.text_temperature, s.text_top_k), (s.audio_temperature, s.audio_top_k))
        for s in samplings
    ]
    seeds = np.array([(s.text_seed, s.audio_seed) for s in samplings], np.uint64)
    counters = np.array(frames)[:, None] * SAMPLED_STREAMS + np.arange(SAMPLED_STREAMS)
    bits = _scramble(_scramble(seeds).repeat(repeats, axis=1) + counters.astype(np.uint64))
    draws = np.empty((*bits.shape, DRAW_FIELDS))
    draws[..., [TEMPERATURE, TOP_K]] = np.repeat(settings, repeats, axis=1)
    draws[draws[..., TOP_K] == 0, TOP_K] = NO_LIMIT
    draws[draws[..., TEMPERATURE] == 0, TOP_K] = 1
    draws[..., STRIDE] = 1 + bits % (_NOISE_ENTRIES - 1)
    draws[..., OFFSET] = (bits >> 32) % _NOISE_ENTRIES
    return draws


def candidates_for(draws: NDArray[np.float64]) -> tuple[int, int]:
    """How many of the likeliest text and audio tokens these draws can fall on."""
    text, audio, *_ = draws[..., TOP_K].max(axis=0)
    return int(text), int(audio)


class Sampler:
    def __init__(self, device: torch.device) -> None:
        bits = _scramble(np.arange(_NOISE_ENTRIES, dtype=np.uint64))
        uniform = ((bits >> 12) + 0.5) / 2.0**52
        self._noise = torch.from_numpy(-np.log(-np.log(uniform))).to(device, torch.float32)
        self._ranks = torch.arange(NO_LIMIT, device=device)

    def chooser(self, draws: Tensor, candidates: tuple[int, int]) -> Choose:
        """`candidates` sets only the cost, provided that it covers every row's `top_k`."""
        by_stream = draws.permute(2, 1, 0)[..., None]  # [field, stream, row, 1]
        temperatures = by_stream[TEMPERATURE].float().unbind()
        _, top_ks, strides, offsets = (field.unbind() for field in by_stream.long())

        def choose(stream: int, logits: Tensor) -> Tensor:
            count = min(candidates[stream != TEXT], logits.shape[1])
            scores, tokens = logits.float().topk(count)
            entries = torch.addcmul(offsets[stream], tokens, strides[stream]) % _NOISE_ENTRIES
            scores.addcmul_(self._noise.take(entries), temperatures[stream])
            scores.masked_fill_(self._ranks[:count] >= top_ks[stream], -torch.inf)
            return tokens.gather(1, scores.argmax(dim=1, keepdim=True))[:, 0]

        return choose


def _scramble(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64, whose arithmetic is meant to wrap."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
