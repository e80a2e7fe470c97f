import asyncio
import itertools
import threading
import types

import pytest

from duplexfleet.process.tasks import running
from duplexfleet_workers.sdk import batching
from tests.support.offline import model_thread
from tests.support.waiting import eventually


async def test_waiting_jobs_share_a_step_and_each_gets_its_own_result():
    batches = []

    def double(jobs):
        batches.append(len(jobs))
        return [2 * job for job in jobs]

    async with model_thread() as thread:
        batcher = thread.mapper(double, max_batch=4)
        assert await asyncio.gather(*map(batcher.call, range(10))) == list(range(0, 20, 2))
    assert batches == [4, 4, 2]


async def test_a_job_that_fails_a_batch_fails_alone():
    async with model_thread() as thread:
        batcher = thread.mapper(lambda jobs: [1 / job for job in jobs], max_batch=8)
        good, bad = await asyncio.gather(batcher.call(2), batcher.call(0), return_exceptions=True)
    assert good == 0.5
    assert isinstance(bad, ZeroDivisionError)


async def test_a_cancelled_caller_ends_only_when_its_step_has_and_its_job_is_then_gone():
    batches, may_return = [], threading.Event()

    def step(jobs):
        batches.append(list(jobs))
        may_return.wait()
        return [([], False)] * len(jobs)

    async with model_thread() as thread:
        caller = asyncio.create_task(thread.batcher(step, max_batch=8).call("job"))
        await eventually(lambda: batches)
        for _ in range(10):
            caller.cancel()
            await asyncio.sleep(0)
        was_done = caller.done()
        may_return.set()
        with pytest.raises(asyncio.CancelledError):
            await caller
        await eventually(lambda: len(batches) > 1)
    assert not was_done
    assert batches == [["job"], []]


async def test_slow_and_quick_steps_get_equal_time_not_equal_steps(monkeypatch):
    clock, order = [0], []
    monkeypatch.setattr(batching, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))

    def taking(name, ticks):
        def step(jobs):
            clock[0] += ticks
            order.append(name)
            return [([None], True)] if len(order) >= 42 else [([], False)]

        return step

    async with model_thread() as thread:
        slow, quick = thread.batcher(taking("slow", 20), 1), thread.batcher(taking("quick", 1), 1)
        await asyncio.gather(slow.call(None), quick.call(None))
    assert order[:42].count("slow") == 2


async def steps_taken(has_callers, live_after_steps, can_pause=False, between_stages_s=0):
    """Three pieces of background work of three steps each, and a caller who comes meanwhile."""
    thread, steps, caller_is_due = batching.ModelThread(), [], asyncio.Event()
    thread.has_callers = lambda: has_callers

    def step(jobs):
        steps.append("".join(jobs))
        return [([], sum(job in batch for batch in steps) == 3) for job in jobs]

    recognition, synthesis = thread.batcher(step, 8, can_pause), thread.batcher(step, 8)

    async def work(batcher, name):
        batching.in_background.set(name.islower())
        async for _ in batcher.stream(name):
            pass

    async def caller():
        await caller_is_due.wait()
        await work(recognition, "H")
        await asyncio.sleep(between_stages_s)
        await work(synthesis, "S")

    thread.on_step = lambda *_: len(steps) == live_after_steps and caller_is_due.set()
    async with running(thread.run()):
        await asyncio.gather(*(work(recognition, name) for name in "abc"), caller())
    return steps


async def test_background_work_gives_way_to_a_caller(monkeypatch):
    monkeypatch.setattr(batching, "_MAX_BACKGROUND_WAIT_S", 3600)
    assert (await steps_taken(False, 1))[0] == "abc"
    steps = await steps_taken(True, 1)
    assert steps[:5] == ["a", "a", "aH", "H", "H"]
    assert "S S S" in " ".join(steps)
    assert max(sum(map(str.islower, batch)) for batch in steps) == 1
    monkeypatch.setattr(batching, "_MAX_BACKGROUND_WAIT_S", 0)
    assert "bH" in [batch[::-1] for batch in await steps_taken(True, 1)]


async def test_background_work_that_can_pause_stays_out_of_a_callers_whole_turn(monkeypatch):
    monkeypatch.setattr(batching, "_BACKGROUND_DELAY_S", 0.3)
    monkeypatch.setattr(batching.Batcher, "_is_background_overdue", lambda _: False)
    steps = await steps_taken(True, 1, can_pause=True, between_stages_s=0.001)
    assert "".join(steps) == "aaHHHSSSabbbccc"


async def test_background_work_that_cannot_pause_takes_the_gaps_between_ticks(monkeypatch):
    monkeypatch.setattr(batching, "_BACKGROUND_DELAY_S", 3600)
    async with model_thread() as thread, asyncio.timeout(60):
        mapper = thread.mapper(list, 1)
        await mapper.call("tick")
        batching.in_background.set(True)
        assert await mapper.call("job") == "job"


async def test_background_work_keeps_its_share_beside_a_caller_who_never_stops(monkeypatch):
    clock, steps = [0], []
    monkeypatch.setattr(batching, "time", types.SimpleNamespace(monotonic=lambda: clock[0] / 100))

    def step(items):
        clock[0] += 1
        steps.append("".join(items))
        return [([None], True) if len(steps) >= 200 else ([], False) for _ in items]

    async def work(name):
        batching.in_background.set(name.islower())
        await batcher.call(name)

    monkeypatch.setattr(batching, "_BACKGROUND_DELAY_S", 0)
    async with model_thread() as thread:
        thread.has_callers = lambda: True
        batcher = thread.batcher(step, 8, can_pause=True)
        await asyncio.gather(*map(work, "abH"))
    assert set(steps[:199]) == {"a", "H"}
    assert 8 <= steps[:199].count("a") <= 10


@pytest.mark.parametrize(("deferral_s", "order"), [(3600, "dbeca"), (0, "dabce")])
async def test_work_goes_in_the_order_that_it_is_due(monkeypatch, deferral_s, order):
    monkeypatch.setattr(batching, "time", types.SimpleNamespace(monotonic=lambda: 100.0))
    monkeypatch.setattr(batching, "_MAX_DEFERRAL_S", deferral_s)
    monkeypatch.setattr(batching, "_BACKGROUND_DELAY_S", 0)
    done = []

    def run(names):
        done.extend(names)
        return names

    async def work(batcher, name, due_at):
        batching.work_due_at.set(due_at and (lambda: due_at))
        await batcher.call(name)

    async with model_thread() as thread:
        speech, other = thread.mapper(run, 1), thread.mapper(run, 1)
        due = {"a": 900, "b": None, "c": 500, "d": 99}
        await asyncio.gather(*(work(speech, *pair) for pair in due.items()), work(other, "e", 300))
    assert "".join(done) == order


async def test_work_that_is_behind_its_time_gets_most_of_the_thread_but_not_all(monkeypatch):
    clock, steps = [100.0], []
    monkeypatch.setattr(batching, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))

    def step(items):
        clock[0] += 1 / 64
        steps.extend(items)
        return [([None], True) if len(steps) > 90 else ([], False) for _ in items]

    async def work(name, due_at):
        batching.work_due_at.set(lambda: due_at)
        await thread.batcher(step, 1).call(name)

    monkeypatch.setattr(batching, "_OVERDUE_AFTER_S", 3600)
    async with model_thread() as thread:
        await asyncio.gather(work("playing", 99), work("waiting", None))
    assert 9 <= steps[:90].count("waiting") <= 11


@pytest.mark.parametrize("shares_the_batch", [False, True])
async def test_new_work_gives_way_to_overdue_work_for_a_second(monkeypatch, shares_the_batch):
    clock, steps = [100.0], []
    monkeypatch.setattr(batching, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))

    def step(items):
        clock[0] += 1 / 8
        steps.append(items)
        return [([None], True) if len(steps) > 20 else ([], False) for _ in items]

    async def work(batcher, name, due_at):
        batching.work_due_at.set(lambda: due_at)
        await batcher.call(name)

    async with model_thread() as thread:
        language = thread.batcher(step, 8)
        other = language if shares_the_batch else thread.batcher(step, 8)
        await asyncio.gather(work(other, "new", None), work(language, "playing", 90))
    assert steps[:8] == [["playing"]] * 8
    assert "new" in steps[8]


async def test_new_work_does_not_slip_in_between_two_stages_of_overdue_work(monkeypatch):
    monkeypatch.setattr(batching, "_BETWEEN_STAGES_S", 3600)
    monkeypatch.setattr(batching, "_MAX_GIVING_WAY_S", 3600)
    done = []

    async with model_thread() as thread:
        mapper = thread.mapper(lambda names: done.extend(names) or names, 1)
        new = asyncio.create_task(mapper.call("new"))
        batching.work_due_at.set(lambda: 0.0)
        await mapper.call("language")
        await thread.step_ended()
        monkeypatch.setattr(batching, "_BETWEEN_STAGES_S", 0.01)
        await mapper.call("speech")
        await new
    assert done == ["language", "speech", "new"]


async def test_work_that_is_always_equally_far_from_due_shares_the_thread(monkeypatch):
    ticks, steps = itertools.count(), []
    clock = types.SimpleNamespace(monotonic=lambda: next(ticks) / 1e6)
    monkeypatch.setattr(batching, "time", clock)

    def step(items):
        steps.extend(items)
        return [([None], True) if steps.count(item) == 9 else ([], False) for item in items]

    batching.work_due_at.set(lambda: clock.monotonic() + 0.25)
    async with model_thread() as thread:
        await asyncio.gather(*(thread.batcher(step, 1).call(name) for name in "ab"))
    assert set(steps[:3]) == {"a", "b"}
