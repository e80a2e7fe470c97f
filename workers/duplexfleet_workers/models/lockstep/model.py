"""The lockstep kind's entry point. It imports none of its extra until it loads weights."""

from duplexfleet.lockstep import LockstepSetup
from duplexfleet_workers.models.checks import refuse_adapter, require_extra
from duplexfleet_workers.models.lockstep.settings import LockstepSettings
from duplexfleet_workers.runtime.batching import ModelThread
from duplexfleet_workers.runtime.seam import Adapter, Model, ModelSpec
from duplexfleet_workers.runtime.session import Session
from duplexfleet_workers.runtime.settings import ModelSettings


class LockstepModel(Model):
    settings_type = LockstepSettings

    def __init__(self, settings: LockstepSettings, thread: ModelThread) -> None:
        from duplexfleet_workers.models.lockstep.bundle import load_bundle
        from duplexfleet_workers.models.lockstep.ticker import Ticker

        self.bundle = bundle = load_bundle(settings)
        bundle.engine.warm_up()
        self._ticker = Ticker(bundle.engine, thread, settings.max_tick_s)
        self.spec = ModelSpec(
            id=bundle.id,
            description=bundle.description,
            input_modalities=("audio",),
            output_modalities=("audio", "text"),
            proactive=True,
            setup_type=LockstepSetup,
            voices=tuple(bundle.voices),
            default_slots=bundle.engine.rows,
            step_timeout_s=10.0,
        )

    @classmethod
    def check(cls, settings: ModelSettings) -> None:
        require_extra("lockstep", "huggingface_hub", "safetensors", "sentencepiece", "torch")
        refuse_adapter("lockstep", settings)

    def is_overloaded(self) -> bool:
        return self._ticker.is_late

    async def run(self) -> None:
        await self._ticker.run()

    async def open(self, session: Session) -> Adapter:
        from duplexfleet_workers.models.lockstep.adapter import LockstepAdapter

        assert isinstance(session.opening_setup, LockstepSetup)
        setup = self.bundle.complete(session.opening_setup)
        priming = await session.run_blocking(self.bundle.priming, setup)
        return LockstepAdapter(session, self.bundle, self._ticker, setup, priming)
