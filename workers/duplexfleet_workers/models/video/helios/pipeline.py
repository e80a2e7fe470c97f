"""Helios as a `VideoPipeline`."""

import logging
from collections.abc import Generator

import numpy as np
from PIL import Image

from duplexfleet.conversation import Notice
from duplexfleet.errors import Code, FleetError
from duplexfleet.video import VideoSetup
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.video.helios.chunks import ChunkLoop
from duplexfleet_workers.models.video.helios.denoising import DenoisingConfig
from duplexfleet_workers.models.video.helios.loading import load
from duplexfleet_workers.models.video.helios.network import LATENT_FRAMES
from duplexfleet_workers.models.video.helios.options import (
    HeliosOptions,
    option_names,
    read_options,
)
from duplexfleet_workers.models.video.helios.state import ClipState
from duplexfleet_workers.models.video.interaction.prompt import PromptEmbeds, PromptHandler
from duplexfleet_workers.models.video.pipeline import Clip, Conditions, Frames, VideoPipeline
from duplexfleet_workers.models.video.settings import GPU_DEFAULT, VideoSettings

log = logging.getLogger(__name__)

_FIELDS = frozenset({"negative_prompt", "image", "steps", "guidance_scale"})


class HeliosClip(Clip):
    def __init__(self, loop: ChunkLoop, first_prompt: PromptEmbeds) -> None:
        self._loop = loop
        self._first_prompt = first_prompt

    def generate(self, conditions: Conditions) -> Generator[None, None, Frames]:
        return self._loop.next_chunk(conditions.get("prompt", self._first_prompt))

    def checkpoint(self) -> bytes:
        return self._loop.state.to_bytes()

    def restore(self, checkpoint: bytes) -> None:
        try:
            self._loop.state = ClipState.from_bytes(checkpoint, like=self._loop.state)
        except ValueError as error:
            raise FleetError(Code.MODEL_ERROR, f"this worker cannot read {error}") from error


class HeliosVideoPipeline(VideoPipeline):
    """Owns the network. A checkpoint that is not a whole Helios raises `SetupError`."""

    latent_frames = LATENT_FRAMES
    default_slots = 1  # One video takes all of an H100, even with the distilled checkpoint.

    def __init__(self, settings: VideoSettings) -> None:
        self.id = settings.model or GPU_DEFAULT
        self._variant, self._network = variant, network = load(self.id, settings)
        self.description = "Helios Pyramid" if variant.is_pyramid else "Helios"
        self.handlers = {"prompt": PromptHandler(network.encode_text)}
        self.honours = _FIELDS | option_names(variant)
        self.chunk_frames = network.chunk_frames
        # The coarsest stage must still be made of whole patches.
        self.size_step_px = network.latent_px * max(network.patch[1:]) * 2 ** (network.stages - 1)
        # Only the distilled checkpoint can be made as fast as it plays. Its authors report 19.5
        # frames a second on an H100, with one step a stage, so its default rate is below that.
        steps = 1 if variant.is_distilled else 20 if variant.is_pyramid else 50
        self.defaults = VideoSetup(
            width=640,
            height=384,
            fps=16.0 if variant.is_distilled else 24.0,
            steps=min(steps, settings.max_steps),
            guidance_scale=1.0 if variant.is_distilled else 5.0,
        )
        self._settings = settings

    def warm_up_device(self, checks: SelfChecks) -> None:
        """A GPU chooses kernels and reserves memory by shape, so a small chunk would not warm it.

        Nothing is done on a CPU unless it is asked for, nor if the default size is over the limit.
        """
        is_on_gpu, choice = self._network.device.type == "cuda", self._settings.compile_blocks
        compiles = is_on_gpu if choice == "auto" else choice == "on"
        width_px, height_px = self.defaults.size
        if not (is_on_gpu or compiles) or width_px * height_px > self._settings.max_pixels:
            return
        if compiles:
            log.info("compiling %s for %dx%d", self.id, width_px, height_px)
            checks.passes(
                "compiled Helios blocks", lambda: self._network.compile_blocks(width_px, height_px)
            )
        # Without guidance there is no zeroed step, so every stage has a pass of the transformer.
        setup = self.defaults.but(prompt="a field", seed=0, steps=1, guidance_scale=1.0)
        for _ in self.open(setup, None).generate({}):
            pass

    def complete(self, setup: VideoSetup) -> VideoSetup:
        """`steps` counts for each stage. If the options list them by stage, report the largest."""
        stage_steps = self._options(setup).pyramid_num_inference_steps_list
        steps = max(stage_steps) if stage_steps else setup.steps
        guidance = (
            self.defaults.guidance_scale if setup.guidance_scale is None else setup.guidance_scale
        )
        if setup.negative_prompt and (guidance or 0) <= 1:
            message = "negative_prompt has no effect unless guidance_scale is above 1"
            setup = setup.but(notices=(*setup.notices, Notice("negative_prompt", message)))
        return setup.but(steps=steps or self.defaults.steps)

    def open(self, setup: VideoSetup, picture: Image.Image | None) -> Clip:
        width_px, height_px = size = setup.size
        assert setup.seed is not None
        options = self._options(setup)
        loop = ChunkLoop(
            self._network,
            self._config(setup, options),
            width_px=width_px,
            height_px=height_px,
            seed=setup.seed,
            negative_prompt=setup.negative_prompt or "",
            anchors_on_second_chunk=options.is_skip_first_chunk,
        )
        if picture is not None:
            pixels = np.asarray(picture.convert("RGB").resize(size, Image.Resampling.LANCZOS))
            loop.start_from(pixels, options.sigmas if options.add_noise_to_image_latents else None)
        return HeliosClip(loop, self._network.encode_text(setup.prompt))

    def _options(self, setup: VideoSetup) -> HeliosOptions:
        return read_options(setup.options_json, self._variant, self._network.stages)

    def _config(self, setup: VideoSetup, options: HeliosOptions) -> DenoisingConfig:
        assert setup.steps is not None
        assert setup.guidance_scale is not None
        variant, requested = self._variant, options.use_cfg_zero_star
        is_zero_star = variant.is_cfg_zero_star if requested is None else requested
        stage_steps = options.pyramid_num_inference_steps_list
        return DenoisingConfig(
            stage_steps=stage_steps or (setup.steps,) * self._network.stages,
            is_pyramid=variant.is_pyramid,
            is_distilled=variant.is_distilled,
            amplifies_first_chunk=variant.is_distilled and options.is_amplify_first_chunk,
            guidance_scale=setup.guidance_scale,
            uses_optimized_scale=is_zero_star,
            zero_init_steps=options.zero_steps + 1 if is_zero_star and options.use_zero_init else 0,
        )
