"""The playout layer's rules, on a clock that the test sets."""

from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplexfleet import events as e
from duplexfleet.conversation import Message, Setup, Summary
from duplexfleet.errors import FleetError
from duplexfleet.media.formats import AudioFormat
from duplexfleet_gateway.dialects.playout import (
    AudioDue,
    ClearPlayout,
    Heard,
    PlayoutChanged,
    PlayoutTerms,
)
from duplexfleet_gateway.session.playout import Playout

BYTES_PER_MS = 8
BY_CLOCK = PlayoutTerms(AudioFormat("mulaw", 8000), max_chunk_ms=20, lead_s=0.04)
BY_MARKS = replace(BY_CLOCK, max_chunk_ms=200, lead_s=1.0, ack_timeout_s=10.0)
SPEECH = e.SpeechStarted("user", 0)
SAMPLE = Path(__file__).parents[2] / "samples" / "phone-call-v1.msgpack"


def sound(ms, level=1):
    return bytes([level]) * ms * BYTES_PER_MS


def item(index, item_id):
    return e.ItemAdded(Message(item_id, "assistant"), index=index)


def answer(ms, index=1, item_id="a", **summary):
    started = e.ResponseStarted(index, Summary(**summary))
    return started, item(index, item_id), e.Delta(index, e.Audio(sound(ms, index)))


def ended(index=1):
    return e.ResponseEnded(index, "completed")


class Call:
    def __init__(self, terms=BY_CLOCK):
        self.playout, self.now, self.effects = Playout(terms), 100.0, []

    def take(self, *steps):
        for step in steps:
            is_command = isinstance(step, Heard | ClearPlayout)
            handle = self.playout.on_command if is_command else self.playout.on_output
            self.effects += handle(step, self.now)
        return self

    def wait(self, seconds):
        end = self.now + seconds
        while self.playout.due_at <= end:
            self.now = max(self.now, self.playout.due_at)
            self.effects += self.playout.advance(self.now)
        self.now = end
        return self

    @property
    def sent(self):
        return b"".join(each.data for each in self.effects if isinstance(each, AudioDue))

    @property
    def others(self):
        return [
            (each.index, each.state) if isinstance(each, PlayoutChanged) else each
            for each in self.effects
            if not isinstance(each, AudioDue)
        ]


def test_an_answer_is_sent_in_real_time_and_stops_once_it_has_been_played():
    call = Call().take(*answer(1010), ended())
    assert call.sent == sound(60)
    assert call.wait(0.5).sent == sound(560)
    assert call.wait(0.51).others == [(1, "started")]
    assert call.wait(0.02).others == [(1, "started"), (1, "stopped")]
    assert call.sent == sound(1010) + b"\xff" * 10 * BYTES_PER_MS


def test_a_pause_in_an_answer_is_not_its_end_and_is_not_made_up_for():
    call = Call().take(*answer(100)).wait(5)
    call.take(e.Delta(1, e.Audio(sound(1000))))
    assert (call.sent, call.others) == (sound(160), [(1, "started")])


def test_speech_cuts_every_item_that_is_not_yet_heard_even_if_its_response_is_done():
    call = Call().take(*answer(1000), ended(), *answer(1000, 2, "b"), ended(2)).wait(0.505)
    call.take(SPEECH).wait(5)
    cuts = e.TruncateItem("a", 500), e.TruncateItem("b", 0)
    assert call.others == [(1, "started"), (1, "cleared"), *cuts]
    assert call.sent == sound(560)


def test_speech_cuts_nothing_if_the_session_says_so_or_all_was_heard():
    call = Call().take(
        e.Configured(Setup(interrupts_response=False)), *answer(200), ended(), SPEECH
    )
    call.wait(1).take(e.Configured(Setup()), SPEECH, ClearPlayout())
    assert call.others == [(1, "started"), (1, "stopped")]


def test_audio_that_was_on_its_way_at_a_clear_is_neither_played_nor_taken_for_heard():
    call = Call().take(*answer(100)).wait(1).take(ClearPlayout())
    call.take(*[e.Delta(1, e.Audio(sound(100)))] * 2, item(1, "b"), e.Delta(1, e.Audio(sound(20))))
    cuts = e.TruncateItem("a", 100), e.TruncateItem("b", 0)
    assert call.take(ended()).wait(1).others == [(1, "started"), (1, "cleared"), *cuts]
    assert call.take(*answer(20, 2, "c")).sent == sound(100) + sound(20, 2)


def test_speech_cuts_an_answer_whose_model_has_fallen_behind():
    call = Call().take(*answer(100)).wait(1).take(SPEECH, ended()).wait(1)
    assert call.others == [(1, "started"), (1, "cleared"), e.TruncateItem("a", 100)]


def test_an_aside_is_cleared_but_has_no_item_to_cut():
    call = Call().take(*answer(1000, is_aside=True), SPEECH)
    assert call.others == [(1, "started"), (1, "cleared")]


def test_an_answer_that_a_move_has_deleted_gives_way_to_the_new_one():
    call = Call().take(*answer(5000), e.ItemDeleted("a"), ended(), *answer(100, 2, "b"), ended(2))
    assert call.wait(1).sent == sound(60) + sound(100, 2)
    assert sorted(call.others) == [(1, "started"), (1, "stopped"), (2, "started"), (2, "stopped")]


def test_marks_say_what_was_heard_and_those_of_cleared_audio_do_not_count():
    call = Call(BY_MARKS).take(*answer(3000), ended()).wait(2).take(Heard(2), SPEECH)
    assert call.others[-1] == e.TruncateItem("a", 400)
    call.take(*answer(1000, 2, "b"), ended(2), Heard(15), SPEECH)
    assert call.others[-1] == e.TruncateItem("b", 0)


def test_a_client_that_returns_no_marks_is_timed_by_the_clock():
    assert Call(BY_MARKS).take(*answer(400), ended()).wait(11).others[-1] == (1, "stopped")


def test_a_lockstep_models_delay_does_not_build_up_and_a_clear_does_not_mute_it():
    call = Call(replace(BY_CLOCK, max_delay_s=0.4)).take(e.ResponseStarted(1))
    call.take(*(e.Delta(1, e.Audio(sound(80, level))) for level in range(50)))
    assert call.wait(0.42).sent.endswith(sound(80, 49))
    call.take(ClearPlayout(), e.Delta(1, e.Audio(sound(80, 99))))
    assert call.wait(0.1).sent.endswith(sound(80, 99))


@pytest.mark.parametrize(("stalls_again", "wait_ms"), [(False, 40), (True, 260)])
def test_the_delay_from_a_stall_is_taken_out_of_pauses_unless_stalls_go_on(stalls_again, wait_ms):
    call = Call(replace(BY_CLOCK, max_delay_s=0.4)).take(e.ResponseStarted(1))
    word, pause = sound(80), sound(80, 0xFF)
    for second in range(20):
        frames = [e.Delta(1, e.Audio(data)) for data in [word] * 10 + [pause] * 2]
        if second == 0 or stalls_again:
            call.wait(0.26).take(*frames[:4]).wait(0.06)
            del frames[:4]
        for frame in frames:
            call.take(frame).wait(0.08)
    sent_before = len(call.sent)
    call.wait(1)

    unplayed_ms = (len(call.sent) - sent_before) / BYTES_PER_MS + 1000 * BY_CLOCK.lead_s
    assert unplayed_ms == pytest.approx(wait_ms, abs=20)
    assert call.sent.count(word) == 200


def test_a_lockstep_models_audio_is_not_added_to_a_backlog_at_the_client():
    call = Call(replace(BY_MARKS, lead_s=0.1, max_delay_s=0.4)).take(e.ResponseStarted(1))
    for _ in range(50):
        call.take(e.Delta(1, e.Audio(sound(80)))).wait(0.08)
    assert call.sent == sound(1040)
    assert call.take(Heard(13), e.Delta(1, e.Audio(sound(80, 2)))).sent.endswith(sound(80, 2))


def test_the_queue_is_bounded():
    call = Call(BY_MARKS).take(*answer(302_000))
    assert not call.playout.has_room
    assert call.wait(2).playout.has_room


def stored(parts, playout):
    parts |= playout.take_checkpoint_changes()
    return {name: part for name, part in parts.items() if part is not None}


@given(st.lists(st.integers(1, 900) | st.sampled_from(["wait", "ack", "resume"]), max_size=30))
def test_whatever_the_cuts_and_resumes_each_byte_is_heard_once_and_in_order(steps):
    call, parts, made, heard = Call(BY_MARKS).take(*answer(0)), {}, b"", b""

    def hear():
        nonlocal heard
        chunks, call.effects = [each for each in call.effects if isinstance(each, AudioDue)], []
        heard += b"".join(chunk.data for chunk in chunks)
        call.take(*(Heard(chunk.number) for chunk in chunks))

    for number, step in enumerate(steps):
        if step == "wait":
            call.wait(0.3)
        elif step == "ack":
            hear()
        elif step == "resume":
            parts, call = stored(parts, call.playout), Call(BY_MARKS)
            call.playout.restore(parts, call.now)
        else:
            made += (data := bytes([number]) * step * 7)
            call.take(e.Delta(1, e.Audio(data)))
        parts = stored(parts, call.playout)
    call.take(ended())
    for _ in range(30):
        call.wait(1)
        hear()
    assert heard.rstrip(b"\xff") == made
    assert list(stored(parts, call.playout)) == ["playout"]


def test_a_stored_checkpoint_opens_and_a_newer_one_is_refused():
    parts, call = msgspec.msgpack.decode(SAMPLE.read_bytes()), Call(BY_MARKS)
    call.playout.restore(parts, call.now)
    assert call.wait(0).take(SPEECH).others == [(1, "cleared"), e.TruncateItem("a", 200)]
    assert call.sent == sound(400)
    with pytest.raises(FleetError, match="version 2"):
        call.playout.restore({"playout": msgspec.msgpack.encode({"version": 2})}, 0)
