"""Turns and phrases, from made-up speech probabilities."""

from hypothesis import given
from hypothesis import strategies as st

from duplexfleet.conversation import Setup
from duplexfleet_workers.models.voice.vad.segmenter import (
    PhraseFound,
    Segmenter,
    SpeechResumed,
    TurnEnded,
    TurnStarted,
)

FRAME = 512
RUNS = st.lists(
    st.tuples(st.sampled_from([0.0, 0.4, 0.9]), st.sampled_from([1, 2, 3, 6, 17, 40, 400, 1000])),
    max_size=12,
)
SETUPS = st.builds(
    Setup,
    silence_duration_ms=st.sampled_from([0, 100, 500, 3000]),
    prefix_padding_ms=st.sampled_from([0, 300, 10_000]),
    live_transcripts=st.booleans(),
)


def events_for(runs, setup, is_early=False):
    segmenter, found = Segmenter(), []
    for probability in (p for p, frames in runs for _ in range(frames)):
        oldest_kept = segmenter.needed_from(setup)
        new = segmenter.step(probability, setup, is_early)
        assert all(f.start >= oldest_kept for f in new if isinstance(f, PhraseFound))
        found += new
    return found + segmenter.flush(segmenter.position, setup)


@given(runs=RUNS, setup=SETUPS, is_early=st.booleans())
def test_all_speech_is_in_exactly_one_phrase_that_whisper_can_take(runs, setup, is_early):
    phrases, tentative, is_in_turn = [], None, False
    for event in events_for(runs, setup, is_early):
        match event:
            case TurnStarted() | TurnEnded():
                assert (is_in_turn, tentative) == (isinstance(event, TurnEnded), None)
                is_in_turn = not is_in_turn
            case SpeechResumed():
                tentative = None
            case PhraseFound(start, end, is_tentative):
                assert tentative in (None, (start, end))
                assert 0 < end - start <= 30 * 16_000
                tentative = (start, end) if is_tentative else None
                phrases += [] if is_tentative else [range(start, end)]
    run_start = 0
    for probability, frames in runs:
        for position in range(run_start, run_start + frames * FRAME, FRAME):
            holders = sum(position in phrase for phrase in phrases)
            assert holders == 1 if probability > 0.5 and frames >= 3 else holders <= 1
        run_start += frames * FRAME


def test_a_turn_has_its_padding_a_tentative_phrase_and_its_silence():
    start, tentative_end = 50 * FRAME - 4800, 85 * FRAME
    assert events_for([(0, 50), (0.9, 20), (0.4, 10), (0, 50)], Setup()) == [
        TurnStarted(start),
        PhraseFound(start, tentative_end, is_tentative=True),
        PhraseFound(start, tentative_end),
        TurnEnded(96 * FRAME),
    ]


def test_clicks_are_no_turn():
    assert events_for([(0.9, 2), (0, 5)] * 20, Setup()) == []


def test_speech_without_a_pause_is_cut_where_it_is_quietest():
    _, first, second = events_for([(0.9, 750), (0.6, 1), (0.9, 300)], Setup())
    assert first.end == second.start == 751 * FRAME
