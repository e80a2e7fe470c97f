"""A client of `/v1/live/sessions`: OpenAI's own SDK, whose types check every event."""

import asyncio
import base64
import contextlib
import json

import openai
from openai.types.live import ServerEvent
from pydantic import TypeAdapter

from duplexfleet.media import audio
from duplexfleet.media.formats import PCM_24K
from tests.support.realtime import EventReader
from tests.support.waiting import PATIENCE_S
from tests.support.wire import b64

ROUTE = "/v1/live/sessions"
SOUND, WORDS = "session.output_audio.delta", "session.output_transcript.delta"
_SCHEMA = TypeAdapter(ServerEvent)


def validated(raw):
    """The SDK's own parsing checks nothing, so this does."""
    return type(_SCHEMA.validate_json(raw, strict=True)).model_validate(json.loads(raw))


def samples_of(events, layout=PCM_24K):
    deltas = (base64.b64decode(event.delta) for event in events if event.type == SOUND)
    return audio.decode(b"".join(deltas), layout)


def client_of(gateway, api_key="unused"):
    http = openai.DefaultAsyncHttpxClient(trust_env=False)
    base_url = f"{gateway.url.replace('ws', 'http', 1)}/v1"
    return openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http, max_retries=0)


class LiveCaller(EventReader):
    def __init__(self, connection):
        self.sdk = connection

    async def receive(self):
        return validated(await asyncio.wait_for(self.sdk.recv_bytes(), PATIENCE_S))

    async def start(self, **session):
        await self.sdk.session.start(session={"model": "gpt-live-1"} | session, event_id="start")
        return await self.receive()

    async def say(self, samples, layout=PCM_24K):
        await self.sdk.session.input_audio.append(audio=b64(audio.encode(samples, layout)))

    async def close(self):
        await self.sdk.session.close(event_id="close")
        return await self.until("session.closed")


@contextlib.asynccontextmanager
async def live_call(gateway, api_key="unused", **query):
    async with (
        client_of(gateway, api_key) as client,
        client.live.connect(query, websocket_connection_options={"proxy": None}) as connection,
    ):
        yield LiveCaller(connection)
