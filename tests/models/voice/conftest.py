import copy
import functools
import types
from unittest import mock

import pytest

from duplexfleet_workers.models.voice.stt import whisper, whisper_onnx
from duplexfleet_workers.models.voice.tts import local, piper
from tests.support.in_process import InProcessFleet
from tests.support.llm_servers import ScriptedServer

VOICES = "en_US-ljspeech-medium,en_US-john-medium"


@pytest.fixture(scope="package", autouse=True)
def load_whisper():
    """Each Whisper checkpoint and Piper voice is loaded once. Neither keeps a session's state."""
    load_whisper = functools.cache(whisper_onnx.OnnxWhisper)
    synthesizer_type, voices = piper.PiperVoiceModel, {}

    def load_voice(name, *arguments):
        if name not in voices:
            voices[name] = synthesizer_type(name, *arguments)
        return voices[name]

    with (
        mock.patch.object(whisper_onnx, "OnnxWhisper", load_whisper),
        mock.patch.object(piper, "PiperVoiceModel", load_voice),
    ):
        yield load_whisper
    load_whisper.cache_clear()


class _CachingRecognizer(whisper.WhisperRecognizer):
    """Most tests ask the same question, and greedy decoding always gives the same transcript."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._transcripts = {}

    async def transcribe(self, session, samples, language="", prompt=""):
        if (key := (samples.tobytes(), language, prompt)) not in self._transcripts:
            self._transcripts[key] = await super().transcribe(session, samples, language, prompt)
        return self._transcripts[key]


def _load_caching_voices(*arguments, load_voices=local.load_voices):
    """Most tests get the same reply, so each clause is synthesized once for each speed."""

    def with_cache(voice):
        synthesize = functools.cache(lambda chunk, speed: voice.synthesize([*chunk], speed))
        caching = copy.copy(voice)
        caching.synthesize = lambda phonemes, speed: synthesize(tuple(phonemes), speed)
        return caching

    return [with_cache(voice) for voice in load_voices(*arguments)]


@pytest.fixture(scope="package")
def _scripted_fleet(redis, tmp_path_factory, load_whisper):
    with ScriptedServer() as llm, InProcessFleet(redis, tmp_path_factory.mktemp("voice")) as fleet:
        with (
            mock.patch.object(whisper, "WhisperRecognizer", _CachingRecognizer),
            mock.patch.object(local, "load_voices", _load_caching_voices),
        ):
            flags = "--tts-voice", VOICES, "--device", "cpu", "--slots", 8
            fleet.worker("voice", "--llm-url", llm.url, *flags)
        yield types.SimpleNamespace(fleet=fleet, gateway=fleet.gateway(), llm=llm)


@pytest.fixture
def scripted(_scripted_fleet):
    """Real Silero, Whisper and Piper, around a language model that says what the test tells it."""
    llm = _scripted_fleet.llm
    for record in (llm.script, llm.requests, llm.hang_ups):
        record.clear()
    return _scripted_fleet
