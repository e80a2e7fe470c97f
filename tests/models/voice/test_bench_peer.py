"""The peer of `bench voice`. faster-whisper is no dependency, so a stand-in takes its place."""

import asyncio
import json
import sys
import types
from unittest import mock

import httpx
import pytest

from duplexfleet.errors import SetupError
from duplexfleet_bench.voice.peer import Peer
from duplexfleet_bench.voice.questions import speaker_of
from duplexfleet_workers.models.voice.settings import VoiceSettings
from tests.support.llm_servers import finish, say
from tests.support.waiting import eventually

SETTINGS = VoiceSettings()


@pytest.mark.slow
async def test_the_peer_speaks_a_clause_while_the_rest_is_being_written(monkeypatch):
    faster_whisper, requests = mock.Mock(), []
    transcribe = faster_whisper.WhisperModel.return_value.transcribe
    transcribe.return_value = [types.SimpleNamespace(text=" How much?")], None
    monkeypatch.setitem(sys.modules, "faster_whisper", faster_whisper)
    voice = await asyncio.to_thread(speaker_of, SETTINGS.tts_voice)
    (question,), speaker = voice.ask(["How much is it?"], 1), mock.Mock(wraps=voice)

    async def stream():
        yield say("Well", ",", " 3", ".")
        await eventually(lambda: speaker.say.called)
        yield say("5", ".") + finish()

    def serve(request):
        requests.append(json.loads(request.content))
        return httpx.Response(200, content=stream())

    transport = httpx.MockTransport(serve)
    async with httpx.AsyncClient(base_url="http://127.0.0.1", transport=transport) as llm:
        turn = await Peer("base", llm, speaker, SETTINGS).answer(question)
    assert speaker.say.mock_calls == [mock.call("Well,"), mock.call("3.5.")]
    assert (turn.transcript, turn.text, turn.tokens) == ("How much?", "Well, 3.5.", 6)
    assert [m["content"] for m in requests[0]["messages"]] == [SETTINGS.instructions, "How much?"]
    closing_silence_s = (len(transcribe.call_args.args[0]) / 16_000) - len(question) / 24_000
    assert 0.3 < closing_silence_s <= turn.stage_s[0] + 0.01


def test_a_missing_faster_whisper_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "faster_whisper", None)
    with pytest.raises(SetupError, match="needs faster-whisper"):
        Peer("base", None, None, SETTINGS)
