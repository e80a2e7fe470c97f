"""The session loop's cancels and lag, on one worker and across a move. There is no Redis here."""

import asyncio
import contextlib
import types
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from duplexfleet.events import (
    MOVED,
    Cancel,
    Closed,
    Delta,
    Finish,
    NothingToCancel,
    Open,
    Output,
    ResponseEnded,
    Text,
)
from duplexfleet.plane.channel import envelope
from duplexfleet.plane.channel.channel import Channel
from duplexfleet.plane.channel.endpoint import Endpoint
from duplexfleet.plane.channel.lease import Lease, worker_side
from duplexfleet.plane.channel.queues import LinkQueues
from duplexfleet.plane.channel.status import Ending
from duplexfleet.process.tasks import running
from duplexfleet_workers.models.echo.model import EchoAdapter, EchoModel
from duplexfleet_workers.runtime.migration import HandoverLimit, Migration
from duplexfleet_workers.runtime.session_loop import SessionLoop
from tests.support.offline import Recorder
from tests.support.waiting import eventually

WINDOW_BYTES = 100_000


class Echo(EchoModel):
    """Echo, but "wait" holds up the queue, and "second" opens a second response that goes on."""

    def __init__(self):
        self.released = asyncio.Event()
        self.waiting = 0

    async def open(self, session):
        adapter = EchoAdapter(session)
        echo = adapter.handle

        async def handle(event):
            match event:
                case Text("wait"):
                    self.waiting += 1
                    await self.released.wait()
                case Text("shrug"):
                    self.waiting += 1
                    with contextlib.suppress(asyncio.CancelledError):
                        await asyncio.Future()
                case Text("second"):
                    session.begin_response(goes_on=True)
                case _:
                    await echo(event)

        adapter.handle = handle
        return adapter


class Served:
    """One worker's part of a session. It stands in for the link, the handover and the probation."""

    def __init__(self, threads, stored, is_job):
        lease = Lease("s", 1, is_takeover=stored is not None, is_job=is_job)
        self.endpoint = Endpoint(lease, worker_side(WINDOW_BYTES), LinkQueues())
        self.model, self.output, self.stored = Echo(), Recorder(), stored
        self.is_taking_over, self.is_reading = lease.is_takeover, True
        self.caught_up, self.stopping = asyncio.Event(), asyncio.Event()
        channel = Channel(self.endpoint)
        migration = Migration(self, channel, asyncio.Event(), 0, HandoverLimit())
        probation = types.SimpleNamespace(run=lambda *_: self.caught_up.wait())
        self.loop = SessionLoop(self.model, channel, self, migration, probation, threads)

    def arrive(self, *events):
        for event in events:
            self.endpoint.on_entry(self.endpoint.inbox.next_seq, *envelope.pack(event))

    def checkpoint(self):
        self.endpoint.request_checkpoint()
        self.endpoint.writer.take_checkpoint()
        parts = dict(self.endpoint.writer.checkpoints.parts)
        return types.SimpleNamespace(parts=parts, sent=[])

    async def finish(self):
        self.model.released.set()
        self.arrive(Finish())
        await eventually(lambda: self.output.of(Closed))
        return self.output

    async def write(self):
        unpacker, endpoint = envelope.Unpacker(Output), self.endpoint
        while True:
            write = endpoint.writer.next_write()
            self.output.extend(filter(None, (unpacker.feed(entry) for _, entry in write.entries)))
            endpoint.on_stored(write)
            if self.is_reading:
                endpoint.on_peer_done(endpoint.writer.outbox.stored_seq)
            await asyncio.sleep(0.001)

    async def load_checkpoint(self):
        return self.stored.parts

    async def take_ownership(self):
        self.is_taking_over = False

    async def continue_streams(self):
        return [entry for event in self.stored.sent for entry in envelope.pack(event)]

    async def choose_successor(self, only_make_room, is_stopping):
        return None


@contextlib.asynccontextmanager
async def served(stored=None, is_job=False):
    with ThreadPoolExecutor(1) as threads:
        worker = Served(threads, stored, is_job)
        run = asyncio.create_task(worker.loop.run(worker.stopping))
        async with running(worker.write()):
            if stored is None:
                worker.arrive(Open("s"))
            await eventually(lambda: worker.endpoint.writer.snapshot)
            try:
                yield worker
            finally:
                worker.endpoint.status.end(Ending.REPLACED)
                await run


def unanswered(output):
    return [event.request_id for event in output.of(NothingToCancel)]


async def begin_and_wait(worker):
    worker.arrive(Text("0"), Text("wait"))
    await eventually(lambda: worker.model.waiting)


async def test_of_two_cancels_in_flight_the_one_that_found_nothing_is_told_so():
    async with served() as worker:
        await begin_and_wait(worker)
        worker.arrive(Cancel(9, request_id="missed"), Cancel(1, request_id="hit"))
        assert unanswered(await worker.finish()) == ["missed"]


async def test_two_cancels_that_each_end_a_response_are_both_answered_by_that():
    async with served() as worker:
        await begin_and_wait(worker)
        worker.arrive(Text("1"), Cancel(2, request_id="in turn"), Cancel(1, request_id="early"))
        assert unanswered(await worker.finish()) == []


@pytest.mark.parametrize("is_from_last_release", [False, True])
async def test_a_queued_cancel_is_answered_once_across_a_move(is_from_last_release):
    queued = Text("wait"), Cancel(request_id="hit")
    async with served() as first:
        await begin_and_wait(first)
        first.arrive(Text("1"), *queued)
        first.model.released.set()
        first.model.released.clear()
        await eventually(lambda: first.model.waiting == 2)
        stored = first.checkpoint()  # The cancel has ended response 1, and response 2 is open.
    if is_from_last_release:
        state = msgspec.msgpack.decode(stored.parts["loop"])
        old_fields = "version", "session", "cancels_answered"
        stored.parts["loop"] = msgspec.msgpack.encode({name: state[name] for name in old_fields})
    async with served(stored) as second:
        second.arrive(*queued)
        second.model.released.set()
        await eventually(lambda: second.output.of(ResponseEnded))
        second.arrive(Cancel(request_id="late"))
        output = await second.finish()
    assert [(end.index, end.status) for end in output.of(ResponseEnded)] == [(2, "cancelled")]
    assert unanswered(output) == ["late"]


async def test_a_cancel_that_arrives_during_a_failover_repeats_no_delta():
    async with served() as first:
        first.arrive(Text("0"))
        await eventually(lambda: first.output.of(Delta))
        stored = first.checkpoint()
    stored.sent = [Delta(1, Text("1")), Delta(1, Text("2"))]
    async with served(stored) as second:
        second.arrive(Text("1"), Text("2"), Text("wait"), Text("3"), Cancel())
        # Once the replay is over, the cancel overtakes the queue as it always does.
        await eventually(lambda: second.output.of(ResponseEnded))
        output = await second.finish()
    assert [(delta.index, delta.content) for delta in output.of(Delta)] == [(2, Text("3"))]
    assert unanswered(output) == []


async def test_of_two_responses_that_go_on_the_earlier_is_ended_by_a_move():
    async with served() as first:
        first.arrive(Text("0"), Text("second"), Text("wait"))
        await eventually(lambda: first.model.waiting)
        stored = first.checkpoint()
    async with served(stored) as second:
        second.arrive(Text("1"))
        output = await second.finish()
    assert output[0] == ResponseEnded(1, "cancelled", MOVED)
    assert (output[1].index, output[1].content) == (2, Text("1"))


async def test_an_adapter_that_catches_its_cancellation_and_returns_is_stopped_all_the_same():
    async with served() as worker:
        worker.arrive(Text("shrug"), Text("wait"))
        await eventually(lambda: worker.model.waiting)
        worker.stopping.set()
        await eventually(lambda: worker.output.of(Closed) and not worker.loop.stopping_since)
        assert worker.model.waiting == 1


async def test_a_long_queue_of_input_leaves_the_event_loop_to_others_in_between():
    async with served() as worker:
        worker.arrive(*[Text("x")] * 100)
        while not (handled := worker.endpoint.inbox.popped_seq - 1):
            await asyncio.sleep(0)
        assert handled == 1


def lag_after_a_minute_s(worker):
    for now in (0, 60):
        worker.arrive(Text("more"))
        lag_s = worker.loop.sample_lag_s(now, model_wait_s=0)
    return lag_s


@pytest.mark.parametrize(("is_job", "lag_s"), [(False, 60), (True, None)])
async def test_waiting_input_is_lag_unless_it_is_a_jobs(is_job, lag_s):
    async with served(is_job=is_job) as worker:
        await begin_and_wait(worker)
        assert lag_after_a_minute_s(worker) == lag_s


async def test_a_session_whose_client_does_not_read_has_no_lag():
    async with served() as worker:
        worker.is_reading = False
        worker.arrive(*[Text("x" * (WINDOW_BYTES // 2))] * 3)
        await eventually(lambda: not worker.endpoint.writer.outbox.has_room)
        assert lag_after_a_minute_s(worker) is None


async def test_a_session_has_no_lag_while_it_catches_up_after_a_move():
    async with served() as first:
        stored = first.checkpoint()
    async with served(stored) as second:
        await begin_and_wait(second)
        assert lag_after_a_minute_s(second) is None
        second.caught_up.set()
        await eventually(lambda: lag_after_a_minute_s(second) == 60)
