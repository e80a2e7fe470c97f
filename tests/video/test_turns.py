"""Who gets the model's thread."""

import asyncio
import threading

from duplexfleet_workers.models.video.turns import Turns
from tests.support.offline import model_thread
from tests.support.waiting import PATIENCE_S, eventually


async def test_the_earliest_deadline_goes_first_at_every_step():
    order, gate = [], threading.Event()

    def work(name):
        for _ in range(2):
            order.append(name)
            gate.wait(PATIENCE_S)
            yield
        return name

    async with model_thread() as thread:
        turns = Turns(thread)
        relaxed = asyncio.create_task(turns.run(work("relaxed"), due_at=9))
        await eventually(lambda: order)
        others = asyncio.gather(
            turns.run(work("soon"), 5),
            turns.run(work("urgent"), 1),
            turns.call(order.append, "call"),
        )
        await asyncio.sleep(0)  # Now they have joined.
        gate.set()
        assert (await relaxed, await others) == ("relaxed", ["soon", "urgent", None])
    assert order == ["relaxed", "call", "urgent", "urgent", "soon", "soon", "relaxed"]


async def test_abandoned_work_is_closed_on_the_models_thread():
    threads = []

    def endless():
        try:
            threads.append(threading.current_thread())
            while True:
                yield
        finally:
            threads.append(threading.current_thread())

    async with model_thread() as thread:
        task = asyncio.create_task(Turns(thread).run(endless(), 0))
        await eventually(lambda: threads)
        task.cancel()
        await eventually(lambda: len(threads) == 2)
    assert threads[0] is threads[1] is not threading.current_thread()
