"""Assembling, timing and comparing events, with no fleet."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duplexfleet import envelope, events
from duplexfleet.conversation import Setup
from duplexfleet.formats import PCM_16K, PCM_24K
from duplexfleet.lockstep import LockstepSetup
from duplexfleet.media import audio
from duplexfleet.moments import Assembler
from duplexfleet.timeline import Timeline
from duplexfleet_ops.replay.comparison import compare, word_diff
from duplexfleet_ops.replay.run import Run
from duplexfleet_ops.replay.script import Cue, script_of
from duplexfleet_ops.timeline_rows import rows_of
from tests.operations.recordings import START_MS, moments_of, recording_of


@settings(max_examples=50)
@given(st.lists(st.integers(1, 3), max_size=6), st.sets(st.integers(1, 18)))
def test_only_whole_events_come_of_a_stream_with_holes_and_repeats(slices, lost):
    sizes = [count * envelope.SLICE_BYTES - 100 for count in slices]
    sent = [events.Audio(bytes([number]) * size) for number, size in enumerate(sizes)]
    assembler, seq, whole, got = Assembler("in"), 0, [], []
    for event in sent:
        numbered = list(enumerate(envelope.pack(event), seq + 1))
        seq = numbered[-1][0]
        kept = [(number, entry) for number, entry in numbered if number not in lost]
        whole += [event] * (kept == numbered)
        got += filter(None, (assembler.feed(*pair) for pair in kept + kept))
    assert [moment.event for moment in got] == whole
    if got:
        assert any(m.missed_entries for m in got) == (min(lost, default=99) < got[-1].seq)


def test_audio_is_folded_until_it_pauses_and_the_wait_counts_from_the_end_of_speech():
    def piece(level):
        return events.Audio(audio.encode(np.full(320, level, np.float32), PCM_16K))

    moments = moments_of(
        *(events.Open("a", Setup(input_format=PCM_16K)), piece(0.1), 20, piece(0.5), 20, piece(0)),
        *(900, piece(0), 60, events.SpeechStopped("i", 80), 100, events.ResponseStarted(1)),
        *(600, events.Delta(1, events.Audio(bytes(4800), PCM_24K))),
    )
    rows = rows_of(list(map(Timeline(START_MS).add, moments)))
    assert [" ".join(row.split()) for row in rows][1:] == [
        "0.000 in 2 ms Audio 60 ms, peak -6 dBFS, in 3 pieces",
        "0.940 in 2 ms Audio 20 ms, silent",
        "1.000 out 2 ms 60 ms SpeechStopped item_id='i' audio_end_ms=80",
        "1.100 out 2 ms ResponseStarted #1",
        "1.700 out 2 ms Audio #1 100 ms, silent [first output after 700 ms]",
    ]


def reply(text="a b", status="completed", reason=None, audio_ms=1000, fill=b"\0", index=1):
    sound = events.Audio(fill * 48 * audio_ms, PCM_24K)
    deltas = [events.Delta(index, content) for content in (events.Text(text), sound) if text]
    ending = [events.ResponseEnded(index, status, reason)] if status else []
    return [events.ResponseStarted(index), *deltas, *ending]


def closed(code):
    return [events.Closed(events.Error(code, ""))]


def heard(text):
    return [events.TranscriptDone("i", text, events.Usage())]


@pytest.mark.parametrize(
    ("recorded", "replayed", "differences"),
    [
        (reply(), reply(audio_ms=1100, fill=b"x"), []),
        (reply(), reply(audio_ms=1300), ["audio"]),
        (reply(), reply("a b c"), ["text"]),
        (reply(), reply(status="failed"), ["status"]),
        (reply(), [], ["missing"]),
        ([], reply(), ["extra"]),
        (reply(status="cancelled"), reply("a b c", "cancelled", audio_ms=9), []),
        (reply(status="cancelled"), reply("a", "cancelled"), []),
        (reply(status="cancelled"), reply("", "cancelled"), ["text"]),
        (reply(status="cancelled"), reply("x", "cancelled"), ["text"]),
        (reply(status=None), reply("a b c"), []),
        (reply(status=None), reply("a"), ["text"]),
        (reply("x", "cancelled", events.MOVED) + reply(index=2), reply(), []),
        (closed("kicked"), [events.Closed()], []),
        (closed("model_error"), [events.Closed()], ["errors"]),
        (heard("cat"), heard("hat"), ["transcripts"]),
        (heard("cat"), heard("cat") + heard("said as the caller hung up"), []),
        ([*heard("cat"), events.Closed()], heard("cat") * 2, ["transcripts"]),
    ],
)
def test_what_counts_as_a_difference(recorded, replayed, differences):
    runs = Run(moments_of(*recorded)), Run(moments_of(*replayed))
    comparison = compare(*runs, reaches_the_end=True, is_exact=False)
    found = [name for pair in comparison.responses for name in pair.differences]
    assert (found + comparison.differences, comparison.differs) == (differences, bool(differences))


def test_exact_media_and_a_recording_that_stops_short():
    one, other, two = (
        Run(moments_of(*run)) for run in (reply(), reply(fill=b"x"), reply() + reply(index=2))
    )
    assert compare(one, other, True, is_exact=True).responses[0].differences == ["media"]
    assert not compare(one, two, reaches_the_end=False, is_exact=True).differs


def test_a_word_diff_starts_near_the_difference():
    assert word_diff("the cat sat", "the dog sat down") == "the [-cat-]{+dog+} sat{+ down+}"
    assert word_diff("a " * 9999 + "b", "a " * 9999) == "..." + "a " * 8 + "[-b-]"


@pytest.mark.parametrize(
    ("setup", "is_fast", "cue"),
    [(Setup(), False, Cue(1)), (Setup(), True, Cue(1, 1, 1, 2)), (LockstepSetup(), True, Cue(1))],
)
def test_audio_waits_for_the_model_only_in_a_fast_conversation(setup, is_fast, cue):
    opening = events.Open("a", setup), events.Opened("a", "m", (), (), False)
    recording = recording_of(*opening, *reply(), events.Audio(b""))
    assert script_of(recording, is_fast).steps[0].cue == cue


def test_a_lockstep_call_keeps_its_seeds_but_not_the_first_models_defaults():
    drawn = LockstepSetup(voice="default", text_seed=1, audio_seed=2)
    opening = events.Open("a", LockstepSetup()), events.Opened("a", "m", (), (), False, drawn)
    assert script_of(recording_of(*opening), False).setup == drawn.but(voice="")
    assert not script_of(recording_of(*opening), True).setup.is_live
