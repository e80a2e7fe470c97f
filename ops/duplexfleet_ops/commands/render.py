"""`duplexfleet render PROMPT`"""

import argparse
import asyncio
import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pybase64
import uvloop
from pydantic import Field

from duplexfleet.errors import SetupError
from duplexfleet.media.encoding import encode_jpeg
from duplexfleet.media.pictures import decode_picture
from duplexfleet.tasks import running
from duplexfleet_ops import flags
from duplexfleet_ops.file_client import (
    CONSOLE,
    ClientSettings,
    check_output,
    progress_bar,
    read_file,
)
from duplexfleet_ops.video_client import Playhead, VideoCall, video_call
from duplexfleet_ops.video_script import Step, read_script

_AFTER_LAST_STEP_S = 5.0
_MAX_FILE_BYTES = 2_500_000  # As base64, it must fit the first message.
_SHRUNK_PX = 1600, 1600
_MAX_PHOTO_SIDE_PX = 16_384


class RenderSettings(ClientSettings):
    output: Path = Field(default=Path("video.mp4"), description="the MP4 file to write")
    script: Path | None = Field(default=None, description="timed interactions, as JSON lines")
    seconds: float | None = Field(
        default=None, gt=0, description="length; by default 5 s beyond the script's last step"
    )
    model: str = Field(default="video", description="a model's id or kind")
    size: str | None = Field(default=None, description="WIDTHxHEIGHT")
    fps: float | None = Field(default=None, description="frames a second")
    seed: int | None = Field(default=None, description="by default a random one, which is shown")
    steps: int | None = Field(default=None, description="denoising steps for each chunk")
    negative_prompt: str | None = Field(default=None, description="what the video should not show")
    image: Path | None = Field(default=None, description="a picture to start from")


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    """The exit status is 1 if a step was refused, and 130 after Ctrl-C; the video is kept."""
    parser.add_argument("prompt", metavar="PROMPT", help="what the video shows at first")
    parser.add_argument("-o", dest="output", default=argparse.SUPPRESS, help="short for --output")
    given = flags.parse(parser, argv, {"render": RenderSettings})
    prompt = str(given.pop("prompt"))
    settings = RenderSettings.load(given)
    steps = read_script(settings.script) if settings.script else []
    check_output(settings.output, ".mp4", settings.script, settings.image)
    start = {
        "prompt": prompt,
        "seconds": settings.seconds or (steps[-1].at_s if steps else 0) + _AFTER_LAST_STEP_S,
        "num_inference_steps": settings.steps,
        "image_reference": _reference(settings.image) if settings.image else None,
        **settings.model_dump(include={"model", "size", "fps", "seed", "negative_prompt"}),
    }
    try:
        with _written_beside(settings.output) as file:
            return uvloop.run(_render(settings, start, steps, file))
    except OSError as error:
        raise SetupError(f"cannot write {settings.output}: {error.strerror}") from None


def _reference(path: Path) -> dict[str, str]:
    data = read_file(path)
    picture = decode_picture(data, _MAX_PHOTO_SIDE_PX)
    if len(data) > _MAX_FILE_BYTES or max(picture.size) > max(_SHRUNK_PX):
        picture.thumbnail(_SHRUNK_PX)
        data = encode_jpeg(picture)
    return {"image_url": f"data:image/*;base64,{pybase64.b64encode_as_string(data)}"}


@contextlib.contextmanager
def _written_beside(output: Path) -> Iterator[BinaryIO]:
    """A failed run leaves an old file as it was, and what it had received next to it."""
    if output.exists() and not output.is_file():  # A pipe or a device is not to be replaced.
        with output.open("wb") as stream:
            yield stream
        return
    output = output.resolve()
    partial = output.with_suffix(".partial.mp4")
    try:
        with partial.open("wb") as file:
            yield file
        if partial.stat().st_size:
            partial.replace(output)
    finally:
        if partial.is_file() and partial.stat().st_size:
            CONSOLE.print(f"What was received is in {partial}.")
        elif partial.is_file():
            partial.unlink()


async def _render(
    settings: RenderSettings, start: dict[str, object], steps: list[Step], file: BinaryIO
) -> int:
    async with video_call(settings.url, settings.token, **start) as call:
        config, playhead, interrupted = call.config, Playhead(), asyncio.Event()
        CONSOLE.print(
            f"{config.model}: {config.width}x{config.height}, {config.fps:g} fps, "
            f"seed {config.seed}",
            *call.warnings,
            sep="\n",
        )
        async with running(_play(call, steps, playhead), _stop_on_ctrl_c(call, interrupted)):
            refused = await _record(call, steps, playhead, file)
    CONSOLE.print(f"{playhead.received_s:g} s of video for {settings.output}")
    return 130 if interrupted.is_set() else int(refused)


async def _play(call: VideoCall, steps: list[Step], playhead: Playhead) -> None:
    """Each step is sent as long before its time as the server takes to show it."""
    delay_s = call.config.chunk_s + call.config.ahead_seconds
    for step in steps:
        if step.at_s >= delay_s:
            await playhead.reach(step.at_s - delay_s)
        await call.send("session.interaction", interaction=step.interaction)


async def _stop_on_ctrl_c(call: VideoCall, interrupted: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, interrupted.set)
    try:
        await interrupted.wait()
    finally:
        loop.remove_signal_handler(signal.SIGINT)  # A second one does not wait for the server.
    await call.send("session.stop")


async def _record(call: VideoCall, steps: list[Step], playhead: Playhead, file: BinaryIO) -> bool:
    """Return whether any step was refused."""
    unreported, refused = dict.fromkeys(step.name for step in steps), False
    with progress_bar() as progress:
        bar = progress.add_task("Rendering", total=call.config.num_frames)
        while (message := await call.receive()).type != "session.done":
            if message.type == "error":
                CONSOLE.print(f"{message.event_id} was refused: {message.message}")
                unreported.pop(message.event_id or "", None)
                refused = True
            for name in message.started_event_ids:
                CONSOLE.print(f"{name} begins in the chunk at {playhead.received_s:g} s")
                unreported.pop(name, None)
            if message.data:
                playhead.add(message.num_frames / call.config.fps)
                progress.advance(bar, message.num_frames)
                await asyncio.to_thread(file.write, message.data)
    for name in unreported:
        CONSOLE.print(f"{name} had no effect: a later prompt replaced it, or the video ended first")
    return refused
