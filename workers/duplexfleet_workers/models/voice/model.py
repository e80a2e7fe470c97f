"""The voice kind's entry point.

Every worker imports this module to learn its flags, even one without any voice extra. So whatever
needs one is imported inside the methods.
"""

import asyncio

from duplexfleet.conversation import SPEAK, TRANSCRIBE, Setup
from duplexfleet.process.tasks import first_of
from duplexfleet_workers.models.common.cores import cpu_slots
from duplexfleet_workers.models.voice.settings import VoiceSettings
from duplexfleet_workers.sdk.batching import ModelThread
from duplexfleet_workers.sdk.model import Adapter, Model, ModelSpec
from duplexfleet_workers.sdk.session import Session
from duplexfleet_workers.sdk.settings import ModelSettings

_GPU_SLOTS = 8
_ALL_REMOTE_SLOTS = 16  # What is left here is turn detection, and most of that needs the one GIL.
_STOP_WAIT_S = 1.0


class VoiceModel(Model):
    """Owns the `Stages` that a worker's sessions share, and opens an adapter for each session."""

    settings_type = VoiceSettings

    def __init__(self, settings: VoiceSettings, thread: ModelThread) -> None:
        from duplexfleet_workers.models.voice.loading import device_type, load_stages

        self.stages = load_stages(settings, thread)
        self.stage_health = tuple(guard.health for guard in self.stages.guards)
        self.failed_self_checks = self.stages.failed_self_checks
        self.spec = ModelSpec(
            id=self.stages.id,
            description=self.stages.reply_model.description,
            input_modalities=("audio", "text"),
            output_modalities=("audio", "text"),
            setup_type=Setup,
            voices=self.stages.reply_model.voices,
            aliases=(TRANSCRIBE, SPEAK) if self.stages.speech else (TRANSCRIBE,),
            default_slots=default_slots(
                settings,
                device_type(settings),
                self.stages.is_llm_quantised,
                self.stages.llm_cache_slots,
            ),
            max_lag_s=5.0,
        )
        self._is_warm = asyncio.Event()

    @classmethod
    def check(cls, settings: ModelSettings) -> None:
        from duplexfleet_workers.models.voice.requirements import check_settings

        assert isinstance(settings, VoiceSettings)
        check_settings(settings)

    async def warm_up(self) -> None:
        await self.stages.recognizer.warm_up()
        await self.stages.reply_model.warm_up()
        self._is_warm.set()

    async def run(self) -> None:
        await self._is_warm.wait()
        watching = asyncio.create_task(first_of(*(guard.watch() for guard in self.stages.guards)))
        try:
            await asyncio.shield(watching)
        finally:
            # A probe that is stuck in a model's step cannot stop, and the worker must still exit.
            watching.cancel()
            await asyncio.wait([watching], timeout=_STOP_WAIT_S)

    async def open(self, session: Session) -> Adapter:
        from duplexfleet_workers.models.voice.conversation.adapter import VoiceAdapter
        from duplexfleet_workers.models.voice.read_aloud import ReadAloudAdapter

        assert isinstance(session.opening_setup, Setup)
        adapter_type = ReadAloudAdapter if session.opening_setup.speaks_only else VoiceAdapter
        return adapter_type(session, self.stages, session.opening_setup)


def default_slots(
    settings: VoiceSettings,
    device_type: str,
    is_llm_quantised: bool,
    llm_cache_slots: int | None = None,
) -> int:
    if device_type != "cpu":
        # With a slot for each, no caller's history has to be read twice.
        return min(llm_cache_slots, _ALL_REMOTE_SLOTS) if llm_cache_slots else _GPU_SLOTS
    # These leave some room below what `bench voice --measure conversations` finds on two cores.
    # The language model is the largest part of the work, and takes twice as long outside 8 bits.
    if settings.stage("llm").is_built_in:
        return cpu_slots(sessions_per_core=2 if is_llm_quantised else 1)
    if not (settings.asr_url and settings.stage("llm").url):
        return cpu_slots(sessions_per_core=2)
    return _ALL_REMOTE_SLOTS if settings.tts_url else cpu_slots(sessions_per_core=3)
