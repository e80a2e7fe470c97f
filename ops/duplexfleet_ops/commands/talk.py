"""`duplexfleet talk FILE`"""

import argparse
import os
import sys
from pathlib import Path

import pybase64
import uvloop
from pydantic import Field
from rich.console import Console
from rich.progress import Progress

from duplexfleet.errors import SetupError
from duplexfleet.formats import PCM_16K, PCM_24K
from duplexfleet.media import audio
from duplexfleet.media.audio_files import decode_file, encode_wav
from duplexfleet.tasks import running
from duplexfleet_ops import flags
from duplexfleet_ops.file_client import ClientSettings, read_file
from duplexfleet_ops.voice_client import AUDIO_DELTA, TEXT_DELTA, TRANSCRIPT, VoiceCall, voice_call

_CHUNK_BYTES = PCM_16K.rate_hz * PCM_16K.frame_bytes


class TalkSettings(ClientSettings):
    model: str = Field(default="voice", description="a model's id or kind, or transcribe")
    instructions: str | None = Field(default=None, description="the system prompt")
    voice: str | None = Field(default=None, description="one of the worker's voices")
    language: str | None = Field(default=None, description="of the recording, as a code like de")
    output: Path | None = Field(default=None, description="write the spoken answer here, as WAV")


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("file", metavar="FILE", help="speech, in any ordinary audio file")
    parser.add_argument("-o", dest="output", default=argparse.SUPPRESS, help="short for --output")
    given = flags.parse(parser, argv, {"talk": TalkSettings})
    file = Path(str(given.pop("file")))
    settings = TalkSettings.load(given)
    question = audio.encode(decode_file(read_file(file), PCM_16K.rate_hz), PCM_16K)
    if settings.output is not None:
        _check_output(settings.output, file)
    answer = uvloop.run(_talk(settings, question))
    if settings.output is not None:
        try:
            settings.output.write_bytes(encode_wav(answer, PCM_24K.rate_hz))
        except OSError as error:
            raise SetupError(f"cannot write {settings.output}: {error.strerror}") from None
    return 0


def _check_output(output: Path, question: Path) -> None:
    """Before the wait for an answer. Nothing is written yet: a failed run leaves an old file."""
    if output.suffix.lower() not in ("", ".wav"):
        raise SetupError(f"the answer is written as WAV: name it {output.with_suffix('.wav')}")
    if output.exists() and output.samefile(question):
        raise SetupError(f"{output} is the question itself: give -o another name")
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise SetupError(f"cannot write {output}: name a file in a folder that you may write to")


async def _talk(settings: TalkSettings, question: bytes) -> bytes:
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    async with voice_call(settings.url, settings.model, settings.token) as call:
        hearing = {
            "format": {"type": "audio/pcm", "rate": PCM_16K.rate_hz},
            "transcription": {"language": settings.language},
            "turn_detection": None,
        }
        updated = await call.configure(
            instructions=settings.instructions,
            audio={"input": hearing, "output": {"voice": settings.voice}},
        )
        if updated.warnings:
            raise SetupError(f"--{updated.warnings[0].param}: {updated.warnings[0].message}")
        is_transcription = updated.session.type == "transcription"
        if is_transcription and settings.output is not None:
            raise SetupError("a transcription has no spoken answer: leave out -o")
        console.print(
            "Transcribing..." if is_transcription else f"Asking {updated.session.model}..."
        )
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            async with running(_upload(call, question, progress)):
                heard = (await call.until(TRANSCRIPT)).transcript
        if not heard:
            raise SetupError("there is no speech in the file")
        print(heard if is_transcription else f"You: {heard}", flush=True)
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
