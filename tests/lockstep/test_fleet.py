"""The lockstep kind as processes: under load that it cannot carry, and from the command line."""

import asyncio
import json
import time

import numpy as np

from duplexfleet.lockstep import FRAME_S, FRAME_SAMPLES
from duplexfleet.media.audio_files import decode_file
from duplexfleet_workers.models.lockstep.model import LockstepModel
from tests.support.audio_files import encoded
from tests.support.processes import TINY_LOCKSTEP, run
from tests.support.realtime import plain_call
from tests.support.waiting import eventually
from tests.support.wire import b64, types

TINY = "--model", "random-tiny", "--device", "cpu"


class Slow(LockstepModel):
    """Its steps take 100 ms."""

    @classmethod
    def check(cls, settings):
        pass

    def __init__(self, settings, thread):
        super().__init__(settings, thread)
        tick = self.bundle.engine.tick
        self.bundle.engine.tick = lambda frames: time.sleep(0.1) or tick(frames)


async def test_slow_steps_bound_the_lag_report_the_drops_and_stop_admission(fleet):
    fleet.worker("lockstep", *TINY, "--adapter", f"{__name__}:Slow", "--slots", 4)
    gateway = fleet.gateway()

    def slots():
        return gateway.models()["random-tiny"]["slots"]

    async def speak(frames):
        await wire.send(
            "input_audio_buffer.append",
            audio=b64(bytes(4 * FRAME_SAMPLES * frames)),
            format="pcm_f32le",
        )

    assert "Random weights" in gateway.models()["random-tiny"]["description"]
    async with plain_call(gateway, duplex=1, model="lockstep") as wire:
        await speak(sent := 55)  # As far behind as twenty-two seconds of such steps would leave it.
        while await asyncio.to_thread(slots) > 1 or sent < 80:
            await speak(1)
            sent += 1
            await asyncio.sleep(FRAME_S / 2)
        async with plain_call(gateway, duplex=1, model="lockstep") as refused:
            assert refused.greeting["error"]["code"] == "resource_exhausted"
        await wire.send("session.close")
        events = await wire.rest()
    answered = types(events).count("response.output_audio.delta")
    dropped = sum(e["frames"] for e in events if e["type"] == "input_audio_buffer.dropped")
    assert (dropped > 0, answered + dropped) == (True, sent)
    async with plain_call(gateway, duplex=1, model="lockstep") as next_caller:
        assert next_caller.greeting["type"] == "session.created"
    await eventually(lambda: slots() == 4)


def test_talk_sends_a_file_faster_than_real_time(fleet, tmp_path):
    fleet.worker(*TINY_LOCKSTEP)
    where = "question.mp3", "--url", fleet.gateway().url
    tone = np.sin(np.arange(96_000, dtype=np.float32) / 9) / 3
    (tmp_path / "question.mp3").write_bytes(encoded(tone, 24_000, "flac"))
    result = run("talk", *where, "--model", "lockstep", "--listen", 4, "-o", "a.wav", cwd=tmp_path)
    assert result.stdout.startswith("Assistant: random"), result.stderr
    answer = decode_file((tmp_path / "a.wav").read_bytes(), 24_000)
    assert (len(answer), answer.any()) == (100 * FRAME_SAMPLES, True)
    result = run("talk", *where, "--model", "random-tiny", "--voice", "../x.pt", cwd=tmp_path)
    assert (result.returncode, "NATF2.pt" in result.stderr.splitlines()[-1]) == (1, True)


def test_the_benchmarks_run_and_count():
    small = "--callers", 2, "--seconds", 2, "--max-tick", 60
    report = json.loads(run("bench", "lockstep", *small, "--json").stdout)
    assert report["frames"] == {"sent": 50, "dropped": 0}
    engine = "bench", "engine", "--rows", 2, "--ticks", 2, "--device", "cpu"
    assert json.loads(run(*engine, "--json").stdout)["model"] == "random-tiny"
    result = run(*engine)
    table = [line.split()[:2] for line in result.stdout.splitlines()[2:5]]
    assert table == [["rows", "context"], ["2", "empty"], ["2", "full"]], result.stderr
