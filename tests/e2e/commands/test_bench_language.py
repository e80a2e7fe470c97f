"""`bench language` runs and counts truly. A scripted server stands for llama.cpp's."""

import contextlib
import json
import shutil
import types

import pytest

from duplexfleet_bench import llama_server
from duplexfleet_bench.language import chats, command, quality
from tests.support.llm_servers import SMOL_LM, ScriptedServer, finish, say

pytestmark = pytest.mark.slow

SMALL = f"--device cpu --model {SMOL_LM} --asr-model openai/whisper-tiny".split()


def test_both_sides_hold_the_same_conversations(bench, in_process_fleet, monkeypatch):
    in_process_fleet.worker("voice", "--slots", 4, *SMALL)
    fleet = types.SimpleNamespace(url=in_process_fleet.gateway().url, models=[SMOL_LM])
    monkeypatch.setattr(command, "fleet_of", lambda *_: contextlib.nullcontext(fleet))
    monkeypatch.setattr(chats, "MAX_REPLY_TOKENS", 3)
    with ScriptedServer() as peer:
        peer.default = say("All ", "right."), finish(completion_tokens=3)
        monkeypatch.setattr(llama_server, "serving", lambda *_: contextlib.nullcontext(peer.origin))
        flags = "--llama-server", "server", "--gguf", "weights", "--callers", 2, "--rounds", 1
        result = bench("language", *SMALL, *flags, "--json")
    assert result.returncode == 0, result.stderr
    for callers in ("callers_1", "callers_2"):
        ours, theirs, ratio = (row["median"] for row in json.loads(result.stdout)[callers].values())
        assert ours > 0
        assert ratio == pytest.approx(ours / theirs, abs=0.01)
    assert len(peer.requests) == (1 + 2) * 3
    last = [message["content"] for message in peer.requests[2]["messages"]]
    assert last[1:5:2] == ["Hello.", "Tell me about the ocean in three sentences."]
    assert last[2::2] == ["All right."] * 2


def test_a_peer_that_does_not_start_is_reported(bench):
    result = bench("language", "--llama-server", shutil.which("false"), "--gguf", "none.gguf")
    assert result.returncode
    assert "did not start with --gguf none.gguf" in result.stderr


def test_the_default_is_nearly_as_good_as_float32_on_real_weights(bench):
    result = bench("language", *SMALL, "--quality", "--samples", 2, "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["scored_tokens"] == 160
    assert 3 < report["perplexity"]["float32"] < 40
    assert 0 < abs(report["perplexity_ratio"]["mean"] - 1) < 0.05
    assert report["right_answers"]["default"] > 0


def test_an_answer_is_right_only_by_a_whole_word():
    assert quality.is_right("There are Seven.", "seven|7")
    assert not quality.is_right("There are seventy, or 17.", "seven|7")
