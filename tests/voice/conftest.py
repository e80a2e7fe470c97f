import types

import pytest

from tests.support.llm_servers import ScriptedServer
from tests.support.processes import Fleet

VOICES = "en_US-ljspeech-medium,en_US-john-medium"


@pytest.fixture(scope="package")
def _scripted_fleet(redis, tmp_path_factory):
    with ScriptedServer() as llm, Fleet(redis, tmp_path_factory.mktemp("voice")) as fleet:
        fleet.worker("voice", "--llm-url", llm.url, "--tts-voice", VOICES, "--device", "cpu")
        yield types.SimpleNamespace(fleet=fleet, gateway=fleet.gateway(), llm=llm)


@pytest.fixture
def scripted(_scripted_fleet):
    """Real Silero, Whisper and Piper, around a language model that says what the test tells it."""
    llm = _scripted_fleet.llm
    for record in (llm.script, llm.requests, llm.hang_ups):
        record.clear()
    return _scripted_fleet
