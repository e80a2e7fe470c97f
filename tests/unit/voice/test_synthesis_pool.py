"""Speech beside a GPU: how many chunks are made at once, and whose goes next."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from duplexfleet_workers.models.voice.tts import local, pool
from duplexfleet_workers.models.voice.tts.local_voice import LocalVoice
from duplexfleet_workers.sdk.batching import in_background, work_due_at
from duplexfleet_workers.sdk.session import Session
from tests.support.offline import Recorder
from tests.support.waiting import PATIENCE_S, eventually


class HeldVoice(LocalVoice):
    """Makes no chunk until it is released, and lists those that it has begun."""

    engine, name, language, has_short_steps = "held", "held", "en", True

    def __init__(self):
        self.begun, self.threads = [], set()
        self.released = threading.Event()

    def phonemize(self, text):
        return [[text]]

    def synthesize(self, phonemes, speed=1.0):
        self.begun += phonemes
        self.threads.add(threading.current_thread())
        assert self.released.wait(PATIENCE_S)
        if phonemes == ["bad"]:
            raise ValueError("cannot say it")
        return np.zeros(1, np.float32)


class Queue:
    """A pool of one thread, with a clock that only the test moves."""

    def __init__(self, monkeypatch):
        self.voice, self.now, self.tasks = HeldVoice(), 0.0, {}
        self._pool = pool.SynthesisPool(1)
        monkeypatch.setattr(pool, "monotonic", lambda: self.now)

    async def ask(self, name, due_at=None, is_job=False):
        async def speak():
            work_due_at.set(lambda: due_at)
            in_background.set(is_job)
            return await self._pool.run(self.voice.synthesize, [name])

        self.tasks[name] = asyncio.create_task(speak())
        await asyncio.sleep(0)

    async def order(self):
        self.voice.released.set()
        _, unfinished = await asyncio.wait(self.tasks.values(), timeout=PATIENCE_S)
        assert not unfinished
        return self.voice.begun


@pytest.fixture
async def queue(monkeypatch):
    queue = Queue(monkeypatch)
    await queue.ask("running")
    yield queue
    queue.voice.released.set()


async def test_first_clauses_go_first_then_the_rest_as_they_are_due_then_jobs(queue):
    await queue.ask("job", is_job=True)
    await queue.ask("ahead", due_at=9.0)
    await queue.ask("behind", due_at=-1.0)
    await queue.ask("first")
    assert await queue.order() == ["running", "first", "behind", "ahead", "job"]


@pytest.mark.parametrize(
    ("waited_s", "expected"), [(3, ["later", "first", "job"]), (6, ["job", "later", "first"])]
)
async def test_no_chunk_gives_way_for_ever(queue, waited_s, expected):
    await queue.ask("job", is_job=True)
    await queue.ask("later", due_at=99.0)
    queue.now += waited_s
    await queue.ask("first")
    assert await queue.order() == ["running", *expected]


async def test_a_cancel_returns_at_once_and_frees_no_thread_that_is_still_busy(queue):
    await queue.ask("dropped")
    for task in queue.tasks.values():
        task.cancel()
    await asyncio.wait(queue.tasks.values())
    await queue.ask("later", due_at=9.0)
    await queue.ask("first")
    assert await queue.order() == ["running", "first", "later"]


async def test_an_error_fails_only_its_own_chunk(queue):
    await queue.ask("bad")
    await queue.ask("good")
    await queue.order()
    assert isinstance(queue.tasks["bad"].exception(), ValueError)
    assert len(queue.tasks["good"].result()) == 1


@pytest.mark.parametrize(("cores", "expected_threads"), [(1, 1), (5, 3)])
async def test_callers_share_the_cores_that_a_gpu_worker_can_spare(
    monkeypatch, cores, expected_threads
):
    monkeypatch.setenv("OMP_NUM_THREADS", str(cores))
    voice = HeldVoice()
    synthesizer = local.LocalSynthesizer([voice], thread=None)

    async def speak(session):
        chunks = synthesizer.synthesize(session, "Hello.", synthesizer.voices[0], 1.0)
        return [samples async for samples in chunks]

    with ThreadPoolExecutor(8) as helpers:
        speaking = asyncio.gather(*(speak(Session(str(n), Recorder(), helpers)) for n in range(8)))
        await eventually(lambda: len(voice.begun) >= expected_threads)
        voice.released.set()
        assert list(map(len, await speaking)) == [1] * 8
    assert len(voice.threads) == expected_threads
