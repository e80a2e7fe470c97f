"""Attention over one cache with a row per sequence, plugged into transformers' own layers.

A step's tokens are packed into a single sequence: one token for each row that is decoding, then a
slice of the prompt of the row after them. The weights are read once for all of them, and only
attention needs to know which token belongs to which row.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

IMPLEMENTATION = "duplexfleet_rows"

_POSITION_BLOCK = 256


class RowCache:
    """Keys and values as [layer, key or value, row, head, position, channel], sized on demand."""

    def __init__(self, layers: int, heads: int, channels: int, like: Tensor) -> None:
        self.store = like.new_zeros((layers, 2, 0, heads, 0, channels))

    @property
    def positions(self) -> int:
        return self.store.shape[4]

    def fit(self, rows: int, positions: int) -> None:
        """Grow to hold this much, or shrink if that is less than half of what is held."""
        layers, _, old_rows, heads, old_positions, channels = self.store.shape
        positions = -(-positions // _POSITION_BLOCK) * _POSITION_BLOCK
        is_enough = rows <= old_rows and positions <= old_positions
        if is_enough and old_rows * old_positions <= 2 * rows * positions:
            return
        resized = self.store.new_zeros((layers, 2, rows, heads, positions, channels))
        kept = ..., slice(min(rows, old_rows)), slice(None), slice(min(positions, old_positions))
        resized[*kept, :] = self.store[*kept, :]
        self.store = resized

    def take(self, row: int, positions: int) -> Tensor:
        """At least the start of a row that is about to be removed. The only row is not copied."""
        if self.store.shape[2] > 1:
            return self.store[:, :, row, :, :positions].clone()
        whole, self.store = self.store[:, :, 0], self.store[:, :, :, :, :0].clone()
        return whole

    def adopt(self, row: Tensor) -> None:
        """Make what `take` returned the only row, without a copy."""
        self.store = row[:, :, None]

    def write(self, row: int, start: Tensor, positions: int) -> None:
        self.store[:, :, row, :, :positions] = start[..., :positions, :]

    def swap(self, row: int, other: int) -> None:
        self.store[:, :, [row, other]] = self.store[:, :, [other, row]]

    def remove(self, row: int, last: int) -> None:
        """The last row takes the place of `row`."""
        if row != last:
            self.store[:, :, row] = self.store[:, :, last]
        self.store[:, :, last] = 0  # A mask would hide old values from its next user, but no NaN.


@dataclass(frozen=True)
class Packing:
    """Where each token of one step belongs. It is built once and read by every layer."""

    cache: RowCache
    rows: Tensor
    positions: Tensor
    decoding_mask: Tensor  # [decoding row, 1, 1, position]
    joining_mask: Tensor  # [prompt token, position]

    @classmethod
    def build(cls, cache: RowCache, decoding_at: list[int], joining_at: range) -> "Packing":
        device, count = cache.store.device, len(decoding_at)
        rows = torch.tensor([*range(count), *[count] * len(joining_at)], device=device)
        positions = torch.tensor([*decoding_at, *joining_at], device=device)
        reach = torch.arange(max(decoding_at, default=0) + 1, device=device)
        decoding_mask = (reach <= positions[:count, None])[:, None, None]
        joining_mask = torch.arange(joining_at.stop, device=device) <= positions[count:, None]
        return cls(cache, rows, positions, decoding_mask, joining_mask)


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
    keys, values = packing.cache.store[layer.layer_idx]
    keys[packing.rows, :, packing.positions] = key[0].transpose(0, 1)
    values[packing.rows, :, packing.positions] = value[0].transpose(0, 1)
    queries = query[0].transpose(0, 1)  # [token, head, channel]
    count, kv_heads, channels = len(packing.decoding_mask), keys.shape[1], keys.shape[3]
    attended = []
    # Query heads that share a key head pose as several queries, so the cache is not copied.
    if count:
        reach = packing.decoding_mask.shape[-1]
        grouped = scaled_dot_product_attention(
            queries[:count].reshape(count, kv_heads, -1, channels),
            keys[:count, :, :reach],
            values[:count, :, :reach],
            packing.decoding_mask,
            scale=scaling,
        )
        attended.append(grouped.reshape(count, -1, channels))
    if len(packing.joining_mask):
        reach = packing.joining_mask.shape[-1]
        prompt = scaled_dot_product_attention(
            query[:, :, count:].reshape(1, kv_heads, -1, channels),
            keys[count : count + 1, :, :reach],
            values[count : count + 1, :, :reach],
            packing.joining_mask.repeat(queries.shape[1] // kv_heads, 1),
            scale=scaling,
        )
        attended.append(prompt.reshape(queries.shape[1], -1, channels).transpose(0, 1))
    return torch.cat(attended)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
