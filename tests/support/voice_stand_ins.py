"""Stages with no weights, for testing the real voice adapter."""

import asyncio
import dataclasses
import types

import numpy as np

from duplexfleet.conversation import Setup
from duplexfleet_workers.api import AudioSpec, ModelSpec, ReplyModel
from duplexfleet_workers.models.voice.conversation.adapter import VoiceAdapter
from duplexfleet_workers.models.voice.settings import VoiceSettings
from duplexfleet_workers.models.voice.stages import Stages
from duplexfleet_workers.models.voice.stt.recognizer import Transcript
from duplexfleet_workers.models.voice.vad.silero import FRAME_SAMPLES, VadState

AUDIO = AudioSpec(24_000)
SPEC = ModelSpec(
    id="stand-in",
    input_modalities=("audio", "text"),
    output_modalities=("audio", "text"),
    setup_type=Setup,
)


class LoudnessVad:
    """Whatever is loud is speech."""

    def score(self, samples, state):
        sound = np.concatenate([np.frombuffer(state.unscored, np.float32), samples])
        end = len(sound) - len(sound) % FRAME_SAMPLES
        peaks = np.abs(sound[:end]).reshape(-1, FRAME_SAMPLES).max(axis=1)
        return (peaks > 0.1).astype(float).tolist(), VadState(unscored=sound[end:].tobytes())


class CountingRecognizer:
    """Its transcript counts the samples, so it changes if any are lost or repeated."""

    languages = frozenset()

    async def transcribe(self, session, samples, language, prompt):
        for _ in range(5):  # Each wait is a moment at which a test may move the session.
            await asyncio.sleep(0)
        text = f"{len(samples)}/{np.count_nonzero(samples > 0.2)}"
        return Transcript(text, "en", input_tokens=1, output_tokens=1)


class FixedReply(ReplyModel):
    """Every reply is whatever `pieces()` gives."""

    id = "fixed"

    def __init__(self, pieces, spec=AUDIO):
        self.pieces, self.audio = pieces, spec

    async def reply(self, session, prompt, meter):
        for piece in self.pieces():
            yield piece


def model_with(stages, **replacements):
    """A voice model for `offline.call`, with some of `stages` replaced."""
    stages = dataclasses.replace(stages, **replacements)

    async def open_adapter(session):
        return VoiceAdapter(session, stages, session.opening_setup)

    return types.SimpleNamespace(spec=SPEC, open=open_adapter, stages=stages)


def model_around(reply_model, vad=None):
    vad, recognizer = vad or LoudnessVad(), CountingRecognizer()
    return model_with(Stages(SPEC.id, vad, recognizer, reply_model, VoiceSettings()))
