"""The peer of `bench voice`: faster-whisper, llama.cpp's server and Piper, streamed together.

It runs in the benchmark's own process, so it pays for no gateway, Redis or WebSocket.
"""

import asyncio
import contextlib
import math
import re
from collections.abc import AsyncGenerator
from time import monotonic

import httpx
import numpy as np

from duplexfleet import json
from duplexfleet.conversation import Setup
from duplexfleet.errors import SetupError
from duplexfleet.media.audio import Samples, resample
from duplexfleet.media.formats import PCM_24K
from duplexfleet.process.cores import available_cores
from duplexfleet_bench.voice.questions import Speaker
from duplexfleet_bench.voice.turns import MeasuredTurn, Playback
from duplexfleet_workers.models.voice.settings import VoiceSettings
from duplexfleet_workers.models.voice.vad.segmenter import Segmenter, TurnEnded, TurnStarted
from duplexfleet_workers.models.voice.vad.silero import RATE_HZ, SileroVad, VadState

# A clause is known to have ended only at the space after its mark, since "3.5" has none.
_CLAUSE_END = re.compile(r"(?<=[,;:.!?])\s")
_TRAILING_SILENCE_S = 2


class Peer:
    """Answers one question at a time, with the worker's instructions, voice and turn detection.

    `llm` is a client of llama.cpp's server. Raises `SetupError` if faster-whisper or its
    model is missing.
    """

    def __init__(
        self, whisper: str, llm: httpx.AsyncClient, speaker: Speaker, settings: VoiceSettings
    ) -> None:
        try:
            from faster_whisper import WhisperModel
        except ImportError as error:
            message = f"the peer needs faster-whisper ({error}): put it on PYTHONPATH"
            raise SetupError(message) from None
        threads = math.ceil(available_cores())
        try:
            self._whisper = WhisperModel(whisper, "cpu", compute_type="int8", cpu_threads=threads)
        except Exception as error:
            raise SetupError(f"cannot load --faster-whisper {whisper}: {error}") from error
        self._vad = SileroVad(settings.vad_model)
        self._llm = llm
        self._speaker = speaker
        self._settings = settings

    async def answer(self, question: Samples) -> MeasuredTurn:
        """Time a reply to a question that ends now."""
        speech, silence_s = await asyncio.to_thread(self._detect_turn, question)
        spoken_at = monotonic()
        await asyncio.sleep(silence_s)
        times = [spoken_at, monotonic()]
        transcript = await asyncio.to_thread(self._transcribe, speech)
        times.append(monotonic())
        clauses: asyncio.Queue[str | None] = asyncio.Queue()  # `--max-new-tokens` bounds it.
        spoken, playback = list[str](), Playback()
        async with asyncio.TaskGroup() as group:
            writing = group.create_task(self._write(transcript, clauses))
            while (clause := await clauses.get()) is not None:
                written_at = monotonic()
                samples = await asyncio.to_thread(self._speaker.say, clause)
                playback.add(len(samples) / PCM_24K.rate_hz, monotonic())
                if not spoken:
                    times += [written_at, monotonic()]
                spoken.append(clause)
        if not spoken:
            raise SetupError(f"the peer had no answer to {transcript!r}")
        stage_s = np.diff(times).tolist()
        return MeasuredTurn(transcript, " ".join(spoken), writing.result(), stage_s, playback)

    def _detect_turn(self, question: Samples) -> tuple[Samples, float]:
        """The turn's audio, and how long after the question the worker's own rules would end it.

        A live pipeline would score the audio as it came, so this work is not timed.
        """
        samples = resample(question, PCM_24K.rate_hz, RATE_HZ)
        padded = np.pad(samples, (0, _TRAILING_SILENCE_S * RATE_HZ))
        segmenter, setup = Segmenter(), Setup()
        scores, _ = self._vad.score(padded, VadState())
        events = [event for score in scores for event in segmenter.step(score, setup)]
        start = min((event.start for event in events if isinstance(event, TurnStarted)), default=0)
        end = max((event.end for event in events if isinstance(event, TurnEnded)), default=0)
        return padded[start:end], max(end - len(samples), 0) / RATE_HZ

    def _transcribe(self, speech: Samples) -> str:
        # These are its fastest settings. To detect the language, it would run its encoder twice.
        segments, _ = self._whisper.transcribe(
            speech, language="en", beam_size=1, temperature=0, without_timestamps=True
        )
        return "".join(segment.text for segment in segments).strip()

    async def _write(self, transcript: str, clauses: asyncio.Queue[str | None]) -> int:
        """Queue each clause as soon as it is whole, and then `None`. Return the count of tokens."""
        unspoken, tokens = "", 0

        def put(*whole: str) -> None:
            for clause in whole:
                if re.search(r"\w", clause):
                    clauses.put_nowait(clause.strip())

        async with contextlib.aclosing(self._completion(transcript)) as pieces:
            async for piece in pieces:
                *whole, unspoken = _CLAUSE_END.split(unspoken + piece)
                put(*whole)
                tokens += 1
        put(unspoken)
        clauses.put_nowait(None)
        return tokens

    async def _completion(self, transcript: str) -> AsyncGenerator[str, None]:
        request = {
            "messages": [
                {"role": "system", "content": self._settings.instructions},
                {"role": "user", "content": transcript},
            ],
            "max_tokens": self._settings.max_new_tokens,
            "temperature": 0,
            "cache_prompt": True,
            "stream": True,
        }
        async with self._llm.stream("POST", "/v1/chat/completions", json=request) as response:
            async for line in response.raise_for_status().aiter_lines():
                if line.startswith("data: {"):
                    for choice in json.decode(line.removeprefix("data: "))["choices"]:
                        if piece := choice["delta"].get("content"):
                            yield piece
