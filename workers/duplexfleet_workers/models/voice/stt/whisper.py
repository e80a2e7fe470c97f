"""Speech to text with Whisper, for all of a worker's sessions."""

import math
import re

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from duplexfleet.media.audio import Samples
from duplexfleet_workers.models.voice.stt.recognizer import Recognizer, Transcript
from duplexfleet_workers.models.voice.stt.whisper_batch import (
    Hypothesis,
    WhisperBatch,
    WhisperJob,
    WhisperRow,
)
from duplexfleet_workers.models.voice.stt.whisper_network import (
    FRAMES_PER_POSITION,
    SAMPLES_PER_POSITION,
    WhisperNetwork,
)
from duplexfleet_workers.models.voice.stt.whisper_pool import WhisperPool
from duplexfleet_workers.sdk.batching import ModelThread
from duplexfleet_workers.sdk.session import Session

RATE_HZ = 16_000

_POSITIONS_PER_S = RATE_HZ // SAMPLES_PER_POSITION
# Whisper was trained on 30 s windows. With a shorter window or less padding than these, it repeats
# the phrase over and over.
_MIN_WINDOW_S = 8
_PADDING_S = 2
_MORE_PADDING_S = 4  # This ends most of the remaining loops, at under half the full window's cost.
_TOKENS_PER_S = 20  # English takes about four, but some scripts take several for each letter.
_SPARE_TOKENS = 12
_MIN_PROMPT_TOKENS = 64
_MAX_PROMPT_CHARACTERS = 4_000
_STEADY_DB = 6
_MIN_CONFIDENCE = math.exp(-1)  # Whisper's authors doubt a text below this.
_ONE_WORD_S = 1.5  # With the silence that comes before and after it.


class WhisperRecognizer(Recognizer):
    """Transcribes phrases for all of a worker's sessions, in one batch on the model thread.

    It owns the network and the batcher, and keeps nothing for a session. A phrase that fails or is
    cancelled leaves the others alone.

    On a CPU it first tries a window that is cut to the phrase, which is several times faster. If
    the result looks unreliable, it tries again with Whisper's full 30 s. If it only loops, a
    somewhat longer window is tried before that.
    """

    id = "Whisper"
    languages: frozenset[str]

    def __init__(
        self, network: WhisperNetwork, thread: ModelThread, pool: WhisperPool | None = None
    ) -> None:
        self._network = network
        self.languages = frozenset(self._network.tokens.languages or ["en"])
        self._on_cpu = network.device.type == "cpu"
        max_batch = pool.slots if pool else 8 if self._on_cpu else 32
        self._batcher = thread.batcher(WhisperBatch(network, pool).step, max_batch, can_pause=True)

    async def warm_up(self) -> None:
        features = self._network.features(np.zeros(0, np.float32), self._first_window(0))
        await self._batcher.call(WhisperRow(WhisperJob(features, "", [], 2)))

    async def transcribe(
        self, session: Session, samples: Samples, language: str = "", prompt: str = ""
    ) -> Transcript:
        """Transcribe 16 kHz `samples`. An empty `language` is detected; `prompt` is earlier text.

        Raises `ValueError` for over 30 s, or for a language that is not among `languages`.
        """
        positions, full_window = _positions(samples), self._network.window_positions
        if positions > full_window:
            raise ValueError(f"{len(samples) / RATE_HZ:.2f} s of speech do not fit one window")
        if language and language not in self.languages:
            raise ValueError(f"this Whisper checkpoint does not know the language {language!r}")
        is_one_word = positions <= _ONE_WORD_S * _POSITIONS_PER_S
        window = first_window = self._first_window(positions)
        while True:
            job = await session.run_blocking(self._make_job, samples, window, language, prompt)
            if job is None:
                return Transcript("", language or "en", positions, 0)
            hypothesis = await self._batcher.call(WhisperRow(job))
            text, output_tokens = self._text_of(hypothesis)
            is_noise = _seems_noise(hypothesis)
            if is_noise and not is_one_word and _confidence(hypothesis) > _MIN_CONFIDENCE:
                # The no-speech score can be wrong about a whole sentence, so confident words
                # overrule it. A prompt makes Whisper confident of anything, so it is left out.
                unprompted = prompt and await self.transcribe(session, samples, language)
                is_noise = bool(unprompted and not unprompted.text)
            # Whisper is seldom sure of a single word, and no surer in the full window. But a short
            # sound on which it has looped may be a laugh, which the full window tells better.
            is_unsure = (not is_one_word or window != first_window) and _is_unsure(hypothesis)
            if is_noise or window == full_window or not (is_unsure or _is_broken(hypothesis, text)):
                break
            may_pad_more = hypothesis.looped_tokens and window == first_window
            longer_window = window + _MORE_PADDING_S * _POSITIONS_PER_S
            window = min(longer_window, full_window) if may_pad_more else full_window
        if is_noise or not _words(text):
            text, output_tokens = "", 0
        return Transcript(
            text,
            hypothesis.language,
            positions,
            output_tokens,
            hypothesis.language_probability,
            _confidence(hypothesis),
            hypothesis.end_probability,
        )

    def _first_window(self, positions: int) -> int:
        if not self._on_cpu:
            return self._network.window_positions
        # Whole seconds, because an engine prepares its work anew for each shape.
        window_s = max(math.ceil(positions / _POSITIONS_PER_S) + _PADDING_S, _MIN_WINDOW_S)
        return min(window_s * _POSITIONS_PER_S, self._network.window_positions)

    def _make_job(
        self, samples: Samples, window: int, language: str, prompt: str
    ) -> WhisperJob | None:
        """Returns `None` if the sound cannot be speech."""
        network = self._network
        features = network.features(samples, window)
        if _is_steady(features[:, : _positions(samples) * FRAMES_PER_POSITION]):
            return None
        free_tokens = network.context_tokens - network.tokens.max_prefix_tokens
        limit = _SPARE_TOKENS + _TOKENS_PER_S * len(samples) // RATE_HZ
        limit = min(limit, free_tokens - _MIN_PROMPT_TOKENS)
        # Whisper was trained on prompts of less than half its context.
        kept = min(free_tokens - limit, network.context_tokens // 2 - 1)
        prompt = prompt[-_MAX_PROMPT_CHARACTERS:].strip()
        prompt_tokens = network.tokens.encode_text(f" {prompt}")[-kept:] if prompt else []
        return WhisperJob(
            features, language, prompt_tokens, limit, window < network.window_positions
        )

    def _text_of(self, hypothesis: Hypothesis) -> tuple[str, int]:
        """The text and its count of tokens, without the repetitions of a loop that never ended."""
        count = len(hypothesis.tokens) - (0 if hypothesis.has_ended else hypothesis.looped_tokens)
        text = self._network.tokens.decode_text(hypothesis.tokens[:count])
        return text.replace("\N{REPLACEMENT CHARACTER}", "").strip(), count


def _positions(samples: Samples) -> int:
    return math.ceil(len(samples) / SAMPLES_PER_POSITION)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _is_steady(features: NDArray[np.float32]) -> bool:
    """Whether no part of the spectrum rises or falls, as in silence, hiss, hum or a held tone.

    Whisper's own judgement is not enough: large-v3-turbo's no-speech probability is always zero.
    """
    # Undo the logarithm, and skip the first and last frames, where cutting the sound makes clicks.
    power = 10 ** (4 * features[:, 2:-3])
    if not power.size:
        return True
    bands = np.stack([band.sum(0) for band in np.array_split(power, 8)])
    smooth = sliding_window_view(bands, min(10, math.ceil(bands.shape[1] / 2)), axis=1).mean(-1)
    smooth += smooth.max() / 1e4  # This floor keeps changes in a nearly empty band from counting.
    return bool(10 * np.log10(smooth.max(1) / smooth.min(1)).max() < _STEADY_DB)


def _confidence(hypothesis: Hypothesis) -> float:
    # The tokens of a loop are very predictable, so a text that never ended gets no confidence.
    return math.exp(hypothesis.mean_log_probability) if hypothesis.has_ended else 0.0


def _seems_noise(hypothesis: Hypothesis) -> bool:
    """Whether the no-speech probability is over the confidence in the text.

    A single digit may have one of a half, with a confidence a little lower. So between 0.4 and 0.6
    it must be ahead by a margin.
    """
    no_speech, confidence = hypothesis.no_speech_probability, _confidence(hypothesis)
    return no_speech > max(0.6, confidence) or no_speech > max(0.4, confidence + 0.2)


def _is_unsure(hypothesis: Hypothesis) -> bool:
    # In a cut window a few words of English easily pass for another language.
    min_language_probability = 0.4 if hypothesis.language == "en" else 0.8
    return (
        _confidence(hypothesis) < _MIN_CONFIDENCE
        or hypothesis.language_probability < min_language_probability
    )


def _is_broken(hypothesis: Hypothesis, text: str) -> bool:
    """Whether the text is missing, endless, or only the same words over again."""
    words = _words(text)
    is_repetition = any(words == words[:n] * (len(words) // n) for n in range(1, len(words)))
    return is_repetition or not words or not hypothesis.has_ended
