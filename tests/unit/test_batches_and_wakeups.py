"""The two small parts that every frame waits on."""

import asyncio

from duplexfleet.process.tasks import Wakeup
from duplexfleet_gateway.transports.read_batcher import ReadBatcher


async def test_a_wakeup_reaches_those_who_wait_and_is_not_remembered():
    wakeup = Wakeup()
    wakeup.wake()
    first, cancelled, last = wakeup.wait(), wakeup.wait(), wakeup.wait()
    cancelled.cancel()
    assert (first.done(), wakeup.is_awaited) == (False, True)
    wakeup.wake()
    assert (first.done(), last.done(), wakeup.is_awaited) == (True, True, False)


async def test_cancelled_waits_do_not_pile_up():
    wakeup = Wakeup()
    for _ in range(100):
        wakeup.wait().cancel()
    assert (len(wakeup._waiters), wakeup.is_awaited) == (1, False)


async def test_the_first_read_goes_alone_and_those_behind_it_together():
    batcher, handled, is_done = ReadBatcher(lambda: 100), [], asyncio.Event()
    batcher.add(lambda: handled.append("first"))
    batcher.add(lambda: handled.append("second"))
    batcher.add(is_done.set)
    await asyncio.sleep(0)
    assert handled == ["first"]
    await is_done.wait()
    assert handled == ["first", "second"]
