"""The video kind's entry point. Every worker imports it for its flags, so the rest waits."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

from duplexfleet.errors import FleetError
from duplexfleet.video import VideoSetup
from duplexfleet_workers.models.checks import adapter_class, require_extra
from duplexfleet_workers.models.video.settings import PREVIEW, VideoSettings
from duplexfleet_workers.models.video.turns import Turns
from duplexfleet_workers.runtime.batching import ModelThread
from duplexfleet_workers.runtime.seam import Adapter, Model, ModelSpec
from duplexfleet_workers.runtime.session import Session
from duplexfleet_workers.runtime.settings import ModelSettings

if TYPE_CHECKING:
    from duplexfleet_workers.models.video.pipeline import VideoPipeline

_EXTRA = "diffusers", "torch", "transformers"


class VideoModel(Model):
    settings_type = VideoSettings

    def __init__(self, settings: VideoSettings, thread: ModelThread) -> None:
        from duplexfleet_workers.models.video.adapter import VideoAdapter

        self._adapter_type = VideoAdapter  # Imported now, and not on the event loop.
        self._settings = settings
        self._pipeline = pipeline = _pipeline_type(settings)(settings)
        self._turns = Turns(thread)
        self.spec = ModelSpec(
            id=pipeline.id,
            description=pipeline.description,
            input_modalities=(),
            output_modalities=("video",),
            proactive=True,
            setup_type=VideoSetup,
            default_slots=pipeline.default_slots,
        )

    @classmethod
    def check(cls, settings: ModelSettings) -> None:
        if settings.adapter is not None:
            _plug_in(settings.adapter)
        elif settings.model not in (None, PREVIEW):
            require_extra("video", *_EXTRA)

    async def warm_up(self) -> None:
        """One chunk, as small and in as few steps as the pipeline allows."""
        from duplexfleet_workers.models.video import setups
        from duplexfleet_workers.models.video.interaction.coordinator import Coordinator

        pipeline = self._pipeline
        side_px = -(-64 // pipeline.size_step_px) * pipeline.size_step_px
        asked = VideoSetup("a field", width=side_px, height=side_px, steps=1)
        setup = setups.settle(asked, pipeline, self._settings)
        clip = await self._turns.call(pipeline.open, setup, None)
        coordinator = await self._turns.call(Coordinator, pipeline.id, pipeline.handlers, setup)
        cue = coordinator.begin_chunk(0, pipeline.chunk_frames, pipeline.latent_frames, 16)
        await self._turns.run(clip.generate(cue.conditions), due_at=0)

    async def open(self, session: Session) -> Adapter:
        from duplexfleet.media.pictures import decode_picture
        from duplexfleet_workers.models.video import setups

        asked = session.opening_setup
        assert isinstance(asked, VideoSetup)
        setup = setups.settle(asked, self._pipeline, self._settings)
        try:  # Even for a pipeline that takes none, so that a client finds out on `preview`.
            picture = (
                await session.run_blocking(decode_picture, asked.image) if asked.image else None
            )
        except FleetError as error:
            raise FleetError(error.code, error.message, "image_reference") from None
        opening = setup.but(image=None), picture if setup.image else None
        return await self._turns.call(
            self._adapter_type, session, self._pipeline, self._turns, *opening
        )


def _plug_in(path: str) -> type[VideoPipeline]:
    from duplexfleet_workers.models.video.pipeline import VideoPipeline

    return adapter_class(path, VideoPipeline)


def _pipeline_type(settings: VideoSettings) -> type[VideoPipeline]:
    if settings.adapter is not None:
        return _plug_in(settings.adapter)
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
    from duplexfleet_workers.models.devices import pick_device

    return pick_device("auto").type == "cuda"
