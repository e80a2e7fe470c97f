"""The chunk loop: how a video starts, and how each chunk becomes the past of the next."""

from collections.abc import Generator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from duplexfleet_workers.models.video.helios.denoising import Denoiser, Recipe
from duplexfleet_workers.models.video.helios.network import HISTORY_FRAMES, Network
from duplexfleet_workers.models.video.helios.past import Past

SigmaRange = tuple[float, float]


class ChunkLoop:
    """One video. `past` changes only when a chunk is done, so an abandoned one leaves no trace."""

    def __init__(
        self,
        network: Network,
        recipe: Recipe,
        *,
        width_px: int,
        height_px: int,
        seed: int,
        negative_prompt: str,
        anchors_on_second_chunk: bool = False,
    ) -> None:
        self._network = network
        self._recipe = recipe
        self._anchors_on_second_chunk = anchors_on_second_chunk
        self._negative = network.encode_text(negative_prompt) if recipe.is_guided else None

        def blank(frames: int) -> Tensor:
            size = height_px // network.latent_px, width_px // network.latent_px
            shape = 1, network.channels, frames, *size
            return torch.zeros(shape, device=network.device, dtype=network.dtype)

        random = torch.Generator().manual_seed(seed)
        self.past = Past(blank(1), blank(HISTORY_FRAMES), random.get_state())

    def start_from(
        self, picture: NDArray[np.uint8], sigmas: tuple[SigmaRange, SigmaRange] | None
    ) -> None:
        """`sigmas` says how much noise goes into the anchor, and how much into the history."""
        random = self.past.random()
        # The VAE codes a video's first frame unlike the later ones, and the history has the latter.
        anchor = self._network.encode_still(picture, 1, random)
        latest = self._network.encode_still(picture, self._network.chunk_frames, random)
        if sigmas:
            anchor = _noised(anchor, sigmas[0], random)
            latest = _noised(latest, sigmas[1], random)
        self.past = _anchored(_extended(self.past, latest, random), anchor)

    def next_chunk(self, prompt: NDArray[np.float32]) -> Generator[None, None, NDArray[np.uint8]]:
        network, past = self._network, self.past
        random = past.random()
        negative = None if self._negative is None else network.padded(self._negative)
        denoiser = Denoiser(network, self._recipe, past, network.padded(prompt), negative)
        latents = yield from denoiser.run(random)
        yield
        frames = network.decode(latents)
        if not past.has_anchor or (self._anchors_on_second_chunk and past.chunks == 1):
            past = _anchored(past, latents[:, :, :1])
        self.past = replace(_extended(past, latents, random), chunks=past.chunks + 1)
        return frames


def _noised(latents: Tensor, sigmas: SigmaRange, random: torch.Generator) -> Tensor:
    low, high = sigmas
    sigma = (torch.rand(1, generator=random) * (high - low) + low).to(latents.device)
    noise = torch.randn(latents.shape, generator=random).to(latents.device)
    return sigma * noise + (1 - sigma) * latents


# Both copy into the plain layout that a restored past has, since kernels are chosen by layout.


def _anchored(past: Past, frame: Tensor) -> Past:
    return replace(past, anchor=torch.empty_like(past.anchor).copy_(frame), has_anchor=True)


def _extended(past: Past, latents: Tensor, random: torch.Generator) -> Past:
    kept = past.history[:, :, latents.shape[2] :]
    history = torch.cat([kept, latents.to(kept.dtype)], dim=2).contiguous()
    return replace(past, history=history, random_state=random.get_state())
