"""`duplexfleet talk FILE`"""

import argparse
import sys
from pathlib import Path

import numpy as np
import pybase64
import uvloop
from pydantic import Field
from rich.progress import Progress

from duplexfleet.client.lockstep import stream_recording
from duplexfleet.client.voice import AUDIO_DELTA, TEXT_DELTA, TRANSCRIPT, VoiceCall, voice_call
from duplexfleet.errors import SetupError
from duplexfleet.lockstep import RATE_HZ
from duplexfleet.media import audio
from duplexfleet.media.audio import Samples
from duplexfleet.media.audio_files import decode_file, encode_wav
from duplexfleet.media.formats import PCM_16K, PCM_24K
from duplexfleet.process.tasks import running
from duplexfleet_ops.cli import flags
from duplexfleet_ops.cli.file_client import (
    CONSOLE,
    ClientSettings,
    check_output,
    kind_of,
    progress_bar,
    read_file,
    writing,
)

_CHUNK_BYTES = PCM_16K.rate_hz * PCM_16K.frame_bytes


class TalkSettings(ClientSettings):
    model: str = Field(default="voice", description="a model's id or kind, or transcribe")
    instructions: str | None = Field(default=None, description="the system prompt, or the persona")
    voice: str | None = Field(default=None, description="one of the worker's voices")
    language: str | None = Field(default=None, description="of the recording, as a code like de")
    listen_s: float = Field(
        default=10.0, ge=0, le=3600, description="lockstep: seconds of silence to answer in"
    )
    output: Path | None = Field(default=None, description="write the spoken answer here, as WAV")


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("file", metavar="FILE", help="speech, in any ordinary audio file")
    given = flags.parse(parser, argv, {"talk": TalkSettings})
    file = Path(str(given.pop("file")))
    settings = TalkSettings.load(given)
    is_lockstep = kind_of(settings.model, settings.url) == "lockstep"
    question = decode_file(read_file(file), RATE_HZ if is_lockstep else PCM_16K.rate_hz)
    if settings.output is not None:
        check_output(settings.output, ".wav", file)
    answer = uvloop.run((_talk_in_lockstep if is_lockstep else _talk)(settings, question))
    if settings.output is not None:
        with writing(settings.output):
            settings.output.write_bytes(encode_wav(answer, PCM_24K.rate_hz))
    return 0


async def _talk_in_lockstep(settings: TalkSettings, question: Samples) -> bytes:
    """A lockstep model speaks only while it gets audio, so silence is added for it to answer in."""
    if settings.language is not None:
        raise SetupError("--language is for a voice model: leave it out for a lockstep model")
    samples = np.pad(question, (0, round(settings.listen_s * RATE_HZ)))
    where = settings.url, settings.model, settings.token
    sound, text = bytearray(), ""
    with progress_bar() as progress:
        bar = progress.add_task("Talking", total=len(samples))
        opening = {"voice": settings.voice, "persona": settings.instructions}
        async with stream_recording(*where, samples, opening) as answers:
            async for answer in answers:
                if isinstance(answer, str):
                    text += answer
                else:
                    sound += audio.encode(answer, PCM_24K)
                    progress.advance(bar, len(answer))
    if text.strip():
        print(f"Assistant: {text.strip()}")
    return bytes(sound)


async def _talk(settings: TalkSettings, question: Samples) -> bytes:
    pcm = audio.encode(question, PCM_16K)
    async with voice_call(settings.url, settings.model, settings.token) as call:
        audio_input = {
            "format": {"type": "audio/pcm", "rate": PCM_16K.rate_hz},
            "transcription": {"language": settings.language},
            "turn_detection": None,
        }
        updated = await call.configure(
            instructions=settings.instructions,
            audio={"input": audio_input, "output": {"voice": settings.voice}},
        )
        if updated.warnings:
            raise SetupError(f"--{updated.warnings[0].param}: {updated.warnings[0].message}")
        is_transcription = updated.session.type == "transcription"
        if is_transcription and settings.output is not None:
            raise SetupError("a transcription has no spoken answer: leave out -o")
        CONSOLE.print(
            "Transcribing..." if is_transcription else f"Asking {updated.session.model}..."
        )
        with progress_bar() as progress:
            async with running(_upload(call, pcm, progress)):
                transcript = (await call.until(TRANSCRIPT)).transcript
        if not transcript:
            raise SetupError("there is no speech in the file")
        print(transcript if is_transcription else f"You: {transcript}", flush=True)
        return b"" if is_transcription else await _answer(call)


async def _upload(call: VoiceCall, pcm: bytes, progress: Progress) -> None:
    for start in progress.track(range(0, len(pcm), _CHUNK_BYTES), description="Listening"):
        await call.append(pcm[start : start + _CHUNK_BYTES])
    await call.send("input_audio_buffer.commit")


async def _answer(call: VoiceCall) -> bytes:
    await call.send("response.create")
    sound, label = bytearray(), "Assistant: "
    while (event := await call.receive()).type != "response.done":
        if event.type == TEXT_DELTA:
            print(label + event.delta, end="", flush=True)
            label = ""
        elif event.type == AUDIO_DELTA:
            sound += pybase64.b64decode(event.delta)
    print(label)
    if event.response.status == "incomplete":
        print("The answer was cut short by the worker's --max-new-tokens.", file=sys.stderr)
    return bytes(sound)
