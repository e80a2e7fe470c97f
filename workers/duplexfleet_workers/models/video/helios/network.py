"""Helios's text encoder, transformer and VAE."""

import contextlib
import copy
import html
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

PROMPT_TOKENS = 512
LATENT_FRAMES = 9  # In a chunk.

# The older a part of the history, the coarser the patches in which the transformer reads it.
_LONG_FRAMES, _MID_FRAMES, _SHORT_FRAMES = 16, 2, 1
HISTORY_FRAMES = _LONG_FRAMES + _MID_FRAMES + _SHORT_FRAMES

# How far a compiled pass may be from an eager one, as a share of its norm. Fused kernels round less
# often, and in half precision that adds up over the blocks. A wrong kernel is off by far more.
_FLOAT32_TOLERANCE, _HALF_TOLERANCE = 0.005, 0.1

# Helios's own pipeline straightens quotes and narrows full-width punctuation before it tokenises.
_PLAIN_FORMS = {
    **dict.fromkeys(range(0x2018, 0x201C), "'"),
    **dict.fromkeys(range(0x201C, 0x2020), '"'),
    **{0xFF01 + n: chr(0x21 + n) for n in range(94)},
}


@dataclass(frozen=True)
class HeliosParts:
    """The objects of diffusers and transformers, with their weights on the device."""

    scheduler: Any
    tokenizer: Any
    text_encoder: Any
    transformer: Any
    vae: Any  # It stays in float32, because in half precision its pictures are worse.


class HeliosNetwork:
    """Owns the weights. All clips share it, so it keeps no state of any.

    Latents are [1, channel, frame, height, width], normalised by the VAE's mean and deviation.
    """

    def __init__(self, parts: HeliosParts, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._scheduler, self._tokenizer = parts.scheduler, parts.tokenizer
        self._text, self._transformer, self._vae = parts.text_encoder, parts.transformer, parts.vae

        vae = self._vae.config
        self._mean = torch.tensor(vae.latents_mean, device=device).view(-1, 1, 1, 1)
        self._scale = 1 / torch.tensor(vae.latents_std, device=device).view(-1, 1, 1, 1)
        self.channels: int = vae.z_dim
        self.latent_px: int = vae.scale_factor_spatial
        self.chunk_frames: int = (LATENT_FRAMES - 1) * vae.scale_factor_temporal + 1
        self.patch: tuple[int, ...] = tuple(self._transformer.config.patch_size)
        self.stages: int = self._scheduler.config.stages
        self._compiler_stance: str | None = None  # None until the blocks are to be compiled.

    def compile_blocks(self, width_px: int, height_px: int) -> None:
        """Compile the transformer's blocks for each stage of a video of this size.

        Other sizes stay eager, since compiling for one would stall every video for a long time. If
        the compiler fails, or its results are not the eager ones, this raises and all stay eager.
        """
        generator = torch.Generator().manual_seed(0)

        def noise(frames: int, stage_px: int = self.latent_px) -> Tensor:
            shape = 1, self.channels, frames, height_px // stage_px, width_px // stage_px
            return torch.randn(shape, generator=generator).to(self.device, self.dtype)

        timestep, prompt = torch.tensor(500, device=self.device), self.encode_text("a field")
        context = timestep, self.padded(prompt), noise(1), noise(HISTORY_FRAMES)
        stages = [noise(LATENT_FRAMES, self.latent_px * 2**n) for n in range(self.stages)]
        expected = [self.predict_flow(latents, *context).float() for latents in stages]
        tolerance = _FLOAT32_TOLERANCE if self.dtype == torch.float32 else _HALF_TOLERANCE
        try:
            self._compiler_stance = "default"
            self._transformer.compile_repeated_blocks(fullgraph=True, dynamic=False)
            for latents, eager in zip(stages, expected, strict=True):
                compiled = self.predict_flow(latents, *context).float()
                if not (error := float((compiled - eager).norm() / eager.norm())) <= tolerance:
                    raise ValueError(f"their flow differs from the eager one by {error:.1%}")
        except Exception:
            self._compiler_stance = "force_eager"
            raise
        self._compiler_stance = "eager_on_recompile"

    def new_scheduler(self) -> Any:
        """A scheduler counts its steps and remembers their results, so it cannot be shared."""
        return copy.deepcopy(self._scheduler)

    def encode_text(self, text: str) -> NDArray[np.float32]:
        """Return [token, feature], without padding. A text is cut at `PROMPT_TOKENS`."""
        plain = html.unescape(html.unescape(text)).translate(_PLAIN_FORMS)
        plain = " ".join(unicodedata.normalize("NFC", plain).split())
        # The padding is masked, but leaving it out would change the rounding from that of
        # diffusers.
        tokens = self._tokenizer(
            plain,
            padding="max_length",
            truncation=True,
            max_length=PROMPT_TOKENS,
            return_tensors="pt",
        ).to(self.device)
        states = self._text(tokens.input_ids, tokens.attention_mask).last_hidden_state
        embeds: NDArray[np.float32] = states[tokens.attention_mask.bool()].float().cpu().numpy()
        return embeds

    def padded(self, embeds: NDArray[np.float32]) -> Tensor:
        """Pad with zeros to `PROMPT_TOKENS`. The transformer attends to the padding too."""
        full = np.pad(embeds, ((0, PROMPT_TOKENS - len(embeds)), (0, 0)))
        return torch.from_numpy(full)[None].to(self.device, self.dtype)

    def predict_flow(
        self, latents: Tensor, timestep: Tensor, prompt: Tensor, anchor: Tensor, history: Tensor
    ) -> Tensor:
        """One pass of the transformer. Every chunk has the same positions, however late it is."""
        parts = [_LONG_FRAMES, _MID_FRAMES, _SHORT_FRAMES]
        long, mid, short = history.split(parts, dim=2)
        positions = torch.arange(1 + HISTORY_FRAMES + LATENT_FRAMES)[None]
        anchor_at, long_at, mid_at, short_at, chunk_at = positions.split(
            [1, *parts, LATENT_FRAMES], dim=1
        )
        stance = self._compiler_stance
        with torch.compiler.set_stance(stance) if stance else contextlib.nullcontext():
            flow: Tensor = self._transformer(
                latents.to(self.dtype),
                timestep[None],
                prompt,
                indices_hidden_states=chunk_at,
                latents_history_long=long,
                indices_latents_history_long=long_at,
                latents_history_mid=mid,
                indices_latents_history_mid=mid_at,
                latents_history_short=torch.cat([anchor, short], dim=2),
                indices_latents_history_short=torch.cat([anchor_at, short_at], dim=1),
            ).sample
        return flow

    def encode_still(
        self, picture: NDArray[np.uint8], frames: int, generator: torch.Generator
    ) -> Tensor:
        """The last latent frame of a video that shows only this picture."""
        pixels = torch.tensor(picture, device=self.device).permute(2, 0, 1) / 255 * 2 - 1
        video = pixels[None, :, None].repeat(1, 1, frames, 1, 1)
        latents: Tensor = self._vae.encode(video).latent_dist.sample(generator)
        return (latents[:, :, -1:] - self._mean) * self._scale

    def decode(self, latents: Tensor) -> NDArray[np.uint8]:
        """Return the frames as [frame, height, width, RGB]."""
        video: Tensor = self._vae.decode(latents.float() / self._scale + self._mean).sample[0]
        levels = ((video / 2 + 0.5) * 255).round().to(torch.uint8)
        return levels.permute(1, 2, 3, 0).contiguous().cpu().numpy()
