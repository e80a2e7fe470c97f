"""The Live dialect's rules, and what it makes of any message at all."""

import json
import typing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.live import BuiltInVoice, ClientEvent

from duplexfleet import events as e
from duplexfleet.errors import FleetError
from duplexfleet.lockstep import FRAME_SAMPLES, RATE_HZ, LockstepSetup
from duplexfleet.media import audio
from duplexfleet.media.formats import PCM_16K, PCM_24K
from duplexfleet_gateway.dialects.live.dialect import LiveDialect
from duplexfleet_gateway.dialects.live.webrtc import LiveWebRtcDialect
from duplexfleet_gateway.dialects.values import Value
from duplexfleet_gateway.session.state import RelayState
from duplexfleet_gateway.transports.base import Handshake
from tests.support.duplex import sweep
from tests.support.live import SOUND, samples_of, validated
from tests.support.processes import ROOT
from tests.support.realtime import of
from tests.support.wire import b64
from tests.unit.gateway.test_lockstep_parsing import (
    DEFAULT_SETUP,
    exchange,
    round_tripped,
    with_a_random_field,
)

SAMPLE = ROOT / "tests" / "samples" / "live-dialect-v1.msgpack"
SESSION = {
    "model": "gpt-live-1",
    "instructions": "Be kind.",
    "audio": {"format": {"type": "audio/pcm", "rate": 16_000}, "output": {"voice": {"id": "b"}}},
    "delegation": {"type": "responses", "responses": {"model": "m"}},
    "input": [{"role": "user", "content": [{"text": "Hello."}]}],
}
START = {"type": "session.start", "event_id": "mine", "session": SESSION}
APPEND = {"type": "session.input_audio.append", "event_id": "mine", "audio": "AAAA"}
MUTE, UNMUTE = ({"type": f"session.input_audio.{verb}"} for verb in ("mute", "unmute"))
UPDATE = {"type": "session.update", "session": {"delegation": {"type": "client"}}}
COMMENTARY = {"type": "session.commentary.append", "content": "Hi.", "delegation_id": None}
CLOSE = {"type": "session.close", "event_id": "mine"}
MESSAGES = START, APPEND, MUTE, UNMUTE, UPDATE, COMMENTARY, CLOSE


def opened(start=START):
    """A dialect whose session has been admitted, its request, and its inputs after `Open`."""
    dialect, frame = LiveDialect(), json.dumps(start)
    dialect.start(Handshake("/"), None)
    request = dialect.on_first_frame(frame)
    round_tripped(request.event)
    inputs, answers = exchange(dialect, request.first_input_frame)
    assert answers == []
    return dialect, request, inputs


def started(start=START):
    dialect, _, inputs = opened(start)
    assert sent(dialect, *[e.Primed(DEFAULT_SETUP)] * (1 + len(inputs)))
    return dialect


def starting(**session):
    return START | {"session": session}


def sent(dialect, *events):
    return [validated(frame) for event in events for frame in dialect.encode(event)]


def answered(dialect, message):
    inputs, frames = exchange(dialect, json.dumps(message))
    return inputs, [validated(frame) for frame in frames]


def spoken(samples):
    frames = samples.reshape(-1, FRAME_SAMPLES)
    return [e.Delta(1, e.Audio(audio.encode(frame, PCM_24K))) for frame in frames]


@pytest.mark.parametrize("voice", typing.get_args(BuiltInVoice))
def test_openais_names_mean_the_fleets_defaults(voice):
    _, request, _ = opened(starting(model="gpt-live-1.2", audio={"output": {"voice": voice}}))
    assert (request.model, request.event.setup.voice) == ("lockstep", "")


def test_any_other_name_is_the_fleets():
    _, request, _ = opened(starting(model="mine", audio={"output": {"voice": {"id": "NATM0.pt"}}}))
    assert (request.model, request.event.setup.voice) == ("mine", "NATM0.pt")


def test_every_event_that_the_sdk_can_send_is_known():
    classes = typing.get_args(typing.get_args(ClientEvent)[0])
    for (kind,) in (typing.get_args(cls.model_fields["type"].annotation) for cls in classes):
        _, answers = answered(started(), {"type": kind, "audio": "", "session": {}})
        assert bool(of(answers, "error")) == (kind == "session.start"), kind


@pytest.mark.parametrize(
    ("session", "param"),
    [
        (None, "session"),
        ({"audio": {"format": {"type": "audio/opus"}}}, "session.audio.format.type"),
        ({"audio": {"format": {"type": "audio/pcm", "rate": 8000}}}, "session.audio.format.rate"),
        ({"audio": {"format": {"type": "audio/pcmu", "rate": 24000}}}, "session.audio.format.rate"),
        ({"audio": {"output": {"voice": {}}}}, "session.audio.output.voice.id"),
        ({"instructions": "a" * 40_000}, "session.instructions"),
    ],
)
def test_a_bad_start_is_refused_by_its_field(session, param):
    with pytest.raises(FleetError) as refusal:
        opened(START | {"session": session})
    assert (refusal.value.field, refusal.value.request_id) == (param, "mine")


@pytest.mark.parametrize("is_refusal_first", [False, True])
@pytest.mark.parametrize(("code", "kind"), [("invalid_event", "info"), ("limit_exceeded", "error")])
def test_refused_instructions_are_reported_after_the_start(code, kind, is_refusal_first):
    dialect, _, (prime,) = opened(starting(instructions="Be kind."))
    answers = [e.Primed(LockstepSetup()), e.Error(code, "no", request_id=prime.request_id)]
    greeting, report = sent(dialect, *answers[:: -1 if is_refusal_first else 1])
    assert (greeting.type, greeting.session.instructions) == ("session.started", None)
    assert (report.type, report.client_event_id) == (kind, "mine")
    assert (report.error if kind == "error" else report).param == "session.instructions"


def test_nothing_is_answered_before_the_instructions_have_been_read():
    dialect, _, _ = opened(starting(instructions="Be kind."))
    state = RelayState(dialect, 1000)
    state.decode_frame(json.dumps(MUTE))
    state.queue_event(e.Primed(DEFAULT_SETUP))
    assert (list(state.unsent), list(dialect.on_tick())) == ([], [])
    state.queue_event(e.Primed(DEFAULT_SETUP.but(persona="Be kind.")))
    greeting, muted = map(validated, state.unsent)
    assert (greeting.session.instructions, muted.type) == ("Be kind.", "session.input_audio.muted")


def test_a_mute_gives_the_model_a_frame_of_silence_a_tick_and_keeps_samples_whole():
    dialect = started()
    assert list(dialect.on_tick()) == []
    answered(dialect, MUTE)
    assert answered(dialect, APPEND | {"audio": b64(b"abc")}) == ([], [])
    assert list(dialect.on_tick()) == [e.Audio(bytes(2 * 1280), PCM_16K)]
    answered(dialect, UNMUTE)
    assert list(dialect.on_tick()) == []
    (heard,), _ = answered(dialect, APPEND | {"audio": b64(b"def")})
    assert heard.data == b"cdef"


def test_output_is_resampled_as_one_stream_across_frames_and_gateways():
    dialect, said, events = started(), sweep(6), []
    for event in [*spoken(said), e.ResponseEnded(1, "completed")]:
        state = dialect.checkpoint()
        (dialect := LiveDialect()).restore(state)
        events += sent(dialect, event)
    expected = audio.resample(said, RATE_HZ, 16_000)
    np.testing.assert_allclose(samples_of(events, PCM_16K), expected, atol=2e-4)


def test_transcripts_and_usage_follow_the_models_audio():
    dialect = started(starting())
    events = sent(dialect, *spoken(sweep(130)), e.Delta(1, e.Text(" so")), e.Closed())
    first, second, words, closed = (event for event in events if event.type != SOUND)
    assert (first.usage.seconds, second.usage.seconds, closed.usage.seconds) == (5, 10, 10)
    assert (words.delta, words.start_ms, words.end_ms) == (" so", 10_320, 10_400)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("idle_timeout", "expired"),
        ("kicked", "close_requested"),
        ("worker_lost", "connection_lost"),
    ],
)
def test_an_ending_has_one_of_the_protocols_reasons(code, reason):
    ending = e.Closed(e.Error(code, "over"))
    assert [event.reason for event in sent(started(), ending)] == [reason]
    assert sent(opened()[0], ending) == []


def test_the_fleets_own_messages_validate():
    dialect = started()
    frames = [*dialect.waiting(2), *dialect.moving(True), *dialect.moving(False)]
    frames += [*dialect.offer_resume("token", 30), *dialect.encode(e.Dropped("audio", 3))]
    frames += map(json.dumps, [dialect.resumed("token"), dialect.notice("session.replaced")])
    assert {validated(frame).type for frame in frames} == {"info"}


def test_a_version_1_checkpoint_goes_on():
    (dialect := LiveDialect()).restore(SAMPLE.read_bytes())
    assert len(list(dialect.on_tick())) == 1
    sound, closed = sent(dialect, e.ResponseEnded(1, "completed"), e.Closed())
    assert len(samples_of([sound], PCM_16K)) == 96
    assert (closed.session.id, closed.usage.seconds) == ("sess_v1", 2)


@settings(max_examples=200)
@given(st.data())
def test_any_field_may_hold_anything(data):
    try:
        dialect = started(data.draw(st.sampled_from([START, with_a_random_field(START, data)])))
    except FleetError as error:
        sent(LiveDialect(), e.Error.of(error))
        return
    answered(dialect, with_a_random_field(data.draw(st.sampled_from(MESSAGES)), data))
    assert sent(dialect, e.Closed())[0].type == "session.closed"


@given(st.data())
def test_any_field_of_a_webrtc_session_may_hold_anything(data):
    channel = {
        "allowed_client_events": [MUTE["type"]],
        "allowed_server_events": [{"type": "error"}],
    }
    session = SESSION | {"audio": {"output": {"voice": "b"}}, "client": {"data_channel": channel}}
    try:
        dialect = LiveWebRtcDialect(Value(with_a_random_field(session, data), "session"))
    except FleetError:
        return
    exchange(dialect, dialect.start(Handshake("/"), None).first_input_frame)
    sent(dialect, e.Primed(DEFAULT_SETUP), e.Primed(DEFAULT_SETUP))
    answered(dialect, with_a_random_field(data.draw(st.sampled_from(MESSAGES)), data))


@given(st.binary() | st.text() | st.integers(0, 200).map(lambda n: json.dumps(START)[:n]))
def test_a_frame_that_is_no_event_is_an_error(frame):
    inputs, answers = exchange(started(), frame)
    assert (inputs, [validated(answer).type for answer in answers]) == ([], ["error"])
    with pytest.raises(FleetError):
        LiveDialect().on_first_frame(frame)
