"""The rules by which a crowd is paced, shares answers, and is bounded before admission."""

import asyncio
import contextlib
import functools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplexfleet.errors import FleetError
from duplexfleet.limits import MIB
from duplexfleet.process.pacing import Pacer
from duplexfleet.process.tasks import running
from duplexfleet_gateway.routes.shared_answer import SharedAnswer
from duplexfleet_gateway.session.newcomers import Newcomers
from tests.support.waiting import eventually


async def test_paced_steps_give_way_to_other_work_and_their_queues_take_turns():
    pacer, done, most_in_a_pass = Pacer(), [], 0
    for number in range(100):
        pacer.submit("flood", functools.partial(done.append, number))
    pacer.submit("probe", functools.partial(done.append, "probe"))
    assert pacer.has_backlog
    async with running(pacer.run()):
        while (before := len(done)) < 101:
            await asyncio.sleep(0)
            most_in_a_pass = max(most_in_a_pass, len(done) - before)
    assert done == [0, "probe", *range(1, 100)]
    assert (most_in_a_pass, pacer.has_backlog) == (4, False)


async def test_a_withdrawn_step_takes_no_turn():
    pacer, done = Pacer(), []
    steps = [functools.partial(done.append, number) for number in range(100)]
    for step in steps:
        pacer.submit("flood", step)
    for step in steps[:-1]:
        pacer.withdraw("flood", step)
    assert not pacer.has_backlog
    async with running(pacer.run()):
        await eventually(lambda: done)
        pacer.submit("other", steps[0])
        pacer.withdraw("other", steps[0])
        pacer.submit("flood", steps[1])
        await eventually(lambda: len(done) == 2)
    assert done == [99, 1]


async def test_an_answer_is_shared_and_is_older_than_its_question_only_in_a_crowd(monkeypatch):
    now, is_crowded, reads, may_finish = 0.0, False, 0, asyncio.Event()

    def clock():
        nonlocal now
        return (now := now + 1e-6)

    async def read():
        nonlocal reads
        reads += 1
        number = reads
        await may_finish.wait()
        return number

    monkeypatch.setattr("duplexfleet_gateway.routes.shared_answer.monotonic", clock)
    answer = SharedAnswer(read, lambda: is_crowded)
    askers = asyncio.gather(*(answer.get() for _ in range(100)))
    await eventually(lambda: reads)
    may_finish.set()
    assert await askers == [1] + [2] * 99
    assert await answer.get() == 3
    is_crowded = True
    assert await answer.get() == 3
    now += 0.5
    assert await answer.get() == 4


class Socket:
    """An `InputControl` with no connection behind it."""

    on_input, is_paused, is_closing, size_bytes = None, False, False, 0

    def watch_input(self, on_input):
        self.on_input = on_input

    def pause_input(self):
        self.is_paused = True

    def resume_input(self):
        self.is_paused = False

    def expect_close(self):
        self.is_closing = True


@given(st.lists(st.tuples(st.sampled_from(["", *"abcde"]), st.integers(0, 12)), max_size=60))
def test_opening_sockets_stay_within_their_bounds_and_leave_nothing_behind(arrivals):
    newcomers, sockets = Newcomers(max_count=8, max_frame_bytes=6 * MIB), []
    with contextlib.ExitStack() as stack:
        for key, size_mib in arrivals:
            sockets.append(socket := Socket())
            socket.key, socket.size_bytes = key, size_mib * MIB
            newcomer = stack.enter_context(newcomers.arrival(socket))
            newcomer.on_identified(key)
            assert socket.is_paused
            newcomer.on_opening()
            assert not socket.is_closing
            socket.on_input(socket.size_bytes)
            assert socket.is_closing == newcomer.is_evicted.is_set()
            kept = [each for each in sockets if not each.is_closing]
            counts, sizes = Counter(each.key for each in kept), Counter()
            for each in kept:
                sizes[each.key] += each.size_bytes
            assert newcomers.count == len(kept) <= 8
            assert sizes.total() <= 20 * MIB
            assert all(counts[key] <= 2 and sizes[key] <= 10 * MIB for key in "abcde")
    assert newcomers.count == 0
    assert not any(socket.on_input or socket.is_paused for socket in sockets)


def test_a_caller_in_line_is_read_no_further_past_the_bound_until_it_is_admitted():
    newcomers, socket = Newcomers(max_count=8, max_frame_bytes=6 * MIB), Socket()
    with newcomers.arrival(socket) as newcomer:
        newcomer.on_identified("a")
        newcomer.on_in_line()
        socket.on_input(10 * MIB)
        assert not socket.is_paused
        socket.on_input(1)
        assert socket.is_paused
        newcomer.on_admitted()
    assert (socket.is_paused, socket.is_closing) == (False, False)


def test_or_until_another_leaves_the_line():
    newcomers, first, second = Newcomers(max_count=8, max_frame_bytes=6 * MIB), Socket(), Socket()
    with newcomers.arrival(first) as ahead, newcomers.arrival(second) as behind:
        for newcomer, socket in ((ahead, first), (behind, second)):
            newcomer.on_identified("a")
            newcomer.on_in_line()
            socket.on_input(6 * MIB)
        assert second.is_paused
        ahead.on_admitted()
        assert not second.is_paused


def test_first_frames_that_wait_for_redis_are_bounded_too():
    newcomers = Newcomers(max_count=8, max_frame_bytes=6 * MIB)
    with contextlib.ExitStack() as stack:

        def send_first_frame():
            newcomer = stack.enter_context(newcomers.arrival(socket := Socket()))
            newcomer.on_identified("a")
            newcomer.on_opening()
            socket.on_input(6 * MIB)
            newcomer.on_checking()

        send_first_frame()
        with pytest.raises(FleetError, match="try again"):
            send_first_frame()


def test_input_that_is_dropped_in_line_takes_no_room():
    newcomers, socket = Newcomers(max_count=8, max_frame_bytes=6 * MIB), Socket()
    with newcomers.arrival(socket) as newcomer:
        newcomer.on_in_line()
        for _ in range(30):
            socket.on_input(MIB)
            newcomer.on_input_dropped()
        assert not socket.is_paused
