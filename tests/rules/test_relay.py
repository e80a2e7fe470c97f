import asyncio
import json
import time
import types

from duplexfleet import events
from duplexfleet_gateway.dialects.realtime.dialect import RealtimeDialect
from duplexfleet_gateway.relay import Relay
from duplexfleet_gateway.settings import GatewaySettings


async def test_a_terminal_event_that_was_stuck_when_the_session_ended_is_sent_once():
    stop, sent = asyncio.Event(), []
    outputs = [events.ResponseStarted(1), events.ResponseEnded(1, "completed")]

    async def send(frame):
        if "response.done" in frame and not stop.is_set():
            stop.set()
            await asyncio.Event().wait()  # The socket's buffer is full.
        sent.append(json.loads(frame)["type"])

    async def next_output():
        return outputs.pop(0) if outputs else await asyncio.Future()

    async def close(code, _):
        sent.append(code)

    connection = types.SimpleNamespace(receive=asyncio.Event().wait, send=send, close=close)
    channel = types.SimpleNamespace(
        receive=next_output, saved=asyncio.sleep, outbox=types.SimpleNamespace(has_room=True)
    )
    relay = Relay(connection, RealtimeDialect("audio"), GatewaySettings(), stop)
    await relay.close(await relay.run(channel), admitted=True)
    assert sent == ["response.created", "response.done", "error", 1012]


def test_time_in_line_does_not_count_against_the_opening(monkeypatch):
    connection, settings = types.SimpleNamespace(frames_received=0), GatewaySettings()
    relay = Relay(connection, RealtimeDialect("audio"), settings, asyncio.Event())
    admitted_at = time.monotonic() + 100
    monkeypatch.setattr("duplexfleet_gateway.relay.monotonic", lambda: admitted_at)
    relay.open(types.SimpleNamespace(post=lambda *_, **__: None), None, None)
    assert relay._activity.overdue(admitted_at + 1) is None
