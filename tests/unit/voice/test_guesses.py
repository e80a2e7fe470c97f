"""Replies that are begun in a pause. Nothing here waits for a thread, and the clocks stand."""

import asyncio
import contextlib
import itertools
import random
import re
import types
import zlib
from unittest import mock

import numpy as np
import pytest

from duplexfleet import conversation
from duplexfleet import events as e
from duplexfleet.conversation import Change, Message
from duplexfleet.errors import Code, FleetError
from duplexfleet.timing.turn import FIRST_AUDIO, FIRST_CLAUSE, FIRST_TOKEN
from duplexfleet_workers.api import AudioSpec, ReplyModel
from duplexfleet_workers.models.voice import caller_wait
from duplexfleet_workers.models.voice.cascade import Cascade
from duplexfleet_workers.models.voice.conversation import (
    guess,
    history,
    responder,
    response_tracker,
)
from duplexfleet_workers.models.voice.guarded import GuardedReplyModel, GuardedSynthesizer
from duplexfleet_workers.models.voice.prompt import text_of
from duplexfleet_workers.models.voice.settings import VoiceSettings
from duplexfleet_workers.models.voice.stages import Stages
from duplexfleet_workers.models.voice.tts.pipeline import SpeechPipeline
from duplexfleet_workers.models.voice.tts.synthesizer import Synthesizer, Voice
from duplexfleet_workers.sdk import batching, stopwatch
from duplexfleet_workers.sdk.session import Session
from tests.support.level_speech import PHRASES, SEMANTIC_VAD, SERVER_VAD, LevelRecognizer, heard
from tests.support.moves import moved
from tests.support.offline import call
from tests.support.voice_stand_ins import SPEC, LoudnessVad, model_around, model_with
from tests.support.waiting import eventually

PAUSED = heard("Why?", 0.3)
SILENCE = heard(0.5)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=1000.0)
    for module in caller_wait, responder, response_tracker, stopwatch:
        monkeypatch.setattr(module, "monotonic", lambda: clock.now)
    monkeypatch.setattr(responder, "time", types.SimpleNamespace(time=lambda: clock.now))
    monkeypatch.setattr(Session, "run_blocking", lambda _, f, *args: asyncio.sleep(0, f(*args)))
    monkeypatch.setattr(guess, "_MAX_AGE_S", 600)
    return clock


class Writer(ReplyModel):
    """Says what it was asked. Each reply first waits for `may_write`."""

    id, takes_guesses = "writer", True

    def __init__(self):
        self.asked, self.running, self.may_write = [], 0, asyncio.Event()
        self.may_write.set()

    async def reply(self, session, prompt, meter):
        self.asked.append(" ".join(map(text_of, prompt.items)))
        self.running += 1
        try:
            await self.may_write.wait()
            async for piece in self.write(prompt, meter):
                yield piece
        finally:
            self.running -= 1

    async def write(self, prompt, meter):
        yield e.Text(f"You said {self.asked[-1]}")


class Speaker(Synthesizer):
    id, voices, takes_guesses = "speaker", (Voice("speaker"),), True

    def __init__(self):
        self.clauses = []

    async def synthesize(self, session, text, voice, speed):
        self.clauses.append(text)
        yield np.full(24_000, zlib.crc32(text.encode()) % 100 / 100, np.float32)


def cascade(writer, speaker=None, **flags):
    settings = VoiceSettings(**flags)
    language = GuardedReplyModel(writer, settings.stage("llm"), None)
    speech = SpeechPipeline(GuardedSynthesizer(speaker or Speaker(), settings.stage("tts"), None))
    reply_model = Cascade(language, speech, LevelRecognizer.id)
    guards = language.guard, speech.synthesizer.guard
    return model_with(
        Stages(SPEC.id, LoudnessVad(), LevelRecognizer(), reply_model, settings, speech, guards)
    )


async def step(session, *events):
    """Handle each event as the runtime does, and then let all tasks get as far as they can."""
    for event in events or [None]:
        if isinstance(event, e.Cancel):
            session.session.cancel_responses("client")
        try:
            await session.feed(*filter(None, [event]))
        except FleetError as error:
            session.session.announce(e.Error.of(error))
        while True:
            await asyncio.sleep(0)
            if not asyncio.get_running_loop()._ready:
                break


class Digester(Writer):
    """All that it does depends on all of its prompt. It may call a tool, refuse, or hang."""

    def __init__(self):
        super().__init__()
        self.guesses = []

    async def write(self, prompt, meter):
        if not prompt.wait.has_begun:
            self.guesses.append(prompt.wait)
        began_after = prompt.roll_off.after_id
        items = prompt.fitting_items(lambda item: 1, 4)
        digest = zlib.crc32(repr((prompt.setup, prompt.items, items, began_after)).encode())
        meter.input_tokens = digest % 1000
        pieces = [e.Text(f"Well, {digest}."), e.Text(" That is all!")]
        for piece in [e.CallDelta("call", "look_up", "{}")] if digest % 7 == 0 else pieces:
            if digest % 11 == meter.output_tokens:
                raise FleetError(Code.RESPONSE_FAILED, "refused")
            meter.output_tokens += 1
            yield piece
        if digest % 5 == 0:
            await asyncio.Future()


def random_events(chance, output):
    """Turns, with anything that a client can do between any two parts of them."""

    def others():
        item_id = chance.choice(["none", *(added.item.id for added in output.of(e.ItemAdded)[-3:])])
        choices = [
            e.Configure(Change.of(instructions=chance.choice("AB"))),
            e.Configure(Change.of(speaks=chance.random() < 0.5)),
            e.Configure(Change.of(language=chance.choice(["", "de"]))),
            e.CreateItem(Message("", "user", chance.choice(["", "Typed."]))),
            e.DeleteItem(item_id),
            e.TruncateItem(item_id, chance.randrange(1500)),
            e.PlaybackAck(chance.choice([300, 9000])),
            e.Respond(),
            e.Respond(Change.of(instructions="C")),
            e.Respond(is_aside=True),
            e.Cancel(),
            e.ClearAudio(),
            e.Commit(responds=chance.random() < 0.5),
        ]
        return chance.sample(choices, chance.choice([0, 0, 0, 1, 1, 2]))

    for _ in range(6):
        yield heard(chance.choice(PHRASES), 0.3)
        yield from others()
        if chance.random() < 0.7:
            # In short appends, since a reply that comes sooner may end earlier within a long one.
            yield from [heard(0.1)] * chance.choice([5, 5, 20])
            yield from others()
            yield from chance.choice([(), (e.Respond(),), (e.Commit(), e.Respond())])


async def everything_seen(seed, writer, **flags):
    """After each event: all the output with its usage, and the checkpoint."""
    chance, seen = random.Random(seed), []
    setup = chance.choice([SERVER_VAD, SEMANTIC_VAD]) | chance.choice(
        [{}, {}, {"creates_response": False}, {"detects_turns": False}, {"speaks": False}]
    )
    ids = types.SimpleNamespace(token_hex=lambda _, numbers=itertools.count(): next(numbers))  # noqa: B008
    with mock.patch.object(conversation, "secrets", ids):
        async with call(cascade(writer, **flags), **setup) as session:
            for event in random_events(chance, session.output):
                before = len(session.output)
                await step(session, event)
                output = re.sub(r"stages_ms=\{.*?\}", "", repr(session.output[before:]))
                seen.append((output, session.adapter.checkpoint()))
    return seen


async def test_no_guess_shows_in_any_event_usage_or_checkpoint(monkeypatch):
    monkeypatch.setattr(history, "MAX_ITEMS", 7)
    guesses = []
    for seed in range(60):
        plain, guessing = Digester(), Digester()
        expected = await everything_seen(seed, plain, llm_guesses="off")
        assert await everything_seen(seed, guessing) == expected, seed
        assert (plain.guesses, guessing.running) == ([], 0)
        guesses += guessing.guesses
    taken = sum(wait.has_begun for wait in guesses)
    assert min(taken, len(guesses) - taken) > 30


@pytest.mark.parametrize(
    ("setup", "rest"),
    [
        (SERVER_VAD, [SILENCE]),
        (SEMANTIC_VAD, [SILENCE]),
        (SERVER_VAD, [e.Configure(Change.of(speed=1.0)), e.Respond(is_aside=True), SILENCE]),
        (SERVER_VAD | {"creates_response": False}, [SILENCE, e.Respond()]),
        (SERVER_VAD | {"detects_turns": False}, [SILENCE, e.Commit(), e.Respond()]),
    ],
)
async def test_the_response_goes_on_from_a_right_guess(setup, rest):
    writer, speaker = Writer(), Speaker()
    async with call(cascade(writer, speaker), **setup) as session:
        await step(session, PAUSED)
        assert speaker.clauses == ["You said Why?"]
        assert [type(event) for event in session.output if e.Delta is type(event)] == []
        await step(session, *rest)
    assert session.output.texts()[-1] == "You said Why?"
    assert (writer.asked.count("Why?"), speaker.clauses.count("You said Why?")) == (1, 1)


@pytest.mark.parametrize(
    ("event", "asked_again"),
    [
        (heard("Stop."), []),
        (e.ClearAudio(), []),
        (e.Cancel(), ["Why?"]),
        (e.Configure(Change.of(instructions="Be kind.")), ["Why?"]),
        (e.CreateItem(Message("", "user", "Typed.")), ["Typed. Why?"]),
    ],
)
async def test_an_outdated_guess_stops_at_once(event, asked_again):
    (writer := Writer()).may_write.clear()
    async with call(cascade(writer), **SERVER_VAD) as session:
        await step(session, PAUSED, event)
        assert (writer.asked, writer.running) == (["Why?", *asked_again], len(asked_again))


@pytest.mark.parametrize(
    ("flags", "setup", "is_early"),
    [
        ({}, SERVER_VAD, True),
        ({}, SEMANTIC_VAD, False),
        ({"asr_adapter": "a:B"}, SERVER_VAD, False),
        ({"asr_adapter": "a:B", "asr_guesses": "on"}, SERVER_VAD, True),
    ],
)
async def test_recognition_starts_early_only_where_that_is_harmless(flags, setup, is_early):
    async with call(cascade(writer := Writer(), **flags), **setup) as session:
        await step(session, heard("Why?", 0.1, each_s=2))
        assert bool(writer.asked) == is_early


async def test_a_single_word_is_not_recognised_early():
    async with call(cascade(writer := Writer()), **SERVER_VAD) as session:
        await step(session, heard("Why?", 0.1))
        assert not writer.asked
        await step(session, heard(0.1))
        assert writer.asked == ["Why?"]
        await step(session, SILENCE)
    assert writer.asked == ["Why?"]


async def test_the_language_stage_counts_each_guess_once():
    async with call(model := cascade(Writer()), **SERVER_VAD) as session:
        await step(session, PAUSED, PAUSED, SILENCE, PAUSED)
    counts = [(g.health.guesses_kept, g.health.guesses_dropped) for g in model.stages.guards]
    assert counts == [(1, 2), (0, 0)]


async def test_words_that_will_go_on_are_guessed_at_only_late_in_their_silence():
    async with call(cascade(writer := Writer()), **SEMANTIC_VAD) as session:
        await step(session, heard("My number is", 1.2))
        assert not writer.asked
        await step(session, heard(0.4))
        assert (writer.asked, session.output.of(e.SpeechStopped)) == (["My number is"], [])


@pytest.mark.parametrize(
    ("declared", "flags", "asked"),
    [
        ((False, True), {}, (0, 0)),
        ((True, False), {}, (1, 0)),
        ((True, True), {"llm_guesses": "off"}, (0, 0)),
        ((True, True), {"tts_guesses": "off"}, (1, 0)),
        ((False, False), {"llm_guesses": "on", "tts_guesses": "on"}, (1, 1)),
    ],
)
async def test_a_stage_gets_a_guess_only_if_it_or_the_operator_says_so(declared, flags, asked):
    assert (ReplyModel.takes_guesses, Synthesizer.takes_guesses) == (False, False)
    writer, speaker = Writer(), Speaker()
    writer.takes_guesses, speaker.takes_guesses = declared
    async with call(cascade(writer, speaker, **flags), **SERVER_VAD) as session:
        await step(session, PAUSED)
        assert (len(writer.asked), len(speaker.clauses)) == asked
        await step(session, SILENCE)
    assert (len(writer.asked), speaker.clauses) == (1, ["You said Why?"])


async def test_a_client_that_left_its_last_turn_unanswered_gets_no_guess():
    model = cascade(writer := Writer())
    async with call(model, **SERVER_VAD, creates_response=False) as session:
        await step(session, PAUSED, SILENCE, PAUSED, SILENCE)
        assert writer.asked == ["Why?"]
        await step(session, e.Respond(), PAUSED)
        assert len(writer.asked) == 3


async def test_a_guess_that_no_response_takes_expires_and_is_not_repeated(monkeypatch):
    monkeypatch.setattr(guess, "_MAX_AGE_S", 0.01)
    (writer := Writer()).may_write.clear()
    async with call(cascade(writer), **SERVER_VAD, detects_turns=False) as session:
        await session.feed(PAUSED)
        await eventually(lambda: writer.asked and not writer.running)
        writer.may_write.set()
        await step(session, SILENCE)
        assert len(writer.asked) == 1
        assert await session.settle(e.Commit(responds=True)) == ["You said Why?"]


async def test_a_guess_that_is_wholly_written_expires_too(monkeypatch):
    monkeypatch.setattr(guess, "_MAX_AGE_S", 0.05)
    dropped = []
    monkeypatch.setattr(Stages, "count_guess", lambda _, is_kept: dropped.append(not is_kept))
    model = cascade(writer := Writer())
    async with call(model, **SERVER_VAD, detects_turns=False, speaks=False) as session:
        await session.feed(PAUSED)
        await eventually(lambda: dropped)
        await session.settle(e.Commit(responds=True))
        assert (dropped, len(writer.asked)) == ([True], 2)


@pytest.mark.parametrize("is_hung_up", [False, True])
async def test_no_guess_begins_while_another_caller_waits(is_hung_up):
    (writer := Writer()).may_write.clear()
    model = cascade(writer)
    async with call(model, **SERVER_VAD) as second, contextlib.AsyncExitStack() as stack:
        first = await stack.enter_async_context(call(model))
        await step(first, e.Respond())
        await step(second, PAUSED)
        assert writer.asked == [""]
        if is_hung_up:
            await stack.aclose()
        writer.may_write.set()
        await step(second, None, heard(0.05))
        assert writer.asked == ["", "Why?"]


@pytest.mark.parametrize(
    ("piece", "pieces_made"), [(e.Text("a"), guess.MAX_UNREAD_PIECES), (np.zeros(9, np.int16), 1)]
)
async def test_a_guess_reads_only_so_far(piece, pieces_made):
    made = []

    class Talker(Writer):
        audio = AudioSpec(24_000)

        async def write(self, prompt, meter):
            while len(made) < 100:
                made.append(piece)
                yield piece

    async with call(model_around(Talker()), **SERVER_VAD) as session:
        await step(session, PAUSED)
        assert len(made) == pieces_made
        await step(session, SILENCE)
    assert len(session.output.of(e.Delta)) == 100


@pytest.mark.parametrize(("first_token_s", "first_token_ms"), [(-0.1, 0), (0.2, 200)])
async def test_the_wait_counts_only_the_work_that_is_left(clock, first_token_s, first_token_ms):
    may_finish = asyncio.Event()

    class Slow(Writer):
        async def write(self, prompt, meter):
            yield e.Text("Well")
            await may_finish.wait()
            yield e.Text("!")

    (writer := Slow()).may_write.clear()
    async with call(cascade(writer), **SERVER_VAD) as session:
        await step(session, PAUSED)
        actions = {first_token_s: writer.may_write.set, 0: None, 0.5: may_finish.set}
        for at_s, action in sorted(actions.items()):
            clock.now = 1001 + at_s
            await step(session, action() if action else SILENCE)
    stages_ms = session.output.of(e.Delta)[1].stages_ms
    assert stages_ms.get(FIRST_TOKEN, 0) == first_token_ms
    assert (stages_ms[FIRST_CLAUSE], stages_ms[FIRST_AUDIO]) == (500 - first_token_ms, 0)
    assert sum(stages_ms.values()) == 500


@pytest.mark.parametrize("guesses", ["on", "off"])
async def test_a_replys_work_is_due_by_its_callers_playback(clock, guesses):
    due_at, may_go_on = [], asyncio.Event()

    class TwoParts(Writer):
        async def write(self, prompt, meter):
            yield e.Text("One!")
            await may_go_on.wait()
            yield e.Text(" Two!")
            await asyncio.Future()

    class Timed(Speaker):
        async def synthesize(self, session, text, voice, speed):
            own_time = batching.work_due_at.get()()
            due_at.append(own_time and own_time - clock.now)
            yield np.zeros(5 * 24_000, np.float32)

    async with call(cascade(TwoParts(), Timed(), llm_guesses=guesses), **SERVER_VAD) as session:
        await step(session, PAUSED, SILENCE)
        clock.now += 1
        await step(session, may_go_on.set())
    assert due_at == [0.25 if guesses == "on" else None, 5 - 1 - 2.5]


async def test_a_move_at_any_wait_of_a_guess_changes_no_answer():
    script = [PAUSED, *[heard(0.02)] * 8, heard("Stop.", 0.2), *[heard(0.02)] * 20, e.Finish()]
    for seed in range(15):
        model = cascade(writer := Writer())
        output = await moved(model, script, seed, moves=6, waits=40, **SERVER_VAD)
        assert output.texts() == ["You said Why? Stop."]
        assert writer.running == 0
