"""The temporal transformer's keys and values."""

from typing import Literal

import torch
from torch import Tensor

from duplexfleet_workers.models.common.attention.cache import LayerCache, quantize
from duplexfleet_workers.models.lockstep.engine.layout import MoshiConfig

KVFormat = Literal["exact", "int8"]


class RingKVCache:
    """Keys and values as [layer, key or value, row, head, index, channel].

    In 8 bits, a second tensor has a scale for each head's vector. When a row's context is full,
    each new position overwrites its oldest.
    """

    def __init__(
        self,
        config: MoshiConfig,
        rows: int,
        device: torch.device,
        dtype: torch.dtype,
        kv_format: KVFormat = "exact",
    ) -> None:
        stack = config.temporal
        # A tick writes to every row of its batch. Inactive rows write here, where nothing reads.
        self.scratch_index = config.context
        self.spare_row = rows  # No call has it. A `Backfill` works there.
        channels = stack.width // stack.heads
        shape = stack.layers, 2, rows + 1, stack.heads, config.context + 1, channels
        self._is_int8 = kv_format == "int8"
        self.tensors = [
            torch.zeros(shape, device=device, dtype=torch.int8 if self._is_int8 else dtype)
        ]
        if self._is_int8:
            self.tensors.append(torch.zeros(shape[:-1], device=device, dtype=torch.float32))
        by_layer = list(zip(*(tensor.unbind() for tensor in self.tensors), strict=True))
        self.layers = [LayerCache(*(half for each in layer for half in each)) for layer in by_layer]
        # Each begins [row, index, key or value, head].
        self._by_index = [[each.movedim((1, 3), (0, 1)) for each in layer] for layer in by_layer]

    @staticmethod
    def position_bytes(
        config: MoshiConfig, dtype: torch.dtype, kv_format: KVFormat = "exact"
    ) -> int:
        stack = config.temporal
        int8_bytes = stack.width + stack.heads * torch.float32.itemsize
        return (
            stack.layers * 2 * (int8_bytes if kv_format == "int8" else stack.width * dtype.itemsize)
        )

    def write(self, layer: int, rows: Tensor | int, indices: Tensor | slice, new: Tensor) -> None:
        """`new` is [token, key or value, head, channel]."""
        parts = quantize(new) if self._is_int8 else (new,)
        for by_index, part in zip(self._by_index[layer], parts, strict=True):
            by_index[rows, indices] = part

    def prefix_views(self, row: int, length: int) -> list[Tensor]:
        """Return writable views of a row's first `length` entries, which are their dimension 3."""
        return [tensor[:, :, row, :, :length] for tensor in self.tensors]
