"""Playing one recording to a gateway, each time in a call of its own."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

import numpy as np

from duplexfleet.client.voice import AUDIO_DELTA, TRANSCRIPT, VoiceCall, voice_call
from duplexfleet.media.formats import AudioFormat
from duplexfleet.process.tasks import running
from duplexfleet_bench.quality.corpus import MU_LAW, RATE_HZ, Recording
from duplexfleet_bench.quality.pauses import PausedSentence
from duplexfleet_bench.voice.turns import play

MAX_WAIT_S = 10.0

_STOPPED = "input_audio_buffer.speech_stopped"
_LEAD_IN_S = 0.4
_CLOSING_S = 1.0
_RESUMED_S = 0.3  # By then the caller has been heard to go on, and the pause is over.
_AUDIBLE_SHARE = 0.03  # Of the recording's peak.


async def transcript(
    url: str, recording: Recording, audio_format: AudioFormat, language: str = "", prompt: str = ""
) -> str:
    """All that is heard under `server_vad`, whose timer does not mind audio that comes at once."""
    hints = {name: hint for name, hint in (("language", language), ("prompt", prompt)) if hint}
    detection = {"type": "server_vad", "create_response": False}
    async with _call(url, audio_format, detection, hints) as call:
        await call.append(recording.encoded(audio_format, _LEAD_IN_S, _CLOSING_S))
        turns, texts = await _events_so_far(call)
        while len(texts) < turns:
            texts.append((await call.until(TRANSCRIPT)).transcript)
    return " ".join(filter(None, texts))


async def is_cut(url: str, sentence: PausedSentence, audio_format: AudioFormat, vad: str) -> bool:
    """Whether a turn has ended by the time that the caller goes on after the pause.

    Pauses are measured in the audio, so it can be sent all at once.
    """
    length_s = _LEAD_IN_S + sentence.pause_at_s + sentence.pause_s + _RESUMED_S
    data = sentence.encoded(audio_format, _LEAD_IN_S)
    data = data[: round(length_s * audio_format.rate_hz) * audio_format.frame_bytes]
    detection, hints = {"type": vad, "create_response": False}, {"language": sentence.language}
    async with _call(url, audio_format, detection, hints) as call:
        await call.append(data)
        turns, _ = await _events_so_far(call)
    return turns > 0


async def wait_s(url: str, recording: Recording, audio_format: AudioFormat) -> float:
    """From the last audible sample to the reply's first audio, in real time under `semantic_vad`.

    With no reply, it is `MAX_WAIT_S`.
    """
    level = np.abs(recording.samples)
    spoken_s = int(np.flatnonzero(level > _AUDIBLE_SHARE * level.max())[-1]) / RATE_HZ
    data = recording.encoded(audio_format, _LEAD_IN_S, MAX_WAIT_S)
    hints = {"language": recording.language}
    async with _call(url, audio_format, {"type": "semantic_vad"}, hints) as call:
        began_at = time.monotonic()
        ends_at = began_at + _LEAD_IN_S + spoken_s
        async with running(play(call, data, audio_format, began_at)):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(ends_at + MAX_WAIT_S - began_at):
                    # A turn that ends while the caller is still speaking has a reply of its own.
                    while time.monotonic() < ends_at:
                        await call.until(_STOPPED)
                    await call.until(AUDIO_DELTA)
            return min(time.monotonic() - ends_at, MAX_WAIT_S)


@contextlib.asynccontextmanager
async def _call(
    url: str, audio_format: AudioFormat, turn_detection: object, transcription: object
) -> AsyncIterator[VoiceCall]:
    settings = {
        "format": {"type": "audio/pcmu" if audio_format == MU_LAW else "audio/pcm"},
        "turn_detection": turn_detection,
        "transcription": transcription,
    }
    async with voice_call(url, "voice") as call:
        await call.configure(audio={"input": settings})
        yield call


async def _events_so_far(call: VoiceCall) -> tuple[int, list[str]]:
    """The turns that have ended, and the transcripts, once the worker has taken in all the audio.

    A worker handles events in order, so its answer to an empty update shows when that is.
    """
    await call.send("session.update", session={})
    turns, texts = 0, []
    while (event := await call.receive()).type != "session.updated":
        turns += event.type == _STOPPED
        if event.type == TRANSCRIPT:
            texts.append(event.transcript)
    return turns, texts
