"""OpenAI's browser SDK holds a call over WebRTC. A person speaks, and the words are scripted.

A stall of the machine may split what the person says into two turns. So the language model's
answer is set for each step of the call, and not for each request.
"""

import json
import re
import signal

import openai
import pytest
from websockets import ConnectionClosedOK

from duplexfleet_bench.quality import corpus
from tests.e2e.clients.browser_calls import browser_call
from tests.support import llm_servers as llm
from tests.support.browser import holds, track_statistic
from tests.support.processes import QUICK
from tests.support.realtime import SCHEMAS, Caller
from tests.support.stage_servers import StageServer, tone, transcript, wav
from tests.support.tenants import new_key
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

STORY = " ".join(f"This is sentence number {number} of the story." for number in range(30))
CHARS_PER_S = 15  # So the story lasts for over a minute.
TONE_LEVEL = 10_000 / 32_768
PACKET_S = 0.02


@pytest.fixture
def server():
    with StageServer() as server:
        server.tts.default = lambda body: [wav(tone(len(body["input"]) / CHARS_PER_S))]
        yield server


async def test_the_browser_sdk_holds_a_call(fleet, server, tmp_path):
    workers = fleet.workers(2, "voice", *server.flags, *QUICK)
    gateway, other = (fleet.gateway("--auth-token", "the-operator") for _ in range(2))
    async with openai.AsyncOpenAI(
        base_url=f"{other.url.replace('ws', 'http')}/v1",
        websocket_base_url=f"{other.url}/v1",
        api_key=await new_key(fleet, "acme"),
        http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
    ) as client:
        secret = await client.realtime.client_secrets.create()
        async with (
            browser_call(gateway, secret.value, tmp_path) as call,
            client.realtime.connect(call_id=call.id) as connection,
        ):
            sideband = Caller(connection, "ga")  # It validates each event, and fails at an error.
            await interrupt(call, sideband, server)
            await call_a_tool(call, sideband, server)
            await kill_the_worker(call, server, fleet.holder(workers))

            await client.realtime.calls.hangup(call.id)
            with pytest.raises(ConnectionClosedOK):
                await sideband.until("the end")
            await holds(call.page, "session.transport.status === 'disconnected'")
            await eventually(lambda: not fleet.sessions())
            for text in await call.received():
                SCHEMAS["ga"].validate_json(text, strict=True)
                assert json.loads(text)["type"] not in ("error", "response.output_audio.delta")


async def ask(call, server, question, *answer, recording="vm-changeto"):
    """Whatever the person says is taken for this question."""
    server.asr.default, server.default = [transcript(question)], answer
    await call.say(corpus.recording("en", recording))


def saying(text):
    return llm.say(text), llm.finish()


async def played_s(call):
    """The browser adds to this energy only what it has decoded and handed to a speaker."""
    return await track_statistic(call.page, "totalAudioEnergy") / TONE_LEVEL**2


async def until_played(call, total_s):
    async def has_played():
        return await played_s(call) >= total_s

    await call.until(has_played)


async def until_said(call, words):
    async def has_said():
        return words in await call.said()

    await call.until(has_said)


def prompt(server, role):
    return [m["content"] for m in server.requests[-1]["messages"] if m["role"] == role]


async def interrupt(call, sideband, server):
    await ask(call, server, "Can you tell me a story?", *saying(STORY))
    await until_said(call, STORY)  # All of it is made, and only the gateway knows what is played.
    story_id = await call.page.evaluate("session.history.at(-1).itemId")
    await until_played(call, await played_s(call) + 1.5)
    await ask(call, server, "What is the capital of France?", *saying("It is Paris."))
    await until_said(call, "It is Paris.")

    await sideband.until("output_audio_buffer.cleared")
    while (cut := await sideband.next("conversation.item.truncated")).item_id != story_id:
        pass
    cut_s = cut.audio_end_ms / 1000
    assert 1 < cut_s <= PACKET_S * await track_statistic(call.page, "packetsReceived")
    *_, heard = filter(STORY.startswith, prompt(server, "assistant"))
    assert len(heard) == pytest.approx(cut_s * CHARS_PER_S, rel=0.2, abs=12)
    await until_said(call, heard)  # The SDK's own history is cut too.


async def call_a_tool(call, sideband, server):
    asking = llm.call("get_weather", '{"city":', '"Oslo"}'), llm.finish("tool_calls")
    await ask(call, server, "What is the weather like today?", *asking)
    request = await sideband.next("response.function_call_arguments.done")
    assert (request.name, json.loads(request.arguments)) == ("get_weather", {"city": "Oslo"})
    await sideband.until("response.done")
    server.default = saying("It is warm.")
    result = {"type": "function_call_output", "call_id": request.call_id, "output": "It is sunny."}
    await sideband.sdk.conversation.item.create(item=result)
    await sideband.sdk.response.create()
    await until_said(call, "It is warm.")
    assert prompt(server, "tool") == ["It is sunny."]


async def kill_the_worker(call, server, worker):
    before_s = await played_s(call)
    # The SDK retrieves each turn, and this one's audio would not fit in a data channel's message.
    question, thinking = "What is the capital of Italy?", llm.say("Let me think about that. And ")
    await ask(call, server, question, thinking, llm.stall, recording="unidentified-no-callback")
    await eventually(lambda: question in prompt(server, "user"))
    await until_played(call, before_s + 0.5)
    server.default = saying(f"It is Rome. {STORY}")
    worker.signal(signal.SIGKILL)
    await until_said(call, f"It is Rome. {STORY}")
    await until_played(call, before_s + 3)  # The first worker has not said that much.
    assert "Be brief." in prompt(server, "system")[0]
    assert re.search("story.*France.*weather.*Italy", str(prompt(server, "user")))
