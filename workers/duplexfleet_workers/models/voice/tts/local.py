"""Speech that is made on this worker, by Piper or Kokoro. Neither needs torch."""

import functools
from collections.abc import AsyncGenerator

from duplexfleet.errors import SetupError
from duplexfleet.media.audio import Samples
from duplexfleet_workers.models.common.onnx.sessions import thread_count
from duplexfleet_workers.models.common.thread_calls import ModelThreadCalls
from duplexfleet_workers.models.voice.tts import kokoro, piper
from duplexfleet_workers.models.voice.tts.local_voice import RATE_HZ, VOICE_FLAG, LocalVoice
from duplexfleet_workers.models.voice.tts.phonemes import Phonemizer
from duplexfleet_workers.models.voice.tts.pool import SynthesisPool
from duplexfleet_workers.models.voice.tts.synthesizer import Synthesizer, Voice
from duplexfleet_workers.sdk.batching import ModelThread
from duplexfleet_workers.sdk.session import Session

_MAX_THREADS = 8  # These networks are small, and gain little from more.
_RESERVED_CORES = 2  # One for the thread that drives the GPU, and one for the event loop.


class LocalSynthesizer(Synthesizer):
    """Speaks with the loaded voices, of either engine."""

    rate_hz = RATE_HZ
    has_speed = True
    takes_guesses = True
    max_parallel_clauses = 1  # A second clause would take cores from the one that is due first.

    def __init__(self, models: list[LocalVoice], thread: ModelThread | None) -> None:
        """With a `thread`, Piper runs on that model thread, between the other stages' steps.

        Kokoro's steps take seconds, so it then runs on the session's helper threads. Without a
        `thread`, both run in a pool of their own, in parallel with the other stages.
        """
        self.id = " with ".join(dict.fromkeys(model.engine for model in models))
        self._models = {model.name: model for model in models}
        self.voices = tuple(Voice(name, model.language) for name, model in self._models.items())
        self._runner = (
            ModelThreadCalls(thread)
            if thread
            else SynthesisPool(max(thread_count() - _RESERVED_CORES, 1))
        )

    async def synthesize(
        self, session: Session, text: str, voice: Voice, speed: float
    ) -> AsyncGenerator[Samples, None]:
        model = self._models[voice.name]
        would_stall = isinstance(self._runner, ModelThreadCalls) and not model.has_short_steps
        run = session.run_blocking if would_stall else self._runner.run
        for phonemes in await session.run_blocking(model.phoneme_chunks, text, speed):
            yield await run(model.synthesize, phonemes, speed)


def load_local_synthesizer(
    voices: str, kokoro_model: str | None, thread: ModelThread | None
) -> Synthesizer:
    """Download and load `--tts-voice`. This blocks, and raises `SetupError` for an unusable voice.

    With a `thread`, Piper speaks one chunk at a time, on all the cores. Pass none if a GPU needs
    that thread: a few sessions' speech is then made in parallel, on one core each.
    """
    return LocalSynthesizer(load_voices(voices, kokoro_model, thread is None), thread)


def load_voices(
    listed: str, kokoro_model: str | None = None, is_parallel: bool = False
) -> list[LocalVoice]:
    """Load the comma-separated voices. Each one's name tells its engine."""
    phonemizer, threads = Phonemizer(), min(thread_count(), _MAX_THREADS)
    model = kokoro_model or kokoro.DEFAULT_MODEL
    network = functools.cache(lambda: kokoro.KokoroNetwork(model, threads))

    def load(name: str) -> LocalVoice:
        if piper.is_piper_voice(name):
            return piper.PiperVoiceModel(name, 1 if is_parallel else threads, phonemizer)
        if kokoro.is_kokoro_voice(name):
            return kokoro.KokoroVoice(name, model, network(), phonemizer)
        raise SetupError(
            f"{VOICE_FLAG} {name} is not like en_US-john-medium, nor an .onnx file (Piper), and "
            "not like af_heart, nor a .bin file (Kokoro)"
        )

    return [load(name.strip()) for name in listed.strip(", ").split(",")]
