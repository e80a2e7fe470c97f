"""The vision kind's entry point. Every worker imports it for its flags, so the rest waits."""

import shutil

from duplexfleet.errors import SetupError
from duplexfleet_workers.models.checks import require_extra
from duplexfleet_workers.models.vision.settings import VisionSettings
from duplexfleet_workers.models.vision.viewer import Backend
from duplexfleet_workers.runtime.batching import ModelThread
from duplexfleet_workers.runtime.plugins import import_adapter
from duplexfleet_workers.runtime.seam import Adapter, Model, ModelSpec
from duplexfleet_workers.runtime.session import Session
from duplexfleet_workers.runtime.settings import ModelSettings


class VisionModel(Model):
    settings_type = VisionSettings

    def __init__(self, settings: VisionSettings, thread: ModelThread) -> None:
        from duplexfleet_workers.models.vision.adapter import VisionAdapter

        self._adapter_type = VisionAdapter  # Imported now, and not on the event loop.
        self._backend: Backend
        if settings.adapter is not None:
            from duplexfleet_workers.models.vision.hook_backend import HookBackend

            hooks, model_id = import_adapter(settings.adapter), settings.model or settings.adapter
            self._backend = HookBackend(hooks, model_id, settings.window_size)
        else:
            from duplexfleet_workers.models.vision.loading import load_backend

            self._backend = load_backend(settings, thread)
        self.spec = ModelSpec(
            id=self._backend.model_id,
            description=self._backend.description,
            input_modalities=("image", "text", "video"),
            output_modalities=("text",),
            proactive=True,
            default_slots=self._backend.default_slots,
        )

    @classmethod
    def check(cls, settings: ModelSettings) -> None:
        assert isinstance(settings, VisionSettings)
        if settings.adapter is not None:
            return
        require_extra("vision", "torch", "transformers")
        if settings.video_backend == "codec" and shutil.which("cv-preinfer") is None:
            raise SetupError(
                "--video-backend codec needs cv-preinfer on PATH: "
                "run pip install 'codec-video-prep>=0.2.5', or use --video-backend frames"
            )

    async def warm_up(self) -> None:
        await self._backend.warm_up()

    async def open(self, session: Session) -> Adapter:
        return self._adapter_type(session, await self._backend.open(session))
