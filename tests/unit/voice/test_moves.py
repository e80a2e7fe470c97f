"""Moving a conversation, with stand-ins whose every word depends on all that they were given."""

import asyncio

import numpy as np
import pytest

from duplexfleet import events as e
from duplexfleet.conversation import Message, Speech
from duplexfleet.media import audio
from duplexfleet.media.formats import PCM_24K
from duplexfleet_workers.api import AudioSpec, ReplyModel
from tests.support.moves import cut_short, moved, served
from tests.support.voice_stand_ins import model_around
from tests.support.waiting import eventually


class Reciter(ReplyModel):
    """Recites its prompt, so that the reply changes if any item does."""

    id, audio = "reciter", AudioSpec(24_000)

    def __init__(self, listens):
        self.listens = listens

    async def reply(self, session, prompt, meter):
        for item in prompt.items:
            recording = prompt.recordings.get(item.id)
            heard = item.words if recording is None else f"{len(recording)} samples"
            yield e.Text(f"[{heard if item.role == 'user' else len(item.words)}]")
            yield np.zeros(24_000, np.float32)


def sound(*seconds):
    """Alternating silence and speech, of these lengths."""
    runs = [np.full(round(s * 24_000), n % 2 * 0.5, np.float32) for n, s in enumerate(seconds)]
    return audio.encode(np.concatenate(runs), PCM_24K)


def has_said(count):
    return lambda output: len(output.texts()) >= count


def has_transcribed(count):
    return lambda output: len(output.of(e.TranscriptDone)) >= count


def input_events(output):
    marks = [m.audio_start_ms for m in output.of(e.SpeechStarted)]
    marks += [m.audio_end_ms for m in output.of(e.SpeechStopped)]
    texts = [[t.text for t in output.of(kind)] for kind in (e.TranscriptDelta, e.TranscriptDone)]
    return marks, texts, len(output.of(e.Committed)), output.of(e.Error)


def conversation(output):
    """The items as a client knows them. Each is added once, and done once."""
    items, asides = {}, {s.index for s in output.of(e.ResponseStarted) if s.summary.is_aside}
    for event in output:
        match event:
            case e.ItemAdded(index=index) | e.ItemDone(index=index) if index in asides:
                pass
            case e.ItemAdded(item):
                assert items.setdefault(item.id, item) is item
            case e.ItemDone(item):
                assert items[item.id].status == "in_progress" or item.role == "user"
                items[item.id] = item
            case e.ItemDeleted(item_id):
                assert items.pop(item_id).status == "incomplete"
            case e.TranscriptDone(item_id):
                assert item_id in items
    assert len(output.of(e.ItemAdded)) == len(output.of(e.ItemDone))
    return [(item.role, item.words, item.status) for item in items.values()]


@pytest.mark.parametrize("listens", [False, True])
async def test_a_move_at_any_wait_loses_no_word_and_a_reply_is_made_again(listens):
    model, remade = model_around(Reciter(listens)), 0
    upload = Message("upload", "user", speech=Speech(audio=sound(0.2, 1, 1.3, 0.7, 0.9)))
    second = sound(0, 1.5, 1)
    script = [e.Audio(sound(0.6, 1.2, 0.3)), e.Audio(second[:48_001]), e.Audio(second[48_001:])]
    script += [has_said(1), has_transcribed(1), e.CreateItem(upload), has_transcribed(2)]
    script += [e.Respond(), has_said(2), e.Respond(items=(upload,), is_aside=True), has_said(3)]
    script += [e.Audio(sound(0.1, 0.4)), e.ClearAudio(), e.Audio(sound(0.5, 1.6)), e.Finish()]
    setup = {"reports_transcripts": True, "live_transcripts": True}
    undisturbed = await moved(model, script, **setup)
    assert (len(undisturbed.texts()), len(undisturbed.of(e.Error))) == (4, 0)
    # Where a move falls also depends on threads' timing, so go on until enough have hit a reply.
    for seed in range(100):
        if seed >= 20 and remade > 10:
            break
        output = await moved(model, script, seed, moves=15, waits=8 + seed % 20, **setup)
        assert output.texts() == undisturbed.texts()
        assert input_events(output) == input_events(undisturbed)
        assert conversation(output) == conversation(undisturbed)
        assert len(output.of(e.ResponseEnded)) == 4 + len(cut_short(output))
        remade += len(cut_short(output))
    assert remade > 10


async def test_a_reply_that_is_cut_short_closes_its_item_and_its_playback_cuts_no_other():
    model, question = model_around(Reciter(listens=False)), e.CreateItem(Message("", "user", "Hi."))
    async with served(model) as old:
        await old.settle(question, e.Respond())
        await old.feed(question, e.Respond())
        while len(old.output.of(e.ItemAdded)) < 4:
            await asyncio.sleep(0)
        stored, item = old.checkpoint(), old.output.of(e.ItemAdded)[-1]
    async with served(model, stored) as successor:
        lost_id = item.item.id
        await successor.settle(
            e.PlaybackAck(0), e.PlaybackAck(0, lost_id), e.TruncateItem(lost_id, 10)
        )
        earlier_reply = successor.adapter._history.entries[1].as_heard
    done, deleted, ended, *_ = successor.output
    unfinished = item.item.but(speech=Speech("[Hi.]"), status="incomplete")
    assert (done, deleted) == (
        e.ItemDone(unfinished, item.previous_id, 2),
        e.ItemDeleted(unfinished.id),
    )
    assert (ended.index, ended.reason, ended.summary.items) == (2, e.MOVED, (unfinished,))
    assert earlier_reply.words == "[Hi.]"
    assert successor.output.of(e.ItemTruncated) == [e.ItemTruncated(lost_id, 10)]
    assert successor.output.of(e.Error) == []


@pytest.mark.parametrize("listens", [False, True])
async def test_stored_audio_only_grows_at_its_end(listens):
    async with served(model_around(Reciter(listens))) as call:
        await call.feed(e.Audio(sound(0, 2, 1)), e.Audio(sound(0, 1)))
        await eventually(lambda: call.output.of(e.ResponseEnded))
        for _ in range(5):
            before = call.checkpoint().parts
            await call.feed(e.Audio(sound(0, 1)))
            after = call.checkpoint().parts
            rewritten = [p for name, p in after.items() if not p.startswith(before[name])]
            assert sum(map(len, rewritten)) < 20_000 < len(after["tape"]) - len(before["tape"])
    assert any(name.startswith("recording") for name in after) == listens
