"""What a release has stored must open in every later one. Add samples; never change one."""

import json
import typing
from pathlib import Path

import msgspec
import pytest

from duplexfleet import conversation as c
from duplexfleet import events as e
from duplexfleet.errors import FleetError
from duplexfleet.lockstep import LockstepSetup
from duplexfleet.plane.admission.admit import SessionRequest, admit
from duplexfleet.plane.admission.registry import WorkerRegistry
from duplexfleet.plane.channel import envelope
from duplexfleet.plane.channel.lease import Lease
from duplexfleet.video import VideoSetup
from duplexfleet_workers.models.video.model import VideoModel
from duplexfleet_workers.models.vision.loading import CPU_DEFAULT
from duplexfleet_workers.models.vision.model import VisionModel
from tests.support.footage import plain, saved
from tests.support.offline import call, loaded
from tests.support.plane import both_sides, linked
from tests.support.video import chunks_in
from tests.support.wire import dial, spoken

SAMPLES = Path(__file__).parents[1] / "samples"
EVENTS_V1 = [
    e.Open("cam-1"),
    e.Text("héllo"),
    e.Audio(b"\0\1", e.AudioFormat("pcm_s16le", 24_000, 2)),
    e.Visual("video", b"file", "video/mp4", "a", 40, 1000, b'{"n":1}', b'{"m":2}'),
    e.Commit(),
    e.Respond(),
    e.Cancel(),
    e.PlaybackAck(7),
    e.Finish(),
    e.Opened("cam-1", "model", ("text",), ("text",), True),
    e.ResponseStarted(1),
    e.Delta(1, e.Custom("json", {"boxes": [1]})),
    e.ResponseEnded(1, "cancelled", "client"),
    e.NothingToCancel(),
    e.Dropped("video", 3),
    e.Error("invalid_event", "message", "field"),
    e.Closed(e.Error("model_error", "message")),
]
SETUP = c.Setup(
    model="m", input_format=e.AudioFormat("mulaw", 8000), tools=(c.Tool("f", "d", b"{}"),)
)
CHANGE = c.Change(SETUP, ("model", "tools"), (c.Notice("voice", "no"),))
SPOKEN = c.Message("a", "user", "text", c.Speech("words", b"\0\1"), "incomplete")
CALL = c.ToolCall("b", "call", "f", "{}")
USAGE = c.Usage(5, 4, 3, 2, 1)
CONVERSATION_V1 = [
    e.Open("sess", SETUP),
    e.Configure(CHANGE, request_id="event_1"),
    e.ClearAudio(),
    e.Commit(responds=True),
    e.CreateItem(c.ToolResult("c", "call", "output"), "b"),
    e.RetrieveItem("a"),
    e.DeleteItem("a"),
    e.TruncateItem("a", 40),
    e.Respond(CHANGE, True, (c.Reference("a"), CALL), {"k": "v"}),
    e.Cancel(2),
    e.PlaybackAck(7, "a"),
    e.Opened("sess", "m", ("audio",), ("audio",), False, SETUP),
    e.Configured(SETUP, CHANGE.notices),
    e.SpeechStarted("a", 1),
    e.SpeechStopped("a", 2),
    e.SilenceTimedOut("a", 1, 2),
    e.Committed("a", "z"),
    e.AudioCleared(),
    e.ItemAdded(SPOKEN, "z"),
    e.ItemDone(CALL, "a", 1),
    e.ItemRetrieved(SPOKEN),
    e.ItemDeleted("a"),
    e.ItemTruncated("a", 40),
    e.TranscriptDelta("a", "wor"),
    e.TranscriptDone("a", "words", USAGE),
    e.TranscriptFailed("a", e.Error("model_error", "message")),
    e.ResponseStarted(1, c.Summary(is_aside=True, voice="v", metadata={"k": "v"})),
    e.Delta(1, e.CallDelta("call", "f", "{")),
    e.ResponseEnded(1, "completed", None, c.Summary(items=(CALL,), usage=USAGE, is_cut_short=True)),
]
LOCKSTEP = LockstepSetup("v.pt", "p", False, e.AudioFormat("pcm_s16le", 8000), 0.1, 2, 0.3, 4, 5, 6)
LOCKSTEP_V1 = [e.Open("call", LOCKSTEP), e.Prime("v.pt", "p"), e.Priming(), e.Primed(LOCKSTEP)]
VIDEO = VideoSetup(
    "p",
    "n",
    b"file",
    64,
    32,
    12.5,
    9,
    1.5,
    7,
    2,
    5.0,
    b'{"a":1}',
    12,
    0.75,
    ("prompt",),
    CHANGE.notices,
)
VIDEO_V1 = [
    e.Open("video", VIDEO),
    e.Interact("a", {"prompt": b'"p"'}, 2, request_id="a"),
    e.InteractionQueued("a", 0.25, 1),
    e.Delta(1, e.VideoChunk(1, b"moof", 12, 0.5, ("a",), ("b",), ("c",))),
]


def sample(name):
    return msgspec.msgpack.decode((SAMPLES / name).read_bytes())


def test_version_1_envelopes_open_and_every_event_has_a_sample():
    unpacker = envelope.Unpacker(e.Input | e.Output)
    assert list(map(unpacker.feed, sample("envelopes-v1.msgpack"))) == EVENTS_V1
    assert list(map(unpacker.feed, sample("envelopes-conversation-v1.msgpack"))) == CONVERSATION_V1
    assert list(map(unpacker.feed, sample("envelopes-lockstep-v1.msgpack"))) == LOCKSTEP_V1
    assert list(map(unpacker.feed, sample("envelopes-video-v1.msgpack"))) == VIDEO_V1
    assert set(map(type, EVENTS_V1 + CONVERSATION_V1 + LOCKSTEP_V1 + VIDEO_V1)) == set(
        typing.get_args(e.Input | e.Output)
    )


def test_the_defaults_that_stored_settings_leave_out_are_those_of_version_1():
    stored = json.loads((SAMPLES / "setup-defaults-v1.json").read_text())
    assert msgspec.convert(stored, c.Setup) == c.Setup()


def put_into_redis(name, fleet):
    stored, client = json.loads((SAMPLES / name).read_text()), fleet.redis.client
    shift_ms = client.time()[0] * 1000 - stored["taken_at_ms"] + 30_000
    for command, key, *args in stored["commands"]:
        args = [a["ms"] + shift_ms if isinstance(a, dict) else a for a in args]
        is_binary = command == "XADD" or key.endswith((":gateway", ":worker"))
        args[-1] = bytes.fromhex(args[-1]) if is_binary else args[-1]
        client.execute_command(command, f"{fleet.prefix}:{key}", *args)
    return stored


async def test_a_session_with_version_1_checkpoints_is_resumed_and_moved(fleet):
    """Its gateway and its worker died just after the second echo, which the client missed."""
    fleet.worker("echo")
    gateway = fleet.gateway()
    token = put_into_redis("keys-checkpoints-v1.json", fleet)["resume_token"]
    async with dial(gateway, greet=False, resume_token=token, last_seq=4) as wire:
        assert (await wire.receive())["inputs_received"] == 2
        await wire.say("three")
        events = await wire.finish()
    assert (spoken(events), {event["response_index"] for event in events}) == ("twothree", {1})


async def test_a_session_in_version_1_keys_goes_on(fleet):
    stored, client = put_into_redis("keys-v1.json", fleet), fleet.redis.client
    async with linked(fleet) as links:
        (worker,) = await WorkerRegistry(links.gateway.control).live()
        assert (worker.status.model, worker.status.details.pid, worker.sessions) == ("echo", 42, 1)
        with pytest.raises(FleetError, match="already open"):
            await admit(links.gateway, SessionRequest("cam-1", "echo"))
        with pytest.raises(FleetError, match="at capacity"):
            await admit(links.gateway, SessionRequest("cam-2", "echo", max_sessions=1))
        lease = Lease(stored["session"], 1)
        owners = {side: link.owner.process_id for side, link in vars(links).items()}
        client.hset(fleet.key("session", lease.session_id), mapping=owners)
        async with both_sides(links, lease) as (front, back):
            assert [await back.receive(), await front.receive()] == [EVENTS_V1[0], EVENTS_V1[9]]


async def test_a_version_1_checkpoint_of_hooks_keeps_windows_question_and_events():
    seen = e.Visual("video", segment_id="c", payload_json=b'{"gate": {"open": 1, "event_id": 7}}')
    async with (
        loaded(VisionModel, adapter="tests.support.hooks:obedient") as model,
        call(model, sample("vision-hooks-v1.msgpack")) as session,
    ):
        assert await session.settle(seen) == ["why?:a,b"]


@pytest.mark.slow
async def test_a_version_1_checkpoint_of_smolvlm_keeps_the_known_scene():
    async with (
        loaded(VisionModel, model=CPU_DEFAULT, window_size=1, max_new_tokens=2) as model,
        call(model, sample("vision-smolvlm-v1.msgpack")) as session,
    ):
        assert await session.settle(e.Visual("image", saved(plain("red")))) == []
        assert len(await session.settle(e.Visual("image", saved(plain("blue"))))) == 1


async def test_a_version_1_checkpoint_of_a_paced_video_keeps_its_position():
    async with (
        loaded(VideoModel, model="preview", ahead_chunks=9) as model,
        call(model, sample("video-paced-v1.msgpack"), prompt="another") as session,
    ):
        await session.start()
    chunk, _ = chunks_in(session.output)
    assert (chunk.index, chunk.started, chunk.coalesced, chunk.lead_s) == (1, ("b",), ("a",), 1.25)


async def test_a_version_1_checkpoint_of_a_video_goes_on_in_mid_transition():
    async with (
        loaded(VideoModel, model="preview", ahead_chunks=9) as model,
        call(model, sample("video-v1.msgpack"), prompt="another") as session,
    ):
        with pytest.raises(FleetError, match="has been used"):
            await session.feed(e.Interact("p", {"prompt": b'"red"'}))
        await session.start()
    assert [(c.index, c.frames, c.started, c.completed) for c in chunks_in(session.output)] == [
        (1, 12, (), ("t",)),
        (2, 6, ("v",), ("p",)),
        (3, 0, (), ()),
    ]
