"""What is put to a language model, and how its text is cut up."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplexfleet.conversation import Message, Setup, Speech, ToolCall, ToolResult
from duplexfleet.errors import FleetError
from duplexfleet_workers.models.voice.conversation.history import (
    MAX_ITEMS,
    ConversationHistory,
    HistoryEntry,
    Playback,
)
from duplexfleet_workers.models.voice.llm.tool_prompts import ToolCallDetector
from duplexfleet_workers.models.voice.prompt import Prompt, RollOffPoint, chat_messages, text_of
from duplexfleet_workers.models.voice.tts.clauses import ClauseSplitter, speakable


def clauses_of(pieces):
    splitter = ClauseSplitter()
    return [clause for piece in pieces for clause in splitter.feed(piece)] + splitter.flush()


@pytest.mark.parametrize(
    "marked",
    [
        "Yes, it is,| I think.| Really!| Why not?",
        'Sure, try "The Art of Travel"| by a French writer.',
        "Dr. Lee paid 1,000.50 at 10:30 on example.com.| Fine.",
        "Paris is a large city| and it is old.| It has many parks and gardens,| all free.",
        "The moon is a rocky body| in our sky that orbits the Earth| and shines by night for us.",
        "The old town hall is in a square of 40 by 60 m.",
        "Please remember to log in today.",
        "Steps:|\n1. Boil it.|\n2. Eat it",
        "你好\uff0c|很高兴见到你。|再见",
    ],
)
def test_speech_starts_at_the_first_clause_and_goes_on_by_sentences(marked):
    text = marked.replace("|", "")
    assert clauses_of(text) == clauses_of([text]) == marked.split("|")


@given(st.lists(st.text('ab 1.,!\n"', max_size=9) | st.just("x" * 300), max_size=30))
def test_clauses_join_to_the_text_and_none_is_long(pieces):
    clauses = clauses_of(pieces)
    assert "".join(clauses) == "".join(pieces)
    assert all(0 < len(clause) <= 241 for clause in clauses)


def test_markup_is_not_spoken():
    assert speakable("- **Big** [news](http://a.example) [[raw]] \U0001f600") == "Big news raw"
    assert speakable(" ... ") == ""
    assert (
        speakable("\u22125 * 2 \u2248 x, e.g. a.b.c.d.e.f.")
        == "-5 \u00d7 2 \u2248 x, e.g. a b c d e f"
    )


@given(
    st.lists(st.sampled_from(["a", " b", "<", "<tool", "_call", ">", "<tool_call>{"]), max_size=8)
)
def test_the_tag_that_begins_a_call_is_never_shown_and_nothing_else_is_lost(pieces):
    detector, shown = ToolCallDetector(), ""
    for piece in pieces:
        shown += "" if detector.has_seen_call else detector.feed(piece)
    before, tag, _ = "".join(pieces).partition("<tool_call>")
    assert (shown + detector.flush(), detector.has_seen_call) == (before, bool(tag))


ROLES = st.sampled_from(["user", "assistant", "system"])
CALL_IDS = st.sampled_from("xyz")
ITEMS = st.lists(
    st.builds(Message, st.just(""), ROLES, st.text("a", max_size=20))
    | st.builds(ToolCall, st.just(""), CALL_IDS, st.just("f"))
    | st.builds(ToolResult, st.just(""), CALL_IDS, st.just("done")),
    max_size=25,
)


def size_of(item):
    return len(text_of(item)) + 1


def fitting_items(items, budget, **setup):
    return Prompt(Setup(**setup), items, 1).fitting_items(size_of, budget)


@given(items=ITEMS, ratio=st.floats(0, 1))
def test_what_fits_is_the_instructions_and_the_newest_items(items, ratio):
    items = [Message("pin", "system", "Be kind."), Message("", "user", "Hi."), *items]
    pinned, *kept = fitting_items(items, 60, retention_ratio=ratio)
    assert (pinned, kept) == (items[0], items[-len(kept) :])
    assert sum(map(size_of, [pinned, *kept])) <= 60
    assert len(kept) == len(items) - 1 or sum(map(size_of, items)) > 60


def test_turns_roll_off_several_at_a_time_so_that_the_cache_stays_good():
    turns = [Message(str(n), ("user", "assistant")[n % 2], "123456789") for n in range(200)]
    starts = [fitting_items(turns[:end], 400)[0] for end in range(1, 200, 2)]
    assert {start.role for start in starts} == {"user"}
    assert len(set(starts)) < len(starts) / 5


@pytest.mark.parametrize(("setup", "kept_tokens"), [({}, 50), ({"retention_ratio": 0.5}, 190)])
def test_a_roll_off_leaves_little_to_read_again_unless_the_caller_wants_more(setup, kept_tokens):
    turns = [Message(str(n), ("user", "assistant")[n % 2], "123456789") for n in range(41)]
    kept = Prompt(Setup(**setup), turns, 1).fitting_items(size_of, 400, reprefill_tokens=60)
    assert sum(map(size_of, kept)) == kept_tokens


@pytest.mark.parametrize("question", [["The second one."], ["The", "second one."]])
def test_a_roll_off_keeps_the_answer_that_the_new_question_is_about(question):
    turns = [Message(str(n), ("user", "assistant")[n % 2], "123456789") for n in range(29)]
    turns += [Message("long", "assistant", "a" * 99), *(Message(q, "user", q) for q in question)]
    assert Prompt(Setup(), turns, 1).fitting_items(size_of, 400, reprefill_tokens=60) == turns[28:]


def test_a_roll_off_stays_while_the_history_forgets_its_oldest_items():
    turns = [Message(str(n), ("user", "assistant")[n % 2], "x" * (n * 7 % 19)) for n in range(600)]
    roll_off, starts = RollOffPoint(), []
    for end in range(201, 600, 2):
        prompt = Prompt(Setup(), turns[end - 201 : end], 1, roll_off=roll_off)
        starts.append(prompt.fitting_items(size_of, 400, reprefill_tokens=60)[0])
    assert len(set(starts)) < len(starts) / 10
    whole = Prompt(Setup(rolls_off=False), turns, 1, roll_off=roll_off)
    assert whole.fitting_items(size_of, 10**6) == turns


def test_a_turn_that_is_too_long_is_named_and_does_not_spoil_the_next():
    long = Message("", "user", "a" * 99)
    with pytest.raises(FleetError, match="last turn are 40 tokens over"):
        fitting_items([long], 60)
    assert fitting_items([long, short := Message("", "user", "Hi.")], 60) == [short]


@given(items=ITEMS)
def test_chat_messages_keep_the_rules_of_chat_templates(items):
    system, *messages = chat_messages("Be kind.", items)
    roles = [message["role"] for message in messages]
    assert (system["role"], "system" in roles) == ("system", False)
    assert all(a != b or a == "tool" for a, b in itertools.pairwise(roles))
    unanswered_ids = []
    for message in messages:
        if message["role"] == "tool":
            assert message["tool_call_id"] == unanswered_ids.pop(0)
        else:
            assert not unanswered_ids
            unanswered_ids = [call["id"] for call in message.get("tool_calls", ())]
    assert not unanswered_ids


def test_a_late_result_comes_last_and_is_never_cut_from_its_call():
    call, result = ToolCall("", "x", "f", "a" * 20), ToolResult("", "x", "b" * 50)
    items = [call, Message("", "user", "Well?"), Message("", "assistant", "Wait."), result]
    messages = chat_messages("", items)
    assert [message["role"] for message in messages] == ["user", "assistant", "tool"]
    with pytest.raises(FleetError, match="tokens over"):
        fitting_items([call, result], 60)


def test_a_text_that_ran_ahead_of_its_audio_was_not_heard_early():
    text, playback = "word " * 40, Playback()
    playback.add(1000, len(text))
    playback.cut(1000)
    heard = HistoryEntry(
        Message("", "assistant", "", Speech(text), "incomplete"), playback
    ).as_heard
    assert heard.words == "word word word word"


@pytest.mark.parametrize(
    ("status", "cut_ms", "is_partly_heard"),
    [
        ("completed", None, False),
        ("completed", 1000, False),
        ("completed", 500, True),
        ("incomplete", 1000, True),
        ("incomplete", 0, False),
    ],
)
def test_a_reply_is_partly_heard_if_some_of_its_words_are_missing(status, cut_ms, is_partly_heard):
    text = "It is a long way."
    playback = Playback(marks=[(1000, len(text))], cut_ms=cut_ms)
    entry = HistoryEntry(Message("", "assistant", "", Speech(text), status), playback)
    assert entry.is_partly_heard == is_partly_heard


def test_a_conversation_is_bounded_and_its_instructions_go_last():
    history = ConversationHistory()
    history.insert(HistoryEntry(Message("rules", "system", "Be kind.")))
    dropped = [history.insert(HistoryEntry(Message(str(n), "user"))) for n in range(MAX_ITEMS)]
    assert dropped[-2:] == [[], ["0"]]
    for name in "abc":
        history.insert(HistoryEntry(Message(name, "user", "x" * 200_000)))
    assert [entry.item.id for entry in history.entries] == ["rules", "b", "c"]
