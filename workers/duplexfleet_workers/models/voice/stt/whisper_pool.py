"""Whisper's decoder for a GPU: its caches are preallocated, and a pass has one of a few shapes."""

import logging
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from duplexfleet_workers.models.common.attention.cache import DecodeAttention, LayerCache
from duplexfleet_workers.models.common.attention.choice import choose_attention
from duplexfleet_workers.models.common.attention.plain import attend_plain
from duplexfleet_workers.models.common.buckets import (
    Capture,
    checked_graphs,
    covering,
    doubling_sizes,
    require_same_logits,
)
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.common.slots import free_gpu_bytes
from duplexfleet_workers.models.voice.stt.whisper_network import TokenSpan
from duplexfleet_workers.models.voice.stt.whisper_torch import TorchWhisper

log = logging.getLogger(__name__)

_MAX_SLOTS = 32
_SHARE_OF_FREE_MEMORY = 0.05  # Most of it is for the language model.
_MAX_ROWS = 256  # The longest prompt fits, with a token of each other phrase.
_CHECK_SPAN_TOKENS = 9, 1, 4


class _TokenRow(NamedTuple):
    token: int
    slot: int
    length: int  # Of its sequence, with this token. A row that only pads a pass has 0.
    audio_positions: int


class WhisperPool:
    """Owns the caches of `slots` phrases, the buffers of a pass, and the graphs between them.

    Each token of a pass is a row of its own, so that prompts and single tokens take the same
    graphs. Rows may share a slot, because every row's keys are stored before any row attends.
    """

    def __init__(self, network: TorchWhisper, slots: int, attention: DecodeAttention) -> None:
        self.slots = slots
        self._network, self._attention = network, attention
        zeros = partial(torch.zeros, device=network.device)
        # Both are [layer, key or value, slot, head, position, channel]. The first has a spare
        # position at its end, where the rows that pad a pass write.
        self._text, self._audio = (
            zeros(_cache_shape(network, slots, positions), dtype=network.dtype)
            for positions in (network.context_tokens + 1, network.window_positions)
        )
        self._input = zeros((_MAX_ROWS, len(_TokenRow._fields)), dtype=torch.long)
        self._scores = zeros((slots, network.head.out_features), dtype=torch.float32)
        self._row_counts = doubling_sizes(1, _MAX_ROWS)
        self._passes: Mapping[int, Callable[[], None]] = {
            rows: partial(self._compute, rows) for rows in self._row_counts
        }

    def capture(self, checks: SelfChecks, capture: Capture | None = None) -> None:
        """Use graphs from now on, if they pass their check. This overwrites the caches."""
        self._load([])
        shapes, device = self._row_counts[::-1], self._network.device
        self._passes = checked_graphs(
            checks, "Whisper graphs", self._compute, shapes, self._compare, device, capture
        )

    def admit(self, slot: int, cross_cache: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Begin a phrase in `slot`. Return views of it, as the two caches of a `TokenSpan`."""
        text, audio = self._text[:, :, slot : slot + 1], self._audio[:, :, slot : slot + 1]
        # A mask hides the last phrase's values, but would not hide a NaN among them.
        text.zero_()
        audio.zero_()
        layers = list(audio[..., : cross_cache[0].shape[-2], :])
        for layer, keys_and_values in zip(layers, cross_cache, strict=True):
            layer.copy_(keys_and_values)
        return text, layers

    def decode(self, spans: Sequence[TokenSpan]) -> Tensor:
        """As `WhisperNetwork.decode`. The next call overwrites the result."""
        by_span = [
            [
                _TokenRow(token, span.slot, length, span.cross_cache[0].shape[-2])
                for length, token in enumerate(span.tokens, span.start + 1)
            ]
            for span in spans
        ]
        earlier = [row for rows in by_span for row in rows[:-1]]
        while len(spans) + len(earlier) > _MAX_ROWS:
            self._run(earlier[:_MAX_ROWS])
            del earlier[:_MAX_ROWS]
        # Only the first rows of a pass are scored, so each span's last token goes there.
        self._run([rows[-1] for rows in by_span] + earlier)
        return self._scores[: len(spans)]

    def _run(self, rows: Sequence[_TokenRow]) -> None:
        self._load(rows)
        self._passes[covering(self._row_counts, len(rows))]()

    def _load(self, rows: Sequence[_TokenRow]) -> None:
        fields = np.zeros(self._input.shape, np.int64)
        if rows:
            fields[: len(rows)] = rows
        # CUDA stages memory that is not pinned before the call returns, so `fields` may be freed.
        self._input.copy_(torch.from_numpy(fields), non_blocking=True)

    @torch.inference_mode()
    def _compute(self, rows: int) -> None:
        """Fill the scores from the input buffer, with no value read on the host."""
        decoder, by_head = self._network.decoder, (rows, self._text.shape[3], -1)
        tokens, slots, lengths, audio_positions = self._input[:rows].T.contiguous()
        positions = (lengths - 1) % self._text.shape[4]
        hidden = decoder.embed_tokens(tokens)
        hidden += decoder.embed_positions.weight[(lengths - 1).clamp(min=0)]
        for layer, text, audio in zip(decoder.layers, self._text, self._audio, strict=True):
            own, normed = layer.self_attn, layer.self_attn_layer_norm(hidden)
            cache = LayerCache(*text)
            cache.keys[slots, :, positions] = own.k_proj(normed).view(by_head)
            cache.values[slots, :, positions] = own.v_proj(normed).view(by_head)
            query = own.q_proj(normed).view(by_head)
            hidden += own.out_proj(self._attention(query, cache, lengths, slots=slots).flatten(1))
            cross, normed = layer.encoder_attn, layer.encoder_attn_layer_norm(hidden)
            query = cross.q_proj(normed).view(by_head)
            attended = self._attention(query, LayerCache(*audio), audio_positions, slots=slots)
            hidden += cross.out_proj(attended.flatten(1))
            hidden += layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))
        self._scores[:rows] = self._network.head(decoder.layer_norm(hidden[: self.slots]))

    @torch.inference_mode()
    def _compare(self, rows: int, replay: Callable[[], None]) -> None:
        """Raise unless `replay` computes what `_compute` does, on input that it has not seen."""
        choices, network, slots = random.Random(rows), self._network, self.slots
        count = min(rows, slots * network.context_tokens)
        tokens = choices.choices(range(network.tokens.end), k=count)
        audio_positions = choices.randint(1, network.window_positions)
        self._load(
            [
                _TokenRow(token, index % slots, index // slots + 1, audio_positions)
                for index, token in enumerate(tokens)
            ][::-1]
        )
        self._scores.fill_(torch.nan)
        replay()
        scores = self._scores[:count].clone()
        self._compute(rows)
        require_same_logits(scores, self._scores[:count], network.dtype)


def preallocate_on_gpu(network: TorchWhisper, checks: SelfChecks) -> WhisperPool | None:
    """Return `None` where the plain path is to be taken, as it is without CUDA."""
    if network.device.type != "cuda":
        return None
    shape = _cache_shape(network, 1, network.context_tokens + 1 + network.window_positions)
    heads, channels = shape[3], shape[5]
    attention = choose_attention(checks, network.device, network.dtype, heads, heads, channels)
    if attention is attend_plain:
        return None  # It would copy a phrase's audio for each token of its prompt.
    budget_bytes = int(free_gpu_bytes(network.device) * _SHARE_OF_FREE_MEMORY)
    slots = min(max(budget_bytes // (shape.numel() * network.dtype.itemsize), 1), _MAX_SLOTS)
    log.info("Whisper's cache has %d slots", slots)
    return preallocate(network, slots, attention, checks)


def preallocate(
    network: TorchWhisper,
    slots: int,
    attention: DecodeAttention,
    checks: SelfChecks,
    capture: Capture | None = None,
) -> WhisperPool | None:
    """Return a pool, or `None` if it does not score tokens as `network` itself does."""
    passed: list[WhisperPool] = []

    def build_and_compare() -> None:
        pool = WhisperPool(network, slots, attention)
        _compare_with_plain(pool, network)
        passed.append(pool)

    if not checks.passes("Whisper cache", build_and_compare):
        return None
    passed[0].capture(checks, capture)
    return passed[0]


@torch.inference_mode()
def _compare_with_plain(pool: WhisperPool, network: TorchWhisper) -> None:
    """Score a few prompts over random audio both ways, and then one more token of each."""
    generator, lengths = torch.Generator().manual_seed(0), _CHECK_SPAN_TOKENS[: pool.slots]
    shape = len(lengths), network.window_positions, network.head.in_features
    encoded = torch.randn(shape, generator=generator).to(network.device, network.dtype)
    plain, pooled = [], []
    for slot, cross_cache in enumerate(network.cross_attention_caches(encoded)):
        tokens = random.Random(slot).choices(range(network.tokens.end), k=lengths[slot])
        plain.append(TokenSpan(tokens, 0, network.new_cache(len(tokens) + 1), cross_cache))
        pooled.append(TokenSpan(tokens, 0, *pool.admit(slot, cross_cache), slot))
    require_same_logits(pool.decode(pooled), network.decode(plain), network.dtype)
    plain, pooled = (
        [replace(span, tokens=span.tokens[:1], start=len(span.tokens)) for span in spans]
        for spans in (plain, pooled)
    )
    require_same_logits(pool.decode(pooled), network.decode(plain), network.dtype)


def _cache_shape(network: TorchWhisper, slots: int, positions: int) -> torch.Size:
    layers, _, _, heads, _, channels = network.new_cache(0).shape
    return torch.Size((layers, 2, slots, heads, positions, channels))
