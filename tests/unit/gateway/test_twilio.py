"""Twilio's messages and signatures."""

import contextlib
import json

import msgspec
from hypothesis import given
from hypothesis import strategies as st
from twilio.request_validator import RequestValidator

from duplexfleet import events as e
from duplexfleet.errors import FleetError
from duplexfleet.recording.wire_names import WireNames
from duplexfleet_gateway.dialects.calls.twilio import TwilioDialect, start_in
from duplexfleet_gateway.dialects.playout import AudioDue
from duplexfleet_gateway.dialects.values import Value
from duplexfleet_gateway.routes.twilio import signatures
from tests.support.carrier import start_message
from tests.unit.gateway.test_playout import SAMPLE

START = start_message("CA1", "MZ1", {"token": "t"})
MEDIA = {"event": "media", "media": {"payload": "//8="}}
KEY = {"event": "dtmf", "dtmf": {"digit": "#"}}
MESSAGES = START, MEDIA, KEY, {"event": "mark", "mark": {"name": "1"}}, {"event": "stop"}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.just("9" * 500) | st.just("²"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)


def opened():
    dialect = TwilioDialect(start_in(json.dumps(START)), "voice", False, Value({}, ""))
    dialect.encode(e.Opened("CA1", "m", (), (), False))
    return dialect


@st.composite
def damaged(draw, message):
    key = draw(st.sampled_from(sorted(message)))
    goes_deeper = isinstance(message[key], dict) and draw(st.booleans())
    return message | {key: draw(damaged(message[key]) if goes_deeper else VALUES)}


@given(st.sampled_from(MESSAGES).flatmap(damaged).map(json.dumps) | st.text() | st.binary())
def test_any_frame_is_read_or_refused(frame):
    with contextlib.suppress(FleetError):
        assert (start := start_in(frame)) is None or (start.stream_id and start.call_id)
    with contextlib.suppress(FleetError):
        for event in opened().decode(frame):
            assert msgspec.msgpack.encode(event) if isinstance(event, e.Event) else True


@given(st.dictionaries(st.text(), st.text(), max_size=5), st.text(), st.text())
def test_signatures_agree_with_twilios_own(form, host, other_signature):
    origin, target = "https://fleet.example:8443", "/v1/twilio/voice?a=%20"
    signature = RequestValidator("t").compute_signature(origin + target, form)
    origins = f"https://{host}", origin
    assert signatures.signed_origin("t", signature, origins, target, form.items()) == origin
    assert not signatures.signed_origin("t", other_signature, origins, target, form.items())
    assert not signatures.signed_origin(
        "t", signature, origins, target, [*form.items(), ("~", "~")]
    )


def test_tail_shows_twilios_names():
    for message in MEDIA, KEY, {"event": "stop"}:
        events = opened().decode(json.dumps(message))
        assert {WireNames().name_of(each, "twilio") for each in events} - {None} == {
            message["event"]
        }
    sent = json.loads(next(opened().encode_playout(AudioDue(1, b"\xff"))))
    assert WireNames().name_of(e.Delta(1, e.Audio(b"\xff")), "twilio") == sent["event"]


def test_a_stored_checkpoint_opens_and_a_calls_token_never_changes():
    dialect = opened()
    dialect.restore(msgspec.msgpack.decode(SAMPLE.read_bytes())["dialect"])
    (created,) = (
        each for each in dialect.decode(json.dumps(KEY)) if isinstance(each, e.CreateItem)
    )
    assert "42#" in created.item.text
    assert (
        signatures.resume_token("t", "CA1", "0" * 32)
        == "0" * 32 + ".531e4c44430d9495414108f971475bde"
    )
