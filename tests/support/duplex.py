"""Plain clients of the three lockstep routes, and the sounds that they send."""

import asyncio
import contextlib
import json
from urllib.parse import urlencode

import numpy as np
import sphn
import websockets

from duplexfleet.lockstep import FRAME_SAMPLES, RATE_HZ
from tests.support.waiting import PATIENCE_S
from tests.support.wire import Wire

MIRROR = ("mirror", "--adapter", "tests.support.duplex_mirror:Mirror")


def mirrored(fleet, *flags):
    """A gateway with these flags, and a worker with the model that gives back what it hears."""
    worker = fleet.worker(*MIRROR, wait=False)
    gateway = fleet.gateway(*flags)
    worker.wait_for_line("serving ")
    return gateway


def sweep(frames):
    """A rising tone, so that no two stretches of it are alike."""
    seconds = np.arange(round(frames * FRAME_SAMPLES)) / RATE_HZ
    return (0.4 * np.sin(2 * np.pi * (200 + 150 * seconds) * seconds)).astype(np.float32)


def likeness(heard, said, max_delay=480):
    """The correlation at the best delay, and that delay in samples."""
    size = min(len(heard) - max_delay, len(said))
    scores = np.correlate(heard[: size + max_delay], said[:size], "valid")
    delay = int(scores.argmax())
    return np.corrcoef(heard[delay : delay + size], said[:size])[0, 1], delay


class CallWire(Wire):
    async def receive(self):
        """A binary frame is given as an event of the type `binary`."""
        frame = await asyncio.wait_for(self.socket.recv(), PATIENCE_S)
        return json.loads(frame) if isinstance(frame, str) else {"type": "binary", "data": frame}


@contextlib.asynccontextmanager
async def call(gateway, route, options=None, **query):
    defaults = {"max_size": None, "ping_interval": None, "close_timeout": 1, "proxy": None}
    url = f"{gateway.url}{route}?{urlencode(query)}"
    async with websockets.connect(url, **defaults | (options or {})) as socket:
        yield CallWire(socket)


class MoshiClient:
    """As Moshi's Python client is: sphn in both directions, and no wait for tag 0."""

    def __init__(self, wire):
        self.wire = wire
        self.writer, self.reader = sphn.OpusStreamWriter(RATE_HZ), sphn.OpusStreamReader(RATE_HZ)
        self.tags, self.frames, self.texts = [], [], []

    async def say(self, samples):
        for frame in samples.reshape(-1, FRAME_SAMPLES):
            await self.wire.socket.send(b"\x01" + self.writer.append_pcm(frame))

    async def until(self, tag):
        """The payload of the next message with this tag."""
        while True:
            data = (await self.wire.receive())["data"]
            self.tags.append(data[0])
            if data[0] == 1:
                self.frames.append(self.reader.append_bytes(data[1:]))
            elif data[0] == 2:
                self.texts.append(data[1:].decode())
            if data[0] == tag:
                return data[1:]
