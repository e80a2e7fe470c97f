import asyncio
import contextlib
import itertools
import json
import logging
import re
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplexfleet.conversation import Message, Setup, Tool, ToolCall, ToolResult
from duplexfleet.errors import Code, FleetError, SetupError
from duplexfleet.events import CallDelta, Text
from duplexfleet.tasks import stop
from duplexfleet_workers.models.voice.replies.prompt import Prompt
from duplexfleet_workers.models.voice.replies.remote import RemoteModel
from duplexfleet_workers.models.voice.replies.remote_calls import MAX_CALLS
from duplexfleet_workers.models.voice.replies.remote_stream import MAX_EVENT_BYTES, ReplyParser
from duplexfleet_workers.models.voice.replies.seam import Meter
from duplexfleet_workers.models.voice.settings import VoiceSettings
from tests.support.llm_servers import (
    RealServer,
    ScriptedServer,
    call,
    call_part,
    delta,
    drop,
    event,
    finish,
    hold,
    keep_alive,
    say,
    status,
    wait_for,
)
from tests.support.processes import free_port
from tests.support.realtime import said_in, sdk_call, sound_of
from tests.support.waiting import PATIENCE_S, eventually

KEY = "sk-open-sesame"
SESSION = SimpleNamespace(id="test")
WEATHER = Tool("weather", "Now.", b'{"type":"object","properties":{"city":{"type":"string"}}}')
CLOCK = Tool("clock")


def prompt(*items, max_new_tokens=64, **setup):
    items = [Message("", "user", item) if isinstance(item, str) else item for item in items]
    return Prompt(Setup(**setup), items or [Message("", "user", "Hello")], max_new_tokens)


@contextlib.asynccontextmanager
async def remote(url, **settings):
    model = await asyncio.to_thread(RemoteModel, VoiceSettings(llm_url=url, **settings))
    try:
        await model.warm_up()
        yield model
    finally:
        await model._client.aclose()


async def pieces_of(model, asked=None, meter=None):
    return [piece async for piece in model.reply(SESSION, asked or prompt(), meter or Meter())]


def words(pieces):
    return "".join(piece.text for piece in pieces if isinstance(piece, Text))


def calls(pieces):
    """Each unbroken run of a call's pieces, as its id, name and arguments."""
    runs = itertools.groupby(pieces, lambda p: isinstance(p, CallDelta) and (p.call_id, p.name))
    return [(*key, "".join(piece.arguments for piece in run)) for key, run in runs if key]


def parse(*chunks):
    meter = Meter()
    parser = ReplyParser(meter, max_tokens=64)
    pieces = [piece for chunk in chunks for piece in parser.feed(chunk)]
    parser.end()
    return pieces, meter


@pytest.fixture
def server():
    with ScriptedServer(key=KEY) as server:
        yield server


@pytest.fixture
async def model(server):
    async with remote(server.url, llm_api_key=KEY) as model:
        yield model


# The parser.


def cut(draw, whole):
    marks = sorted(draw(st.sets(st.integers(0, len(whole)), max_size=30)))
    return [whole[a:b] for a, b in itertools.pairwise([0, *marks, len(whole)])]


PROSE = st.lists(st.sampled_from([*'a \n<>/é語🙂\u2028"', "<thin", "data:", "[DONE]"])).map("".join)


@given(st.data())
def test_the_reply_is_the_same_however_tokens_and_bytes_are_cut(data):
    draw = data.draw
    said, thought, said_later = draw(PROSE), draw(PROSE), draw(PROSE) + "."
    tokens = cut(draw, f"{said}<think>{thought}</think>{said_later}")
    arguments = [json.dumps({"x": x}) for x in draw(st.lists(PROSE, max_size=3))]
    queues = [
        [call_part(n, f"id{n}", "get_"), call_part(n, name=f"n{n}")]
        + [call_part(n, arguments=piece) for piece in cut(draw, whole)]
        for n, whole in enumerate(arguments)
    ]
    turns = draw(st.permutations([n for n, queue in enumerate(queues) for _ in queue]))
    stream = b": ping\n\n" + delta(role="assistant") + delta(reasoning_content="hm") + say(*tokens)
    stream += b"".join(queues[n].pop(0) for n in turns)
    stream += finish(prompt_tokens=7, completion_tokens=900)
    stream = stream.replace(b'{"choices": ', b'{"choices":\ndata:')  # An event of two lines.
    stream = stream.replace(b"\n", draw(st.sampled_from([b"\n", b"\r\n", b"\r"])))

    pieces, meter = parse(*cut(draw, stream))

    assert words(pieces) == (said + said_later).lstrip()
    assert sorted(calls(pieces)) == [(f"id{n}", f"get_n{n}", a) for n, a in enumerate(arguments)]
    assert meter == Meter(input_tokens=7, output_tokens=900)
    assert parse(*(bytes([byte]) for byte in stream)) == (pieces, meter)


@pytest.mark.parametrize(
    ("tokens", "spoken"),
    [
        (["1 ", "<"], "1 <"),
        (["<think>", "never ", "closed"], ""),
        (["</think>", "\n\n", "Hi"], "Hi"),
    ],
)
def test_unpaired_tags(tokens, spoken):
    assert words(parse(say(*tokens), finish())[0]) == spoken


@pytest.mark.parametrize(
    "stream",
    [
        call("a", '{"x"', ":1}") + call("b", index=1),
        call_part(0, "1", "a", '{"x":1}') + call_part(0, "2", "b", "{}"),
        call_part(None, None, "a", '{"x":1}') + call_part(None, None, "b", "{}"),
        call_part(0, "1", "a", '{"x"') + call_part(0, "1", "a", ":1}") + call("b", index=1),
        call_part(0, "1", "a", {"x": 1}) + call_part(1, "1", "b", {}),
        call("a", '{"x"') + say("Wait.") + call_part(arguments=":1}") + call("b", index=1),
    ],
    ids=["no ids", "one index", "no index", "name repeated", "objects, one id", "text between"],
)
def test_each_servers_way_of_sending_two_calls(stream):
    first, second = calls(parse(stream, finish("tool_calls"))[0])
    assert (first[1:], second[1:]) == (("a", '{"x":1}'), ("b", "{}"))
    assert "" != first[0] != second[0] != ""


def test_a_call_that_is_cut_off_before_its_arguments_is_not_made():
    assert parse(call("delete"), finish("length"))[0] == []


# Starting.


@pytest.mark.parametrize(
    ("base", "given_path"),
    [
        ("/v1", ""),
        ("/v1", "/v1/"),
        ("/v1", "/v1/chat/completions"),
        ("/v1", "/v1?api-version=1"),
        ("/team/v1", "/team"),
        ("/v1beta/openai", "/v1beta/openai"),
        ("", "/"),
    ],
)
async def test_the_api_and_its_first_model_are_found(base, given_path):
    with ScriptedServer(models=("first", "second"), base=base) as server:
        async with remote(server.origin + given_path) as model:
            assert words(await pieces_of(model)) == "All right."
    assert model.id == server.requests[0]["model"] == "first"


@pytest.mark.parametrize("models", [("first", "mine"), ("mine:latest",), (), None])
async def test_a_named_model_is_used(models):
    with ScriptedServer(models) as server:
        async with remote(server.origin, model="mine") as model:
            await pieces_of(model)
    assert model.id == server.requests[0]["model"] == "mine"


async def setup_error(url, **settings):
    with pytest.raises(SetupError) as raised:
        async with remote(url, **settings):
            pass
    message = str(raised.value)
    assert message.isprintable()
    assert "hunter2" not in message
    return message


@pytest.mark.parametrize(
    ("options", "settings", "advice"),
    [
        ({"key": KEY}, {}, "give its key with --llm-api-key"),
        ({"key": KEY}, {"llm_api_key": "hunter2"}, "check --llm-api-key"),
        ({"key": KEY, "lists_to_anyone": True}, {"llm_api_key": "hunter2"}, "check --llm-api-key"),
        ({}, {"llm_api_key": "hunter2\nhunter2"}, "printable ASCII"),
        ({"models": ("a", "b")}, {"model": "c"}, "no model c: .* one of a, b"),
        ({"models": ()}, {}, "lists no model"),
        ({"base": "/elsewhere"}, {}, "no list of models: check that --llm-url"),
        ({"base": "/elsewhere"}, {"model": "a"}, "HTTP 404.*--llm-url"),
    ],
)
async def test_a_wrong_setting_is_explained(options, settings, advice):
    with ScriptedServer(**options) as server:
        assert re.search(advice, await setup_error(server.origin, **settings))


async def test_an_unusable_address_is_explained():
    port = free_port()
    message = await setup_error(f"http://me:hunter2@127.0.0.1:{port}/hunter2/v1?key=hunter2")
    assert f"http://127.0.0.1:{port} cannot be reached" in message
    for url in ("http://me:hunter2/v1", "http:///v1", "http://127.0.0.1:99999"):
        assert "--llm-url is not valid" in await setup_error(url)


def test_it_needs_no_torch():
    code = f"import sys, {RemoteModel.__module__}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=PATIENCE_S)


# Requests.


async def test_text_streams_and_is_counted_as_it_comes(server, model, caplog):
    caplog.set_level(logging.INFO)
    gate, meter = threading.Event(), Meter()
    usage = {"prompt_tokens": 20, "prompt_tokens_details": {"cached_tokens": 8}}
    ending = finish("length", completion_tokens=5, **usage)
    server.answer(say("\n", " Hello"), wait_for(gate), say(" there"), ending)
    asked = prompt("Hi", instructions="Be brief.", temperature=0.7, max_new_tokens=5)
    reply = model.reply(SESSION, asked, meter)
    assert (await anext(reply), meter) == (Text("Hello"), Meter(output_tokens=2))
    gate.set()
    assert [piece async for piece in reply] == [Text(" there")]
    assert meter == Meter(20, 5, cached_tokens=8, is_cut_short=True)
    (request,) = server.requests
    assert (request["temperature"], request["max_tokens"]) == (0.7, 5)
    assert [message["content"] for message in request["messages"]] == ["Be brief.", "Hi"]
    assert not caplog.records


@pytest.mark.parametrize(
    ("setup", "names", "choice"),
    [
        ({}, ["weather", "clock"], "auto"),
        ({"tool_choice": "required"}, ["weather", "clock"], "required"),
        ({"tool_choice": "required", "required_tool": "clock"}, ["clock"], "required"),
        ({"tool_choice": "none"}, [], None),
    ],
)
async def test_the_choice_of_tools_is_passed_on(server, model, setup, names, choice):
    await pieces_of(model, prompt(tools=(WEATHER, CLOCK), **setup))
    (request,) = server.requests
    assert [tool["function"]["name"] for tool in request.get("tools", [])] == names
    assert request.get("tool_choice") == choice


async def test_a_second_call_gets_its_own_id_and_comes_alone_if_so_asked(server, model):
    history = ["Weather?", ToolCall("", "call_0", "weather"), ToolResult("", "call_0", "Where?")]
    server.answer(call("weather", "{", "}", call_id="call_0"), call("clock", index=1), finish())
    pieces = await pieces_of(model, prompt(*history, tools=(WEATHER,), parallel_tool_calls=False))
    ((call_id, name, arguments),) = calls(pieces)
    assert (name, arguments) == ("weather", "{}")
    assert call_id != "call_0"
    (request,) = server.requests
    assert request["parallel_tool_calls"] is False
    assert request["tools"][0]["function"]["parameters"] == json.loads(WEATHER.parameters_json)
    assert request["messages"][-1] == {
        "role": "tool",
        "tool_call_id": "call_0",
        "content": "Where?",
    }


def long_history(text):
    return [Message("", ("user", "assistant")[n % 2], f"{n}: {text}") for n in range(101)]


@pytest.mark.parametrize(("stated", "flag"), [(None, 512), (512, 4096)])
async def test_old_turns_roll_off(stated, flag):
    with ScriptedServer([{"id": "small", "max_model_len": stated}]) as server:
        async with remote(server.url, context_tokens=flag) as model:
            await pieces_of(model, prompt(*long_history("Some words."), max_new_tokens=4096))
            with pytest.raises(FleetError) as raised:
                await pieces_of(model, prompt("word " * 512))
    assert raised.value.code == Code.LIMIT_EXCEEDED
    (request,) = server.requests
    assert 2 < len(request["messages"]) < 40
    assert request["messages"][-1]["content"] == "100: Some words."
    assert 256 <= request["max_tokens"] < 512


# Faults.


@pytest.mark.parametrize(
    ("steps", "cause", "logged"),
    [
        ([status(500, f"private\n{KEY}" + "x" * 99_999)], "HTTP 500", "private ***"),
        ([status(307, "private", Location="/v1/chat/completions")], "HTTP 307", "private"),
        ([status(200, '{"private": "not a stream"}')], "without finishing", "private"),
        ([say("Hi")], "without finishing", ""),
        ([say("Hi"), b"data: [DONE]\n\n", hold], "without finishing", ""),
        ([say("Hi"), drop], "broke off", ""),
        ([say("Hi"), finish("abort")], "gave up", ""),
        ([event(error={"message": "private"}), hold], "reported an error", "private"),
        ([event(object="error", message="private")], "reported an error", "private"),
        ([b'error: {"message": "private"}\n\n'], "reported an error", "private"),
        ([b"data: {private\n\n", hold], "malformed JSON", "private"),
        ([b'data: {"choices": [{"delta": {"content": "\xff"}}]}\n\n'], "malformed JSON", ""),
        ([event(choices="private")], "malformed JSON", "private"),
        ([b"data: " + b"x" * MAX_EVENT_BYTES, hold], "an event of over", ""),
        ([keep_alive(b"data: x\n" * 40_000)], "an event of over", ""),
        ([keep_alive(delta(reasoning="on and on " * 500))], "far more than", ""),
        ([call("a", index=n) for n in range(MAX_CALLS + 1)], "tool calls in one", ""),
        ([call_part(arguments="{}"), finish()], "without naming", ""),
    ],
)
async def test_a_fault_fails_one_reply_and_names_its_cause(
    server, model, caplog, steps, cause, logged
):
    server.answer(*steps)
    with pytest.raises(FleetError, match=cause) as raised:
        await pieces_of(model)
    assert raised.value.code == Code.RESPONSE_FAILED
    assert not re.search(f"private|127.0.0.1|{KEY}", raised.value.message)
    (record,) = caplog.records
    assert (logged in record.detail, "private" in record.message) == (True, False)
    assert len(record.message + record.detail) < 400
    assert words(await pieces_of(model)) == "All right."
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    "steps",
    [[hold], [say("Hi"), hold], [keep_alive(b": ping\n\n")], [keep_alive(say(""))]],
    ids=["no headers", "midway", "comments", "empty chunks"],
)
async def test_silence_times_out(server, steps):
    server.answer(*steps)
    async with remote(server.url, llm_api_key=KEY, llm_timeout_s=0.5) as model:
        with pytest.raises(FleetError, match=r"sent nothing for 0\.5 s"):
            await pieces_of(model)
        await eventually(lambda: server.disconnects == 1)


async def test_neither_long_reasoning_nor_a_slow_listener_is_silence(server):
    thinking = [delta(reasoning="hm"), lambda _: time.sleep(0.05)] * 14
    gate = threading.Event()
    server.answer(*thinking, say("One"), wait_for(gate), say(" two"), finish())
    async with remote(server.url, llm_api_key=KEY, llm_timeout_s=0.5) as model:
        reply = model.reply(SESSION, prompt(), Meter())
        assert await anext(reply) == Text("One")
        await asyncio.sleep(0.6)
        gate.set()
        assert [piece async for piece in reply] == [Text(" two")]


@pytest.mark.parametrize("ending", [hold, drop])
async def test_a_finished_answer_stands_whatever_becomes_of_the_connection(server, model, ending):
    server.answer(say("Hi"), event(choices=[{"finish_reason": "stop"}]), ending)
    async with asyncio.timeout(15):
        assert await pieces_of(model) == [Text("Hi")]


async def at_once(server, model, count):
    """No answer ends until all of them have begun."""
    gate, expected = threading.Event(), len(server.requests) + count
    for _ in range(count):
        server.answer(wait_for(gate), say("Hi"), finish())
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(pieces_of(model)) for _ in range(count)]
        await eventually(lambda: len(server.requests) == expected)
        gate.set()
    return [words(task.result()) for task in tasks]


async def test_no_reply_waits_for_a_connection(server, model):
    assert await at_once(server, model, 110) == ["Hi"] * 110


async def test_stale_connections_are_replaced_but_a_fresh_one_is_not(server, model):
    await at_once(server, model, 3)
    opened = len(server.connections)
    for _ in range(3):
        server.answer(drop)
    assert words(await pieces_of(model)) == "All right."
    assert len(server.connections) == opened + 1
    server.default = [drop]
    with pytest.raises(FleetError, match="broke off"):
        await pieces_of(model)
    assert len(server.connections) == opened + 2


async def test_closing_a_reply_hangs_up(server, model):
    server.answer(say("Once"), hold)
    async with contextlib.aclosing(model.reply(SESSION, prompt(), Meter())) as reply:
        assert await anext(reply) == Text("Once")
    await eventually(lambda: server.disconnects == 1)


async def test_a_cancel_at_any_moment_ends_the_reply_and_hangs_up(server, model):
    server.default = [say("Once"), hold]
    for turns in [*range(60)] * 6:
        task = asyncio.create_task(pieces_of(model))
        for _ in range(turns):
            await asyncio.sleep(0)
        await stop([task])
        assert task.cancelled(), turns
    await eventually(lambda: server.requests and server.disconnects == len(server.requests))
    await eventually(lambda: all(connection.fileno() < 0 for connection in server.connections))


# A real server.


@pytest.fixture(scope="module")
def real_server(tmp_path_factory):
    with RealServer(tmp_path_factory.mktemp("llm")) as server:
        yield server


@pytest.mark.slow
async def test_a_real_server_streams_and_reports_usage(real_server):
    meter = Meter()
    async with remote(real_server.url.removesuffix("/v1"), llm_timeout_s=PATIENCE_S) as model:
        assert model.id == real_server.model
        pieces = await pieces_of(model, prompt("What is the capital of France?"), meter)
    assert "Paris" in words(pieces)
    assert 1 < len(pieces) <= meter.output_tokens < 64
    assert meter.input_tokens > 7
    assert not meter.is_cut_short


@pytest.mark.slow
async def test_a_fitted_prompt_is_within_a_real_tokenizers_count(real_server):
    meter = Meter()
    history = long_history("Call 0207 946 0123 at 10:45, and ask for Zoë.")
    async with remote(real_server.url, context_tokens=400, llm_timeout_s=PATIENCE_S) as model:
        await pieces_of(model, prompt(*history, max_new_tokens=2), meter)
    assert 200 < meter.input_tokens <= 398
    assert (meter.output_tokens, meter.is_cut_short) == (2, True)


@pytest.mark.slow
async def test_a_worker_hears_and_speaks_around_a_real_server(real_server, fleet):
    flags = "--llm-url", real_server.url, "--model", real_server.model, "--device", "cpu"
    fleet.worker("voice", *flags, "--llm-timeout", PATIENCE_S)
    async with sdk_call(fleet.gateway()) as caller:
        await caller.update(max_output_tokens=16)
        await caller.speak("What is the capital of France?")
        events = await caller.until("response.done")
    assert "Paris" in said_in(events)
    assert sound_of(events)


@pytest.mark.slow
async def test_a_cancel_stops_a_real_servers_work(real_server):
    asked = prompt("Write a very long story about a dragon.", max_new_tokens=1000)
    async with remote(real_server.url, llm_timeout_s=PATIENCE_S) as model:
        async with contextlib.aclosing(model.reply(SESSION, asked, Meter())) as reply:
            await anext(reply)
            began_cpu_s = real_server.cpu_s()
            for _ in range(20):
                await anext(reply)
            readings = [real_server.cpu_s()]

        async def is_idle():
            await asyncio.sleep(0.5)
            readings.append(real_server.cpu_s())
            return readings[-1] - readings[-2] < 0.03

        await eventually(is_idle)
    # Processor time, unlike the clock's, does not depend on what else the machine is doing.
    assert readings[-1] - readings[0] < readings[0] - began_cpu_s
