"""The large transformer, which takes one position per frame and keeps a ring of them per row."""

import torch
from torch import Tensor
from torch.nn.functional import embedding, scaled_dot_product_attention

from duplexfleet_workers.models.lockstep.engine.layers import Layer, normalize
from duplexfleet_workers.models.lockstep.engine.layout import MoshiConfig, ReadTensor
from duplexfleet_workers.models.lockstep.engine.mimi import CODEBOOKS

_ROPE_PERIOD = 10_000


class Temporal:
    """The weights. The state is in `Rings`, whose size depends on the memory that they leave."""

    def __init__(self, config: MoshiConfig, read: ReadTensor) -> None:
        tables = [read("text_emb.weight"), *(read(f"emb.{i}.weight") for i in range(2 * CODEBOOKS))]
        self._table = torch.cat(tables)
        self.device, self.dtype = self._table.device, self._table.dtype
        sizes = torch.tensor([0, *map(len, tables[:-1])], device=self.device)
        self._table_starts = sizes.cumsum(0)
        del tables
        self._layers = [
            Layer(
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
        turning = torch.pow(_ROPE_PERIOD, -exponents)
        # Values turn at a rate of zero, so that one product serves queries, keys and values.
        self._radians_per_position = torch.stack([turning, turning, 0 * turning])[:, None]

    def embed(self, columns: Tensor) -> Tensor:
        """From [token, stream] to [token, width]."""
        return embedding(columns + self._table_starts, self._table).sum(dim=1)

    def step(
        self,
        rings: "Rings",
        columns: Tensor,
        positions: Tensor,
        pinned: Tensor | None,
        active: Tensor,
        reach: int,
    ) -> Tensor:
        """Read one column in each of the first rows, attending to their first `reach` slots.

        A row's first `pinned` slots are never overwritten, and its ring is the rest.
        """
        rows = torch.arange(len(columns), device=self.device)
        reached = torch.arange(reach, device=self.device)
        bias = self._bias(reached, positions)[:, None, None]
        turns = self._turns(positions)
        if pinned is None:
            slots = positions % self._context
        else:
            slots = pinned + (positions - pinned) % (self._context - pinned)
            is_pinned = (reached < pinned[:, None])[:, None, None]
            # For pinned keys the query stops moving at the edge of the trained context.
            held_turns = self._turns(positions.clamp(max=self._context - 1))[:, :1]
        slots = torch.where(active, slots, rings.spare_slot)
        x = self.embed(columns)
        for layer, ring, by_slot in zip(self._layers, rings.layers, rings.by_slot, strict=True):
            projected = layer.project(x)
            turned = _turn(projected, turns)
            by_slot[rows, slots] = turned[:, 1:]
            query = turned[:, 0, :, None]
            keys, values = ring[:, : len(x), :, :reach]
            if pinned is None:
                attended = scaled_dot_product_attention(query, keys, values, bias)
            else:
                held = _turn(projected[:, : x.shape[1]], held_turns).transpose(1, 2)
                both = torch.cat([query, held], dim=2) @ keys.mT  # One pass over the keys.
                scores = torch.where(is_pinned, both[:, :, 1:], both[:, :, :1]).float()
                weights = torch.add(bias, scores, alpha=keys.shape[-1] ** -0.5).softmax(dim=-1)
                attended = weights.to(self.dtype) @ values
            layer.add_to(x, attended)
        return normalize(x, self._out_scale)

    def read(self, rings: "Rings", row: int, start: int, embeddings: Tensor) -> Tensor:
        """Read several positions of one row, short of the ring's end. Return the last's output."""
        end = start + len(embeddings)
        reached = torch.arange(end, device=self.device)
        bias, turns = self._bias(reached, reached[start:]), self._turns(reached[start:])
        x = embeddings.clone()
        for layer, ring, by_slot in zip(self._layers, rings.layers, rings.by_slot, strict=True):
            turned = _turn(layer.project(x), turns)
            by_slot[row, start:end] = turned[:, 1:]
            keys, values = ring[:, row : row + 1, :, :end]
            queries = turned[None, :, 0].transpose(1, 2)
            attended = scaled_dot_product_attention(queries, keys, values, bias)
            layer.add_to(x, attended.transpose(1, 2))
        return normalize(x[-1:], self._out_scale)

    def _bias(self, slots: Tensor, positions: Tensor) -> Tensor:
        """[token, slot], hiding the slots that are yet to be filled."""
        return torch.where(slots <= positions[:, None], 0.0, -torch.inf).to(self.dtype)

    def _turns(self, positions: Tensor) -> Tensor:
        """Complex [token, query or key or value, 1, channel pair].

        Angles in float32 would be off by a thousandth of a radian after half an hour.
        """
        angles = positions[:, None, None, None] * self._radians_per_position
        return torch.complex(angles.cos().float(), angles.sin().float())


class Rings:
    """Keys and values as [layer, key or value, row, head, slot, channel]."""

    def __init__(self, config: MoshiConfig, rows: int, device: torch.device, dtype: torch.dtype):
        stack = config.temporal
        self.spare_slot = config.context  # Paused rows write here, and nothing reads it.
        shape = (stack.layers, 2, rows, stack.heads, config.context + 1, stack.width // stack.heads)
        self.store = torch.zeros(shape, device=device, dtype=dtype)
        self.layers = self.store.unbind()
        # Each is [row, slot, key or value, head, channel].
        self.by_slot = self.store.permute(0, 2, 4, 1, 3, 5).unbind()

    @staticmethod
    def position_bytes(config: MoshiConfig, dtype: torch.dtype) -> int:
        return config.temporal.layers * 2 * config.temporal.width * dtype.itemsize

    def start_of(self, row: int, slots: int) -> Tensor:
        """A view."""
        return self.store[:, :, row, :, :slots]


def _turn(projected: Tensor, turns: Tensor) -> Tensor:
    """Apply rotary positions, from [token, part * width] to [token, part, head, channel]."""
    tokens, parts, _, pairs = turns.shape
    points = torch.view_as_complex(projected.float().view(tokens, parts, -1, pairs, 2))
    return torch.view_as_real(points * turns).flatten(3).to(projected.dtype)
