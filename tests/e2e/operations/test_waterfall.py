"""A delay in each stage in turn, while microphones stream human speech in real time."""

import asyncio
import re
import sys
import time
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest

from duplexfleet import admin
from duplexfleet.process.tasks import running
from duplexfleet_bench.quality.corpus import RATE_HZ, recording
from duplexfleet_gateway.transports.uvicorn_protocol import BoundedWebSocket
from tests.support.delayed_voice import DELAY_S, delays_s
from tests.support.processes import run
from tests.support.realtime import plain_call
from tests.support.tenants import scrape
from tests.support.wire import b64

# With shorter frames, ten calls keep a worker on a busy machine some tenths of a second behind.
FRAME_S, FRAME_BYTES = 0.08, 3840
SERVER_VAD, SEMANTIC_VAD = "server_vad", "semantic_vad"
# Where the delay is, how the call's turns are detected, and the stage that is to be blamed.
CASES = [
    ("end of turn", SERVER_VAD, "turn_decided"),
    ("recognizer", SERVER_VAD, "transcript"),
    ("recognizer", SEMANTIC_VAD, "transcript"),
    ("prefill", SERVER_VAD, "first_token"),
    ("decoding", SERVER_VAD, "first_clause"),
    ("synthesizer", SERVER_VAD, "first_audio"),
    ("socket", SERVER_VAD, "sent"),
]
BEHIND = "during speech", SERVER_VAD
UNDELAYED = [("nowhere", SERVER_VAD), ("nowhere", SEMANTIC_VAD)]


@dataclass
class Call:
    session: admin.SessionInfo
    turn: admin.Turn
    waited_ms: float  # By the client's own stopwatch.
    delay_ms: float
    # A busy machine may stop the fleet, which shares the microphones' process, in any stage. This
    # is the longest time for which a microphone could not run during any of the calls.
    stall_ms: float


async def ask(gateway, place, detection):
    """Return the session's name, the time from the last loud frame to the first audio, and the
    longest that a frame was held up."""
    speech = recording("en", "auth-thankyou")
    spoken = speech.encoded(before_s=0.2)
    quiet = speech.encoded(after_s=1)[-FRAME_BYTES:]
    last_loud_s = 0.2 + np.flatnonzero(np.abs(speech.samples) > 0.02)[-1] / RATE_HZ
    sent_at = []

    async def microphone():
        began_at = time.monotonic()
        while True:
            frame = spoken[len(sent_at) * FRAME_BYTES :][:FRAME_BYTES] or quiet
            await wire.send("input_audio_buffer.append", audio=b64(frame))
            sent_at.append(time.monotonic())
            await asyncio.sleep(began_at + len(sent_at) * FRAME_S - time.monotonic())

    async with plain_call(gateway, model="voice") as wire:
        audio = {"input": {"turn_detection": {"type": detection}}}
        session = {"type": "realtime", "instructions": place, "audio": audio}
        await wire.send("session.update", session=session)
        await wire.until("session.updated")
        async with running(microphone()):
            await wire.until("response.output_audio.delta")
            waited_s = time.monotonic() - sent_at[int(last_loud_s / FRAME_S)]
            await wire.until("response.done")
    return wire.greeting["session"]["id"], 1000 * waited_s, 1000 * (max(np.diff(sent_at)) - FRAME_S)


async def make_calls(fleet, gateway):
    send, socket_delays_s = BoundedWebSocket.send_frame, []

    async def send_slowly(transport, frame):
        if "transcript.delta" in frame and "socket" in frame:  # The first audio is right behind it.
            began_at = time.monotonic()
            await asyncio.sleep(DELAY_S)
            socket_delays_s.append(time.monotonic() - began_at)
        await send(transport, frame)

    setups = [*(case[:2] for case in CASES), BEHIND, *UNDELAYED]
    with mock.patch.object(BoundedWebSocket, "send_frame", send_slowly):
        results = await asyncio.gather(*(ask(gateway, *setup) for setup in setups))
    calls, stall_ms = {}, max(stall_ms for *_, stall_ms in results)
    async with admin.connect(redis_url=fleet.redis_url, redis_prefix=fleet.prefix) as operator:
        for setup, (name, waited_ms, _) in zip(setups, results, strict=True):
            (turn,) = await operator.turns(session := await operator.session(name))
            delay_s = socket_delays_s[0] if "socket" in setup else delays_s.get(name, 0)
            calls[setup] = Call(session, turn, waited_ms, 1000 * delay_s, stall_ms)
    return calls


@pytest.fixture(scope="module")
def gateway(module_in_process_fleet):
    adapter = "tests.support.delayed_voice:DelayedVoice"
    module_in_process_fleet.worker("voice", "--adapter", adapter, "--slots", 16)
    return module_in_process_fleet.gateway()


@pytest.fixture(scope="module")
def calls(module_in_process_fleet, gateway):
    """They all run at once, so a slow machine slows the undelayed ones as much as the others."""
    return asyncio.run(make_calls(module_in_process_fleet, gateway))


@pytest.mark.parametrize(("place", "detection", "stage"), CASES)
def test_a_delay_is_blamed_on_its_stage_to_within_a_tenth(calls, place, detection, stage):
    call, undelayed = calls[place, detection], calls["nowhere", detection]
    blamed_ms = call.turn.stages_ms[stage] - undelayed.turn.stages_ms[stage]
    print(f"{stage}: {blamed_ms:.0f} ms for a delay of {call.delay_ms:.0f} ms. {call}")
    assert call.turn.slowest_stage == stage
    # One stall can shorten this stage in one of the two calls, and lengthen it in the other.
    assert blamed_ms == pytest.approx(call.delay_ms, abs=call.delay_ms / 10 + 2 * call.stall_ms)


def test_each_total_is_what_the_caller_waited(calls):
    for call in calls.values():
        assert call.turn.outcome == "answered"
        margin_ms = 100 * DELAY_S + call.stall_ms
        assert call.turn.first_output_ms == pytest.approx(call.waited_ms, abs=margin_ms)
        assert call.turn.first_output_ms == pytest.approx(sum(call.turn.stages_ms.values()))


def test_a_worker_that_is_behind_the_microphone_shows_those_seconds(calls):
    turn = calls[BEHIND].turn
    assert turn.slowest_stage == "turn_decided"
    assert turn.stages_ms["turn_decided"] > 1000 * (DELAY_S - 1)  # The speech lasts under 1 s.


async def test_the_histograms_have_the_same_stages(calls, gateway):
    metrics, turns = await scrape(gateway.url), [call.turn for call in calls.values()]
    for _, _, stage in CASES:
        total_s = sum(turn.stages_ms[stage] for turn in turns) / 1000
        assert metrics["turn_stage_seconds_sum", "voice", stage] == pytest.approx(total_s)
    total_s = sum(turn.first_output_ms for turn in turns) / 1000
    assert metrics["first_output_seconds_sum", "voice"] == pytest.approx(total_s)


def test_the_example_lists_the_slow_calls_with_their_slowest_stages(calls, module_in_process_fleet):
    fleet = module_in_process_fleet
    found = {"DUPLEXFLEET_REDIS_URL": fleet.redis_url, "DUPLEXFLEET_REDIS_PREFIX": fleet.prefix}
    result = run("examples/slow_calls.py", command=sys.executable, **found)
    assert (result.returncode, result.stderr) == (0, "")
    listed = dict(re.findall(r"(?m)^(\w+)  answered after \d+ ms.*: (\w+) ", result.stdout))
    assert {calls[case[:2]].session.id: case[2] for case in CASES}.items() <= listed.items()
    assert listed.keys() == {c.session.id for c in calls.values() if c.turn.first_output_ms > 2000}
