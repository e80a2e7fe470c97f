"""A dialect goes on from its checkpoint as if nothing had happened."""

import contextlib
import itertools
import json
import random
import secrets
import time
from pathlib import Path

import msgspec
import numpy as np
import pytest
import sphn
from hypothesis import given
from hypothesis import strategies as st

from duplexfleet import conversation as c
from duplexfleet import events as e
from duplexfleet.errors import FleetError
from duplexfleet.lockstep import FRAME_SAMPLES, RATE_HZ, LockstepSetup
from duplexfleet.media import ogg
from duplexfleet.plane.tenants import OPERATOR
from duplexfleet.video import VideoSetup
from duplexfleet_gateway.dialects.base import Admission, Resumption
from duplexfleet_gateway.dialects.lockstep.moshi import MoshiDialect
from duplexfleet_gateway.dialects.lockstep.omni import OmniDialect
from duplexfleet_gateway.dialects.lockstep.pcm import PcmDialect
from duplexfleet_gateway.dialects.mage_vl.dialect import MageVLDialect
from duplexfleet_gateway.dialects.realtime.dialect import RealtimeDialect
from duplexfleet_gateway.dialects.video.dialect import VideoDialect
from duplexfleet_gateway.journal import ack_in
from duplexfleet_gateway.settings import GatewaySettings
from tests.rules.test_lockstep_parsing import (
    HELD,
    OPEN,
    UPDATE,
    Client,
    exchange,
    spoiled,
    travelled,
)
from tests.rules.test_ogg import FRAMES, SAID, STREAM, by_ffmpeg, cut
from tests.rules.test_realtime_parsing import EXTREMES, MESSAGES
from tests.support.duplex import likeness
from tests.support.realtime import SCHEMAS

SAMPLE = Path(__file__).parents[1] / "samples" / "dialects-v1.msgpack"
SETTINGS = GatewaySettings()
TOKEN = "a-secret"
SOUND = e.Audio(FRAMES[0].tobytes())
APPEND = {"type": "input_audio_buffer.append", "audio": "AAAAAAAAAAA="}
START, END = ({"type": "input_audio_buffer.commit", "final": final} for final in (False, True))
RESUME = {
    "type": "session.resume",
    "session_id": "s",
    "resume_token": TOKEN,
    "last_received_server_event_seq": 7,
}
BETA_UPDATE = {"type": "session.update", "session": {"modalities": ["text"]}}
STREAMS = by_ffmpeg("flac")[:400] + STREAM


def realtime():
    return RealtimeDialect(SETTINGS.audio_event_names)


def video():
    return VideoDialect(SETTINGS)


async def negotiate(dialect, *messages, **query):
    async def admit(_, opening):
        return Admission(None, opening)

    async def send(_):
        pass

    client = Client(*messages, **query)
    client.caller = OPERATOR
    client.headers, client.subprotocols, client.send = {}, (), send
    return await dialect.negotiate(client, admit)


def restored(build, state):
    dialect = build()
    dialect.restore(state)
    return dialect


def take(dialect, step):
    """What a worker's event or a client's frame gives: events for the worker, and frames."""
    if isinstance(step, e.Event):
        return [], list(dialect.encode(step))
    return exchange(dialect, json.dumps(step) if isinstance(step, dict) else step)


def told(dialect, *steps):
    return [json.loads(frame) for step in steps for frame in take(dialect, step)[1]]


def opened(setup):
    return e.Opened("s", "model", ("audio",), ("audio",), False, setup)


# What the two sides say. A worker is given the inputs so far.


def chatter(*messages):
    return lambda rng: (rng.choice(messages) for _ in itertools.count())


def ending(rng, index, summary=None):
    how = [("completed", None), ("cancelled", e.MOVED), ("cancelled", "client"), ("failed", None)]
    return e.ResponseEnded(index, *rng.choice(how), summary)


def vision_worker(rng, _):
    yield opened(None)
    for index in itertools.count(1):
        yield from [e.Dropped("video", 2), e.ResponseStarted(index), e.Delta(index, e.Text("a"))]
        yield from [ending(rng, index), e.NothingToCancel()]


def video_worker(rng, _):
    yield from [opened(VideoSetup("p")), e.ResponseStarted(1)]
    for index in range(rng.randrange(9)):
        yield from [e.InteractionQueued("a", 0.5, index), e.Delta(1, e.VideoChunk(index, b"v", 9))]
    yield ending(rng, 1)


def voice_reply(rng, index, is_aside):
    summary = c.Summary(is_aside, speaks=rng.random() < 0.5, voice="amy", metadata={"k": "v"})
    message = c.Message(
        f"m{index}", "assistant", "Hi.", c.Speech("Hi.") if summary.speaks else None
    )
    call = c.ToolCall(f"c{index}", "call", "f", "{}")
    yield from [e.ResponseStarted(index, summary), e.ItemAdded(message, None, index)]
    yield from (e.Delta(index, part) for part in rng.choices([e.Text("Hi."), SOUND], k=2))
    yield from [e.ItemDone(message, None, index), e.ItemAdded(call, message.id, index)]
    yield from [e.Delta(index, e.CallDelta("call", "f", "{}")), e.ItemDone(call, message.id, index)]
    yield ending(rng, index, rng.choice([None, summary.but(items=(message, call))]))


def voice_worker(rng, _):
    yield opened(c.Setup())
    for index in itertools.count(1, 2):
        yield e.Configured(c.Setup(), rng.choice([(), (), (c.Notice("model", "no"),)]))
        yield from [e.TranscriptDelta("u", "Eh?"), e.TranscriptDone("u", "Eh?", c.Usage(1, 2))]
        yield from mingled(rng, voice_reply(rng, index, False), voice_reply(rng, index + 1, True))


def lockstep_worker(rng, inputs):
    held = HELD
    yield from [opened(held), e.Priming(), e.Dropped("audio", 1), e.Primed(held)]
    for index in itertools.count(1):
        yield from [e.ResponseStarted(index), e.Delta(index, SOUND), e.Delta(index, e.Text("a"))]
        yield from [e.Dropped("audio", 2), ending(rng, index)]
        primes, inputs[:] = [event for event in inputs if isinstance(event, e.Prime)], []
        for prime in primes:
            if prime.voice == "bad":
                yield e.Error("unknown_voice", "no", request_id=prime.request_id)
            else:
                held = held.but(voice=prime.voice or held.voice)
        if primes:
            yield e.Primed(held)


def moshi_client(rng):
    for piece in cut(STREAMS, rng.sample(range(len(STREAMS)), 40)):
        yield b"\x03\x03" if rng.random() < 0.1 else b"\x01" + piece


def mingled(rng, *sources):
    sources = list(sources)
    while sources:
        if (step := next(source := rng.choice(sources), None)) is None:
            sources.remove(source)
        else:
            yield step


def update(**session):
    return {"type": "session.update", "event_id": "mine", "session": session}


MAGE = chatter({"type": "response.cancel"}, {"type": "input.append", "modality": "text"}, "{")
STEER = {"type": "session.interaction", "interaction": {"event_id": "a", "event": {"prompt": "p"}}}
VIDEO = chatter(STEER, {"type": "session.ping"}, {"type": "session.start"})
VLLM_UPDATE = {"type": "session.update", "model": "voice"}
OPENAI = chatter(APPEND, {"type": "response.cancel", "response_id": f"resp_{0:020}_1"}, "{")
VLLM = chatter(APPEND, APPEND, START, END, VLLM_UPDATE)
ANYONE = chatter("{", "{", APPEND, BETA_UPDATE, VLLM_UPDATE, START, END)
PCM = chatter(bytes(8), bytes(3), OPEN, {"type": "open"}, {"type": "open", "seed": 2})
OMNI = chatter(
    APPEND,
    UPDATE,
    *(update(voice=voice) for voice in ("a", "b", "bad")),
    update(output_audio_format="pcm_f32le", input_audio_format="g711_ulaw", model="model"),
    update(temperature=0.1, model="m", tools=[1]),
    {"type": "response.cancel", "response_id": f"resp_{0:020}_1"},
    {"type": "session.heartbeat"},
)
# How it is built, the query, the first messages, the client and the worker.
CASES = {
    "mage_vl": (MageVLDialect, {}, [], MAGE, vision_worker),
    "video": (video, {}, [{"type": "session.start", "prompt": "p"}], VIDEO, video_worker),
    "ga": (realtime, {"model": "voice"}, [], OPENAI, voice_worker),
    "beta": (realtime, {}, [BETA_UPDATE], OPENAI, voice_worker),
    "vllm": (realtime, {"model": "transcribe", "duplex": "0"}, [], VLLM, voice_worker),
    "undecided": (realtime, {"model": "m", "audio_event_names": "both"}, [], ANYONE, voice_worker),
    "moshi": (MoshiDialect, {"pad_mult": "2"}, [], moshi_client, lockstep_worker),
    "pcm": (PcmDialect, {}, [OPEN], PCM, lockstep_worker),
    "pcm unopened": (PcmDialect, {"seed": "2"}, [{"type": "close"}], PCM, lockstep_worker),
    "omni": (OmniDialect, {"pad_mult": "2"}, [UPDATE], OMNI, lockstep_worker),
}


def without_opus(inputs, frames):
    """How much was heard, and each page's flags, granule, serial and number."""
    heard = [len(event.data) if isinstance(event, e.Audio) else event for event in inputs]
    pages = [[page[:18] for page in f.split(b"OggS")] if f[0] == 1 else f for f in frames]
    return heard, pages


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("case", CASES)
async def test_a_restored_dialect_is_as_good_as_the_old_at_any_point(case, seed, monkeypatch):
    build, query, first, client, worker = CASES[case]
    rng, inputs, count = random.Random(seed), [], 0
    # The same ids for both within a step, so an id that is drawn anew on restoring shows.
    monkeypatch.setattr(secrets, "token_hex", lambda _: f"{count:020}")
    monkeypatch.setattr(time, "time", lambda: count)
    steady = moving = build()
    await negotiate(steady, *first, **query)
    if seed % 2:
        list(steady.offer_resume(TOKEN, 30))
    steps = itertools.islice(mingled(rng, client(rng), worker(rng, inputs)), 100)
    for step in itertools.chain(steps, [e.Closed(e.Error("idle_timeout", "bye"))]):
        count += 1
        if moving is steady or seed < 6 or rng.random() < 0.2:
            moving = restored(build, moving.checkpoint())
            if seed % 2:
                moving.resumed(TOKEN)
        expected, got = take(steady, step), take(moving, step)
        inputs += expected[0]
        if case == "moshi":
            expected, got = without_opus(*expected), without_opus(*got)
        assert got == expected


@pytest.mark.parametrize("moves_at", range(len(FRAMES)))
def test_the_outgoing_ogg_stream_goes_on(moves_at):
    dialect, messages = MoshiDialect(), []
    for at, frame in enumerate(FRAMES):
        if at == moves_at:
            dialect = restored(MoshiDialect, dialect.checkpoint())
        messages += [m[1:] for m in dialect.encode(e.Delta(1, e.Audio(frame.tobytes())))]
    heard = list(map(sphn.OpusStreamReader(RATE_HZ).append_bytes, messages))
    assert {len(frame) for frame in heard} == {FRAME_SAMPLES}
    said = FRAMES.copy()
    said[moves_at, : RATE_HZ // 50 if moves_at else 0] = 0  # The new encoder's first packet.
    assert likeness(np.concatenate(heard), said.ravel())[0] > 0.99
    assert np.abs(heard).max() < 1.3 * np.abs(SAID).max()
    assert b"".join(messages).count(b"OpusHead") == 1


@pytest.mark.parametrize("seed", range(8))
def test_half_an_incoming_page_is_kept(seed):
    dialect, at = MoshiDialect(), random.Random(seed).randrange(len(STREAM))
    before, complaints = take(dialect, b"\x01" + STREAM[:at])
    after, more = take(restored(MoshiDialect, dialect.checkpoint()), b"\x01" + STREAM[at:])
    heard = np.frombuffer(b"".join(event.data for event in before + after), "<f4")
    assert (len(heard), complaints + more) == (len(SAID), [])
    assert likeness(heard, SAID)[0] > 0.95


# The resume of `?duplex=1`.


@pytest.mark.parametrize(
    ("query", "expected"), [({}, True), ({"resume": "1"}, True), ({"resume": "OFF"}, False)]
)
async def test_a_duplex_call_is_resumable_unless_it_declines(query, expected):
    dialect = OmniDialect()
    await negotiate(dialect, update(), **query)
    assert dialect.is_resumable(query) == expected
    if expected:
        assert list(dialect.offer_resume(TOKEN, 30)) == []
    created, updated = told(dialect, opened(HELD), e.Primed(HELD))
    assert created.get("resume_token") == (TOKEN if expected else None)
    assert created["session"]["capabilities"]["supports_session_resume"] is expected
    assert "resume_token" not in updated
    assert TOKEN.encode() not in dialect.checkpoint()


async def test_a_duplex_call_resumes_before_and_after_its_greeting():
    async def resumed(old):
        new = OmniDialect()
        assert await negotiate(new, RESUME, model="m", autostart="0") == Resumption(TOKEN, 7)
        new.restore(old.checkpoint())
        return new, new.resumed("fresh")

    dialect = OmniDialect()
    session_id = (await negotiate(dialect, model="other")).opening.session_id
    dialect.offer_resume(TOKEN, 30)
    expected = {"type": "session.resumed", "resume_token": "fresh", "session_id": session_id}
    dialect, early = await resumed(dialect)
    assert early == expected | {"session": None}
    (created,) = told(dialect, opened(HELD), e.Primed(HELD))
    assert (created["resume_token"], created["session_id"]) == ("fresh", session_id)
    assert (await resumed(dialect))[1] == expected | {"session": created["session"]}


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("resume_token", value) for value in (None, "", 5, "x" * 513)),
        *(("last_received_server_event_seq", value) for value in (-1, "7", True, 2**63)),
    ],
)
async def test_a_malformed_resume_is_named(field, value):
    with pytest.raises(FleetError) as refusal:
        await negotiate(OmniDialect(), RESUME | {field: value})
    assert (refusal.value.code, refusal.value.field) == ("invalid_session_resume", field)


@given(st.data())
async def test_any_resume_or_acknowledgement_is_read_or_named(data):
    acknowledgement = {"type": "session.event_ack", "server_event_seq": 7}
    assert isinstance(ack_in(json.dumps(spoiled(acknowledgement, data))), int | None)
    with contextlib.suppress(FleetError):
        wish = await negotiate(OmniDialect(), spoiled(RESUME, data))
        assert isinstance(wish, Admission) or (wish.token and 0 <= wish.last_seq <= 2**40)


@given(
    st.dictionaries(
        st.sampled_from(["model", "intent", "duplex", "temperature", "audio_event_names"]),
        st.text(max_size=4) | (st.floats() | EXTREMES).map(ascii),
        max_size=2,
    ),
    st.sampled_from(MESSAGES[:4]),
    st.data(),
)
async def test_any_realtime_opening_travels_or_is_refused(query, first, data):
    with contextlib.suppress(FleetError):
        admission = await negotiate(realtime(), spoiled(first, data), **query)
        assert 0 <= (travelled(admission.opening).setup.temperature or 0) <= 2


async def test_a_resume_within_a_call_is_an_error():
    dialect = OmniDialect()
    await negotiate(dialect, model="m")
    (answer,) = told(dialect, RESUME)
    assert answer["error"]["code"] == "invalid_session_resume"


# A reply that another worker makes again.

MOVE = e.ResponseEnded(1, "cancelled", e.MOVED, c.Summary())


@pytest.mark.parametrize(("flavour", "first"), [("ga", APPEND), ("beta", BETA_UPDATE)])
def test_openai_blames_nobody_for_a_move(flavour, first):
    _, done = told(realtime(), first, e.ResponseStarted(1), MOVE)
    SCHEMAS[flavour].validate_json(json.dumps(done), strict=True)
    assert done["response"]["status"] == "cancelled"
    assert done["response"]["status_details"] == {"type": "cancelled"}


def test_a_vllm_round_outlasts_a_move():
    dialect = realtime()
    told(dialect, VLLM_UPDATE, START, APPEND, END, e.Delta(1, e.Text("One, ")), e.Delta(1, SOUND))
    assert told(dialect, MOVE, e.ResponseStarted(2)) == []
    assert take(dialect, APPEND) == ([], [])  # It is still being answered.
    again = e.Delta(2, e.Text("One, two.")), e.ResponseEnded(2, "completed", None, c.Summary())
    _, done, *ends = told(dialect, *again)
    assert (done["type"], done["text"]) == ("transcription.done", "One, two.")
    assert {end["has_audio"] for end in ends} == {True}


def test_a_move_does_not_end_a_video():
    assert told(video(), e.ResponseStarted(1), MOVE) == []


# What a release has stored must open in every later one. Add samples; never change one.


def from_sample(case):
    return restored(CASES[case][0], msgspec.msgpack.decode(SAMPLE.read_bytes())[case])


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_no_field_of_version_1_is_forgotten():
    for case, state in msgspec.msgpack.decode(SAMPLE.read_bytes()).items():
        assert holds(*map(msgspec.msgpack.decode, (from_sample(case).checkpoint(), state)))


DONE = e.ResponseEnded(3, "completed", None, c.Summary())
WORD = e.Delta(3, e.Text("two"))
PLACE = {"response_id": "resp_v1_3", "item_id": "item", "output_index": 0}
UPDATED = {"voice": "b", "model": "model", "capabilities": {"supports_session_resume": True}}


@pytest.mark.parametrize(
    ("case", "step", "expected"),
    [
        ("mage_vl", e.NothingToCancel(), {"response_index": 3}),
        ("mage_vl", DONE, {"skipped_windows": 2}),
        ("video", DONE, {"request_id": "video_stream_v1", "chunks": 5}),
        ("ga", WORD, {"type": "response.output_text.delta", **PLACE}),
        ("beta", WORD, {"type": "response.text.delta", **PLACE}),
        ("vllm", DONE, {"type": "transcription.done", "text": "one"}),
        ("pcm", e.Primed(HELD), {"type": "ready", "warnings": [{"param": "pad_mult"}]}),
        ("omni", e.Delta(3, SOUND), {"response_id": "resp_v1_3", "format": "pcm_f32le"}),
        ("omni", e.Primed(LockstepSetup("b", "Be kind.")), {"session": UPDATED}),
    ],
)
def test_a_version_1_checkpoint_goes_on(case, step, expected):
    assert holds(told(from_sample(case), step)[0], expected)


def test_a_version_1_ogg_stream_goes_on_both_ways():
    dialect = from_sample("moshi")
    (heard,), _ = take(dialect, b"\x01" + ogg.page([b"\xfb\x06"], 7, 2, 0)[20:])
    assert len(heard.data) == 4 * RATE_HZ * 120 // 1000
    (message,) = dialect.encode(e.Delta(1, SOUND))
    assert message[1:23] == ogg.page([], serial=9, number=3, granule=4 * FRAME_SAMPLES)[:22]
