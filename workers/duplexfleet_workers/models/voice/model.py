"""The voice kind's entry point. Every worker imports it for its flags, so the rest waits."""

from duplexfleet.conversation import TRANSCRIBE, Setup
from duplexfleet.errors import SetupError
from duplexfleet_workers.models.checks import adapter_class, require_extra
from duplexfleet_workers.models.voice.settings import VoiceSettings
from duplexfleet_workers.runtime.batching import ModelThread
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
        require_extra("voice", *_EXTRA)
        if settings.max_new_tokens >= settings.context_tokens:
            raise SetupError("--max-new-tokens leaves no room in --context-tokens for a prompt")
        if settings.adapter is not None:
            from duplexfleet_workers.models.voice.replies.seam import ReplyModel

            adapter_class(settings.adapter, ReplyModel)

    async def warm_up(self) -> None:
        await self.stages.recognizer.warm_up()
        await self.stages.replier.warm_up()

    async def open(self, session: Session) -> Adapter:
        from duplexfleet_workers.models.voice.adapter import VoiceAdapter

        assert isinstance(session.opening_setup, Setup)
        return VoiceAdapter(session, self.stages, session.opening_setup)
