"""Answers that are sent as they are read: one JSON object a line."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from fastapi.responses import Response
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from duplexfleet import json
from duplexfleet.admin.bodies import KEEP_ALIVE_S
from duplexfleet.errors import FleetError
from duplexfleet.process.tasks import first_of, wait_up_to
from duplexfleet_gateway.dialects.openai_style import described
from duplexfleet_gateway.routes.fleet.messages import NO_STORE
from duplexfleet_gateway.routes.fleet.throttle import Quota
from duplexfleet_gateway.routes.http import BODY_TIMEOUT_S, wait_for_disconnect
from duplexfleet_gateway.session.drain import SHUTTING_DOWN

JSON_LINES = "application/x-ndjson"

_MAX_STREAMS = 64
_PAGE_PAUSE_S = 0.005
# Without the second header nginx holds lines back until its buffer is full.
_HEADERS = {**NO_STORE, "X-Accel-Buffering": "no", "Content-Type": JSON_LINES}


class Streams:
    """What one gateway's streams share: their bound, their pace, and the signal that ends them."""

    def __init__(self, stopping: asyncio.Event) -> None:
        self.stopping = stopping
        self.quota = Quota(_MAX_STREAMS, "streams")
        self._pace = asyncio.Lock()

    async def pause(self) -> None:
        """Call this between a recording's pages. All streams together then read 200 a second."""
        async with self._pace:
            await asyncio.sleep(_PAGE_PAUSE_S)


class JsonLines(Response):
    """Sends each of `parts`, of which there is at least one, and closes them however it ends.

    A failure before the first part is an ordinary error answer. A later one, or the gateway's
    stopping, is a last line with `error`. A client that stops reading is dropped.
    """

    def __init__(self, streams: Streams, parts: AsyncGenerator[object]) -> None:
        super().__init__()
        self._streams = streams
        self._parts = parts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._streams.quota.taken(), contextlib.suppress(TimeoutError):
            async with contextlib.aclosing(self._parts):
                first = await anext(self._parts)
                headers = Headers(_HEADERS).raw
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                await _write(send, _line(first))
                ending = await first_of(
                    self._send_parts(send), self._keep_alive(send), _until_disconnected(receive)
                )
            await _write(send, ending, is_last=True)

    async def _send_parts(self, send: Send) -> bytes:
        try:
            async for part in self._parts:
                await _write(send, _line(part))
        except FleetError as error:
            return _line({"error": described(error)})
        return b""

    async def _keep_alive(self, send: Send) -> bytes:
        while not await wait_up_to(self._streams.stopping, KEEP_ALIVE_S):
            await _write(send, b"\n")
        return _line({"error": described(SHUTTING_DOWN)})


async def _until_disconnected(receive: Receive) -> bytes:
    await wait_for_disconnect(receive)
    return b""


async def _write(send: Send, data: bytes, is_last: bool = False) -> None:
    async with asyncio.timeout(BODY_TIMEOUT_S):
        await send({"type": "http.response.body", "body": data, "more_body": not is_last})


def _line(part: object) -> bytes:
    return json.encode(part) + b"\n"
