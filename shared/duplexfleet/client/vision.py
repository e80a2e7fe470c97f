"""A small async client for `/v1/mage-vl/duplex`.

async with connect("ws://127.0.0.1:8090") as session:
    await session.send_video(clip)
    await session.send_text("What is written here?")
    print(await session.reply())
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any, Self

import msgspec
import pybase64
import websockets

from duplexfleet import json
from duplexfleet.client.resuming import ResumingSocket, resuming_socket
from duplexfleet.client.sockets import DEFAULT_URL, WAITING, why_closed
from duplexfleet.conversation import SeenFrame, Summary
from duplexfleet.errors import Code, FleetError
from duplexfleet.events import (
    Audio,
    Content,
    Custom,
    Delta,
    Error,
    NothingToCancel,
    Opened,
    ResponseEnded,
    ResponseStarted,
    Text,
)
from duplexfleet.limits import MAX_OPEN_S

_ROUTE = "/v1/mage-vl/duplex"
_ECHO_MODEL = "echo"
_ECHO_TIMEOUT_S = 60  # This outlasts a gateway's wait for a new worker.

ServerEvent = ResponseStarted | Delta | ResponseEnded | NothingToCancel | Error


class ClientSession:
    """An open session. Iterate over it for the server's events, until the server closes it.

    Any call raises `FleetError` if the session ends abnormally.
    """

    def __init__(self, socket: ResumingSocket, opened: Opened) -> None:
        self.opened = opened
        self._socket = socket
        self._last_error: Error | None = None
        self._has_finished = False

    @property
    def resumes(self) -> int:
        """How often the session has gone on over a new connection."""
        return self._socket.resumes

    async def send_text(self, text: str) -> None:
        await self._append("text", text)

    async def send_audio(self, data: bytes) -> None:
        await self._append("audio", pybase64.b64encode_as_string(data))

    async def send_video(self, file: bytes, *, segment_id: str | None = None) -> None:
        payload = {"video_base64": pybase64.b64encode_as_string(file)}
        await self._append("video", {"data": payload, "segment_id": segment_id})

    async def send_image(self, file: bytes, *, segment_id: str | None = None) -> None:
        payload = {"image_base64": pybase64.b64encode_as_string(file)}
        await self._append("image", {"data": payload, "segment_id": segment_id})

    async def cancel(self) -> None:
        await self._send(type="response.cancel")

    async def acknowledge_playback(self, cursor: int) -> None:
        await self._send(type="playback.ack", cursor=cursor)

    async def finish(self) -> None:
        """Send no more. The server completes what is due, and then iteration ends."""
        self._has_finished = True
        await self._send(type="close")

    async def reply(self) -> str:
        """Return the text of the next response that completes. An `error` is raised.

        The one response of `echo` completes only after `finish`. Until then, its reply is the next
        input that comes back.
        """
        if self.opened.model != _ECHO_MODEL or self._has_finished:
            return await self._next_reply(ends_at_first_delta=False)
        try:
            async with asyncio.timeout(_ECHO_TIMEOUT_S):
                return await self._next_reply(ends_at_first_delta=True)
        except TimeoutError:
            message = f"nothing came back in {_ECHO_TIMEOUT_S} s: echo only returns what it is sent"
            raise FleetError(Code.STALL_TIMEOUT, message) from None

    async def _next_reply(self, ends_at_first_delta: bool) -> str:
        pieces: list[str] = []
        async for event in self:
            match event:
                case ResponseStarted():
                    pieces.clear()
                case Delta(content=content) if ends_at_first_delta:
                    return content.text if isinstance(content, Text) else ""
                case Delta(content=Text(text)):
                    pieces.append(text)
                case ResponseEnded(status="completed"):
                    return "".join(pieces)
                case Error(code, message, field):
                    raise FleetError(code, message, field)
        raise FleetError(Code.CONNECTION_LOST, "the session closed without a reply")

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ServerEvent:
        while True:
            try:
                event = _parse(json.decode(await self._socket.recv()))
            except websockets.ConnectionClosedOK:
                raise StopAsyncIteration from None
            except websockets.ConnectionClosedError as closed:
                raise self._error_for(closed) from None
            if isinstance(event, Error):
                self._last_error = event
            if event is not None:
                return event

    async def _append(self, modality: str, data: object) -> None:
        await self._send(type="input.append", modality=modality, data=data)

    async def _send(self, **event: object) -> None:
        try:
            await self._socket.send(json.encode_text(event))
        except websockets.ConnectionClosed as closed:
            raise self._error_for(closed) from None

    def _error_for(self, closed: websockets.ConnectionClosed) -> FleetError:
        reason = closed.rcvd.reason if closed.rcvd else ""
        if self._last_error is not None and self._last_error.code == reason:
            return FleetError(reason, self._last_error.message)
        return why_closed(closed)


@contextlib.asynccontextmanager
async def connect(
    url: str | Sequence[str] = DEFAULT_URL,
    *,
    model: str | None = None,
    token: str | None = None,
    session_id: str | None = None,
    resume: bool = True,
) -> AsyncIterator[ClientSession]:
    """Open a session on the gateway at `url`. A refusal is raised as a `FleetError`.

    With `resume`, a lost connection is made again, to the next URL if there are several.
    """
    query = {"model": model, "session_id": session_id}
    async with resuming_socket(url, _ROUTE, token, resume, **query) as socket:
        yield ClientSession(socket, await _receive_opened(socket))


async def _receive_opened(socket: ResumingSocket) -> Opened:
    message: dict[str, Any] = {"type": WAITING}
    try:
        while message["type"] == WAITING:
            async with asyncio.timeout(2 * MAX_OPEN_S):
                message = json.decode(await socket.recv())
    except (websockets.ConnectionClosed, TimeoutError):
        raise FleetError(Code.CONNECTION_LOST, "the gateway did not open the session") from None
    if isinstance(refusal := _parse(message), Error):
        raise FleetError(refusal.code, refusal.message, refusal.field)
    capabilities = message["capabilities"]
    inputs, outputs = (
        tuple(capabilities["input_modalities"]),
        tuple(capabilities["output_modalities"]),
    )
    return Opened(
        message["session_id"], message["model"], inputs, outputs, capabilities["proactive"]
    )


def _parse(message: dict[str, Any]) -> ServerEvent | None:
    index = message.get("response_index", 0)
    match message:
        case {"type": "response.delta", "modality": modality, "data": data}:
            return Delta(index, _content(modality, data))
        case {"type": "response.created"}:
            return ResponseStarted(index, _summary(message))
        case {"type": "response.done"}:
            return ResponseEnded(index, message.get("status", "completed"))
        case {"type": "response.cancelled", "reason": "no_response"}:
            return NothingToCancel()
        case {"type": "response.cancelled"}:
            return ResponseEnded(index, "cancelled", message.get("reason"))
        case {"type": "error"}:
            return Error(message.get("code", "error"), message["message"], message.get("field"))
    return None  # A newer server may send types that this client does not know.


def _summary(created: dict[str, Any]) -> Summary | None:
    frames = msgspec.convert(created.get("frames", ()), tuple[SeenFrame, ...])
    metadata = {"segment_id": created["segment_id"]} if created.get("segment_id") else None
    return Summary(metadata=metadata, frames=frames) if frames or metadata else None


def _content(modality: str, data: object) -> Content:
    if modality == "text" and isinstance(data, str):
        return Text(data)
    if modality == "audio" and isinstance(data, str):
        with contextlib.suppress(ValueError):
            return Audio(pybase64.b64decode(data, validate=True))
    return Custom(modality, data)
