"""Speech to text with Whisper, for all of a worker's sessions."""

from dataclasses import dataclass

import numpy as np
import torch

from duplexfleet.media.audio import Samples
from duplexfleet_workers.models.voice.hearing.whisper_batch import Phrase, Reading, WhisperBatch
from duplexfleet_workers.models.voice.hearing.whisper_network import (
    SAMPLES_PER_POSITION,
    WhisperNetwork,
)
from duplexfleet_workers.runtime.batching import ModelThread
from duplexfleet_workers.runtime.session import Session

RATE_HZ = 16_000


@dataclass(frozen=True)
class Transcript:
    text: str  # Stripped, and empty for silence or noise.
    language: str
    input_tokens: int  # Encoder positions that hold audio, 50 a second.
    output_tokens: int


class Recognizer:
    def __init__(
        self, folder: str, device: torch.device, dtype: torch.dtype, thread: ModelThread
    ) -> None:
        self._network = WhisperNetwork(folder, device, dtype)
        self.languages = frozenset(self._network.tokens.languages or ["en"])
        self._on_cpu = device.type == "cpu"
        self._batcher = thread.batcher(WhisperBatch(self._network).step, 8 if self._on_cpu else 32)

    async def warm_up(self) -> None:
        features = self._network.features(np.zeros(RATE_HZ, np.float32), 400)
        await self._batcher.call(Phrase(features, "", [], 2))

    async def transcribe(
        self, session: Session, samples: Samples, language: str = "", prompt: str = ""
    ) -> Transcript:
        positions = -(-len(samples) // SAMPLES_PER_POSITION)
        window = min(max(positions + 100, 400), 1500) if self._on_cpu else 1500
        phrase = await session.run_blocking(self._phrase, samples, window, language, prompt)
        reading: Reading = await self._batcher.call(phrase)
        tokens = [] if reading.no_speech_probability > 0.6 else reading.tokens
        text = self._network.tokens.spell(tokens).strip()
        return Transcript(text, reading.language, positions, len(tokens))

    def _phrase(self, samples: Samples, window: int, language: str, prompt: str) -> Phrase:
        tokens = self._network.tokens.plain(" " + prompt[-2000:].strip())[-200:] if prompt else []
        limit = min(16 + 12 * len(samples) // RATE_HZ, 224)
        return Phrase(self._network.features(samples, window), language, tokens, limit)
