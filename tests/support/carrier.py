"""A mock of Twilio: it signs its requests with the `twilio` package, and follows the TwiML.

Like the real one, it buffers the audio that it is sent, returns each mark once the audio before it
has played, returns all waiting marks at a `clear`, and loses what it has buffered with its stream.
"""

import asyncio
import base64
import collections
import contextlib
import json
import secrets
from urllib.parse import urlencode, urlsplit
from xml.etree import ElementTree

import httpx
import websockets
from twilio.request_validator import RequestValidator

from duplexfleet.media.formats import AudioFormat
from duplexfleet.process.tasks import first_of, running
from tests.support.running import PLAIN_HTTP
from tests.support.waiting import eventually

AUTH_TOKEN = "twilio-auth-token"
FLAGS = "--twilio-auth-token", AUTH_TOKEN
PUBLIC_HOST = "fleet.example"  # Twilio's name for the load balancer. It is never looked up.
MU_LAW = AudioFormat("mulaw", 8000)
FRAME_BYTES = 160
SILENCE = b"\xff"


def webhook_url(**settings):
    return f"https://{PUBLIC_HOST}/v1/twilio/voice" + f"?{urlencode(settings)}" * bool(settings)


async def ask(gateway, url, form, auth_token=AUTH_TOKEN, signed_url=None):
    url = url.partition("#")[0]
    signature = RequestValidator(auth_token).compute_signature(signed_url or url, form)
    parts = urlsplit(url)
    path = parts.path[parts.path.index("/v1/") :] + f"?{parts.query}" * bool(parts.query)
    async with httpx.AsyncClient(base_url=gateway.url.replace("ws", "http"), **PLAIN_HTTP) as http:
        headers = {"Host": parts.netloc, "X-Twilio-Signature": signature}
        return await http.post(path, data=form, headers=headers)


def start_message(call_id, stream_id, parameters):
    layout = {"encoding": "audio/x-mulaw", "sampleRate": 8000, "channels": 1}
    start = {"streamSid": stream_id, "callSid": call_id, "accountSid": "AC1", "tracks": ["inbound"]}
    start |= {"mediaFormat": layout, "customParameters": parameters}
    return {"event": "start", "sequenceNumber": "1", "streamSid": stream_id, "start": start}


class PhoneCall:
    """`gateway` is where the load balancer sends the next request. A test may change it."""

    def __init__(self, gateway):
        self.gateway = gateway
        self.id = f"CA{secrets.token_hex(16)}"
        self.heard = bytearray()
        self.plays_up_to = None  # A length of `heard` at which playing stops, and marks with it.
        self.buffered = collections.deque()  # Audio as bytes, and marks as their names.
        self.clears = self.streams = 0
        self.apologies = []
        self.has_ended = False
        self._speech = bytearray()
        self._socket = None

    def say(self, mu_law):
        self._speech += mu_law

    async def press(self, keys):
        for key in keys:
            await self._send("dtmf", {"track": "inbound_track", "digit": key})

    async def say_at_once(self, mu_law):
        """Stands for a long speech, and returns once the gateway has read all of it."""
        for at in range(0, len(mu_law), FRAME_BYTES):
            payload = base64.b64encode(mu_law[at : at + FRAME_BYTES]).decode()
            await self._send("media", {"track": "inbound", "payload": payload})
        await (await self._socket.ping())

    async def hear(self, size_bytes):
        await eventually(lambda: len(self.heard) >= size_bytes)

    async def hang_up(self, closes_cleanly=True):
        self.has_ended = True
        await self._send("stop", {"accountSid": "AC1", "callSid": self.id})
        if closes_cleanly:
            await self._socket.close()
        else:
            self._socket.transport.write_eof()

    async def run(self, url):
        while not self.has_ended:
            form = {"CallSid": self.id, "From": "+15005550006", "CallerName": "Zoë & co", "To": ""}
            response = await ask(self.gateway, url, form)
            assert response.status_code == 200, response.text
            assert response.headers["content-type"].startswith("text/xml")
            for verb in ElementTree.fromstring(response.content):
                match verb.tag:
                    case "Connect":
                        await self._stream(verb.find("Stream"))
                    case "Pause":
                        await asyncio.sleep(0.05)  # A test need not wait the whole second.
                    case "Say":
                        self.apologies.append(verb.text)
                    case "Hangup":
                        self.has_ended = True
                    case _:
                        assert verb.tag == "Redirect"
                        url = verb.text

    async def _stream(self, stream):
        assert stream.get("url") == f"wss://{PUBLIC_HOST}/v1/twilio/stream"
        parameters = {each.get("name"): each.get("value") for each in stream}
        assert all(len(name + value) < 500 for name, value in parameters.items())
        self._stream_id = f"MZ{secrets.token_hex(16)}"
        with contextlib.suppress(websockets.ConnectionClosed, OSError):
            url = f"{self.gateway.url}/v1/twilio/stream"
            async with websockets.connect(url, proxy=None, ping_interval=None) as self._socket:
                await self._socket.send('{"event":"connected","protocol":"Call","version":"1.0.0"}')
                await self._socket.send(
                    json.dumps(start_message(self.id, self._stream_id, parameters))
                )
                self.streams += 1
                await first_of(self._receive(), self._tick())
        self.buffered.clear()

    async def _receive(self):
        async for frame in self._socket:
            message = json.loads(frame)
            assert message["streamSid"] == self._stream_id
            if message["event"] == "media":
                data = base64.b64decode(message["media"]["payload"])
                self.buffered += (data[at : at + FRAME_BYTES] for at in range(0, len(data), 160))
            elif message["event"] == "mark":
                self.buffered.append(message["mark"]["name"])
            else:
                assert message["event"] == "clear"
                dropped, self.buffered = self.buffered, collections.deque()
                for name in (each for each in dropped if isinstance(each, str)):
                    await self._send("mark", {"name": name})
                self.clears += 1

    async def _tick(self):
        while True:
            spoken = bytes(self._speech[:FRAME_BYTES]).ljust(FRAME_BYTES, SILENCE)
            del self._speech[:FRAME_BYTES]
            payload = base64.b64encode(spoken).decode()
            await self._send("media", {"track": "inbound", "payload": payload})
            is_stalled = self.plays_up_to is not None and len(self.heard) >= self.plays_up_to
            if self.buffered and isinstance(self.buffered[0], bytes) and not is_stalled:
                self.heard += self.buffered.popleft()
            while self.buffered and isinstance(self.buffered[0], str):
                await self._send("mark", {"name": self.buffered.popleft()})
            await asyncio.sleep(0.019)

    async def _send(self, kind, body):
        await self._socket.send(
            json.dumps({"event": kind, "streamSid": self._stream_id, kind: body})
        )


@contextlib.asynccontextmanager
async def phone_call(gateway, **settings):
    call = PhoneCall(gateway)
    async with running(call.run(webhook_url(**settings))):
        yield call
