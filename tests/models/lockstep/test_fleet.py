"""The lockstep kind in a fleet: under load that it cannot carry, and from the command line."""

import asyncio
import contextlib
import json
import signal
import time

import numpy as np

from duplexfleet.lockstep import FRAME_S, FRAME_SAMPLES
from duplexfleet.media.audio_files import decode_file
from duplexfleet.process.tasks import running
from duplexfleet_workers.models.lockstep.adapter import LockstepAdapter
from duplexfleet_workers.models.lockstep.model import LockstepModel
from duplexfleet_workers.runtime import worker as runtime
from tests.support.audio_files import encoded
from tests.support.duplex import call, sweep
from tests.support.in_process import run_in_process
from tests.support.processes import TINY_LOCKSTEP, run
from tests.support.realtime import plain_call
from tests.support.waiting import PATIENCE_S, eventually
from tests.support.wire import b64, types

TINY = "--model", "random-tiny", "--device", "cpu"


class SlowLockstepModel(LockstepModel):
    """Its steps take 100 ms."""

    @classmethod
    def check(cls, settings):
        pass

    def __init__(self, settings, thread):
        super().__init__(settings, thread)
        tick = self.loaded.engine.tick
        self.loaded.engine.tick = lambda frames: time.sleep(0.1) or tick(frames)


async def test_slow_steps_bound_the_lag_report_the_drops_and_stop_admission(in_process_fleet):
    in_process_fleet.worker(
        "lockstep", *TINY, "--adapter", f"{__name__}:SlowLockstepModel", "--slots", 4
    )
    gateway = in_process_fleet.gateway()

    def slots():
        return gateway.models()["random-tiny"]["slots"]

    async def send_frames(frames):
        await wire.send(
            "input_audio_buffer.append",
            audio=b64(bytes(4 * FRAME_SAMPLES * frames)),
            format="pcm_f32le",
        )

    assert "Random weights" in gateway.models()["random-tiny"]["description"]
    async with plain_call(gateway, duplex=1, model="lockstep") as wire:
        # This puts the call as far behind as twenty-two seconds of such steps would.
        await send_frames(sent := 55)
        while await asyncio.to_thread(slots) > 1 or sent < 80:
            await send_frames(1)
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


async def test_a_late_worker_takes_the_call_of_a_neighbour_that_is_killed(fleet):
    gateway, frame = fleet.gateway(in_process=True), sweep(1).tobytes()
    (late,) = fleet.workers(1, "lockstep", *TINY, "--max-tick", 0.001, in_process=True)

    async def exchange(wire):
        await wire.socket.send(frame)
        await wire.until("binary")

    async def keep_talking(wire):
        while True:
            await exchange(wire)
            await asyncio.sleep(FRAME_S)

    async with call(gateway, "/v1/audio/duplex") as resident, running(keep_talking(resident)):
        await eventually(lambda: gateway.models()["random-tiny"]["slots"] == 1)
        doomed = await asyncio.to_thread(fleet.worker, *TINY_LOCKSTEP, "--slots", 1)
        await eventually(lambda: gateway.models()["random-tiny"]["workers"] == 2)
        async with call(gateway, "/v1/audio/duplex") as wire:
            await exchange(wire)
            assert len({record["worker"] for record in fleet.sessions().values()}) == 2
            doomed.signal(signal.SIGKILL)
            doomed.wait()
            for _ in range(3):
                await exchange(wire)
            assert [record["worker"] for record in fleet.sessions().values()] == [late.id] * 2
            async with plain_call(gateway, duplex=1, model="lockstep") as newcomer:
                assert newcomer.greeting["error"]["code"] == "resource_exhausted"


async def test_calls_whose_frames_queue_up_overload_the_worker(in_process_fleet):
    slow = "--adapter", f"{__name__}:SlowLockstepModel", "--max-lag", 0.2
    worker = in_process_fleet.worker(*TINY_LOCKSTEP, *slow)
    gateway, frame = in_process_fleet.gateway(), sweep(1).tobytes()
    async with call(gateway, "/v1/audio/duplex") as one, call(gateway, "/v1/audio/duplex") as other:
        began_at = time.monotonic()
        for sent in range(1, round(PATIENCE_S / FRAME_S)):
            await asyncio.gather(one.socket.send(frame), other.socket.send(frame))
            await asyncio.sleep(began_at + sent * FRAME_S - time.monotonic())
            if "overloaded" in worker.log:
                break
        assert "overloaded" in worker.log
        one.abort()
        other.abort()


async def test_calls_that_move_near_a_drains_deadline_need_no_codec_state_and_lose_no_frame(
    in_process_fleet, monkeypatch
):
    had_codec_state, restore = [], LockstepAdapter.restore

    async def note_and_restore(adapter, checkpoint):
        had_codec_state.append("codec" in checkpoint)
        await restore(adapter, checkpoint)

    monkeypatch.setattr(LockstepAdapter, "restore", note_and_restore)
    monkeypatch.setattr(runtime, "_hurry_s", lambda timeout_s: timeout_s)
    fleet, flags = in_process_fleet, (*TINY_LOCKSTEP, "--slots", 3, "--drain-timeout", 600)
    first, gateway = fleet.worker(*flags), fleet.gateway()
    async with contextlib.AsyncExitStack() as calls:
        route = gateway, "/v1/audio/duplex"
        wires = [await calls.enter_async_context(call(*route, model="lockstep")) for _ in range(3)]
        for wire in wires:
            await wire.socket.send(sweep(1).tobytes())
            await wire.until("binary")
        await asyncio.to_thread(fleet.worker, *flags)
        first.signal(signal.SIGTERM)
        for wire in wires:
            await wire.socket.send(sweep(4).tobytes())
        assert await asyncio.to_thread(first.wait) == 0
        for wire in wires:
            await wire.socket.send(sweep(2).tobytes())
            heard = [kind for kind in types(await wire.finish()) if kind != "text"]
            assert heard == ["binary"] * 6 + ["done"]
    assert had_codec_state == [False] * 3


def test_talk_sends_a_file_faster_than_real_time(in_process_fleet, tmp_path):
    in_process_fleet.worker(*TINY_LOCKSTEP)
    where = "question.mp3", "--url", in_process_fleet.gateway().url
    tone = np.sin(np.arange(96_000, dtype=np.float32) / 9) / 3
    (tmp_path / "question.mp3").write_bytes(encoded(tone, 24_000, "flac"))
    result = run_in_process(
        "talk", *where, "--model", "lockstep", "--listen", 4, "-o", "a.wav", cwd=tmp_path
    )
    assert result.stdout.startswith("Assistant: random"), result.stderr
    answer = decode_file((tmp_path / "a.wav").read_bytes(), 24_000)
    assert (len(answer), answer.any()) == (100 * FRAME_SAMPLES, True)
    result = run_in_process(
        "talk", *where, "--model", "random-tiny", "--voice", "../x.pt", cwd=tmp_path
    )
    assert (result.returncode, "NATF2.pt" in result.stderr.splitlines()[-1]) == (1, True)


def test_the_benchmarks_run_and_count():
    small = "--callers", 2, "--seconds", 2, "--max-tick", 60
    report = json.loads(run("bench", "lockstep", *small, "--json").stdout)
    assert report["frames"] == {"sent": 50, "dropped": 0}
    engine = "bench", "engine", "--rows", 2, "--ticks", 2, "--device", "cpu"
    assert json.loads(run_in_process(*engine, "--json").stdout)["model"] == "random-tiny"
    result = run_in_process(*engine)
    table = [line.split()[:2] for line in result.stdout.splitlines()[2:5]]
    assert table == [["rows", "context"], ["2", "empty"], ["2", "full"]], result.stderr
