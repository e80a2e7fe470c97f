"""Clients of `/v1/realtime`: OpenAI's own SDK, whose types check every event, and a plain one."""

import asyncio
import base64
import contextlib
import json
from urllib.parse import urlencode

import numpy as np
import openai
import websockets
from openai.types.beta.realtime import RealtimeServerEvent as BetaEvent
from openai.types.realtime import RealtimeServerEvent as GAEvent
from pydantic import TypeAdapter

from duplexfleet.media import audio
from duplexfleet.media.formats import PCM_24K
from tests.support.speech import say, silence
from tests.support.waiting import PATIENCE_S
from tests.support.wire import Wire, b64

TRANSCRIPT = "conversation.item.input_audio_transcription.completed"
WEATHER = {
    "type": "function",
    "name": "get_weather",
    "description": "The weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
SCHEMAS = {"ga": TypeAdapter(GAEvent), "beta": TypeAdapter(BetaEvent)}
_BETA_NAMES = {"format": "input_audio_format", "transcription": "input_audio_transcription"}


def utterance(text, layout=PCM_24K, after_s=1.0):
    rate_hz = layout.rate_hz
    parts = [silence(0.5, rate_hz), say(text, rate_hz), silence(after_s, rate_hz)]
    return audio.encode(np.concatenate(parts), layout)


def of(events, kind):
    return [event for event in events if event.type == kind]


def sound_of(events):
    deltas = [event.delta for event in events if event.type.endswith("audio.delta")]
    return b"".join(map(base64.b64decode, deltas))


def said_in(events):
    kinds = "audio_transcript.delta", "text.delta"
    return "".join(event.delta for event in events if event.type.endswith(kinds))


def outline(events):
    """The types in order, without the deltas and the transcripts, which come when they like."""
    return [
        e.type for e in events if not e.type.endswith(".delta") and "transcription" not in e.type
    ]


class EventReader:
    """For a caller whose `receive` gives the next of the SDK's events."""

    async def until(self, kind):
        events = [await self.receive()]
        while events[-1].type != kind:
            assert events[-1].type != "error", events[-1]
            events.append(await self.receive())
        return events


class Caller(EventReader):
    def __init__(self, connection, flavour):
        self.sdk, self.flavour = connection, flavour
        self.audio_delta = (
            "response.audio.delta" if flavour == "beta" else "response.output_audio.delta"
        )

    async def receive(self):
        raw = await asyncio.wait_for(self.sdk.recv_bytes(), PATIENCE_S)
        SCHEMAS[self.flavour].validate_json(raw, strict=True)
        return type(self.sdk.parse_event(raw)).model_validate(json.loads(raw))

    async def next(self, kind):
        return (await self.until(kind))[-1]

    async def update(self, audio_input=None, **session):
        """`audio_input` is GA's `audio.input`, which is translated for beta."""
        if self.flavour == "beta":
            session |= {_BETA_NAMES.get(k, k): value for k, value in (audio_input or {}).items()}
        else:
            session = {
                "type": "realtime",
                **({"audio": {"input": audio_input}} if audio_input else {}),
            } | session
        await self.sdk.session.update(session=session)
        return await self.next("session.updated")

    async def append(self, data, chunk_bytes=4800):
        for start in range(0, len(data), chunk_bytes):
            await self.sdk.input_audio_buffer.append(audio=b64(data[start : start + chunk_bytes]))

    async def speak(self, text):
        await self.append(utterance(text))

    async def write(self, text, role="user", **fields):
        item = {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}
        await self.sdk.conversation.item.create(item=item | fields)

    async def respond(self, **response):
        await self.sdk.response.create(response=response)
        return await self.until("response.done")

    async def retrieve(self, item_id):
        await self.sdk.conversation.item.retrieve(item_id=item_id)
        return (await self.next("conversation.item.retrieved")).item

    async def error_for(self, kind, **fields):
        await self.sdk.send({"type": kind, "event_id": "mine", **fields})
        error = (await self.next("error")).error
        assert error.event_id == "mine"
        return error


@contextlib.asynccontextmanager
async def sdk_call(gateway, flavour="ga", model="gpt-realtime", key="none", **options):
    async with openai.AsyncOpenAI(websocket_base_url=f"{gateway.url}/v1", api_key=key) as client:
        realtime = client.beta.realtime if flavour == "beta" else client.realtime
        async with realtime.connect(**{"model": model} if model else {}, **options) as connection:
            caller = Caller(connection, flavour)
            caller.greeting = await caller.next("session.created")
            yield caller


@contextlib.asynccontextmanager
async def plain_call(gateway, options=None, **query):
    url = f"{gateway.url}/v1/realtime?{urlencode(query)}"
    async with websockets.connect(url, proxy=None, **options or {}) as socket:
        wire = Wire(socket)
        wire.greeting = await wire.receive()
        yield wire
