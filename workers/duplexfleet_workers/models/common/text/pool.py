"""A preallocated cache with a slot for each sequence, and the two ways to attend over it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from duplexfleet_workers.models.common.attention.cache import DecodeAttention, LayerCache
from duplexfleet_workers.models.common.text.network import TextNetwork, head_channels


def slot_bytes(network: TextNetwork, context_tokens: int) -> int:
    return _pool_shape(network, 1, context_tokens).numel() * network.dtype.itemsize


def _pool_shape(network: TextNetwork, slots: int, context_tokens: int) -> torch.Size:
    config = network.config
    heads, channels = config.num_key_value_heads, head_channels(config)
    return torch.Size((config.num_hidden_layers, 2, slots, heads, context_tokens, channels))


class KVPool:
    """Owns `store`: [layer, key or value, slot, head, position, channel]. It never moves.

    A sequence's last token is never read, so no sequence uses a slot's last position. Rows that
    only pad a batch write there.
    """

    def __init__(self, network: TextNetwork, slots: int, context_tokens: int) -> None:
        shape = _pool_shape(network, slots, context_tokens)
        self.slots, self.context_tokens = slots, context_tokens
        self.store = torch.zeros(shape, dtype=network.dtype, device=network.device)
        self.layers = [LayerCache(keys, values) for keys, values in self.store]

    def clear(self, slot: int, start: int) -> None:
        """A mask hides old values from a slot's next sequence, but would not hide a NaN."""
        self.store[:, :, slot, :, start:].zero_()

    def read(self, slot: int, positions: int) -> Tensor:
        return self.store[:, :, slot, :, :positions].clone()

    def write(self, slot: int, keys_and_values: Tensor, positions: int) -> None:
        self.store[:, :, slot, :, :positions] = keys_and_values[..., :positions, :]


@dataclass(frozen=True)
class RowPacking:
    """Each token is a row with a slot and a position of its own. A graph can capture this.

    Rows may share a slot, because every row's keys are stored before any row attends.
    """

    pool: KVPool
    attention: DecodeAttention
    slots: Tensor
    positions: Tensor
    lengths: Tensor  # 0 for a row that pads the batch.
    reach: int

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        cache = self.pool.layers[layer]
        cache.keys[self.slots, :, self.positions] = key[0].transpose(0, 1)
        cache.values[self.slots, :, self.positions] = value[0].transpose(0, 1)
        queries = query[0].transpose(0, 1).contiguous()
        return self.attention(
            queries, cache, self.lengths, slots=self.slots, scale=scale, reach=self.reach
        )


@dataclass(frozen=True)
class SlicePacking:
    """A slice of one slot's prompt, followed by tokens that only pad it and are not stored."""

    pool: KVPool
    slot: int
    filled: slice
    positions: Tensor
    mask: Tensor  # [token, position], to be added to the scores.

    @classmethod
    def build(
        cls, pool: KVPool, slot: int, filled: slice, padded_tokens: int, reach: int
    ) -> "SlicePacking":
        device = pool.store.device
        positions = torch.arange(filled.start, filled.start + padded_tokens, device=device)
        positions = positions.clamp(max=filled.stop - 1)
        is_hidden = torch.arange(reach, device=device) > positions[:, None]
        mask = pool.store.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)
        return cls(pool, slot, filled, positions, mask)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        cache, count = self.pool.layers[layer], self.filled.stop - self.filled.start
        keys, values = cache.keys[self.slot], cache.values[self.slot]
        keys[:, self.filled], values[:, self.filled] = key[0, :, :count], value[0, :, :count]
        # Each key head becomes a batch entry, which its query heads share without a copy.
        queries = query[0].unflatten(0, (len(keys), -1))
        keys, values = (
            part[:, None, : self.mask.shape[1]].expand(-1, queries.shape[1], -1, -1)
            for part in (keys, values)
        )
        attended = scaled_dot_product_attention(queries, keys, values, self.mask, scale=scale)
        return attended.permute(2, 0, 1, 3).flatten(1, 2)
