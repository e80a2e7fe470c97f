"""One layer's cached keys and values, exact or in 8 bits, and the call that attends to them."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

_INT8_MAX = 127


class LayerCache(NamedTuple):
    """Keys and values are [slot, key head, position, channel], with the channels contiguous.

    If they are int8, each has float32 scales, as [slot, key head, position].
    """

    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None

    def read(self, slots: Tensor | slice, reach: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return these slots' first `reach` keys and values. Exact ones in a slice are views."""
        keys, values = self.keys[:, :, :reach][slots], self.values[:, :, :reach][slots]
        if self.key_scales is None or self.value_scales is None:
            return keys, values
        return (
            dequantize(keys, self.key_scales[:, :, :reach][slots], dtype),
            dequantize(values, self.value_scales[:, :, :reach][slots], dtype),
        )


class PrefixQuery(NamedTuple):
    """A second query, which takes the first one's place against the start of each row."""

    query: Tensor  # [row, head, channel]
    lengths: Tensor  # [row]


class DecodeAttention(Protocol):
    def __call__(
        self,
        query: Tensor,
        cache: LayerCache,
        lengths: Tensor,
        *,
        slots: Tensor | None = None,
        scale: float | None = None,
        reach: int | None = None,
        prefix: PrefixQuery | None = None,
    ) -> Tensor:
        """Attend each row's query, [row, head, channel], to the first `lengths` of its slot.

        Several heads may share a key head. A row of length 0 is paused, and gets zeros. Without
        `slots`, each row has the slot of its own number. `reach` is a bound on the lengths, if the
        caller knows one. No value is read on the host, so a CUDA graph can capture the call.
        """


def quantize(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 values, and a float32 scale for each vector along the last dimension."""
    exact = vectors.float()
    scales = (exact.abs().amax(dim=-1) / _INT8_MAX).clamp_(min=torch.finfo(torch.float32).tiny)
    return (exact / scales[..., None]).round_().to(torch.int8), scales


def dequantize(quantized: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return (quantized * scales[..., None]).to(dtype)
