"""The real voice adapter and Silero, with stand-in stages that a call's instructions delay."""

import asyncio
import time

import numpy as np

from duplexfleet.events import Text
from duplexfleet_workers.api import Model, ReplyModel, Synthesizer, Transcript, Voice
from duplexfleet_workers.models.voice.cascade import Cascade
from duplexfleet_workers.models.voice.conversation.adapter import VoiceAdapter
from duplexfleet_workers.models.voice.settings import VoiceSettings
from duplexfleet_workers.models.voice.stages import Stages
from duplexfleet_workers.models.voice.tts.pipeline import SpeechPipeline
from duplexfleet_workers.models.voice.vad.silero import SileroVad
from tests.support.mute_voice import MuteVoice

DELAY_S = 4.0
# As with any real recogniser, its usual time fills the closing silence, which would hide as much of
# a delay.
_RECOGNITION_S = 0.5
_CLOSING_FRAMES = 15  # The default closing silence is over with the next one.

delays_s = {}  # How long each delay has really lasted, by the name that its session's client sees.


class _Stages(ReplyModel, Synthesizer):
    """All of one call's stages. Its reply is its instructions, which name the place to delay."""

    id, voices, languages = "delayed", (Voice("plain"),), None

    def __init__(self, session, silero):
        self.adapter = None
        self._session = session
        self._silero = silero
        self._has_heard_speech = False
        self._quiet_frames = 0

    def _block_at(self, place):
        if self.adapter.setup.instructions == place and self._session.id not in delays_s:
            began_at = time.monotonic()
            time.sleep(DELAY_S)
            delays_s[self._session.id] = time.monotonic() - began_at

    async def _wait_at(self, place):
        if self.adapter.setup.instructions == place:
            began_at = time.monotonic()
            await asyncio.sleep(DELAY_S)
            delays_s[self._session.id] = time.monotonic() - began_at

    def score(self, samples, state):
        scores, state = self._silero.score(samples, state)
        for score in scores:
            self._has_heard_speech |= score > 0.9
            self._quiet_frames = 0 if score > 0.35 else self._quiet_frames + 1
        if self._has_heard_speech:
            self._block_at("during speech")
            if self._quiet_frames >= _CLOSING_FRAMES:
                self._block_at("end of turn")
        return scores, state

    async def transcribe(self, session, samples, language, prompt):
        await asyncio.sleep(_RECOGNITION_S)
        await self._wait_at("recognizer")
        return Transcript("Thank you.", "en")

    async def reply(self, session, prompt, meter):
        await self._wait_at("prefill")
        yield Text("The")
        await self._wait_at("decoding")
        yield Text(f" {prompt.setup.instructions} it is.")

    async def synthesize(self, session, text, voice, speed):
        await self._wait_at("synthesizer")
        yield np.full(self.rate_hz // 4, 0.1, np.float32)


class DelayedVoice(Model):
    spec = MuteVoice.spec

    def __init__(self, settings, thread):
        self._silero = SileroVad(None)

    async def open(self, session):
        parts = _Stages(session, self._silero)
        speech = SpeechPipeline(parts)
        cascade = Cascade(parts, speech, parts.id)
        stages = Stages(self.spec.id, parts, parts, cascade, VoiceSettings(), speech)
        parts.adapter = VoiceAdapter(session, stages, session.opening_setup)
        return parts.adapter
