"""From noise to one chunk's latents. Plain Helios is a pyramid of one stage, on its own sigmas."""

import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from duplexfleet_workers.models.video.helios import pyramid
from duplexfleet_workers.models.video.helios.network import LATENT_FRAMES, Network
from duplexfleet_workers.models.video.helios.past import Past

Steps = Generator[None, None, Tensor]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    stage_steps: tuple[int, ...]  # The coarsest stage is first.
    is_pyramid: bool
    is_distilled: bool
    doubles_first_chunk: bool  # Only a distilled checkpoint's scheduler does so.
    guidance_scale: float
    # The two parts of CFG-Zero*. Both need guidance.
    fits_negative: bool
    idle_steps: int

    @property
    def is_guided(self) -> bool:
        return self.guidance_scale > 1


@dataclass(frozen=True)
class Denoiser:
    """Makes one chunk, and yields after each pass of the transformer."""

    network: Network
    recipe: Recipe
    past: Past
    prompt: Tensor
    negative: Tensor | None  # None without guidance.

    def run(self, random: torch.Generator) -> Steps:
        network = self.network
        scheduler = network.new_scheduler()
        _, channels, _, height, width = self.past.history.shape
        noise = torch.randn(1, channels, LATENT_FRAMES, height, width, generator=random)
        latents = noise.to(network.device)
        for _ in self.recipe.stage_steps[1:]:
            latents = pyramid.halved(latents)
        for stage in range(len(self.recipe.stage_steps)):
            # Helios sets a stage's schedule by the size of the stage before it.
            self._schedule(scheduler, stage, math.prod(latents.shape[2:]))
            if stage:
                sigma, gamma = scheduler.ori_start_sigmas[stage], scheduler.config.gamma
                latents = pyramid.doubled(latents, sigma, gamma, network.dtype, random)
            latents = yield from self._run_stage(scheduler, stage, latents)
        return latents

    def _schedule(self, scheduler: Any, stage: int, cells: int) -> None:
        steps = self.recipe.stage_steps[stage]
        scheduler.set_timesteps(
            steps,
            stage,
            device=self.network.device,
            sigmas=None if self.recipe.is_pyramid else np.linspace(0.999, 0, steps + 1)[:-1],
            mu=_shift(scheduler.config, cells // math.prod(self.network.patch)),
            is_amplify_first_chunk=self.recipe.doubles_first_chunk and self.past.chunks == 0,
        )

    def _run_stage(self, scheduler: Any, stage: int, start: Tensor) -> Steps:
        recipe, latents = self.recipe, start
        idle_steps = recipe.idle_steps if stage == 0 and recipe.is_guided else 0
        for step, timestep in enumerate(scheduler.timesteps):
            if step < idle_steps:
                flow = torch.zeros_like(latents, dtype=self.network.dtype)
            else:
                flow = yield from self._flow(
                    latents, timestep.long() if recipe.is_pyramid else timestep
                )
            extras = _distilled_extras(scheduler, step, start) if recipe.is_distilled else {}
            latents = scheduler.step(flow, timestep, latents, **extras).prev_sample
        return latents

    def _flow(self, latents: Tensor, timestep: Tensor) -> Steps:
        context = self.past.anchor, self.past.history
        wanted = self.network.flow(latents, timestep, self.prompt, *context)
        yield
        if self.negative is None:
            return wanted
        unwanted = self.network.flow(latents, timestep, self.negative, *context)
        yield
        if self.recipe.fits_negative:
            unwanted = _projection(wanted, onto=unwanted)
        return unwanted + self.recipe.guidance_scale * (wanted - unwanted)


def _shift(config: Any, tokens: int) -> float:
    """More tokens move the steps towards the noisy end, along a line through two given points."""
    few, many = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
    low, high = config.get("base_shift", 0.5), config.get("max_shift", 1.15)
    return float(low + (high - low) * (tokens - few) / (many - few))


def _distilled_extras(scheduler: Any, step: int, start: Tensor) -> dict[str, Any]:
    """Each step guesses the clean latents, and mixes the stage's starting point back in."""
    return {
        "cur_sampling_step": step,
        "dmd_noisy_tensor": start,
        "dmd_sigmas": scheduler.sigmas,
        "dmd_timesteps": scheduler.timesteps,
        "all_timesteps": scheduler.timesteps,
    }


def _projection(flow: Tensor, onto: Tensor) -> Tensor:
    basis = onto.float()
    length = (flow.float() * basis).sum() / (basis.square().sum() + 1e-8)
    return onto * length.to(onto.dtype)
