"""One call, driven by plain function calls: no server, no Redis and no event loop."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from duplexfleet.lockstep import LockstepSetup
from duplexfleet.media.audio import NO_SAMPLES, Samples, as_samples
from duplexfleet_workers.models.lockstep.bundle import load_bundle, sampling_of
from duplexfleet_workers.models.lockstep.framing import Framer
from duplexfleet_workers.models.lockstep.settings import DEFAULT_MODEL, LockstepSettings
from duplexfleet_workers.models.lockstep.words import Speller

_ROW = 0


class LockstepOutput(NamedTuple):
    audio: Samples
    text: str


class LockstepDriver:
    """Audio is mono at 24 kHz, as floats or int16. Bad input is a `FleetError`."""

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        *,
        device: str = "auto",
        dtype: str = "auto",
        keep_persona: bool = False,
    ) -> None:
        flags = {"model": model, "device": device, "dtype": dtype, "keep_persona": keep_persona}
        self._bundle = load_bundle(LockstepSettings.model_validate(flags | {"slots": 1}))
        self._bundle.engine.warm_up()
        self._framer = Framer()
        self._spell: Speller | None = None

    @property
    def voices(self) -> list[str]:
        return list(self._bundle.voices)

    def open(
        self,
        voice_prompt: str = "",
        persona: str = "",
        *,
        seed: int | None = None,
        text_temperature: float = LockstepSetup().text_temperature,
        audio_temperature: float = LockstepSetup().audio_temperature,
    ) -> None:
        """Begin a call, in place of any earlier one. What is empty takes its default."""
        wish = LockstepSetup(voice_prompt, persona, text_seed=seed, audio_seed=seed)
        setup = self._bundle.complete(
            wish.but(text_temperature=text_temperature, audio_temperature=audio_temperature)
        )
        engine = self._bundle.engine
        engine.start(_ROW, self._bundle.priming(setup), sampling_of(setup))
        while engine.has_prefill:
            engine.prefill()
        self._framer, self._spell = Framer(), Speller(self._bundle.tokenizer)

    def feed(self, pcm: ArrayLike) -> list[LockstepOutput]:
        """One output for each frame of 1,920 samples that `pcm` completes."""
        spell = self._speller()
        return [
            self._step(frame, spell) for frame in self._framer.feed(as_samples(np.asarray(pcm)))
        ]

    def flush(self) -> list[LockstepOutput]:
        """The output for what is left of the input, padded with silence. The call may go on."""
        spell = self._speller()
        return [self._step(frame, spell) for frame in self._framer.flush()]

    def run(self, pcm: ArrayLike) -> LockstepOutput:
        """Feed and flush, and return all the audio and text together."""
        outputs = self.feed(pcm) + self.flush()
        audio = np.concatenate([NO_SAMPLES, *(output.audio for output in outputs)])
        return LockstepOutput(audio, "".join(output.text for output in outputs))

    def _speller(self) -> Speller:
        if self._spell is None:
            raise RuntimeError("there is no call yet: call open() first")
        return self._spell

    def _step(self, frame: Samples, spell: Speller) -> LockstepOutput:
        answer = self._bundle.engine.tick({_ROW: frame})[_ROW]
        return LockstepOutput(answer.audio, spell(answer.text_token))
