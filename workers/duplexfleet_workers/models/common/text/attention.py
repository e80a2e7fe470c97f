"""Attention over one cache with a row per sequence, plugged into transformers' own layers.

A step's tokens are packed into a single sequence: one token for each row that is decoding, then a
slice of the prompt of the row after them. The weights are read once for all of them, and only
attention needs to know which token belongs to which row.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from duplexfleet_workers.models.common.text.kv_cache import BatchKVCache

ATTENTION_NAME = "duplexfleet_rows"


class Packing(Protocol):
    """Where each token of one pass belongs. It is built once and read by every layer."""

    @property
    def positions(self) -> Tensor: ...

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Store one layer's new keys and values, and let each token attend to its own sequence.

        The inputs are [1, head, token, channel], and the result is [token, head, channel].
        """


@dataclass(frozen=True)
class TokenPacking:
    """The packing of a step over a cache that grows with the batch."""

    cache: BatchKVCache
    rows: Tensor
    positions: Tensor
    decode_mask: Tensor  # [decoding row, 1, 1, position]
    prefill_mask: Tensor  # [prompt token, position]

    @classmethod
    def build(
        cls, cache: BatchKVCache, decode_positions: list[int], prefill_positions: range
    ) -> "TokenPacking":
        device, count = cache.store.device, len(decode_positions)
        rows = torch.tensor([*range(count), *[count] * len(prefill_positions)], device=device)
        positions = torch.tensor([*decode_positions, *prefill_positions], device=device)
        reach = torch.arange(max(decode_positions, default=0) + 1, device=device)
        decode_mask = (reach <= positions[:count, None])[:, None, None]
        prefill_mask = (
            torch.arange(prefill_positions.stop, device=device) <= positions[count:, None]
        )
        return cls(cache, rows, positions, decode_mask, prefill_mask)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        keys, values = self.cache.store[layer]
        keys[self.rows, :, self.positions] = key[0].transpose(0, 1)
        values[self.rows, :, self.positions] = value[0].transpose(0, 1)
        queries = query[0].transpose(0, 1)  # [token, head, channel]
        count, kv_heads, channels = len(self.decode_mask), keys.shape[1], keys.shape[3]
        attended = []
        # Query heads that share a key head are reshaped into several queries of that one head.
        # The usual way, repeating the keys and values for each query head, would copy the cache.
        if count:
            reach = self.decode_mask.shape[-1]
            grouped = scaled_dot_product_attention(
                queries[:count].reshape(count, kv_heads, -1, channels),
                keys[:count, :, :reach],
                values[:count, :, :reach],
                self.decode_mask,
                scale=scale,
            )
            attended.append(grouped.reshape(count, -1, channels))
        if len(self.prefill_mask):
            reach = self.prefill_mask.shape[-1]
            prompt = scaled_dot_product_attention(
                query[:, :, count:].reshape(1, kv_heads, -1, channels),
                keys[count : count + 1, :, :reach],
                values[count : count + 1, :, :reach],
                self.prefill_mask.repeat(queries.shape[1] // kv_heads, 1),
                scale=scale,
            )
            attended.append(prompt.reshape(queries.shape[1], -1, channels).transpose(0, 1))
        return torch.cat(attended)


def _attend(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    packing: Packing,
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    return packing.attend(layer.layer_idx, query, key, value, scaling)[None], None


AttentionInterface.register(ATTENTION_NAME, _attend)
