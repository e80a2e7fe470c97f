"""Taking turns, with a recogniser that reads its words from how loud a sound is."""

import asyncio

import numpy as np
import pytest

from duplexfleet import events as e
from duplexfleet.conversation import Change, Message, Setup, ToolCall, ToolResult
from duplexfleet_workers.api import ReplyModel
from duplexfleet_workers.models.voice.cascade import Cascade
from duplexfleet_workers.models.voice.conversation import responder, turn_detector, turn_timeout
from duplexfleet_workers.models.voice.prompt import chat_messages
from duplexfleet_workers.models.voice.settings import VoiceSettings
from duplexfleet_workers.models.voice.stages import Stages
from duplexfleet_workers.models.voice.tts.pipeline import SpeechPipeline
from duplexfleet_workers.models.voice.tts.synthesizer import Synthesizer, Voice
from tests.support.level_speech import COUGH, SEMANTIC_VAD, SERVER_VAD, LevelRecognizer, heard
from tests.support.moves import moved
from tests.support.offline import call
from tests.support.voice_stand_ins import SPEC, LoudnessVad, model_with
from tests.support.waiting import eventually

SENTENCES = "The first sentence.", " The second sentence.", " The third sentence."
SENTENCE_MS = 60_000  # No test lasts until one has been played.


class SlowSpeaker(Synthesizer):
    id, voices, rate_hz = "slow", (Voice("slow"),), 8000

    async def synthesize(self, session, text, voice, speed):
        yield np.zeros(8 * SENTENCE_MS, np.float32)


class Writer(ReplyModel):
    """Writes `sentences`, and stops before the one at `stops_at` for as long as that is set."""

    id = "writer"

    def __init__(self):
        self.sentences, self.stops_at, self.prompts = SENTENCES, None, []

    async def reply(self, session, prompt, meter):
        self.prompts.append(prompt)
        for number, sentence in enumerate(self.sentences):
            if number == self.stops_at:
                if isinstance(sentence, str):
                    yield e.Text(" ")
                await asyncio.Future()
            yield e.Text(sentence) if isinstance(sentence, str) else sentence

    @property
    def last_messages(self):
        return [(m["role"], m["content"]) for m in chat_messages("", self.prompts[-1].items)]


@pytest.fixture
def writer():
    return Writer()


@pytest.fixture
def model(writer):
    speech = SpeechPipeline(SlowSpeaker())
    reply_model = Cascade(writer, speech, LevelRecognizer.id)
    return model_with(
        Stages(SPEC.id, LoudnessVad(), LevelRecognizer(), reply_model, VoiceSettings(), speech)
    )


def transcripts(output):
    return [done.text for done in output.of(e.TranscriptDone)]


def replies(output):
    return [a.item for a in output.of(e.ItemAdded) if getattr(a.item, "role", "") == "assistant"]


async def until_sent(session, sentences):
    def sent_ms():
        chunks = [
            d.content.data for d in session.output.of(e.Delta) if isinstance(d.content, e.Audio)
        ]
        return Setup().output_format.duration_ms(sum(map(len, chunks)))

    await eventually(lambda: sent_ms() > sentences * SENTENCE_MS - 500)


async def answered(session, *events):
    count = len(session.output.of(e.ResponseEnded))
    await session.feed(*events)
    await eventually(lambda: len(session.output.of(e.ResponseEnded)) > count)


@pytest.mark.parametrize(
    ("phrase", "silence_ms"),
    [("Why?", 455), ("Tell me more.", 700), ("555.", 1260), ("My number is", 2100), (COUGH, 700)],
)
@pytest.mark.parametrize("append_bytes", [640, 10**6])
async def test_the_words_set_the_closing_silence(model, phrase, silence_ms, append_bytes):
    data = heard(phrase, 3).data
    async with call(model, **SEMANTIC_VAD, creates_response=False) as session:
        for start in range(0, len(data), append_bytes):
            await session.feed(e.Audio(data[start : start + append_bytes]))
    (stopped,) = session.output.of(e.SpeechStopped)
    assert 0 <= stopped.audio_end_ms - 400 - silence_ms <= 64


@pytest.mark.parametrize(("setup", "turns"), [(SEMANTIC_VAD, 1), (SERVER_VAD, 4)])
async def test_only_the_timer_cuts_a_number_at_its_pauses(model, setup, turns):
    async with call(model, **setup, creates_response=False) as session:
        await session.settle(heard("My number is", 1.2, "555.", 0.8, "01.", 0.8, "42.", 2))
    assert len(transcripts(session.output)) == turns
    assert " ".join(transcripts(session.output)) == "My number is 555. 01. 42."


async def test_a_move_in_a_pause_changes_no_judgement(model):
    script = [heard("My number is", 1.2, "555.", 1.5), heard("Why?", 0.6, "Stop.", 1), e.Finish()]
    for seed in range(10):
        setup = SEMANTIC_VAD | {"creates_response": False}
        output = await moved(model, script, seed, moves=12, waits=30, **setup)
        assert transcripts(output) == ["My number is 555.", "Why?", "Stop."]


@pytest.mark.parametrize("stops_at", [0, 1, None])
async def test_a_caller_who_goes_on_as_the_answer_begins_has_one_turn(
    model, writer, stops_at, monkeypatch
):
    monkeypatch.setattr(responder, "_REPLY_START_S", SENTENCE_MS / 1000)
    writer.stops_at = stops_at
    async with call(model, **SEMANTIC_VAD) as session:
        await session.feed(heard("Why?", 0.6))
        await eventually(lambda: writer.prompts)
        await until_sent(session, 3 if stops_at is None else stops_at)
        writer.stops_at = None
        await session.settle(heard("Tell me more.", 1))
    assert writer.last_messages == [("user", "Why?\nTell me more.")]


@pytest.mark.parametrize("sound", [COUGH, "Yes."])
@pytest.mark.parametrize("stops_at", [1, None])
async def test_a_cough_or_a_yes_during_a_reply_sends_no_event(model, writer, sound, stops_at):
    writer.stops_at = stops_at
    async with call(model, **SEMANTIC_VAD) as session:
        await session.feed(heard("Why?", 1))
        await until_sent(session, stops_at or 3)
        await eventually(lambda: stops_at or session.output.of(e.ResponseEnded))
        before = len(session.output)
        await session.feed(heard(sound, 0.3, sound, 1))
        assert all(isinstance(event, e.Delta) for event in session.output[before:])
        await session.feed(heard("Stop.", 0.4))
        assert len(session.output.of(e.SpeechStarted)) == 2
        writer.stops_at = None
        await session.settle(heard(1))
    assert transcripts(session.output) == ["Why?", "Stop."]


async def test_long_speech_interrupts_before_it_is_recognised(model, writer):
    writer.stops_at = 1
    async with call(model, **SEMANTIC_VAD) as session:
        await session.feed(heard("Why?", 1))
        await until_sent(session, 1)
        await session.feed(heard("Yes.", each_s=0.6))
        assert not session.output.of(e.ResponseEnded)
        await session.feed(heard("Yes.", each_s=0.4))
        assert session.output.of(e.ResponseEnded)[0].reason == "turn_detected"


async def test_a_yes_is_an_answer_once_the_reply_has_been_played(model):
    async with call(model, **SEMANTIC_VAD) as session:
        await answered(session, heard("Why?", 1))
        await session.settle(heard("Yes.", 0.3), e.PlaybackAck(3 * SENTENCE_MS), heard(1))
    assert transcripts(session.output) == ["Why?", "Yes."]
    assert len(session.output.of(e.SpeechStarted)) == 2


async def cough_at(session, played_sentences):
    """As a stock client does it: the reply is truncated when speech starts."""
    item_id = replies(session.output)[-1].id
    await session.feed(heard(COUGH), e.TruncateItem(item_id, round(played_sentences * SENTENCE_MS)))


async def test_the_rest_of_a_whole_reply_is_spoken_after_each_cough(model, writer):
    async with call(model, **SERVER_VAD) as session:
        await answered(session, heard("Why?", 1))
        for _ in range(2):
            await cough_at(session, 1.5)
            await answered(session, heard(1))
    expected = ["".join(SENTENCES[first:]).strip() for first in range(3)]
    assert (session.output.texts(), len(writer.prompts)) == (expected, 1)


@pytest.mark.parametrize("rewritten", [SENTENCES, ("Other words.", " And more.")])
async def test_an_unfinished_reply_is_written_again_from_its_own_prompt(model, writer, rewritten):
    writer.stops_at = 2
    async with call(model, **SERVER_VAD) as first:
        await first.feed(e.Respond(Change.of(instructions="Greet the caller.")))
        await until_sent(first, 2)
        await cough_at(first, 1.5)
        checkpoint = first.adapter.checkpoint()
    writer.stops_at, writer.sentences = None, rewritten
    async with call(model, checkpoint) as second:
        (said,) = await second.settle(heard(1))
    assert said == "".join(rewritten).removeprefix(SENTENCES[0]).strip()
    assert (writer.prompts[-1].setup.instructions, writer.last_messages[1:]) == (
        "Greet the caller.",
        [],
    )


async def test_the_rest_of_a_reply_survives_another_cough_and_a_move(model, writer):
    writer.stops_at = 2
    async with call(model, **SERVER_VAD) as first:
        await first.feed(heard("Why?", 1))
        await until_sent(first, 2)
        await cough_at(first, 1.5)
        writer.stops_at = 0
        for prompts in (2, 3):
            await first.feed(heard(COUGH, 1))
            await eventually(lambda: len(writer.prompts) == prompts)  # noqa: B023
        checkpoint = first.adapter.checkpoint()
    writer.stops_at = None
    async with call(model, checkpoint) as second:
        assert await second.settle() == ["".join(SENTENCES[1:]).strip()]


async def test_a_successor_knows_that_a_reply_is_still_playing(model):
    async with call(model, **SEMANTIC_VAD) as first:
        await answered(first, heard("Why?", 1))
        checkpoint = first.adapter.checkpoint()
    async with call(model, checkpoint) as second:
        await second.settle(
            heard("Yes.", 1), heard("Yes.")
        )  # The audio of the last one just stops.
    assert second.output == []


@pytest.mark.parametrize("words", [(), ("Let me see.",)])
async def test_a_tool_call_that_a_cough_cuts_off_is_made_again(model, writer, words):
    halves = e.CallDelta("call", "look_up", '{"city"'), e.CallDelta("call", "look_up", ': "Oslo"}')
    writer.sentences, writer.stops_at = (*words, *halves), len(words) + 1
    async with call(model, **SERVER_VAD) as session:
        await session.feed(heard("Why?", 1))
        await eventually(lambda: halves[0] in [d.content for d in session.output.of(e.Delta)])
        writer.stops_at = None
        await session.settle(heard(COUGH, 1))
    (made,) = session.output.of(e.ResponseEnded)[-1].summary.items
    assert (made.arguments, writer.last_messages) == ('{"city": "Oslo"}', [("user", "Why?")])


async def test_a_stalled_recogniser_holds_up_no_input(model, monkeypatch):
    monkeypatch.setattr(turn_detector, "_MAX_WORDS_WAIT_S", 0.01)
    monkeypatch.setattr(LevelRecognizer, "transcribe", lambda *_: asyncio.Future())
    async with call(model, **SEMANTIC_VAD) as session:
        await session.feed(heard("My number is", 1))
        assert session.output.of(e.SpeechStopped)


async def test_a_cough_does_not_cost_the_answer_to_a_tools_result(model, writer):
    writer.stops_at = 0
    tool_use = ToolCall("", "call", "look_up", "{}"), ToolResult("", "call", "Sunny.")
    async with call(model, **SERVER_VAD) as session:
        await session.feed(*map(e.CreateItem, (Message("", "user", "Weather?"), *tool_use)))
        await session.feed(e.Respond(), heard(COUGH))
        writer.stops_at = None
        assert await session.settle(heard(1)) == ["".join(SENTENCES)]


@pytest.mark.parametrize("was_stopped", [False, True])
async def test_a_cough_brings_back_no_reply_that_was_heard_or_stopped(model, was_stopped):
    async with call(model, **SERVER_VAD) as session:
        await answered(session, heard("Why?", 1))
        if was_stopped:
            await session.feed(e.TruncateItem(replies(session.output)[0].id, SENTENCE_MS))
        said = await session.settle(heard(COUGH, 1, COUGH, 1))
    assert "".join(said) == "".join(SENTENCES)


@pytest.mark.parametrize("setup", [SERVER_VAD, SEMANTIC_VAD])
async def test_the_clock_ends_a_turn_whose_audio_stops_even_across_a_move(
    model, setup, monkeypatch
):
    monkeypatch.setattr(turn_timeout, "_GRACE_S", 0.01)
    monkeypatch.setattr(turn_timeout, "_MAX_APPEND_S", 0)
    async with call(model, **setup | {"silence_duration_ms": 50}) as first:
        await first.feed(heard("Why?"))
        checkpoint = first.adapter.checkpoint()
        await answered(first)
    async with call(model, checkpoint) as second:
        await answered(second)
    for output in first.output, second.output:
        assert (transcripts(output), len(output.of(e.SpeechStopped))) == (["Why?"], 1)


async def test_an_upload_is_not_late_and_hides_no_later_backlog(model, monkeypatch):
    late = []

    async def append(length_s, arrived_ago_s):
        session.session.on_input(now_us - round(1e6 * arrived_ago_s))
        await session.feed(heard(length_s))

    monkeypatch.setattr("duplexfleet_workers.sdk.session.time_ns", lambda: 1000 * now_us)
    now_us = 10**15
    async with call(model, **SERVER_VAD) as session:
        monkeypatch.setattr(session.session, "report_late", late.append)
        await append(10, arrived_ago_s=2)
        now_us += 4 * 10**6
        await append(0.02, arrived_ago_s=3)
    assert late == [0, 1]
