"""Made-up speech whose words are told by its loudness, and a recogniser for it."""

import asyncio
import itertools

import numpy as np

from duplexfleet import events as e
from duplexfleet.media import audio
from duplexfleet.media.formats import PCM_16K
from duplexfleet_workers.models.voice.stt.recognizer import Recognizer, Transcript

COUGH = ""
PHRASES = [COUGH, "Yes.", "Stop.", "Why?", "Tell me more.", "My number is", "555.", "01.", "42."]

SERVER_VAD = {"input_format": PCM_16K, "reports_transcripts": True}
SEMANTIC_VAD = SERVER_VAD | {
    "eagerness": "medium",
    "silence_duration_ms": 700,
    "ignores_acknowledgements": True,
}


def heard(*parts, each_s=0.4):
    """A text stands for a sound that is recognised as it, and a number for seconds of silence."""
    runs = [
        np.full(round(each_s * 16_000), 0.2 + PHRASES.index(part) / 20, np.float32)
        if isinstance(part, str)
        else np.zeros(round(part * 16_000), np.float32)
        for part in parts
    ]
    return e.Audio(audio.encode(np.concatenate(runs), PCM_16K))


class LevelRecognizer(Recognizer):
    id = "levels"

    async def transcribe(self, session, samples, language, prompt):
        await asyncio.sleep(0)
        levels = np.round((samples - 0.2) * 20).astype(int).tolist()
        phrases = [PHRASES[level] for level, _ in itertools.groupby(levels) if level >= 0]
        return Transcript(" ".join(filter(None, phrases)), "en")
