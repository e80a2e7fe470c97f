"""A voice model with no weights, for a worker in the test's process. It always counts to eight.

Each word is a steady level of its own, so a test can tell from the audio which words were played.
"""

from dataclasses import replace

import numpy as np

from duplexfleet.events import Text
from duplexfleet_workers.api import Model, ReplyModel
from duplexfleet_workers.models.voice.prompt import text_of
from tests.support.mute_voice import MuteVoice
from tests.support.voice_stand_ins import AUDIO, model_around

RECITING = "voice", "--adapter", "tests.support.reciting_voice:RecitingVoice"
WORDS = "one", "two", "three", "four", "five", "six", "seven", "eight"
WORD_S = 0.4
AT_LENGTH = "Go on."  # With these instructions, a reply lasts until a slow test has cut it.
_LEVEL_STEP = 0.05

prompts = []  # Of every reply: its settings, each item's role and text, and how many are cut.


def words_at(samples):
    """For each sample, the word that has its level, or None."""
    words = dict(enumerate(WORDS, 1))
    return [words.get(number) for number in np.round(samples / _LEVEL_STEP).astype(int).tolist()]


class _Recital(ReplyModel):
    id, audio, voices = "reciting", AUDIO, ("low", "high")

    async def reply(self, session, prompt, meter):
        items = [(item.role, text_of(item)) for item in prompt.items]
        prompts.append((prompt.setup, items, len(prompt.cut_reply_ids)))
        times = 20 if prompt.setup.instructions == AT_LENGTH else 1
        for number, word in list(enumerate(WORDS, 1)) * times:
            yield Text(f"{word} ")
            yield np.full(round(WORD_S * AUDIO.rate_hz), number * _LEVEL_STEP, np.float32)


class RecitingVoice(Model):
    spec = replace(MuteVoice.spec, id="reciting", voices=_Recital.voices)

    async def open(self, session):
        return await model_around(_Recital()).open(session)
