"""The vision kind's entry point.

Every worker imports this module to learn the kind's flags. So the backends, with torch and the
media libraries, are imported only when the model is built.
"""

import asyncio
import contextlib
import shutil

from duplexfleet.errors import SetupError
from duplexfleet_workers.models.common.checks import require_extra
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.vision.backend import VisionBackend
from duplexfleet_workers.models.vision.settings import VisionSettings
from duplexfleet_workers.sdk.batching import ModelThread
from duplexfleet_workers.sdk.model import Adapter, Model, ModelSpec
from duplexfleet_workers.sdk.plugins import import_adapter
from duplexfleet_workers.sdk.session import Session
from duplexfleet_workers.sdk.settings import ModelSettings


class VisionModel(Model):
    """Owns the decoders and one backend: the hooks of `--adapter`, or else `--model`'s weights.

    Raises `SetupError` if the backend cannot be loaded.
    """

    settings_type = VisionSettings

    def __init__(self, settings: VisionSettings, thread: ModelThread) -> None:
        from duplexfleet.media.decoders.pool import DecoderPool
        from duplexfleet_workers.models.vision.adapter import VisionAdapter

        # The import is made here, on the model's thread. In `open` it would stall the event loop.
        self._adapter_type = VisionAdapter
        self._decoders = DecoderPool(settings)
        self._backend: VisionBackend
        if settings.adapter is not None:
            from duplexfleet_workers.models.vision.hook_backend import HookBackend

            hooks, model_id = import_adapter(settings.adapter), settings.model or settings.adapter
            self._backend = HookBackend(hooks, model_id, settings.window_size, self._decoders)
        else:
            from duplexfleet_workers.models.vision.loading import load_backend

            checks = SelfChecks()
            self.failed_self_checks = checks.failed
            self._backend = load_backend(settings, thread, self._decoders, checks)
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
        require_extra("vision", "onnx", "onnxruntime", "torch", "transformers")
        if settings.video_backend == "codec" and shutil.which("cv-preinfer") is None:
            raise SetupError(
                "--video-backend codec needs cv-preinfer on PATH: "
                "run pip install 'codec-video-prep>=0.2.5', or use --video-backend frames"
            )

    async def run(self) -> None:
        with contextlib.closing(self._decoders):
            await asyncio.Future()

    async def warm_up(self) -> None:
        await self._backend.warm_up()

    async def open(self, session: Session) -> Adapter:
        return self._adapter_type(session, await self._backend.open(session))
