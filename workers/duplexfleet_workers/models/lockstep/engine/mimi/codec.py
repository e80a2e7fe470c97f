"""The Mimi codec, one 80 ms frame at a time, for a batch of rows that each keep their own state.

`encode` and `decode` can be captured in CUDA graphs: their shapes depend only on the batch size,
they update state in place, and they never wait for the device.
"""

from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor

from duplexfleet_workers.models.lockstep.engine.mimi.convs import Conv, ConvState, Seanet, ToDevice
from duplexfleet_workers.models.lockstep.engine.mimi.layout import (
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
from duplexfleet_workers.models.lockstep.engine.mimi.quantiser import Quantiser
from duplexfleet_workers.models.lockstep.engine.mimi.transformer import MimiTransformer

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


class _CodecHalf:
    """The layers of the encoder or the decoder, and what they remember of each row."""

    def __init__(
        self,
        name: str,
        config: MimiConfig,
        weights: Mapping[str, Tensor],
        resample: Conv,
        rows: int,
        to_device: ToDevice,
    ) -> None:
        self.name = name
        self.seanet = Seanet(weights, name, to_device)
        self.transformer = MimiTransformer(config, weights, name, rows, to_device)
        self.resample = resample
        self._convs = [resample, *self.seanet.convs_with_history]
        ring = self.transformer.ring
        self._history = ring.new_zeros((rows, sum(conv.history_size for conv in self._convs)))
        self._frames = ring.new_zeros(rows, dtype=torch.int64)
        self.buffers = (self._frames, self._history, ring)  # Each is indexed by row.

    def batch(self, active: Tensor) -> tuple[ConvState, Tensor]:
        """The first rows' convolution history, and a view of how many frames they have seen."""
        rows = active.shape[0]
        return ConvState(self._convs, self._history[:rows], active), self._frames[:rows]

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
    """Owns the codec's weights, and the streaming state of each row.

    A batch of n is rows 0 to n - 1. An inactive row keeps its state, and its output means nothing.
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

        def to_device(weight: Tensor) -> Tensor:
            return weight.to(device, dtype).contiguous()

        weights = checked_weights(config, weights)
        downsample = Conv.forward(weights[DOWNSAMPLE], None, STEPS_PER_FRAME, 1, to_device)
        # The file has one filter per channel, which is a diagonal matrix per tap.
        diagonal = torch.diag_embed(weights[UPSAMPLE][:, 0].T, dim1=0, dim2=1)
        upsample = Conv.transposed(diagonal, None, 1, to_device)
        self._encoder = _CodecHalf("encoder", config, weights, downsample, rows, to_device)
        self._decoder = _CodecHalf("decoder", config, weights, upsample, rows, to_device)
        self._quantiser = Quantiser(weights, device)
        self._buffers = (*self._encoder.buffers, *self._decoder.buffers)
        self._dtype = dtype
        self.config = config
        self.row_bytes = sum(buffer[0].nbytes for buffer in self._buffers)

    @torch.inference_mode()
    def encode(self, pcm: Tensor, active: Tensor) -> Tensor:
        """From float32 [row, 1920] to int64 [row, 8]. `active` is bool [row]."""
        half = self._encoder
        history, frames = half.batch(active)
        steps = half.transformer(half.seanet(pcm.to(self._dtype), history), frames, active)
        # This convolution alone starts from copies of its first step, not from silence.
        history.fill(half.resample, steps[:, : self.config.width], frames == 0)
        latent = half.resample(steps, history)
        frames += active
        return self._quantiser.encode(latent)

    @torch.inference_mode()
    def decode(self, codes: Tensor, active: Tensor) -> Tensor:
        """From int64 [row, 8] to float32 [row, 1920]. Codes out of range are clamped."""
        half = self._decoder
        history, frames = half.batch(active)
        steps = half.resample(self._quantiser.decode(codes).to(self._dtype), history)
        pcm = half.seanet(half.transformer(steps, frames, active), history)
        frames += active
        return pcm.float()

    @torch.inference_mode()
    def reset(self, row: int) -> None:
        for buffer in self._buffers:
            # The KV ring is wiped too: the mask hides old values, but a NaN would get through it.
            buffer[row].zero_()

    def export(self, row: int) -> dict[str, Tensor]:
        """A copy of the row's state on the CPU, without the empty part of its rings."""
        return {
            name: view.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for half in (self._encoder, self._decoder)
            for name, view in half.state(row, half.frames_seen(row)).items()
        }

    @torch.inference_mode()
    def restore(self, row: int, state: Mapping[str, Tensor]) -> None:
        """Load an exported row, or raise `ValueError` and change nothing if it does not fit."""
        views: dict[str, Tensor] = {}
        for half in (self._encoder, self._decoder):
            frames = state.get(name := f"{half.name}.frames")
            if frames is None or frames.shape or frames.dtype != torch.int64 or frames < 0:
                raise ValueError(f"the Mimi state lacks a count in {name}")
            views |= half.state(row, int(frames))
        check_shapes("the Mimi state", state, {name: tuple(v.shape) for name, v in views.items()})
        self.reset(row)
        for name, view in views.items():
            view.copy_(state[name])

    def export_bytes(self, row: int) -> bytes:
        """The row's state as a checkpoint stores it."""
        return safetensors.torch.save(self.export(row))

    def restore_bytes(self, row: int, data: bytes) -> None:
        """Load what `export_bytes` gave, or raise `ValueError` and change nothing."""
        try:
            state = safetensors.torch.load(data)
        except safetensors.SafetensorError as error:
            raise ValueError(f"the codec's state is damaged: {error}") from error
        self.restore(row, state)
