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
from duplexfleet.video import VideoSetup
from duplexfleet_gateway.dialects.base import ResumeRequest
from duplexfleet_gateway.dialects.live.dialect import LiveDialect
from duplexfleet_gateway.dialects.lockstep.moshi import MoshiDialect
from duplexfleet_gateway.dialects.lockstep.omni import OmniDialect
from duplexfleet_gateway.dialects.lockstep.pcm import PcmDialect
from duplexfleet_gateway.dialects.mage_vl.dialect import MageVLDialect
from duplexfleet_gateway.dialects.realtime.dialect import RealtimeDialect
from duplexfleet_gateway.dialects.video.dialect import VideoDialect
from duplexfleet_gateway.session.negotiation import Admission
from duplexfleet_gateway.session.replay_buffer import ack_in
from duplexfleet_gateway.settings import GatewaySettings
from tests.support.duplex import likeness
from tests.support.realtime import SCHEMAS
from tests.unit.gateway import test_live as live
from tests.unit.gateway.test_lockstep_parsing import (
    DEFAULT_SETUP,
    OPEN,
    UPDATE,
    exchange,
    negotiated,
    round_tripped,
    with_a_random_field,
)
from tests.unit.gateway.test_realtime_parsing import EXTREMES, MESSAGES
from tests.unit.media.test_ogg import FRAMES, ORIGINAL, STREAM, by_ffmpeg, cut

SAMPLE = Path(__file__).parents[2] / "samples" / "dialects-v1.msgpack"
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


def restored(build, state):
    dialect = build()
    dialect.restore(state)
    return dialect


def take(dialect, step):
    """What a worker's event or a client's frame gives: events for the worker, and frames."""
    if isinstance(step, e.Event):
        return [], list(dialect.encode(step))
    return exchange(dialect, json.dumps(step) if isinstance(step, dict) else step)


def messages_after(dialect, *steps):
    return [json.loads(frame) for step in steps for frame in take(dialect, step)[1]]


def opened(setup):
    return e.Opened("s", "model", ("audio",), ("audio",), False, setup)


# Scripts for the client and the worker. A worker's script is given the client's inputs so far.


def random_messages(*messages):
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
        yield from interleaved(
            rng, voice_reply(rng, index, False), voice_reply(rng, index + 1, True)
        )


def lockstep_worker(rng, inputs):
    reported = DEFAULT_SETUP
    yield from [opened(reported), e.Priming(), e.Dropped("audio", 1), e.Primed(reported)]
    for index in itertools.count(1):
        yield from [e.ResponseStarted(index), e.Delta(index, SOUND), e.Delta(index, e.Text("a"))]
        yield from [e.Dropped("audio", 2), ending(rng, index)]
        primes, inputs[:] = [event for event in inputs if isinstance(event, e.Prime)], []
        for prime in primes:
            if prime.voice == "bad":
                yield e.Error("unknown_voice", "no", request_id=prime.request_id)
            else:
                reported = reported.but(voice=prime.voice or reported.voice)
        if primes:
            yield e.Primed(reported)


def moshi_client(rng):
    for piece in cut(STREAMS, rng.sample(range(len(STREAMS)), 40)):
        yield b"\x03\x03" if rng.random() < 0.1 else b"\x01" + piece


def interleaved(rng, *sources):
    sources = list(sources)
    while sources:
        if (step := next(source := rng.choice(sources), None)) is None:
            sources.remove(source)
        else:
            yield step


def update(**session):
    return {"type": "session.update", "event_id": "mine", "session": session}


MAGE = random_messages(
    {"type": "response.cancel"}, {"type": "input.append", "modality": "text"}, "{"
)
STEER = {"type": "session.interaction", "interaction": {"event_id": "a", "event": {"prompt": "p"}}}
PLAYBACK = {"type": "session.playback", "position_seconds": 0.5}
PACED_START = {"type": "session.start", "prompt": "p", "streaming_buffer_seconds": 2}
VIDEO = random_messages(
    STEER, PLAYBACK, PACED_START, {"type": "session.ping"}, {"type": "session.stop"}
)
VLLM_UPDATE = {"type": "session.update", "model": "voice"}
OPENAI = random_messages(APPEND, {"type": "response.cancel", "response_id": f"resp_{0:020}_1"}, "{")
VLLM = random_messages(APPEND, APPEND, START, END, VLLM_UPDATE)
ANY_PROTOCOL = random_messages("{", "{", APPEND, BETA_UPDATE, VLLM_UPDATE, START, END)
PCM = random_messages(bytes(8), bytes(3), OPEN, {"type": "open"}, {"type": "open", "seed": 2})
OMNI = random_messages(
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
    "video": (video, {}, [PACED_START], VIDEO, video_worker),
    "ga": (realtime, {"model": "voice"}, [], OPENAI, voice_worker),
    "beta": (realtime, {}, [BETA_UPDATE], OPENAI, voice_worker),
    "vllm": (realtime, {"model": "transcribe", "duplex": "0"}, [], VLLM, voice_worker),
    "undecided": (
        realtime,
        {"model": "m", "audio_event_names": "both"},
        [],
        ANY_PROTOCOL,
        voice_worker,
    ),
    "moshi": (MoshiDialect, {"pad_mult": "2"}, [], moshi_client, lockstep_worker),
    "pcm": (PcmDialect, {}, [OPEN], PCM, lockstep_worker),
    "pcm unopened": (PcmDialect, {"seed": "2"}, [{"type": "close"}], PCM, lockstep_worker),
    "omni": (OmniDialect, {"pad_mult": "2"}, [UPDATE], OMNI, lockstep_worker),
    "live": (LiveDialect, {}, [live.START], random_messages(*live.MESSAGES), lockstep_worker),
}


def without_opus(inputs, frames):
    """The length of each piece of audio, and each page's flags, granule, serial and number."""
    decoded = [len(event.data) if isinstance(event, e.Audio) else event for event in inputs]
    pages = [[page[:18] for page in f.split(b"OggS")] if f[0] == 1 else f for f in frames]
    return decoded, pages


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("case", CASES)
async def test_a_restored_dialect_is_as_good_as_the_old_at_any_point(case, seed, monkeypatch):
    build, query, first, client, worker = CASES[case]
    rng, inputs, count = random.Random(seed), [], 0
    # The same ids for both within a step, so an id that is drawn anew on restoring shows.
    monkeypatch.setattr(secrets, "token_hex", lambda _: f"{count:020}")
    monkeypatch.setattr(time, "time", lambda: float(count))
    steady = moving = build()
    await negotiated(steady, *first, **query)
    if seed % 2:
        list(steady.offer_resume(TOKEN, 30))
    steps = itertools.islice(interleaved(rng, client(rng), worker(rng, inputs)), 100)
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
    decoded = list(map(sphn.OpusStreamReader(RATE_HZ).append_bytes, messages))
    assert {len(frame) for frame in decoded} == {FRAME_SAMPLES}
    expected = FRAMES.copy()
    expected[moves_at, : RATE_HZ // 50 if moves_at else 0] = 0  # The new encoder's first packet.
    assert likeness(np.concatenate(decoded), expected.ravel())[0] > 0.99
    assert np.abs(decoded).max() < 1.3 * np.abs(ORIGINAL).max()
    assert b"".join(messages).count(b"OpusHead") == 1


@pytest.mark.parametrize("seed", range(8))
def test_half_an_incoming_page_is_kept(seed):
    dialect, at = MoshiDialect(), random.Random(seed).randrange(len(STREAM))
    before, errors = take(dialect, b"\x01" + STREAM[:at])
    after, more = take(restored(MoshiDialect, dialect.checkpoint()), b"\x01" + STREAM[at:])
    decoded = np.frombuffer(b"".join(event.data for event in before + after), "<f4")
    assert (len(decoded), errors + more) == (len(ORIGINAL), [])
    assert likeness(decoded, ORIGINAL)[0] > 0.95


# The resume of `?duplex=1`.


@pytest.mark.parametrize(
    ("query", "expected"), [({}, True), ({"resume": "1"}, True), ({"resume": "OFF"}, False)]
)
async def test_a_duplex_call_is_resumable_unless_it_declines(query, expected):
    dialect = OmniDialect()
    await negotiated(dialect, update(), **query)
    assert dialect.is_resumable(query) == expected
    if expected:
        assert list(dialect.offer_resume(TOKEN, 30)) == []
    created, updated = messages_after(dialect, opened(DEFAULT_SETUP), e.Primed(DEFAULT_SETUP))
    assert created.get("resume_token") == (TOKEN if expected else None)
    assert created["session"]["capabilities"]["supports_session_resume"] is expected
    assert "resume_token" not in updated
    assert TOKEN.encode() not in dialect.checkpoint()


async def test_a_duplex_call_resumes_before_and_after_its_greeting():
    async def resumed(old):
        new = OmniDialect()
        assert await negotiated(new, RESUME, model="m", autostart="0") == ResumeRequest(TOKEN, 7)
        new.restore(old.checkpoint())
        return new, new.resumed("fresh")

    dialect = OmniDialect()
    session_id = (await negotiated(dialect, model="other")).opening.session_id
    dialect.offer_resume(TOKEN, 30)
    expected = {"type": "session.resumed", "resume_token": "fresh", "session_id": session_id}
    dialect, early = await resumed(dialect)
    assert early == expected | {"session": None}
    (created,) = messages_after(dialect, opened(DEFAULT_SETUP), e.Primed(DEFAULT_SETUP))
    assert (created["resume_token"], created["session_id"]) == ("fresh", session_id)
    assert (await resumed(dialect))[1] == expected | {"session": created["session"]}


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("resume_token", value) for value in (None, "", 5, "x" * 513)),
        *(("last_received_server_event_seq", value) for value in (-1, "7", True, 2**63)),
    ],
)
async def test_a_malformed_resume_names_its_field(field, value):
    with pytest.raises(FleetError) as refusal:
        await negotiated(OmniDialect(), RESUME | {field: value})
    assert (refusal.value.code, refusal.value.field) == ("invalid_session_resume", field)


@given(st.data())
async def test_any_resume_or_acknowledgement_is_read_or_refused(data):
    acknowledgement = {"type": "session.event_ack", "server_event_seq": 7}
    assert isinstance(ack_in(json.dumps(with_a_random_field(acknowledgement, data))), int | None)
    with contextlib.suppress(FleetError):
        outcome = await negotiated(OmniDialect(), with_a_random_field(RESUME, data))
        assert isinstance(outcome, Admission) or (outcome.token and 0 <= outcome.last_seq <= 2**40)


@given(
    st.dictionaries(
        st.sampled_from(["model", "intent", "duplex", "temperature", "audio_event_names"]),
        st.text(max_size=4) | (st.floats() | EXTREMES).map(ascii),
        max_size=2,
    ),
    st.sampled_from(MESSAGES[:4]),
    st.data(),
)
async def test_any_realtime_opening_round_trips_or_is_refused(query, first, data):
    with contextlib.suppress(FleetError):
        admission = await negotiated(realtime(), with_a_random_field(first, data), **query)
        assert 0 <= (round_tripped(admission.opening).setup.temperature or 0) <= 2


async def test_a_resume_within_a_call_is_an_error():
    dialect = OmniDialect()
    await negotiated(dialect, model="m")
    (answer,) = messages_after(dialect, RESUME)
    assert answer["error"]["code"] == "invalid_session_resume"


# A reply that fails, or that another worker makes again.

MOVE = e.ResponseEnded(1, "cancelled", e.MOVED, c.Summary())


@pytest.mark.parametrize(("flavour", "first"), [("ga", APPEND), ("beta", BETA_UPDATE)])
def test_openai_gives_no_reason_for_a_response_that_a_move_cancelled(flavour, first):
    _, done = messages_after(realtime(), first, e.ResponseStarted(1), MOVE)
    SCHEMAS[flavour].validate_json(json.dumps(done), strict=True)
    assert done["response"]["status"] == "cancelled"
    assert done["response"]["status_details"] == {"type": "cancelled"}


@pytest.mark.parametrize(("flavour", "first"), [("ga", APPEND), ("beta", BETA_UPDATE)])
@pytest.mark.parametrize(
    "error",
    [
        e.Error("response_failed", "The cause.", index=1),
        e.Error("limit_exceeded", "The cause.", index=1),
        e.Error("response_failed", "The cause."),  # As a worker of the last release sends it.
    ],
)
def test_a_failed_response_is_no_error_event_and_has_its_cause(flavour, first, error):
    dialect = realtime()
    assert len(messages_after(dialect, first, e.ResponseStarted(1), error)) == 1
    dialect = restored(realtime, dialect.checkpoint())
    (done,) = messages_after(dialect, e.ResponseEnded(1, "failed", error.code))
    SCHEMAS[flavour].validate_json(json.dumps(done), strict=True)
    cause = done["response"]["status_details"]["error"]
    assert (cause["code"], cause["message"], cause) == (error.code, "The cause.", done["error"])


@pytest.mark.parametrize(
    "error",
    [
        e.Error("item_not_found", "A refused event."),
        e.Error("worker_lost", "The end of the session."),
        e.Error("limit_exceeded", "A full context, with no truncation.", "truncation", index=1),
    ],
)
def test_an_error_that_openai_would_send_is_sent_during_a_response_too(error):
    _, sent = messages_after(realtime(), e.ResponseStarted(1), error)
    assert (sent["type"], sent["error"]["message"]) == ("error", error.message)


@pytest.mark.parametrize(
    ("status", "reason", "is_given"),
    [
        ("cancelled", e.MOVED, False),
        ("cancelled", "turn_detected", False),
        ("failed", None, False),
        ("cancelled", "client", True),
    ],
)
def test_a_call_that_a_move_or_a_failure_has_cut_off_is_not_given_to_run(status, reason, is_given):
    dialect, call = realtime(), c.ToolCall("item", "call", "pay", '{"cents":1', "incomplete")
    messages_after(dialect, e.ResponseStarted(1), e.ItemAdded(call, index=1))
    ended = e.ResponseEnded(1, status, reason, c.Summary(items=(call,)))
    kinds = [m["type"] for m in messages_after(dialect, e.ItemDone(call, index=1), ended)]
    to_run = ["response.function_call_arguments.done", "response.output_item.done"]
    assert kinds == ["conversation.item.done", *to_run * is_given, "response.done"]


def test_a_vllm_round_outlasts_a_move():
    dialect = realtime()
    messages_after(
        dialect, VLLM_UPDATE, START, APPEND, END, e.Delta(1, e.Text("One, ")), e.Delta(1, SOUND)
    )
    assert messages_after(dialect, MOVE, e.ResponseStarted(2)) == []
    assert take(dialect, APPEND) == ([], [])  # It is still being answered.
    again = e.Delta(2, e.Text("One, two.")), e.ResponseEnded(2, "completed", None, c.Summary())
    _, done, *ends = messages_after(dialect, *again)
    assert (done["type"], done["text"]) == ("transcription.done", "One, two.")
    assert {end["has_audio"] for end in ends} == {True}


def test_a_move_does_not_end_a_video():
    assert messages_after(video(), e.ResponseStarted(1), MOVE) == []


# What a release has stored must open in every later one. Add samples; never change one.


def from_sample(case):
    return restored(CASES[case][0], msgspec.msgpack.decode(SAMPLE.read_bytes())[case])


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


def test_no_field_of_version_1_is_forgotten():
    for case, state in msgspec.msgpack.decode(SAMPLE.read_bytes()).items():
        assert contains(*map(msgspec.msgpack.decode, (from_sample(case).checkpoint(), state)))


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
        ("pcm", e.Primed(DEFAULT_SETUP), {"type": "ready", "warnings": [{"param": "pad_mult"}]}),
        ("omni", e.Delta(3, SOUND), {"response_id": "resp_v1_3", "format": "pcm_f32le"}),
        ("omni", e.Primed(LockstepSetup("b", "Be kind.")), {"session": UPDATED}),
    ],
)
def test_a_version_1_checkpoint_goes_on(case, step, expected):
    assert contains(messages_after(from_sample(case), step)[0], expected)


def test_a_version_1_ogg_stream_goes_on_both_ways():
    dialect = from_sample("moshi")
    (decoded,), _ = take(dialect, b"\x01" + ogg.page([b"\xfb\x06"], 7, 2, 0)[20:])
    assert len(decoded.data) == 4 * RATE_HZ * 120 // 1000
    (message,) = dialect.encode(e.Delta(1, SOUND))
    assert message[1:23] == ogg.page([], serial=9, number=3, granule=4 * FRAME_SAMPLES)[:22]
