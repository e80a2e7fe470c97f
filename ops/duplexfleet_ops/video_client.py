"""A client of `/v1/realtime/video`, for `render` and the benchmark."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from time import monotonic

import msgspec
import websockets

from duplexfleet.errors import FleetError
from duplexfleet.resuming import ResumingSocket, resuming_socket
from duplexfleet.sockets import WAITING
from duplexfleet.tasks import running, wait_up_to
from duplexfleet_ops.file_client import next_frame

_PING_S = 15.0


class Config(msgspec.Struct):
    model: str
    width: int
    height: int
    fps: float
    seed: int
    chunk_frames: int
    ahead_seconds: float
    modalities: list[str]
    num_frames: int | None = None

    @property
    def chunk_s(self) -> float:
        return self.chunk_frames / self.fps


class Message(msgspec.Struct):
    """Any of the server's. A chunk's metadata is given its `data`."""

    type: str
    config: Config | None = None
    warnings: list[dict[str, str]] = []
    code: str = "error"
    message: str = ""
    event_id: str | None = None
    num_frames: int = 0
    started_event_ids: list[str] = []
    data: bytes = b""


class Playhead:
    """Where a viewer would be who plays each chunk as soon as there is one."""

    def __init__(self) -> None:
        self.received_s = 0.0
        self._dry_at = 0.0
        self._moved = asyncio.Event()

    def add(self, length_s: float) -> float:
        """Return when the new chunk begins to play."""
        plays_at = max(self._dry_at, monotonic())
        self._dry_at = plays_at + length_s
        self.received_s += length_s
        self._moved.set()
        return plays_at

    async def reach(self, position_s: float) -> None:
        while position_s >= self.received_s:
            self._moved.clear()
            await wait_up_to(self._moved, _PING_S)
        await asyncio.sleep(self._dry_at - (self.received_s - position_s) - monotonic())


class VideoCall:
    config: Config
    warnings: list[str]

    def __init__(self, socket: ResumingSocket) -> None:
        self._socket = socket

    async def send(self, kind: str, /, **fields: object) -> None:
        given = {name: value for name, value in fields.items() if value is not None}
        with contextlib.suppress(websockets.ConnectionClosed):  # The reader will tell why.
            await self._socket.send(msgspec.json.encode({"type": kind, **given}).decode())

    async def receive(self) -> Message:
        """An error is raised, unless it is only the refusal of an interaction."""
        message = msgspec.json.decode(await next_frame(self._socket), type=Message)
        if message.type == "error" and message.event_id is None:
            raise FleetError(message.code, message.message)
        if message.type == "video.chunk_metadata":
            data = await next_frame(self._socket)
            assert isinstance(data, bytes)
            message.data = data
        return message

    async def keep_alive(self) -> None:
        """A slow model may take longer over a chunk than the server's stall time-out."""
        while True:
            await asyncio.sleep(_PING_S)
            await self.send("session.ping")


@contextlib.asynccontextmanager
async def video_call(url: str, token: str | None, **start: object) -> AsyncIterator[VideoCall]:
    async with resuming_socket(url, "/v1/realtime/video", token, resume=True) as socket:
        call = VideoCall(socket)
        await call.send("session.start", **start)
        while (greeting := await call.receive()).type == WAITING:
            pass
        assert greeting.config is not None
        call.config = greeting.config
        call.warnings = [warning["message"] for warning in greeting.warnings]
        async with running(call.keep_alive()):
            yield call
