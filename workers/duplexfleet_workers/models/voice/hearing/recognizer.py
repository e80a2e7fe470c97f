"""Speech to text with Whisper, for all of a worker's sessions."""

import math
import re
from dataclasses import dataclass

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from duplexfleet.media.audio import Samples
from duplexfleet_workers.models.voice.hearing.whisper_batch import Phrase, Reading, WhisperBatch
from duplexfleet_workers.models.voice.hearing.whisper_network import (
    FRAMES_PER_POSITION,
    SAMPLES_PER_POSITION,
    WhisperNetwork,
)
from duplexfleet_workers.runtime.batching import ModelThread
from duplexfleet_workers.runtime.session import Session

RATE_HZ = 16_000

_POSITIONS_PER_S = RATE_HZ // SAMPLES_PER_POSITION
# Whisper was trained on 30 s windows. In shorter ones than these it says the phrase over and over.
_MIN_WINDOW_S = 8
_PADDING_S = 2
_TOKENS_PER_S = 20  # English takes about four, but some scripts take several for each letter.
_SPARE_TOKENS = 12
_MIN_PROMPT_TOKENS = 64
_MAX_PROMPT_CHARACTERS = 4_000
_STEADY_DB = 6


@dataclass(frozen=True)
class Transcript:
    text: str  # Stripped, and empty for silence or noise.
    language: str  # As given, or else as detected. It means nothing when there is no text.
    input_tokens: int  # Encoder positions that hold audio, 50 a second.
    output_tokens: int


class Recognizer:
    """On a CPU it first tries a window that is cut to the phrase, which is several times faster."""

    def __init__(
        self, folder: str, device: torch.device, dtype: torch.dtype, thread: ModelThread
    ) -> None:
        self._network = WhisperNetwork(folder, device, dtype)
        self.languages = frozenset(self._network.tokens.languages or ["en"])
        self._on_cpu = device.type == "cpu"
        self._batcher = thread.batcher(WhisperBatch(self._network).step, 8 if self._on_cpu else 32)

    async def warm_up(self) -> None:
        features = self._network.features(np.zeros(0, np.float32), self._first_window(0))
        await self._batcher.call(Phrase(features, "", [], 2))

    async def transcribe(
        self, session: Session, samples: Samples, language: str = "", prompt: str = ""
    ) -> Transcript:
        """`samples` are at 16 kHz. With no `language` it is detected, and `prompt` is what was
        said before. Raises `ValueError` for over 30 s, or a language not among `languages`."""
        positions, full_window = _positions(samples), self._network.window_positions
        if positions > full_window:
            raise ValueError(f"{len(samples) / RATE_HZ:.2f} s of speech do not fit one window")
        if language and language not in self.languages:
            raise ValueError(f"this Whisper checkpoint does not know the language {language!r}")
        for window in sorted({self._first_window(positions), full_window}):
            phrase = await session.run_blocking(self._phrase, samples, window, language, prompt)
            if phrase is None:
                return Transcript("", language or "en", positions, 0)
            reading = await self._batcher.call(phrase)
            text, output_tokens = self._spell(reading)
            if _is_noise(reading) or not _is_doubtful(reading, text):
                break
        if _is_noise(reading) or not _words(text):
            text, output_tokens = "", 0
        return Transcript(text, reading.language, positions, output_tokens)

    def _first_window(self, positions: int) -> int:
        if not self._on_cpu:
            return self._network.window_positions
        # Whole seconds, because oneDNN prepares its kernels anew for each shape.
        window_s = max(math.ceil(positions / _POSITIONS_PER_S) + _PADDING_S, _MIN_WINDOW_S)
        return min(window_s * _POSITIONS_PER_S, self._network.window_positions)

    def _phrase(self, samples: Samples, window: int, language: str, prompt: str) -> Phrase | None:
        """None if the sound cannot be speech."""
        network = self._network
        features = network.features(samples, window)
        if _is_steady(features[:, : _positions(samples) * FRAMES_PER_POSITION]):
            return None
        room = network.context_tokens - network.tokens.opening_tokens
        limit = _SPARE_TOKENS + _TOKENS_PER_S * len(samples) // RATE_HZ
        limit = min(limit, room - _MIN_PROMPT_TOKENS)
        kept = min(room - limit, network.context_tokens // 2 - 1)  # It was trained on no more.
        prompt = prompt[-_MAX_PROMPT_CHARACTERS:].strip()
        earlier = network.tokens.plain(f" {prompt}")[-kept:] if prompt else []
        return Phrase(features, language, earlier, limit, window < network.window_positions)

    def _spell(self, reading: Reading) -> tuple[str, int]:
        """The text and its count of tokens. A loop that never ended is said once."""
        count = len(reading.tokens) - (0 if reading.has_ended else reading.looped_tokens)
        text = self._network.tokens.spell(reading.tokens[:count])
        return text.replace("\N{REPLACEMENT CHARACTER}", "").strip(), count


def _positions(samples: Samples) -> int:
    return math.ceil(len(samples) / SAMPLES_PER_POSITION)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _is_steady(features: NDArray[np.float32]) -> bool:
    """Whether no part of the spectrum rises or falls, as in silence, hiss, hum or a held tone.

    Whisper's own judgement is not enough: large-v3-turbo's no-speech probability is always zero.
    """
    power = 10 ** (4 * features[:, 2:-3])  # Without the clicks that cutting the sound makes.
    if not power.size:
        return True
    bands = np.stack([band.sum(0) for band in np.array_split(power, 8)])
    smooth = sliding_window_view(bands, min(10, math.ceil(bands.shape[1] / 2)), axis=1).mean(-1)
    smooth += smooth.max() / 1e4  # A band that is all but empty may do as it likes.
    return bool(10 * np.log10(smooth.max(1) / smooth.min(1)).max() < _STEADY_DB)


def _is_noise(reading: Reading) -> bool:
    """Whether no speech is likelier than speech, and than the text's average token."""
    # A loop makes any text look likely.
    confidence = math.exp(reading.mean_log_probability) if reading.has_ended else 0.0
    return reading.no_speech_probability > max(0.5, confidence)


def _is_doubtful(reading: Reading, text: str) -> bool:
    words = _words(text)
    says_it_again = any(words == words[:n] * (len(words) // n) for n in range(1, len(words)))
    # In a cut window a word or two of English easily passes for another language.
    enough = 0.4 if reading.language == "en" else 0.8
    is_unsure = reading.mean_log_probability < -1 or reading.language_probability < enough
    return says_it_again or is_unsure or not words or not reading.has_ended
