"""A Live call of OpenAI's SDK outlives its workers."""

import asyncio
import signal

import numpy as np

from duplexfleet.lockstep import FRAME_SAMPLES
from tests.support.duplex import sweep
from tests.support.live import SOUND, WORDS, live_call, samples_of
from tests.support.processes import QUICK, TINY_LOCKSTEP
from tests.support.realtime import of
from tests.support.waiting import eventually

# Without the silence that lets a reply finish, each frame that comes back answers one of ours.
WORKER = *TINY_LOCKSTEP, "--slots", 1, "--finish-timeout", 0, *QUICK


async def test_a_call_outlives_a_killed_and_a_drained_worker(fleet):
    workers, events = fleet.workers(1, *WORKER), []

    async def add_spare():
        workers.extend(await asyncio.to_thread(fleet.workers, 1, *WORKER, in_process=True))

    async def talk():
        for frame in np.split(sweep(5), 5):
            await caller.say(frame)
            events.extend(await caller.until(SOUND))

    async with live_call(fleet.gateway(in_process=True), seed="1") as caller:
        started = await caller.start(instructions="A pirate.")
        await talk()
        await add_spare()
        workers[0].signal(signal.SIGKILL)
        await talk()
        await add_spare()
        await asyncio.to_thread(fleet.command, "drain", workers[1].id)
        await eventually(lambda: fleet.holder(workers) is workers[2])
        await talk()
        *last, closed = await caller.close()
    events += last
    assert (started.session.instructions, closed.reason) == ("A pirate.", "close_requested")
    assert {event.type for event in events} == {SOUND, WORDS}
    assert len(samples_of(events)) == 15 * FRAME_SAMPLES
    times_ms = [words.start_ms for words in of(events, WORDS)]
    assert times_ms == sorted(set(times_ms))
