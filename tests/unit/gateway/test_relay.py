import asyncio
import json
import time
import types

from duplexfleet import events
from duplexfleet.conversation import Message, Summary
from duplexfleet.timing.reporter import TurnReporter
from duplexfleet_gateway.dialects.calls.webrtc import WebRtcDialect
from duplexfleet_gateway.dialects.realtime.dialect import RealtimeDialect
from duplexfleet_gateway.session.connection import ClientConnection
from duplexfleet_gateway.session.relay import Relay
from duplexfleet_gateway.session.resuming import NotResumable
from duplexfleet_gateway.session.state import RelayState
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

    transport = types.SimpleNamespace(receive=asyncio.Event().wait, send=send, close=close)
    session = types.SimpleNamespace(receive=next_output, has_room=True, turns=TurnReporter())
    connection = ClientConnection(transport, RealtimeDialect("audio"), GatewaySettings(), stop)
    relay = Relay(connection, session, NotResumable(), 1000, stop)
    await connection.close(await relay.run(), admitted=True)
    assert sent == ["response.created", "response.done", "error", 1012]


def test_time_in_line_does_not_count_against_the_opening(monkeypatch):
    transport, settings = types.SimpleNamespace(), GatewaySettings()
    connection = ClientConnection(transport, RealtimeDialect("audio"), settings, asyncio.Event())
    admitted_at = time.monotonic() + 100
    monkeypatch.setattr("duplexfleet_gateway.session.connection.monotonic", lambda: admitted_at)
    connection.on_admitted()
    assert connection.deadlines.overdue(admitted_at + 1) is None


def test_an_answer_does_not_play_on_while_its_client_takes_no_audio():
    """As before a WebRTC client has connected, or while a phone call's gateway has no Redis."""
    state = RelayState(WebRtcDialect.for_voice("voice", []), 1000)
    started, playout = events.ResponseStarted(1, Summary()), state.playout
    added = events.ItemAdded(Message("a", "assistant"), index=1)
    for event in started, added, events.Delta(1, events.Audio(bytes(960 * 500))):
        state.queue_playout(playout.on_output(event, 0))
    sent_ahead = len(state.unsent)
    for tick in range(1, 250):
        state.queue_playout(playout.advance(tick / 50))
    assert len(state.unsent) == sent_ahead
    while state.unsent:
        state.on_sent()
    state.queue_playout(playout.advance(5))
    assert 0 < len(state.unsent) < 15
    (cut,) = state.queue_playout(playout.on_output(events.SpeechStarted("b", 0), 5))
    assert cut.audio_end_ms == 60
