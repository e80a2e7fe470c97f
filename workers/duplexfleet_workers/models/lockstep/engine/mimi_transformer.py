"""The transformer inside each half of Mimi, over a ring of keys and values per row."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad, scaled_dot_product_attention

from duplexfleet_workers.models.lockstep.engine.mimi_convs import Place
from duplexfleet_workers.models.lockstep.engine.mimi_format import STEPS_PER_FRAME, MimiConfig

_ROPE_PERIOD = 10_000
_MASK_ALIGNMENT = 16  # CUDA's fused attention copies a mask whose rows are not aligned.


class _Layer(NamedTuple):
    """Matrices are [input, output], with the layer scales folded into those that end a half."""

    attention_norm: tuple[Tensor, Tensor]
    attention_in: Tensor
    attention_out: Tensor
    mlp_norm: tuple[Tensor, Tensor]
    mlp_in: Tensor
    mlp_out: Tensor

    @classmethod
    def load(cls, weights: Mapping[str, Tensor], name: str, place: Place) -> "_Layer":
        def get(part: str) -> Tensor:
            return weights[f"{name}.{part}"]

        return cls(
            (place(get("norm1.weight")), place(get("norm1.bias"))),
            place(get("self_attn.in_proj_weight").T),
            place(get("self_attn.out_proj.weight").T * get("layer_scale_1.scale")),
            (place(get("norm2.weight")), place(get("norm2.bias"))),
            place(get("linear1.weight").T),
            place(get("linear2.weight").T * get("layer_scale_2.scale")),
        )


class Transformer:
    def __init__(
        self, config: MimiConfig, weights: Mapping[str, Tensor], side: str, rows: int, place: Place
    ) -> None:
        self._config = config
        self._layers = [
            _Layer.load(weights, f"{side}_transformer.transformer.layers.{at}", place)
            for at in range(config.layers)
        ]
        self._masks = place(_ring_masks(config.context_steps))
        device, channels = self._masks.device, config.width // config.heads
        # [row, layer, key or value, head, slot, channel]. Inactive rows write to the slots past
        # the context, which are never read.
        slots = config.context_steps + STEPS_PER_FRAME
        self.ring = self._masks.new_zeros((rows, config.layers, 2, config.heads, slots, channels))
        self._steps = torch.arange(STEPS_PER_FRAME, device=device)
        # In float32, the angles of a long call would lose the difference between its steps.
        pairs = torch.arange(0, channels, 2, dtype=torch.float64, device=device)
        self._radians_per_step = _ROPE_PERIOD ** (-pairs / channels)
        self._unit = pairs.new_ones(())

    def __call__(self, signal: Tensor, frames: Tensor, active: Tensor) -> Tensor:
        """Transform [row, step * channel] in place, for rows that have seen `frames` frames."""
        rows, config = signal.shape[0], self._config
        context, heads, width = config.context_steps, config.heads, config.width
        ring_frames = context // STEPS_PER_FRAME
        place_in_ring = frames % ring_frames
        phase = torch.minimum(frames, place_in_ring + ring_frames)
        mask = self._masks.index_select(0, phase)[..., :context]
        slots = self._steps_of(torch.where(active, place_in_ring, ring_frames))
        slots = slots.view(rows, 1, 1, -1, 1).expand(-1, 2, heads, -1, width // heads)
        angles = self._steps_of(frames).view(-1, 1, 1) * self._radians_per_step
        turns = torch.polar(self._unit, angles).to(torch.complex64)

        hidden = signal.view(-1, width)  # [row * step, channel]
        for layer, ring in zip(self._layers, self.ring[:rows].unbind(1), strict=True):
            normed = torch.layer_norm(hidden, (width,), *layer.attention_norm)
            projected = _rotated(normed @ layer.attention_in, turns, heads)
            # [row, query or key or value, head, step, channel]
            projected = projected.view(rows, STEPS_PER_FRAME, 3, heads, -1).permute(0, 2, 3, 1, 4)
            ring.scatter_(3, slots, projected[:, 1:])
            keys, values = ring.narrow(3, 0, context).unbind(1)
            attended = scaled_dot_product_attention(projected[:, 0], keys, values, mask)
            hidden.addmm_(attended.transpose(1, 2).reshape(-1, width), layer.attention_out)
            normed = torch.layer_norm(hidden, (width,), *layer.mlp_norm)
            hidden.addmm_(gelu(normed @ layer.mlp_in), layer.mlp_out)
        return signal

    def filled(self, row: int, frames: int) -> Tensor:
        """A view of the slots that hold something after `frames` frames."""
        return self.ring[row, ..., : min(frames * STEPS_PER_FRAME, self._config.context_steps), :]

    def _steps_of(self, frames: Tensor) -> Tensor:
        return torch.add(self._steps, frames[:, None], alpha=STEPS_PER_FRAME)


def _rotated(projected: Tensor, turns: Tensor, heads: int) -> Tensor:
    """Apply RoPE to the queries and keys in [step, 3 * width]. A channel pair is one number."""
    precise = projected.float()
    pairs = precise.view(torch.complex64).view(precise.shape[0], 3 * heads, -1)
    pairs[:, : 2 * heads].mul_(turns)
    return precise.to(projected.dtype)


def _ring_masks(context: int) -> Tensor:
    """What to add to attention scores, as [frame, 1, step, slot], for two turns of the ring.

    Every later turn is like the second. A frame's steps are written together, as in Kyutai's
    streaming code, so the first step of a frame sees one key fewer than the context.
    """
    steps = torch.arange(2 * context).view(-1, 1, STEPS_PER_FRAME, 1)
    newest = steps[:, :, -1:]
    held = newest - (newest - torch.arange(context)) % context  # The step that is in each slot.
    masks = torch.where((held >= 0) & (held <= steps), 0.0, -torch.inf)
    return pad(masks, (0, -context % _MASK_ALIGNMENT))
