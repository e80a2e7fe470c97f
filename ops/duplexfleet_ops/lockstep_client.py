"""Sending a recording through `/v1/audio/duplex`, for `talk`."""

import contextlib
from collections.abc import AsyncIterator

import msgspec
import websockets
from websockets.asyncio.client import ClientConnection

from duplexfleet.errors import FleetError
from duplexfleet.lockstep import FLOAT_24K, RATE_HZ
from duplexfleet.media import audio
from duplexfleet.media.audio import Samples
from duplexfleet.sockets import open_socket
from duplexfleet.tasks import running
from duplexfleet_ops.file_client import next_frame


class _Message(msgspec.Struct):
    type: str
    text: str = ""
    error: str = ""
    code: str = "error"


@contextlib.asynccontextmanager
async def played_to(
    url: str, model: str, token: str | None, samples: Samples, opening: dict[str, str | None]
) -> AsyncIterator[AsyncIterator[Samples | str]]:
    """What the model says while it hears `samples`, which are sent as fast as it takes them."""
    socket = await open_socket(url, "/v1/audio/duplex", token, model=model)
    async with socket, running(_send(socket, samples, opening)):
        yield _answers(socket)


async def _send(socket: ClientConnection, samples: Samples, opening: dict[str, str | None]) -> None:
    given = {name: value for name, value in opening.items() if value}
    with contextlib.suppress(websockets.ConnectionClosed):  # The reader will tell why.
        await socket.send(msgspec.json.encode({"type": "open", **given}), text=True)
        for start in range(0, len(samples), RATE_HZ):
            await socket.send(audio.encode(samples[start : start + RATE_HZ], FLOAT_24K))
        await socket.send('{"type":"close"}')


async def _answers(socket: ClientConnection) -> AsyncIterator[Samples | str]:
    while True:
        frame = await next_frame(socket)
        if isinstance(frame, bytes):
            yield audio.decode(frame, FLOAT_24K)
            continue
        match message := msgspec.json.decode(frame, type=_Message):
            case _Message(type="text"):
                yield message.text
            case _Message(type="error"):
                raise FleetError(message.code, message.error)
            case _Message(type="done"):
                return
