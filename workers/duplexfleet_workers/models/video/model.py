"""The video kind's entry point.

Every worker imports this module for its flags, so the heavy libraries are imported only when the
model is loaded.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib.util
from typing import TYPE_CHECKING

from duplexfleet.errors import FleetError
from duplexfleet.video import VideoSetup
from duplexfleet_workers.models.common.checks import adapter_class, require_extra
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.video.scheduler import StepScheduler
from duplexfleet_workers.models.video.settings import PREVIEW, VideoSettings
from duplexfleet_workers.sdk.batching import ModelThread
from duplexfleet_workers.sdk.model import Adapter, Model, ModelSpec
from duplexfleet_workers.sdk.session import Session
from duplexfleet_workers.sdk.settings import ModelSettings

if TYPE_CHECKING:
    from duplexfleet_workers.models.video.pipeline import VideoPipeline

_EXTRA = "diffusers", "torch", "transformers"


class VideoModel(Model):
    """Owns one pipeline (Helios, `preview` or a plug-in), its scheduler, and the decoders."""

    settings_type = VideoSettings

    def __init__(self, settings: VideoSettings, thread: ModelThread) -> None:
        from duplexfleet.media.decoders.pool import DecoderPool
        from duplexfleet_workers.models.video.adapter import VideoAdapter

        self._adapter_type = VideoAdapter  # Imported now, and not on the event loop.
        self._settings = settings
        self._decoders = DecoderPool(settings)
        self._pipeline = pipeline = _pipeline_type(settings)(settings)
        self._thread = thread
        self._scheduler = StepScheduler(thread)
        self._checks = SelfChecks()
        self.failed_self_checks = self._checks.failed
        self.spec = ModelSpec(
            id=pipeline.id,
            description=pipeline.description,
            input_modalities=(),
            output_modalities=("video",),
            proactive=True,
            setup_type=VideoSetup,
            default_slots=pipeline.default_slots,
            max_lag_s=2.0,
        )

    @classmethod
    def check(cls, settings: ModelSettings) -> None:
        if settings.adapter is not None:
            _plugin_pipeline_type(settings.adapter)
        elif settings.model not in (None, PREVIEW):
            require_extra("video", *_EXTRA)

    async def run(self) -> None:
        with contextlib.closing(self._decoders):
            await asyncio.Future()

    async def warm_up(self) -> None:
        """Let the pipeline warm its device up, and then generate its smallest, quickest chunk."""
        from duplexfleet_workers.models.video import setups
        from duplexfleet_workers.models.video.interaction.coordinator import Coordinator

        pipeline = self._pipeline
        await self._thread.load(pipeline.warm_up_device, self._checks)
        side_px = -(-64 // pipeline.size_step_px) * pipeline.size_step_px
        requested = VideoSetup("a field", width=side_px, height=side_px, steps=1)
        setup = setups.settle(requested, pipeline, self._settings)
        clip = await self._scheduler.call(pipeline.open, setup, None)
        coordinator = await self._scheduler.call(Coordinator, pipeline.id, pipeline.handlers, setup)
        steering = coordinator.begin_chunk(0, pipeline.chunk_frames, pipeline.latent_frames, 16)
        await self._scheduler.run(clip.generate(steering.conditions), due_at=0)

    async def open(self, session: Session) -> Adapter:
        from duplexfleet.media.decoders.pool import DecoderClient, restoring
        from duplexfleet.media.pictures import decode_picture
        from duplexfleet_workers.models.video import setups

        requested = session.opening_setup
        assert isinstance(requested, VideoSetup)
        setup = setups.settle(requested, self._pipeline, self._settings)
        image, decoder = requested.image, DecoderClient(self._decoders)
        # The picture is decoded even if the pipeline ignores it, so that a client that is being
        # tested against `preview` learns of a bad one.
        try:
            with restoring() if session.has_moved else contextlib.nullcontext():
                picture = await decoder.run(decode_picture, image) if image else None
        except FleetError as error:
            raise FleetError(error.code, error.message, "image_reference") from None
        adapter_args = setup.but(image=None), picture if setup.image else None
        return await self._scheduler.call(
            self._adapter_type, session, self._pipeline, self._scheduler, *adapter_args
        )


def _plugin_pipeline_type(path: str) -> type[VideoPipeline]:
    from duplexfleet_workers.models.video.pipeline import VideoPipeline

    return adapter_class(path, VideoPipeline)


def _pipeline_type(settings: VideoSettings) -> type[VideoPipeline]:
    if settings.adapter is not None:
        return _plugin_pipeline_type(settings.adapter)
    if settings.model == PREVIEW or (settings.model is None and not _has_gpu(settings)):
        from duplexfleet_workers.models.video.preview import PreviewPipeline

        return PreviewPipeline
    require_extra("video", *_EXTRA)
    from duplexfleet_workers.models.video.helios.pipeline import HeliosVideoPipeline

    return HeliosVideoPipeline


def _has_gpu(settings: VideoSettings) -> bool:
    if settings.device != "auto":
        return settings.device.startswith("cuda")
    if not importlib.util.find_spec("torch"):
        return False
    from duplexfleet_workers.models.common.devices import pick_device

    return pick_device("auto").type == "cuda"
