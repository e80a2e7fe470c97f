"""WebRTC calls, and sidebands to them."""

import asyncio
import contextlib

from duplexfleet_bench.webrtc.client import webrtc_call
from tests.support.realtime import plain_call
from tests.support.tenants import bearing
from tests.support.waiting import PATIENCE_S


@contextlib.asynccontextmanager
async def open_call(gateway, key=None, model=None):
    async with webrtc_call(gateway.url, model, key) as call:
        await events_until(call, "session.created")
        yield call


async def events_until(call, kind):
    """Like `Wire.until`, for a WebRTC call."""
    async with asyncio.timeout(PATIENCE_S):
        events = [await call.receive()]
        while events[-1]["type"] != kind:
            events.append(await call.receive())
    return events


def sideband_to(gateway, call_id, key=None):
    return plain_call(gateway, bearing(key), call_id=call_id)


def user_item(text):
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}


def text_added(events):
    """The text of the item that the last of these events is about."""
    return events[-1]["item"]["content"][0]["text"]
