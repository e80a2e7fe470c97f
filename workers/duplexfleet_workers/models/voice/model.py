"""The voice kind's entry point. Every worker imports it for its flags, so the rest waits."""

import importlib.util

from duplexfleet.conversation import TRANSCRIBE, Setup
from duplexfleet.errors import MissingExtraError, SetupError
from duplexfleet_workers.models.voice.settings import VoiceSettings
from duplexfleet_workers.runtime.batching import ModelThread
from duplexfleet_workers.runtime.plugins import import_adapter
from duplexfleet_workers.runtime.seam import Adapter, Model, ModelSpec
from duplexfleet_workers.runtime.session import Session
from duplexfleet_workers.runtime.settings import ModelSettings

_EXTRA = "httpx", "llguidance", "onnxruntime", "piper", "silero_vad", "torch", "transformers"


class VoiceModel(Model):
    settings_type = VoiceSettings

    def __init__(self, settings: VoiceSettings, thread: ModelThread) -> None:
        from duplexfleet_workers.models.voice.loading import load_stages

        self.stages = load_stages(settings, thread)
        self.spec = ModelSpec(
            id=self.stages.id,
            description=self.stages.replier.description,
            input_modalities=("audio", "text"),
            output_modalities=("audio", "text"),
            setup_type=Setup,
            voices=self.stages.replier.voices,
            aliases=(TRANSCRIBE,),
        )

    @classmethod
    def check(cls, settings: ModelSettings) -> None:
        assert isinstance(settings, VoiceSettings)
        if not all(map(importlib.util.find_spec, _EXTRA)):
            raise MissingExtraError("voice")
        if settings.max_new_tokens >= settings.context_tokens:
            raise SetupError("--max-new-tokens leaves no room in --context-tokens for a prompt")
        if settings.adapter is not None:
            from duplexfleet_workers.models.voice.replies.seam import ReplyModel

            target = import_adapter(settings.adapter)
            if not (isinstance(target, type) and issubclass(target, ReplyModel)):
                raise SetupError(f"--adapter {settings.adapter} is no Model or ReplyModel class")

    async def warm_up(self) -> None:
        await self.stages.recognizer.warm_up()
        await self.stages.replier.warm_up()

    async def open(self, session: Session) -> Adapter:
        from duplexfleet_workers.models.voice.adapter import VoiceAdapter

        assert isinstance(session.opening_setup, Setup)
        return VoiceAdapter(session, self.stages, session.opening_setup)
