"""Speaking a turn to a gateway, and timing its answer as a listener would hear it."""

import asyncio
import contextlib
import itertools
import re
import statistics
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from time import monotonic

import numpy as np
import pybase64

from duplexfleet.client.voice import AUDIO_DELTA, TEXT_DELTA, TRANSCRIPT, VoiceCall, voice_call
from duplexfleet.errors import SetupError
from duplexfleet.media import audio
from duplexfleet.media.audio import Samples
from duplexfleet.media.formats import PCM_24K, AudioFormat
from duplexfleet.process.tasks import running

STAGES = "silence", "recognition", "language", "speech"

_JITTER_BUFFER_S = 0.05
_STOPPED = "input_audio_buffer.speech_stopped"
_CHUNK_S = 0.02
_CHUNK_BYTES = round(_CHUNK_S * PCM_24K.rate_hz) * PCM_24K.frame_bytes
_UPLOADED_SILENCE_S = 1
_TURN_TIMEOUT_S = 600


@dataclass
class Playback:
    """A player that starts just after the first audio has come, and waits whenever it runs dry."""

    ends_at: float | None = None
    gap_s: float = 0.0

    def add(self, length_s: float, now: float) -> None:
        if self.ends_at is None:
            self.ends_at = now + _JITTER_BUFFER_S
        self.gap_s += max(now - self.ends_at, 0)
        self.ends_at = max(self.ends_at, now) + length_s


@dataclass(frozen=True)
class MeasuredTurn:
    transcript: str
    text: str
    tokens: int
    stage_s: list[float]  # From the end of speech to the first audio, by `STAGES`.
    playback: Playback

    @property
    def wait_s(self) -> float:
        return sum(self.stage_s)

    @property
    def sentences(self) -> int:
        return len(re.findall(r"\D[.!?](?:\s|$)", self.text))


class Caller:
    """One call whose microphone is always open: it sends silence unless it has a question.

    `live_call` owns the microphone's task. A response without audio raises `SetupError`.
    """

    def __init__(self, call: VoiceCall) -> None:
        self._call = call
        self._opened_at = monotonic()
        self._sent_s = 0.0
        self._unsent = bytearray()

    async def ask(self, question: Samples) -> MeasuredTurn:
        """Speak in real time, and return once the whole reply has arrived."""
        self._unsent[:] = audio.encode(question, PCM_24K)
        spoken_s = self._sent_s + len(question) / PCM_24K.rate_hz
        return await _answer(self._call, spoken_s, self._opened_at + spoken_s)

    async def run_microphone(self) -> None:
        for number in itertools.count(1):
            await asyncio.sleep(self._opened_at + number * _CHUNK_S - monotonic())
            chunk = bytes(self._unsent[:_CHUNK_BYTES]).ljust(_CHUNK_BYTES, b"\0")
            del self._unsent[:_CHUNK_BYTES]
            self._sent_s = number * _CHUNK_S
            await self._call.append(chunk)


@contextlib.asynccontextmanager
async def live_call(url: str) -> AsyncIterator[Caller]:
    async with _transcribed_call(url) as call:
        caller = Caller(call)
        async with running(caller.run_microphone()):
            yield caller


async def live_turn(url: str, question: Samples) -> MeasuredTurn:
    """Ask in real time, in a call of its own."""
    async with live_call(url) as caller:
        return await caller.ask(question)


async def uploaded_turn(url: str, question: Samples) -> MeasuredTurn:
    """Send the question and its closing silence all at once, in a call of its own."""
    pcm = audio.encode(np.pad(question, (0, _UPLOADED_SILENCE_S * PCM_24K.rate_hz)), PCM_24K)
    async with _transcribed_call(url) as call, running(call.append(pcm)):
        return await _answer(call, len(question) / PCM_24K.rate_hz, monotonic())


async def play(call: VoiceCall, data: bytes, audio_format: AudioFormat, began_at: float) -> None:
    """Send each chunk when a microphone that opened at `began_at` would have filled it."""
    size = round(_CHUNK_S * audio_format.rate_hz) * audio_format.frame_bytes
    for number, start in enumerate(range(0, len(data), size), 1):
        await asyncio.sleep(began_at + number * _CHUNK_S - monotonic())
        await call.append(data[start : start + size])


def median_wait_s(turns: Iterable[MeasuredTurn]) -> float:
    return round(statistics.median(turn.wait_s for turn in turns), 2)


def wait_ratio(turns: Sequence[MeasuredTurn], others: Sequence[MeasuredTurn]) -> dict[str, float]:
    """Each wait over the other side's for the same question: the median and the range."""
    ratios = [turn.wait_s / other.wait_s for turn, other in zip(turns, others, strict=True)]
    summaries = {"median": statistics.median(ratios), "best": min(ratios), "worst": max(ratios)}
    return {name: round(ratio, 2) for name, ratio in summaries.items()}


@contextlib.asynccontextmanager
async def _transcribed_call(url: str) -> AsyncIterator[VoiceCall]:
    async with voice_call(url, "voice") as call:
        await call.configure(audio={"input": {"transcription": {}}})
        yield call


async def _answer(call: VoiceCall, spoken_s: float, spoken_at: float) -> MeasuredTurn:
    """Read the reply to speech that ends `spoken_s` into the call's audio, at the time `spoken_at`.

    A long pause within a sentence ends a turn too. Whatever answers that one is left out.
    """
    first_at, transcript, text, playback = dict[str, float](), "", "", Playback()
    stopped_s, is_the_reply = 0.0, False
    async with asyncio.timeout(_TURN_TIMEOUT_S):
        while (event := await call.receive()).type != "response.done" or not is_the_reply:
            if event.type == _STOPPED:
                first_at, transcript, stopped_s = {}, "", event.audio_end_ms / 1000
            elif event.type == "response.created":
                is_the_reply = stopped_s > spoken_s
            elif event.type == TRANSCRIPT:
                transcript = event.transcript
            elif not is_the_reply:
                continue
            elif event.type == TEXT_DELTA:
                text += event.delta
            elif event.type == AUDIO_DELTA:
                size_bytes = len(pybase64.b64decode(event.delta))
                playback.add(PCM_24K.duration_ms(size_bytes) / 1000, monotonic())
            first_at.setdefault(event.type, monotonic())
    if event.response.usage is None or AUDIO_DELTA not in first_at:
        raise SetupError(f"a response was {event.response.status} without any audio")
    times = [
        spoken_at,
        *(first_at[mark] for mark in (_STOPPED, TRANSCRIPT, TEXT_DELTA, AUDIO_DELTA)),
    ]
    tokens, stage_s = event.response.usage.output_tokens, np.diff(times).tolist()
    return MeasuredTurn(transcript, text.strip(), tokens, stage_s, playback)
