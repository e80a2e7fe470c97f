"""What a benchmark's callers say: questions that Piper speaks, or people's sentences."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from duplexfleet.errors import SetupError
from duplexfleet.media.audio import Samples, resample
from duplexfleet.media.formats import PCM_24K
from duplexfleet_bench.quality import corpus

# On these topics, the default model for a CPU writes about 50 tokens.
_TOPICS = "the moon", "elephants", "the ocean", "music", "dogs", "mountains", "apples", "lions"
LONG_ANSWERS = tuple(f"Write three short sentences about {topic}." for topic in _TOPICS)
EVERYDAY = (
    "What is the capital of Australia?",
    "How long should I boil an egg?",
    "Can you recommend a good book for a long flight?",
    "Why is the sky blue?",
    "I can't sleep at night, so what should I do?",
    "How many days are there in a leap year?",
    "What should I cook for dinner tonight?",
    "Tell me something interesting about whales.",
    "How do I get a coffee stain out of a shirt?",
    "Who painted the Mona Lisa?",
    "What is a good name for a black cat?",
    "Is it better to run in the morning or in the evening?",
)

_AUDIBLE_SHARE = 0.02  # Of the peak.


class Speaker:
    """A Piper voice. Its output is random, so each question is synthesized once and then reused."""

    def __init__(self, tts_voice: str) -> None:
        # Late, since it needs the extra voice-tts.
        from duplexfleet_workers.models.voice.tts.local import load_voices

        self.voice = load_voices(tts_voice)[0]
        self._questions: dict[str, Samples] = {}

    def say(self, text: str) -> Samples:
        chunks = self.voice.phoneme_chunks(text, 1.0)
        return np.concatenate([self.voice.synthesize(chunk, 1.0) for chunk in chunks])

    def ask(self, texts: Sequence[str], count: int) -> list[Samples]:
        """Go round `texts`. Each question ends with its last audible sample."""
        chosen = list(itertools.islice(itertools.cycle(texts), count))
        for text in set(chosen) - self._questions.keys():
            self._questions[text] = _without_closing_silence(self.say(text))
        return [self._questions[text] for text in chosen]


speaker_of = functools.cache(Speaker)


def has_corpus() -> bool:
    try:
        next(corpus.sentences("en", "tuning"))
    except SetupError:
        return False
    return True


def human_sentences(part: corpus.Part, count: int) -> list[Samples]:
    """The corpus's English questions and then its sentences, each to its last audible sample."""
    recordings = itertools.chain(corpus.questions("en", part), corpus.sentences("en", part))
    return [
        _without_closing_silence(resample(recording.samples, corpus.RATE_HZ, PCM_24K.rate_hz))
        for recording in itertools.islice(itertools.cycle(recordings), count)
    ]


def _without_closing_silence(samples: Samples) -> Samples:
    level = np.abs(samples)
    return samples[: np.flatnonzero(level > _AUDIBLE_SHARE * level.max())[-1] + 1]
