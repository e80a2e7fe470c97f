"""The large transformer, which reads one position for each frame."""

import torch
from torch import Tensor
from torch.nn.functional import embedding, scaled_dot_product_attention

from duplexfleet_workers.models.common.attention.cache import DecodeAttention, PrefixQuery
from duplexfleet_workers.models.lockstep.engine.kv_cache import RingKVCache
from duplexfleet_workers.models.lockstep.engine.layers import MoshiLayer, normalize
from duplexfleet_workers.models.lockstep.engine.layout import MoshiConfig, ReadTensor
from duplexfleet_workers.models.lockstep.engine.mimi.codec import CODEBOOKS

_ROPE_PERIOD = 10_000


class TemporalTransformer:
    """Holds only weights.

    The state is in a `RingKVCache`, which is made afterwards because its size depends on the memory
    that the weights leave.
    """

    def __init__(self, config: MoshiConfig, read: ReadTensor, attend: DecodeAttention) -> None:
        self.attend = attend
        tables = [read("text_emb.weight"), *(read(f"emb.{i}.weight") for i in range(2 * CODEBOOKS))]
        self._table = torch.cat(tables)
        self.device, self.dtype = self._table.device, self._table.dtype
        sizes = torch.tensor([0, *map(len, tables[:-1])], device=self.device)
        self._table_starts = sizes.cumsum(0)
        del tables
        self._layers = [
            MoshiLayer(
                read(f"{layer}.norm1.alpha").flatten(),
                read(f"{layer}.self_attn.in_proj_weight").T,
                read(f"{layer}.self_attn.out_proj.weight").T,
                read(f"{layer}.norm2.alpha").flatten(),
                read(f"{layer}.gating.linear_in.weight").T,
                read(f"{layer}.gating.linear_out.weight").T,
            )
            for layer in (f"transformer.layers.{i}" for i in range(config.temporal.layers))
        ]
        self._out_scale = read("out_norm.alpha").flatten()
        self._context = config.context
        pairs = config.temporal.width // config.temporal.heads // 2
        exponents = torch.arange(pairs, dtype=torch.float64, device=self.device) / pairs
        frequencies = torch.pow(_ROPE_PERIOD, -exponents)
        # Values get a RoPE frequency of zero, so one product rotates queries, keys and values.
        by_part = torch.stack([frequencies, frequencies, 0 * frequencies])
        self._radians_per_position = by_part[:, None]

    def embed(self, inputs: Tensor) -> Tensor:
        """From [token, stream] to [token, width]."""
        return embedding(inputs + self._table_starts, self._table).sum(dim=1)

    def step(
        self,
        kv_cache: RingKVCache,
        inputs: Tensor,
        positions: Tensor,
        pinned: Tensor | None,
        active: Tensor,
        kv_length: int,
    ) -> Tensor:
        """Read one input in each of the first rows, none of which is longer than `kv_length`.

        A row's first `pinned` entries, which hold its prompt, are never overwritten: only the rest
        is a ring.
        """
        rows = torch.arange(len(inputs), device=self.device)
        lengths = torch.where(active, (positions + 1).clamp(max=self._context), 0)
        rotations = self._rotations(positions)
        if pinned is None:
            indices = positions % self._context
        else:
            indices = pinned + (positions - pinned) % (self._context - pinned)
            # In a long call, pinned keys would come to lie further back than any that the model was
            # trained on. Against them, the query's position stops at the context's end.
            clamped_rotations = self._rotations(positions.clamp(max=self._context - 1))[:, :1]
        indices = torch.where(active, indices, kv_cache.scratch_index)
        x = self.embed(inputs)
        for number, layer in enumerate(self._layers):
            projected = layer.project(x)
            rotated = _apply_rope(projected, rotations)
            kv_cache.write(number, rows, indices, rotated[:, 1:])
            prefix = None
            if pinned is not None:
                unrotated_query = projected[:, : x.shape[1]]
                prefix = PrefixQuery(_apply_rope(unrotated_query, clamped_rotations)[:, 0], pinned)
            attended = self.attend(
                rotated[:, 0], kv_cache.layers[number], lengths, reach=kv_length, prefix=prefix
            )
            layer.add_residuals(x, attended)
        return normalize(x, self._out_scale)

    def prefill(self, kv_cache: RingKVCache, row: int, start: int, embeddings: Tensor) -> Tensor:
        """Read several positions of one row, without wrapping. Return the last one's output."""
        end = start + len(embeddings)
        kv_indices = torch.arange(end, device=self.device)
        mask = torch.where(kv_indices <= kv_indices[start:, None], 0.0, -torch.inf).to(self.dtype)
        rotations = self._rotations(kv_indices[start:])
        x = embeddings.clone()
        for number, layer in enumerate(self._layers):
            rotated = _apply_rope(layer.project(x), rotations)
            kv_cache.write(number, row, slice(start, end), rotated[:, 1:])
            keys, values = kv_cache.layers[number].read(slice(row, row + 1), end, self.dtype)
            queries = rotated[None, :, 0].transpose(1, 2)
            attended = scaled_dot_product_attention(queries, keys, values, mask)
            layer.add_residuals(x, attended.transpose(1, 2))
        return normalize(x[-1:], self._out_scale)

    def _rotations(self, positions: Tensor) -> Tensor:
        """Return RoPE's factors, as complex [token, query or key or value, 1, channel pair].

        The angles are float64. In float32 they would be off by a thousandth of a radian after half
        an hour.
        """
        angles = positions[:, None, None, None] * self._radians_per_position
        return torch.complex(angles.cos().float(), angles.sin().float())


def _apply_rope(projected: Tensor, rotations: Tensor) -> Tensor:
    """Apply rotary positions, from [token, part * width] to [token, part, head, channel]."""
    tokens, parts, _, pairs = rotations.shape
    points = torch.view_as_complex(projected.float().view(tokens, parts, -1, pairs, 2))
    return torch.view_as_real(points * rotations).flatten(3).to(projected.dtype)
