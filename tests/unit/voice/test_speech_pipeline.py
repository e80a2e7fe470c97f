"""Speech that is made ahead of its reader, and the choice of its voice."""

import asyncio
import collections
import contextlib
import itertools
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplexfleet.conversation import Setup
from duplexfleet.errors import SetupError
from duplexfleet.events import CallDelta, Text
from duplexfleet_workers.models.voice.conversation.history import Playback
from duplexfleet_workers.models.voice.tts import pipeline
from duplexfleet_workers.models.voice.tts.clause_audio import MAX_BUFFERED_S, align
from duplexfleet_workers.models.voice.tts.pipeline import (
    MAX_CLAUSES_AHEAD,
    MAX_UNREAD_PIECES,
    SpeechPipeline,
)
from duplexfleet_workers.models.voice.tts.synthesizer import Synthesizer, Voice
from duplexfleet_workers.models.voice.tts.voices import parse_aliases

SESSION = types.SimpleNamespace(run_blocking=lambda call, *args: asyncio.sleep(0, call(*args)))


class Recording(Synthesizer):
    """Each character takes 100 samples, whose value is the number of the request."""

    id = "recording"
    rate_hz = 1000
    voices = Voice("amy", "en"), Voice("john", "en"), Voice("karl", "de")

    def __init__(self, **attributes):
        vars(self).update(attributes)
        self.requests, self.running = [], 0
        self.gates = collections.defaultdict(lambda: asyncio.sleep(0))

    async def synthesize(self, session, text, voice, speed):
        number = len(self.requests)
        self.requests.append((text, voice.name))
        self.running += 1
        try:
            await self.gates[number]
            yield np.full(100 * len(text), number, np.float32)
        finally:
            self.running -= 1


async def stream(pieces):
    for piece in pieces:
        if isinstance(piece, Exception):
            raise piece
        yield Text(piece) if isinstance(piece, str) else piece


def speaking(synthesizer, pieces, **setup):
    return contextlib.aclosing(
        SpeechPipeline(synthesizer).speak(SESSION, stream(pieces), Setup(**setup))
    )


async def outline(reply):
    return [
        piece.text if isinstance(piece, Text) else int(piece[0]) if np.ndim(piece) else piece
        async for piece in reply
    ]


async def until_idle():
    """Nothing here waits for a thread or a clock, so turns of the loop are all that it needs."""
    for _ in range(500):
        await asyncio.sleep(0)


def gate():
    return asyncio.get_running_loop().create_future()


async def test_speech_and_text_run_ahead_of_the_reader_but_only_so_far():
    synthesizer, sentences = Recording(), iter(["Go on! "] * 100)
    async with speaking(synthesizer, sentences) as reply:
        await anext(reply)
        await until_idle()
        assert len(synthesizer.requests) == 1 + MAX_CLAUSES_AHEAD
        assert 100 - len(list(sentences)) <= MAX_UNREAD_PIECES + 2


@pytest.mark.parametrize(("token_s", "is_held"), [(0.01, False), (1000, True)])
async def test_a_short_first_clause_waits_for_the_second_if_text_comes_slowly(
    monkeypatch, token_s, is_held
):
    monkeypatch.setattr(pipeline, "monotonic", itertools.count(0, token_s).__next__)
    monkeypatch.setattr(pipeline, "_MAX_HOLD_S", 3600)
    second, end = gate(), gate()

    async def text():
        for piece in ("I'm", " sorry", ", "):
            yield Text(piece)
        yield Text(await second)
        await end

    speech = SpeechPipeline(Recording()).speak(SESSION, text(), Setup())
    async with contextlib.aclosing(speech) as reply:
        assert await anext(reply) == Text("I'm sorry,")
        audio = asyncio.create_task(anext(reply))
        await until_idle()
        assert audio.done() != is_held
        second.set_result("I cannot! ")
        await until_idle()
        assert len(audio.result()) == 1000


async def test_a_server_gets_clauses_side_by_side_once_the_first_is_heard_and_order_is_kept():
    synthesizer, call = Recording(max_parallel_clauses=2), CallDelta("id", "f", "{}")
    synthesizer.gates.update({0: gate(), 1: gate()})
    async with speaking(synthesizer, ["One! Two! Three", call]) as reply:
        reading = asyncio.create_task(outline(reply))
        await until_idle()
        assert len(synthesizer.requests) == 1
        synthesizer.gates[0].set_result(None)
        await until_idle()
        assert (len(synthesizer.requests), synthesizer.running) == (3, 1)
        synthesizer.gates[1].set_result(None)
        assert await reading == ["One!", 0, " Two!", 1, " Three", 2, call]


async def test_closing_stops_the_clause_in_hand_and_starts_no_other():
    synthesizer = Recording()
    synthesizer.gates[1] = gate()
    async with speaking(synthesizer, ["One! Two! Three!"]) as reply:
        await anext(reply)
        await until_idle()
        assert (len(synthesizer.requests), synthesizer.running) == (2, 1)
    assert (len(synthesizer.requests), synthesizer.running) == (2, 0)


async def test_an_endless_clause_waits_for_its_reader():
    seconds = iter(range(10**6))

    async def endless(*_):
        for _ in seconds:
            yield np.zeros(1000, np.float32)

    async with speaking(Recording(synthesize=endless), ["Hum!"]) as reply:
        await anext(reply)
        await until_idle()
    assert next(seconds) == MAX_BUFFERED_S + 1


@pytest.mark.parametrize("failing", ["text", "speech"])
async def test_a_failure_ahead_comes_after_the_speech_before_it(failing):
    synthesizer, pieces, heard = Recording(), ["One!", OSError("gone")], []
    if failing == "speech":
        synthesizer.gates[1], pieces = gate(), ["One! Two! Three!"]
        synthesizer.gates[1].set_exception(OSError("gone"))

    async def listen(reply):
        async for piece in reply:
            heard.extend([] if isinstance(piece, Text) else [int(piece[0])])
            await until_idle()

    async with speaking(synthesizer, pieces) as reply:
        with pytest.raises(OSError, match="gone"):
            await listen(reply)
    assert heard == [0]


async def test_the_transcript_keeps_the_written_form_and_a_cut_falls_where_the_speech_was():
    synthesizer, playback, text = Recording(), Playback(), ""
    async with speaking(synthesizer, list("Pay $38.50 by noon today.")) as reply:
        async for piece in reply:
            if isinstance(piece, Text):
                text += piece.text
            else:
                playback.add(len(piece), len(text))
    spoken = "Pay thirty-eight dollars and fifty cents by noon today."
    assert (text, synthesizer.requests) == ("Pay $38.50 by noon today.", [(spoken, "amy")])
    assert playback.sent_ms == 100 * len(spoken)
    playback.cut(100 * spoken.index("noon"))
    assert playback.heard(text, is_all_sent=True) == "Pay $38.50 by"


async def test_clauses_can_be_kept_whole_and_written_forms_passed_on():
    synthesizer = Recording(reads_written_forms=True)
    async with speaking(synthesizer, ["Pay **$5** now!", " \U0001f600"], speaks_only=True) as reply:
        assert await outline(reply) == ["Pay **$5** now!", 0, " \U0001f600"]
    assert synthesizer.requests == [("Pay $5 now!", "amy")]


@given(st.text("ab1 *\n", min_size=1), st.text("ab ", min_size=1))
def test_spans_join_to_the_written_text(written, spoken):
    spans = align(written, spoken)
    assert "".join(span.text for span in spans) == written
    assert all(span.spoken_chars for span in spans[:-1])


@pytest.mark.parametrize(
    ("setup", "text", "request_"),
    [
        ({"voice": "john"}, "2", ("two", "john")),
        ({"voice": "john", "language": "en"}, "2", ("two", "john")),
        ({"voice": "john", "language": "de"}, "2", ("zwei", "karl")),
        ({"voice": "karl"}, "2", ("zwei", "karl")),
        ({"voice": "karl", "language": "en"}, "2", ("two", "amy")),
        ({"voice": "john", "language": "es"}, "Son 2", ("Son dos", "john")),
        ({"voice": "john", "language": "es"}, "There are 2", ("There are two", "john")),
    ],
)
async def test_the_voice_and_the_numbers_follow_the_callers_language(setup, text, request_):
    synthesizer = Recording()
    async with speaking(synthesizer, [text], **setup) as reply:
        await outline(reply)
    assert synthesizer.requests == [request_]


def test_aliases_name_the_workers_voices_in_any_case():
    aliases = parse_aliases(" Alloy = en_us-AMY, ash=Echo,", ["en_US-amy", "Echo"])
    assert [aliases[name] for name in ("alloy", "ash", "echo")] == ["en_US-amy", "Echo", "Echo"]


@given(st.text("ab=, ", max_size=12))
def test_aliases_lead_to_a_voice_or_are_refused_with_the_choices(listed):
    try:
        assert set(parse_aliases(listed, ["a", "B"]).values()) <= {"a", "B"}
    except SetupError as error:
        assert str(error).endswith("voices: a, B")  # noqa: PT017
