"""The transformer inside each half of Mimi, over a ring of keys and values per row."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad, scaled_dot_product_attention

from duplexfleet_workers.models.lockstep.engine.mimi.convs import ToDevice
from duplexfleet_workers.models.lockstep.engine.mimi.layout import STEPS_PER_FRAME, MimiConfig

_ROPE_PERIOD = 10_000
_MASK_ALIGNMENT = 16  # CUDA's fused attention copies a mask whose rows are not aligned.


class _MimiLayer(NamedTuple):
    """Matrices are [input, output]. The layer scales are folded into the two `_out` matrices."""

    attention_norm: tuple[Tensor, Tensor]
    attention_in: Tensor
    attention_out: Tensor
    mlp_norm: tuple[Tensor, Tensor]
    mlp_in: Tensor
    mlp_out: Tensor

    @classmethod
    def load(cls, weights: Mapping[str, Tensor], name: str, to_device: ToDevice) -> "_MimiLayer":
        def get(part: str) -> Tensor:
            return weights[f"{name}.{part}"]

        return cls(
            (to_device(get("norm1.weight")), to_device(get("norm1.bias"))),
            to_device(get("self_attn.in_proj_weight").T),
            to_device(get("self_attn.out_proj.weight").T * get("layer_scale_1.scale")),
            (to_device(get("norm2.weight")), to_device(get("norm2.bias"))),
            to_device(get("linear1.weight").T),
            to_device(get("linear2.weight").T * get("layer_scale_2.scale")),
        )


class MimiTransformer:
    def __init__(
        self,
        config: MimiConfig,
        weights: Mapping[str, Tensor],
        half: str,
        rows: int,
        to_device: ToDevice,
    ) -> None:
        self._config = config
        self._layers = [
            _MimiLayer.load(weights, f"{half}_transformer.transformer.layers.{at}", to_device)
            for at in range(config.layers)
        ]
        self._masks = to_device(_ring_masks(config.ring_steps, config.context_steps))
        device, channels = self._masks.device, config.width // config.heads
        # [row, layer, key or value, head, index, channel]. Inactive rows write to the indices past
        # the ring's end, which are never read.
        length = config.ring_steps + STEPS_PER_FRAME
        self.ring = self._masks.new_zeros((rows, config.layers, 2, config.heads, length, channels))
        self._steps = torch.arange(STEPS_PER_FRAME, device=device)
        # The angles are float64. Late in a long call, float32 could not tell two steps apart.
        pairs = torch.arange(0, channels, 2, dtype=torch.float64, device=device)
        self._radians_per_step = _ROPE_PERIOD ** (-pairs / channels)
        self._unit = pairs.new_ones(())

    def __call__(self, signal: Tensor, frames: Tensor, active: Tensor) -> Tensor:
        """Transform [row, step * channel] in place, for rows that have seen `frames` frames."""
        rows, config = signal.shape[0], self._config
        ring_steps, heads, width = config.ring_steps, config.heads, config.width
        ring_frames = ring_steps // STEPS_PER_FRAME
        frame_in_ring = frames % ring_frames
        phase = torch.minimum(frames, frame_in_ring + ring_frames)
        mask = self._masks.index_select(0, phase)[..., :ring_steps]
        indices = self._steps_of(torch.where(active, frame_in_ring, ring_frames))
        indices = indices.view(rows, 1, 1, -1, 1).expand(-1, 2, heads, -1, width // heads)
        angles = self._steps_of(frames).view(-1, 1, 1) * self._radians_per_step
        rotations = torch.polar(self._unit, angles).to(torch.complex64)

        hidden = signal.view(-1, width)  # [row * step, channel]
        for layer, ring in zip(self._layers, self.ring[:rows].unbind(1), strict=True):
            normed = torch.layer_norm(hidden, (width,), *layer.attention_norm)
            projected = _apply_rope(normed @ layer.attention_in, rotations, heads)
            # [row, query or key or value, head, step, channel]
            projected = projected.view(rows, STEPS_PER_FRAME, 3, heads, -1).permute(0, 2, 3, 1, 4)
            ring.scatter_(3, indices, projected[:, 1:])
            keys, values = ring.narrow(3, 0, ring_steps).unbind(1)
            attended = scaled_dot_product_attention(projected[:, 0], keys, values, mask)
            hidden.addmm_(attended.transpose(1, 2).reshape(-1, width), layer.attention_out)
            normed = torch.layer_norm(hidden, (width,), *layer.mlp_norm)
            hidden.addmm_(gelu(normed @ layer.mlp_in), layer.mlp_out)
        return signal

    def filled(self, row: int, frames: int) -> Tensor:
        """Return a view of the part of a row's ring that is in use after `frames` frames."""
        return self.ring[row, ..., : min(frames * STEPS_PER_FRAME, self._config.ring_steps), :]

    def _steps_of(self, frames: Tensor) -> Tensor:
        return torch.add(self._steps, frames[:, None], alpha=STEPS_PER_FRAME)


def _apply_rope(projected: Tensor, rotations: Tensor, heads: int) -> Tensor:
    """Rotate the queries and keys in [step, 3 * width]. A channel pair is one complex number."""
    precise = projected.float()
    pairs = precise.view(torch.complex64).view(precise.shape[0], 3 * heads, -1)
    pairs[:, : 2 * heads].mul_(rotations)
    return precise.to(projected.dtype)


def _ring_masks(ring_steps: int, context_steps: int) -> Tensor:
    """Return additive attention masks, as [frame, 1, step, index], for two laps of the ring.

    Every later lap is like the second. A frame's steps are written together, so in a ring that is
    no longer than the context, the first of them sees one key fewer.
    """
    steps = torch.arange(2 * ring_steps).view(-1, 1, STEPS_PER_FRAME, 1)
    newest = steps[:, :, -1:]
    cached_step = newest - (newest - torch.arange(ring_steps)) % ring_steps  # At each index.
    is_seen = (cached_step >= 0) & (cached_step <= steps) & (cached_step > steps - context_steps)
    return pad(torch.where(is_seen, 0.0, -torch.inf), (0, -ring_steps % _MASK_ALIGNMENT))
