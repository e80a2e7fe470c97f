"""The session loop over a channel that the test feeds by hand, in any order of events."""

import asyncio
import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor

from hypothesis import given
from hypothesis import strategies as st

from duplexfleet.events import (
    Cancel,
    Closed,
    Custom,
    Delta,
    Error,
    Finish,
    NothingToCancel,
    Open,
    Opened,
    Output,
    ResponseEnded,
    Text,
    Visual,
)
from duplexfleet.plane.channel import envelope
from duplexfleet.plane.channel.channel import Channel
from duplexfleet.plane.channel.endpoint import Endpoint
from duplexfleet.plane.channel.lease import Lease, worker_side
from duplexfleet.plane.channel.queues import LinkQueues
from duplexfleet.plane.failover.handover import Handover
from duplexfleet.process.tasks import cancel_and_wait
from duplexfleet_workers.api import Adapter, Model, ModelSpec, VisionHooks
from duplexfleet_workers.models.vision.model import VisionModel
from duplexfleet_workers.runtime.migration import HandoverLimit, Migration
from duplexfleet_workers.runtime.session_loop import SessionLoop
from duplexfleet_workers.runtime.settings import WorkerSettings
from duplexfleet_workers.sdk.session import Session
from tests.support.offline import Recorder, assert_well_formed, loaded


async def drive(model, steps):
    """Each step is an input, a raw entry, or a number of turns of the event loop."""
    endpoint = Endpoint(Lease("s", 1), worker_side(WorkerSettings().max_unread_bytes), LinkQueues())
    channel, handover = Channel(endpoint), Handover(None, endpoint)
    output, unpacker = Recorder(), envelope.Unpacker(Output)

    async def turn():
        await asyncio.sleep(0)
        write = endpoint.writer.next_write()
        output.extend(unpacker.feed(entry) for _, entry in write.entries)
        endpoint.on_stored(write)
        endpoint.on_peer_done(endpoint.writer.outbox.stored_seq)

    with ThreadPoolExecutor(2) as threads:
        migration = Migration(handover, channel, asyncio.Event(), 0, HandoverLimit())
        session_loop = asyncio.create_task(
            SessionLoop(model, channel, handover, migration, None, threads).run(asyncio.Event())
        )
        for step in [Open("s"), *steps, Finish()]:
            if isinstance(step, int):
                for _ in range(step):
                    await turn()
            else:
                (entry,) = [step] if isinstance(step, bytes) else envelope.pack(step)
                endpoint.on_entry(endpoint.inbox.next_seq, entry)
        while not session_loop.done():
            await turn()
        await session_loop
    return output


async def test_the_error_of_a_thread_whose_caller_was_cancelled_is_not_logged(caplog):
    may_fail = threading.Event()

    def fail():
        may_fail.wait()
        raise ValueError

    with ThreadPoolExecutor(1) as threads:
        session = Session("s", Recorder(), threads)
        caller = asyncio.create_task(session.run_blocking(fail))
        await asyncio.sleep(0)
        await cancel_and_wait([caller])
        may_fail.set()
        await session.run_blocking(int)  # The one thread has ended the first call by then.
    del caller
    gc.collect()
    assert "never retrieved" not in caplog.text


class Unruly(Model, Adapter):
    """Breaks every rule that an adapter can: the runtime must keep them all the same."""

    spec = ModelSpec(id="unruly", input_modalities=("text",), output_modalities=("text",))

    run = Adapter.run

    def __init__(self):
        self.running = 0

    async def open(self, session):
        self.session = session
        return self

    async def handle(self, event):
        match event:
            case Text("raise"):
                raise RuntimeError
            case Text("escape"):
                raise asyncio.CancelledError
            case Text("manual"):
                self.session.spawn(self.nag(self.session.begin_response()))
            case Text("twice"):
                response = self.session.begin_response()
                response.end()
                response.end("cancelled")
            case Text(manner):
                self.session.respond(self.talk(manner))

    async def nag(self, response):
        while True:
            await response.send(Text("still here"))
            await asyncio.sleep(0)

    async def talk(self, manner):
        self.running += 1
        try:
            for _ in range(4):
                try:
                    await asyncio.sleep(0)
                except asyncio.CancelledError:
                    if manner != "deaf":
                        raise
                yield Text("word")
            if manner == "not JSON":
                yield Custom("x", {None: 1})
            if manner == "fail":
                raise RuntimeError
            if manner == "abandon":
                raise asyncio.CancelledError
        finally:
            self.running -= 1


MANNERS = st.sampled_from(
    ["polite", "deaf", "fail", "abandon", "manual", "twice", "raise", "escape", "not JSON"]
)


@given(st.lists(MANNERS.map(Text) | st.just(Cancel()) | st.integers(1, 12), max_size=25))
async def test_the_session_rules_hold_whatever_the_model_does(steps):
    model = Unruly()
    output = await drive(model, steps)
    assert isinstance(output[0], Opened)
    assert output[-1] == Closed()
    assert_well_formed(output)
    assert model.running == 0
    assert all(isinstance(delta.content, Text) for delta in output.of(Delta))
    cancelled = [e for e in output.of(ResponseEnded) if e.status == "cancelled"]
    unanswered = steps.count(Cancel()) - len(output.of(NothingToCancel))
    assert bool(unanswered) <= bool(cancelled)
    assert 0 <= unanswered <= len(cancelled)


async def _gate(session, windows):
    return {"open": windows[-1].data == "event", "event_id": windows[-1].segment_id}


async def _generate(session, windows, query, decision):
    for piece in (query or f"remark {decision.event_id}", "", ""):
        await asyncio.sleep(0)
        yield piece


HOOKS = VisionHooks(gate=_gate, generate=_generate, window_size=1)
WINDOWS = st.builds(
    lambda payload, segment: Visual("video", segment_id=segment, payload_json=payload.encode()),
    st.sampled_from(["event", "calm"]).map(json.dumps),
    st.sampled_from("abc"),
)


@given(st.lists(WINDOWS | st.sampled_from([Text("why?"), Cancel()]) | st.integers(1, 30)))
async def test_vision_answers_the_last_question_and_remarks_on_no_event_twice(steps):
    async with loaded(VisionModel, adapter=f"{__name__}:HOOKS") as model:
        output = await drive(model, [*steps, Text("last?"), Visual("video")])
    assert_well_formed(output)
    assert output.texts().count("last?") == 1
    remarks = [text for text in output.texts() if text.startswith("remark")]
    assert len(remarks) == len(set(remarks))


async def test_an_event_from_a_newer_gateway_is_refused_and_the_session_goes_on():
    unknown = envelope.pack(Text("x"))[0].replace(b"Text", b"Next")
    output = await drive(Unruly(), [unknown, Text("polite")])
    assert [error.code for error in output.of(Error)] == ["unknown_event"]
    assert output.texts() == ["word" * 4]
