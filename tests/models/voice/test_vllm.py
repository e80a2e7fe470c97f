"""vLLM's protocol, used as its example clients use it: upload everything, then read."""

import base64

import numpy as np
import pytest

from duplexfleet.media import audio
from duplexfleet.media.formats import PCM_16K
from tests.support import llm_servers as llm
from tests.support.processes import QUICK
from tests.support.realtime import plain_call, utterance
from tests.support.speech import say, words
from tests.support.tiny_omni import WORDS, write_checkpoint
from tests.support.waiting import eventually
from tests.support.wire import b64, dial, types

pytestmark = pytest.mark.slow

QUESTION = "What is the capital of France?"
SPEECH = (
    "The morning train left the station at seven and crossed the river in the rain. "
    "Most of the people on board were reading the news or looking out of the window. "
    "A small boy asked his mother why the sky was so dark in the middle of the summer. "
    "She told him that a storm was coming from the west and would be gone before lunch. "
    "When they reached the city the streets were wet and the shops were just opening. "
    "They bought some bread and cheese at the market and walked down to the old harbor. "
    "There they watched the boats come in until the sun came out behind the hills. "
    "In the evening they went home again and the boy fell asleep on the way."
)


async def upload(wire, pcm):
    for start in range(0, len(pcm), 4096):
        await wire.send("input_audio_buffer.append", audio=b64(pcm[start : start + 4096]))


async def round_of(wire, pcm, last="response.audio.done"):
    await wire.send("input_audio_buffer.commit")
    await upload(wire, pcm)
    await wire.send("input_audio_buffer.commit", final=True)
    return await wire.until(last)


def question():
    return utterance(QUESTION, PCM_16K, after_s=0)


def text_of(events):
    return "".join(event["delta"] for event in events if event["type"] == "transcription.delta")


async def test_rounds_give_text_and_audio_and_share_a_history(scripted):
    scripted.llm.answer(llm.say("It is Paris."), llm.finish(prompt_tokens=20, completion_tokens=4))
    async with plain_call(scripted.gateway) as wire:
        assert wire.greeting["id"].startswith("sess")
        assert isinstance(wire.greeting["created"], int)
        await wire.send("session.update", model="scripted")
        *deltas, done, last = events = await round_of(wire, question())
        await round_of(wire, question())
    assert set(types(deltas)) == {"transcription.delta", "response.audio.delta"}
    usage = {"prompt_tokens": 20, "completion_tokens": 4, "total_tokens": 24}
    assert done == {"type": "transcription.done", "text": text_of(events), "usage": usage}
    assert (done["text"], last["has_audio"]) == ("It is Paris.", True)
    sounds = [event for event in deltas if "audio" in event]
    assert {(event["format"], event["sample_rate_hz"]) for event in sounds} == {("pcm16", 24_000)}
    assert 24_000 < sum(len(base64.b64decode(event["audio"])) for event in sounds) < 96_000
    said = [words(message["content"]) for message in scripted.llm.requests[1]["messages"][1:]]
    assert said == [words(QUESTION), words("It is Paris."), words(QUESTION)]


async def test_a_flag_and_a_query_parameter_choose_the_names_of_audio_events(scripted):
    gateway = scripted.fleet.gateway("--audio-event-names", "output_audio")
    for query, prefixes in [
        ({}, {"response.output_audio"}),
        ({"audio_event_names": "both"}, {"response.audio", "response.output_audio"}),
    ]:
        async with plain_call(gateway, **query) as wire:
            await wire.send("session.update", model="voice")
            kinds = types(await round_of(wire, question(), "response.output_audio.done"))
        expected = {f"{prefix}.{end}" for prefix in prefixes for end in ("delta", "done")}
        assert {kind for kind in kinds if kind.startswith("response.")} == expected
    async with plain_call(gateway, audio_event_names="new") as wire:
        assert wire.greeting["error"]["param"] == "audio_event_names"


async def test_errors_are_flat_and_leave_the_socket_open(scripted):
    async with plain_call(scripted.gateway) as wire:

        async def code_for(kind, **fields):
            await wire.send(kind, **fields)
            error = await wire.receive()
            assert (error["type"], type(error["error"])) == ("error", str)
            return error["code"]

        assert await code_for("session.update", model="absent") == "model_not_found"
        assert await code_for("input_audio_buffer.commit") == "model_not_validated"
        assert await code_for("session.update") == "invalid_event"
        assert await code_for("session.update", model="absent") == "model_not_found"
        await wire.send("session.update", model="scripted")
        await wire.send("input_audio_buffer.commit", final=True)  # Alone, it starts nothing.
        await wire.send("input_audio_buffer.commit")
        for bad in ("", "*", None):
            assert await code_for("input_audio_buffer.append", audio=bad) == "invalid_audio"
        assert await code_for("response.create") == "unknown_event"
        await wire.socket.send("{")
        assert (await wire.receive())["code"] == "invalid_json"
        assert await code_for("session.update", model="absent") == "model_not_found"
        assert text_of(await round_of(wire, question())) == "All right."
        await upload(wire, utterance("This is left over.", PCM_16K))
        await wire.send("input_audio_buffer.commit", final=True)
        await upload(wire, question())
        await round_of(wire, b"")
    assert words(scripted.llm.requests[-1]["messages"][-1]["content"]) == words(QUESTION)


async def test_the_closing_event_follows_an_error_too(scripted):
    scripted.llm.answer(llm.say("Well then, let me"), llm.drop)
    async with plain_call(scripted.gateway, duplex=0, model="voice") as wire:
        error, last = await round_of(wire, b"")
        assert (error["code"], last["has_audio"]) == ("invalid_audio", False)
        *_, error, last = await round_of(wire, question())
        assert (error["code"], last["has_audio"]) == ("processing_error", True)
        done, last = await round_of(wire, bytes(32_000))
        assert (done["text"], last["has_audio"]) == ("", False)


async def test_transcribe_streams_an_utterance_longer_than_whispers_window(scripted):
    samples = say(SPEECH)
    assert len(samples) > 33 * 16_000
    pcm = audio.encode(samples, PCM_16K)
    assert list(scripted.gateway.models()) == ["scripted", "speak", "transcribe"]
    async with plain_call(scripted.gateway) as wire:
        await wire.send("session.update", model="transcribe")
        await wire.send("input_audio_buffer.commit")
        await upload(wire, pcm[:400_000])
        events = await wire.until("transcription.delta")  # Before the rest has even been sent.
        events += await round_of(wire, pcm[400_000:])
    *_, done, last = events
    assert (done["text"], last["has_audio"], scripted.llm.requests) == (text_of(events), False, [])
    heard, spoken = words(done["text"]), words(SPEECH)
    assert abs(len(heard) - len(spoken)) <= 3
    assert np.isin(spoken, heard).mean() > 0.95
    assert done["usage"]["completion_tokens"] >= len(heard)


async def test_omni_serves_both_protocols(in_process_fleet, tmp_path):
    fleet = in_process_fleet
    flags = "--asr-model", "openai/whisper-tiny", "--served-model-name", "omni", "--device", "cpu"
    fleet.worker("voice", "--model", write_checkpoint(tmp_path), *flags)
    gateway = fleet.gateway()
    async with plain_call(gateway, model="omni") as wire:
        await wire.send("input_audio_buffer.append", audio=b64(utterance(QUESTION)))
        done = (await wire.until("response.done"))[-1]["response"]
        assert done["usage"]["input_token_details"]["audio_tokens"] > 0
        assert done["usage"]["output_token_details"]["audio_tokens"] > 0
    async with dial(gateway, model="omni", greet=False) as wire:
        assert "not served on this route" in (await wire.receive())["message"]
    await eventually(lambda: not gateway.active_sessions())
    async with plain_call(gateway) as wire:
        await wire.send("session.update", model="omni")
        events = await round_of(wire, question())
        assert (len(text_of(events).split()), events[-1]["has_audio"]) == (WORDS, True)


async def test_the_loss_of_a_worker_closes_the_round(fleet):
    worker = fleet.worker("voice", "--adapter", "tests.support.mute_voice:MuteVoice", *QUICK)
    async with plain_call(fleet.gateway("--recovery-timeout", 0)) as wire:
        await wire.send("session.update", model="mute")
        await wire.send("input_audio_buffer.commit")
        await wire.send("ping")
        await wire.until("error")
        worker.popen.kill()
        error, last = await wire.rest()
    assert (error["code"], last["type"]) == ("worker_lost", "response.audio.done")
