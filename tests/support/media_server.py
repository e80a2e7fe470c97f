"""A gateway's `MediaServer` on loopback, with no session behind it."""

import asyncio
import contextlib

import numpy as np

from duplexfleet_bench.webrtc.client import WebRtcCall
from duplexfleet_gateway.metrics import GatewayMetrics
from duplexfleet_gateway.settings import GatewaySettings
from duplexfleet_gateway.transports.base import ClientGoneError
from duplexfleet_gateway.transports.webrtc.server import MediaServer
from tests.support.waiting import PATIENCE_S

RATE_HZ = 24_000


@contextlib.asynccontextmanager
async def media_server(**settings):
    metrics = GatewayMetrics()
    server = MediaServer(GatewaySettings(**{"port": 0} | settings), metrics)
    server.metrics = metrics
    async with asyncio.timeout(PATIENCE_S), server.listening():
        yield server


@contextlib.asynccontextmanager
async def connected(server, edit_offer=str):
    """An aiortc client, and the gateway's transport for its call."""
    call = WebRtcCall()
    try:
        async with server.connection(edit_offer(await call.offer())) as transport:
            await call.connect(transport.answer_sdp)
            yield call, transport
    finally:
        await call.close()


def tone(seconds, hz=440):
    times = np.arange(round(seconds * RATE_HZ)) / RATE_HZ
    return (np.sin(2 * np.pi * hz * times) * 10_000).astype("<i2").tobytes()


def pitch_hz(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * RATE_HZ / len(samples)


async def next_text(transport):
    while not isinstance(frame := await transport.receive(), str):
        pass
    return frame


async def loud_audio(transport, seconds):
    """So many seconds of the frames that are not silent."""
    samples = np.zeros(0, "<i2")
    while len(samples) < seconds * RATE_HZ:
        frame = await transport.receive()
        if isinstance(frame, bytes) and (piece := np.frombuffer(frame, "<i2")).max() > 2000:
            samples = np.concatenate([samples, piece])
    return samples


async def until_gone(transport):
    with contextlib.suppress(ClientGoneError):
        while True:
            await transport.receive()
