"""The lockstep kind's entry point.

Every worker imports this module for its flags, so torch and the rest of the `lockstep` extra are
imported only when the weights are loaded.
"""

from duplexfleet.lockstep import LockstepSetup
from duplexfleet_workers.models.common.checks import refuse_adapter, require_extra
from duplexfleet_workers.models.lockstep.settings import LockstepSettings
from duplexfleet_workers.sdk.batching import ModelThread
from duplexfleet_workers.sdk.model import Adapter, Model, ModelSpec
from duplexfleet_workers.sdk.session import Session
from duplexfleet_workers.sdk.settings import ModelSettings


class LockstepModel(Model):
    """Serves Moshi, PersonaPlex or Mimi alone. It owns the engine and the scheduler that drives it.

    It reports itself overloaded while ticks are too slow. If the engine keeps failing, `run` raises
    and the worker exits.
    """

    settings_type = LockstepSettings

    def __init__(self, settings: LockstepSettings, thread: ModelThread) -> None:
        from duplexfleet_workers.models.lockstep.loaded_model import load_model
        from duplexfleet_workers.models.lockstep.scheduler import Scheduler

        self.loaded = loaded = load_model(settings)
        self.failed_self_checks = loaded.checks.failed
        loaded.engine.warm_up()
        self._scheduler = Scheduler(loaded.engine, thread, settings.max_tick_s)
        self.spec = ModelSpec(
            id=loaded.id,
            description=loaded.description,
            input_modalities=("audio",),
            output_modalities=("audio",) if loaded.is_codec_only else ("audio", "text"),
            proactive=True,
            setup_type=LockstepSetup,
            voices=tuple(loaded.voices),
            default_slots=loaded.engine.rows,
            step_timeout_s=10.0,
            max_lag_s=1.0,
            handover_bytes=loaded.engine.codec_state_bytes,
        )

    @classmethod
    def check(cls, settings: ModelSettings) -> None:
        require_extra("lockstep", "huggingface_hub", "safetensors", "sentencepiece", "torch")
        refuse_adapter("lockstep", settings)

    def is_overloaded(self) -> bool:
        return self._scheduler.is_overloaded

    async def run(self) -> None:
        await self._scheduler.run()

    async def open(self, session: Session) -> Adapter:
        from duplexfleet_workers.models.lockstep.adapter import LockstepAdapter

        assert isinstance(session.opening_setup, LockstepSetup)
        setup = self.loaded.complete(session.opening_setup)
        prompt = await session.run_blocking(self.loaded.prompt_for, setup)
        return LockstepAdapter(session, self.loaded, self._scheduler, setup, prompt)
