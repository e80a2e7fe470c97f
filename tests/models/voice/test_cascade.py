"""The default models, with real weights, as a person with OpenAI's SDK meets them."""

import asyncio
import json
import re
import sys
from difflib import SequenceMatcher
from unittest import mock

import pytest
import transformers

from duplexfleet.media import audio
from duplexfleet.media.audio_files import decode_file, encode_wav
from duplexfleet.media.formats import PCM_24K
from duplexfleet_workers.models.voice import loading
from duplexfleet_workers.models.voice.model import VoiceModel
from duplexfleet_workers.models.voice.settings import VoiceSettings
from tests.support.audio_files import encoded
from tests.support.chat_models import folder_of
from tests.support.processes import ROOT, run
from tests.support.realtime import TRANSCRIPT, WEATHER, of, said_in, sdk_call, sound_of, utterance
from tests.support.speech import say, words

pytestmark = pytest.mark.slow

QUESTION = "What is the capital of France?"
URL = "http://127.0.0.1/v1"


@pytest.fixture(scope="module")
def gateway(module_in_process_fleet):
    model = folder_of(loading.CPU_LLM)
    module_in_process_fleet.worker("voice", "--model", model, "--device", "cpu", "--slots", 8)
    return module_in_process_fleet.gateway()


@pytest.mark.parametrize(
    ("flags", "slots"),
    [
        ({}, 6),
        ({"dtype": "float32"}, 3),
        ({"llm_url": URL}, 6),
        (dict.fromkeys(["asr_url", "llm_url", "tts_url"], URL), 16),
    ],
)
def test_the_default_slots_on_a_cpu_follow_its_cores(monkeypatch, flags, slots):
    monkeypatch.setattr("duplexfleet_workers.models.common.cores.available_cores", lambda: 3)
    stages = mock.MagicMock(is_llm_quantised=not flags)
    monkeypatch.setattr(loading, "load_stages", lambda *_: stages)
    assert VoiceModel(VoiceSettings(device="cpu", **flags), None).spec.default_slots == slots


@pytest.mark.parametrize(("cache_slots", "slots"), [(3, 3), (20, 16), (None, 8)])
def test_the_default_slots_on_a_gpu_follow_its_cache(monkeypatch, cache_slots, slots):
    stages = mock.MagicMock(llm_cache_slots=cache_slots, failed_self_checks=["text graphs"])
    monkeypatch.setattr(loading, "load_stages", lambda *_: stages)
    monkeypatch.setattr(loading, "device_type", lambda _: "cuda")
    model = VoiceModel(VoiceSettings(), None)
    assert (model.spec.default_slots, model.failed_self_checks) == (slots, ["text graphs"])


def test_the_default_lag_limit(monkeypatch):
    monkeypatch.setattr(loading, "load_stages", lambda *_: mock.MagicMock())
    assert VoiceModel(VoiceSettings(device="cpu"), None).spec.max_lag_s == 5


@pytest.fixture(scope="module")
def assert_says():
    """By transformers' own Whisper, which shares no code with the worker's."""
    name = "openai/whisper-base"
    processor = transformers.WhisperProcessor.from_pretrained(name)
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(name)

    def check(samples, text):
        inputs = processor(samples, sampling_rate=16_000, return_tensors="pt").input_features
        heard = words(
            processor.decode(whisper.generate(inputs, language="en")[0], skip_special_tokens=True)
        )
        # Piper never says a thing twice the same, and now and then Whisper mishears a word.
        assert SequenceMatcher(None, "".join(heard), "".join(words(text))).ratio() > 0.8, heard

    return check


async def test_two_turns_an_interruption_and_a_function_call(gateway, assert_says):
    async with sdk_call(gateway) as caller:
        await caller.update({"transcription": {"model": "whisper-1"}})
        await caller.speak(QUESTION)
        first = await caller.until("response.done")
        await caller.speak("And what about Italy?")
        second = await caller.until("response.done")
        assert words(of(first, TRANSCRIPT)[0].transcript) == words(QUESTION)
        assert ("Paris" in said_in(first), "Rome" in said_in(second)) == (True, True)
        before, after = first[-1].response.usage, second[-1].response.usage
        assert after.input_token_details.cached_tokens >= before.total_tokens
        reply = audio.resample(audio.decode(sound_of(second), PCM_24K), 24_000, 16_000)
        await asyncio.to_thread(assert_says, reply, said_in(second))

        await caller.write("Tell me a long story about a dragon.")
        await caller.sdk.response.create(response={"instructions": "Write at least 500 words."})
        await caller.next(caller.audio_delta)
        await caller.append(utterance("Stop.", after_s=0))
        done = (await caller.next("response.done")).response
        assert (done.status, done.status_details.reason) == ("cancelled", "turn_detected")
        assert 0 < done.usage.output_tokens < 200
        await caller.sdk.input_audio_buffer.clear()

    async with sdk_call(gateway) as caller:
        await caller.update(tools=[WEATHER], tool_choice="required")
        await caller.speak("What is the weather in London?")
        (call,) = (await caller.next("response.done")).response.output
        assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "London"})
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Snow."}
        await caller.sdk.conversation.item.create(item=result)
        assert "snow" in said_in(await caller.respond(tool_choice="auto")).lower()


async def test_talk_prints_both_transcripts_and_writes_the_answer(gateway, assert_says, tmp_path):
    (tmp_path / "question.m4a").write_bytes(encoded(say(QUESTION), 16_000, "m4a"))
    result = run("talk", "question.m4a", "-o", "answer.wav", "--url", gateway.url, cwd=tmp_path)
    asked, answered = result.stdout.splitlines()
    assert (words(asked), result.returncode) == (words(f"You: {QUESTION}"), 0)
    assert re.fullmatch(r"Assistant: .*Paris.*", answered)
    spoken = decode_file((tmp_path / "answer.wav").read_bytes(), 16_000)
    assert_says(spoken, answered.removeprefix("Assistant:"))


def test_the_sdk_example_runs(gateway, tmp_path):
    page = (ROOT / "docs" / "voice.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert "ws://127.0.0.1:8090" in example
    assert len([line for line in example.splitlines() if line]) <= 10
    (tmp_path / "question.wav").write_bytes(encode_wav(utterance(QUESTION), 24_000))
    example = example.replace("ws://127.0.0.1:8090", gateway.url)
    assert "Paris" in run("-c", example, command=sys.executable, cwd=tmp_path).stdout
