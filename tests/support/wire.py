"""A client that knows nothing of duplexfleet: plain JSON over a plain WebSocket."""

import asyncio
import base64
import contextlib
import json
from urllib.parse import urlencode

import websockets

from tests.support.waiting import PATIENCE_S


def b64(data):
    return base64.b64encode(data).decode()


def types(events):
    return [event["type"] for event in events]


def spoken(events):
    return "".join(event["data"] for event in events if event["type"] == "response.delta")


class Wire:
    def __init__(self, socket):
        self.socket = socket
        self.greeting = None

    async def send(self, kind, **fields):
        await self.socket.send(json.dumps({"type": kind, **fields}))

    async def append(self, modality, data):
        await self.send("input.append", modality=modality, data=data)

    async def say(self, text):
        await self.append("text", text)

    async def receive(self):
        return json.loads(await asyncio.wait_for(self.socket.recv(), PATIENCE_S))

    async def until(self, kind):
        events = [await self.receive()]
        while events[-1]["type"] != kind:
            events.append(await self.receive())
        return events

    async def ask(self, text):
        await self.say(text)
        return spoken(await self.until("response.done"))

    async def rest(self):
        """Every event until the server closes the socket."""
        events = []
        with contextlib.suppress(websockets.ConnectionClosed):
            while True:
                events.append(await self.receive())
        return events

    async def finish(self):
        await self.send("close")
        return await self.rest()

    def abort(self):
        self.socket.transport.abort()


@contextlib.asynccontextmanager
async def dial(gateway, *, greet=True, options=None, **query):
    url = f"{gateway.url}/v1/mage-vl/duplex?{urlencode(query)}"
    defaults = {"max_size": None, "ping_interval": None, "close_timeout": 1, "proxy": None}
    async with websockets.connect(url, **defaults | (options or {})) as socket:
        wire = Wire(socket)
        if greet:
            wire.greeting = await wire.receive()
            assert wire.greeting["type"] == "session.created", wire.greeting
        yield wire


async def refusal(gateway, **query):
    """The error code with which the gateway turns a caller away."""
    async with dial(gateway, greet=False, **query) as wire:
        (error,) = await wire.rest()
        assert (wire.socket.close_code, wire.socket.close_reason) == (4429, "session unavailable")
        assert error["type"] == "error"
        return error["code"]
