"""The Mimi codec, one 80 ms frame at a time, for a batch of rows that each keep their own state.

`encode` and `decode` can be captured in CUDA graphs: their shapes depend only on the batch size,
they update state in place, and they never wait for the device.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from duplexfleet_workers.models.lockstep.engine.mimi_convs import Conv, History, Place, Seanet
from duplexfleet_workers.models.lockstep.engine.mimi_format import (
    CODEBOOK_ENTRIES,
    CODEBOOKS,
    DOWNSAMPLE,
    FRAME_SAMPLES,
    STEPS_PER_FRAME,
    TINY_MIMI,
    UPSAMPLE,
    MimiConfig,
    check_shapes,
    checked_weights,
    mimi_config_of,
    mimi_shapes,
    random_mimi_weights,
)
from duplexfleet_workers.models.lockstep.engine.mimi_quantiser import Quantiser
from duplexfleet_workers.models.lockstep.engine.mimi_transformer import Transformer

__all__ = [
    "CODEBOOKS",
    "CODEBOOK_ENTRIES",
    "FRAME_SAMPLES",
    "TINY_MIMI",
    "Mimi",
    "MimiConfig",
    "mimi_config_of",
    "mimi_shapes",
    "random_mimi_weights",
]


class _Side:
    """The layers of the encoder or the decoder, and what they remember of each row."""

    def __init__(
        self,
        name: str,
        config: MimiConfig,
        weights: Mapping[str, Tensor],
        resample: Conv,
        rows: int,
        place: Place,
    ) -> None:
        self.name = name
        self.seanet = Seanet(weights, name, place)
        self.transformer = Transformer(config, weights, name, rows, place)
        self.resample = resample
        self._convs = [resample, *self.seanet.convs_with_history]
        ring = self.transformer.ring
        self._history = ring.new_zeros((rows, sum(conv.history_size for conv in self._convs)))
        self._frames = ring.new_zeros(rows, dtype=torch.int64)
        self.buffers = (self._frames, self._history, ring)  # Each is indexed by row.

    def batch(self, active: Tensor) -> tuple[History, Tensor]:
        """The first rows' convolution history, and a view of how many frames they have seen."""
        rows = active.shape[0]
        return History(self._convs, self._history[:rows], active), self._frames[:rows]

    def frames_seen(self, row: int) -> int:
        return int(self._frames[row])

    def state(self, row: int, frames: int) -> dict[str, Tensor]:
        """Views of all that a row holds after `frames` frames."""
        return {
            f"{self.name}.frames": self._frames[row],
            f"{self.name}.history": self._history[row],
            f"{self.name}.ring": self.transformer.filled(row, frames),
        }


class Mimi:
    """A batch is the first rows. An inactive row keeps its state, and its output means nothing.

    Prefer float32 on a GPU too: bfloat16 halves the state, but changes codes.
    """

    def __init__(
        self,
        config: MimiConfig,
        weights: Mapping[str, Tensor],
        rows: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """Raises a `ValueError` that names a missing, unknown or misshapen tensor."""

        def place(weight: Tensor) -> Tensor:
            return weight.to(device, dtype).contiguous()

        weights = checked_weights(config, weights)
        downsample = Conv.forward(weights[DOWNSAMPLE], None, STEPS_PER_FRAME, 1, place)
        # The file has one filter per channel, which is a diagonal matrix per tap.
        diagonal = torch.diag_embed(weights[UPSAMPLE][:, 0].T, dim1=0, dim2=1)
        upsample = Conv.transposed(diagonal, None, 1, place)
        self._encoder = _Side("encoder", config, weights, downsample, rows, place)
        self._decoder = _Side("decoder", config, weights, upsample, rows, place)
        self._quantiser = Quantiser(weights, device)
        self._buffers = (*self._encoder.buffers, *self._decoder.buffers)
        self._dtype = dtype
        self.config = config
        self.row_bytes = sum(buffer[0].nbytes for buffer in self._buffers)

    @torch.inference_mode()
    def encode(self, pcm: Tensor, active: Tensor) -> Tensor:
        """From float32 [row, 1920] to int64 [row, 8]. `active` is bool [row]."""
        side = self._encoder
        history, frames = side.batch(active)
        steps = side.transformer(side.seanet(pcm.to(self._dtype), history), frames, active)
        # This convolution alone starts from copies of its first step, not from silence.
        history.fill(side.resample, steps[:, : self.config.width], frames == 0)
        latent = side.resample(steps, history)
        frames += active
        return self._quantiser.encode(latent)

    @torch.inference_mode()
    def decode(self, codes: Tensor, active: Tensor) -> Tensor:
        """From int64 [row, 8] to float32 [row, 1920]. Codes out of range are clamped."""
        side = self._decoder
        history, frames = side.batch(active)
        steps = side.resample(self._quantiser.decode(codes).to(self._dtype), history)
        pcm = side.seanet(side.transformer(steps, frames, active), history)
        frames += active
        return pcm.float()

    @torch.inference_mode()
    def reset(self, row: int) -> None:
        for buffer in self._buffers:
            buffer[row].zero_()  # The ring too: a mask would hide old values, but no NaN.

    def export(self, row: int) -> dict[str, Tensor]:
        """A copy of the row's state on the CPU, without the empty part of its rings."""
        return {
            name: view.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for side in (self._encoder, self._decoder)
            for name, view in side.state(row, side.frames_seen(row)).items()
        }

    @torch.inference_mode()
    def restore(self, row: int, state: Mapping[str, Tensor]) -> None:
        """Continue an exported row. A state that does not fit is a `ValueError`, and no change."""
        views: dict[str, Tensor] = {}
        for side in (self._encoder, self._decoder):
            frames = state.get(name := f"{side.name}.frames")
            if frames is None or frames.shape or frames.dtype != torch.int64 or frames < 0:
                raise ValueError(f"the Mimi state lacks a count in {name}")
            views |= side.state(row, int(frames))
        check_shapes("the Mimi state", state, {name: tuple(v.shape) for name, v in views.items()})
        self.reset(row)
        for name, view in views.items():
            view.copy_(state[name])
