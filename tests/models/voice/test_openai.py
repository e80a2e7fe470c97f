"""OpenAI's protocol, through its SDK. Every event is validated against the SDK's types."""

import base64
import threading

import numpy as np
import pytest
import websockets

from duplexfleet.media import audio
from duplexfleet.media.formats import PCM_24K, AudioFormat
from tests.support import llm_servers as llm
from tests.support.realtime import (
    TRANSCRIPT,
    WEATHER,
    of,
    outline,
    plain_call,
    said_in,
    sdk_call,
    sound_of,
    utterance,
)
from tests.support.speech import say, silence, words
from tests.support.waiting import eventually
from tests.support.wire import b64

pytestmark = pytest.mark.slow
both = pytest.mark.parametrize("flavour", ["ga", "beta"])

QUESTION = "What is the capital of France?"
STORY = "Once there was a small red fox. It lived beside a quiet river."
TRANSCRIBED = {"transcription": {"model": "whisper-1"}}
MANUAL = {"turn_detection": None, **TRANSCRIBED}
TEXT = {"output_modalities": ["text"]}
GA_TURN = """
    input_audio_buffer.speech_started input_audio_buffer.speech_stopped
    input_audio_buffer.committed conversation.item.added conversation.item.done
    response.created response.output_item.added conversation.item.added response.content_part.added
    response.output_audio.done response.output_audio_transcript.done response.content_part.done
    conversation.item.done response.output_item.done response.done
"""
BETA_TURN = """
    input_audio_buffer.speech_started input_audio_buffer.speech_stopped
    input_audio_buffer.committed conversation.item.created
    response.created response.output_item.added conversation.item.created
    response.content_part.added response.audio.done response.audio_transcript.done
    response.content_part.done response.output_item.done response.done
"""


def prompt_of(scripted):
    """The conversation in the last request to the language model, without its instructions."""
    return [(m["role"], m["content"]) for m in scripted.llm.requests[-1]["messages"][1:]]


@both
async def test_a_spoken_turn_gives_the_documented_events(scripted, flavour):
    scripted.llm.answer(
        llm.say("It is ", "Paris."), llm.finish(prompt_tokens=9, completion_tokens=4)
    )
    async with sdk_call(scripted.gateway, flavour) as caller:
        await caller.update(TRANSCRIBED, instructions="Be brief.")
        await caller.speak(QUESTION)
        events = await caller.until("response.done")
    assert outline(events) == {"ga": GA_TURN, "beta": BETA_TURN}[flavour].split()
    (transcript,), done = of(events, TRANSCRIPT), events[-1].response
    assert words(transcript.transcript) == words(QUESTION)
    assert {event.item_id for event in events[:3]} == {transcript.item_id}
    assert (done.status, done.usage.total_tokens) == ("completed", 13)
    assert said_in(events) == done.output[0].content[0].transcript == "It is Paris."
    assert 500 < PCM_24K.duration_ms(len(sound_of(events))) < 2000
    assert scripted.llm.requests[0]["messages"][0] == {"role": "system", "content": "Be brief."}
    assert len({event.event_id for event in events}) == len(events)


async def test_pcm_may_come_in_chunks_that_split_a_sample(scripted):
    async with sdk_call(scripted.gateway) as caller:
        await caller.update(TRANSCRIBED)
        await caller.append(b"odd")
        await caller.sdk.input_audio_buffer.clear()  # The spare byte goes too.
        await caller.append(utterance(QUESTION), chunk_bytes=4801)
        assert words((await caller.next(TRANSCRIPT)).transcript) == words(QUESTION)
        await caller.next("response.done")


@both
async def test_manual_turns_wait_for_commit_and_for_the_request(scripted, flavour):
    async with sdk_call(scripted.gateway, flavour) as caller:
        await caller.update(MANUAL)
        await caller.speak("This is not for you.")
        await caller.sdk.input_audio_buffer.clear()
        assert outline(await caller.until("input_audio_buffer.cleared")) == [
            "input_audio_buffer.cleared"
        ]
        error = await caller.error_for("input_audio_buffer.commit")
        assert error.code == "input_audio_buffer_commit_empty"
        await caller.append(utterance(QUESTION, after_s=0))
        await caller.sdk.input_audio_buffer.commit()
        events = await caller.until(TRANSCRIPT)
        assert not [kind for kind in outline(events) if "speech" in kind or "response" in kind]
        await caller.respond()
    assert [words(text) for _, text in prompt_of(scripted)] == [words(QUESTION)]


@both
async def test_text_in_and_out_and_the_token_limit(scripted, flavour):
    scripted.llm.answer(llm.say("Hej", " då"), llm.finish("length"))
    beta_settings = {"modalities": ["text"], "max_response_output_tokens": 2, "temperature": 0.7}
    async with sdk_call(scripted.gateway, flavour) as caller:
        await caller.write("Say goodbye.")
        events = await caller.respond(
            **beta_settings if flavour == "beta" else TEXT | {"max_output_tokens": 2}
        )
        assert sound_of(await caller.respond())  # Those settings were for one response.
    assert (said_in(events), sound_of(events)) == ("Hej då", b"")
    done, request = events[-1].response, scripted.llm.requests[0]
    assert (done.status, done.status_details.reason) == ("incomplete", "max_output_tokens")
    assert (request["max_tokens"], request["temperature"]) == (2, 0.7 if flavour == "beta" else 0)


@both
async def test_barge_in_stops_the_model_and_history_holds_what_was_heard(scripted, flavour):
    scripted.llm.answer(llm.say(STORY, " One day it"), llm.stall)
    async with sdk_call(scripted.gateway, flavour) as caller:
        await caller.write("Tell me a story.")
        await caller.sdk.response.create()
        first = []
        while not said_in(first).endswith("river."):
            first.append(await caller.receive())
        item_id, fox_ms = first[-1].item_id, PCM_24K.duration_ms(len(sound_of(first)))
        await caller.next(caller.audio_delta)
        await caller.append(utterance("Stop, please.", after_s=0))
        events = await caller.until("response.done")
        assert of(events, "input_audio_buffer.speech_started")
        done = events[-1].response
        assert (done.status, done.status_details.reason) == ("cancelled", "turn_detected")
        assert done.output[0].status == "incomplete"
        await eventually(lambda: scripted.llm.disconnects)
        await caller.sdk.conversation.item.truncate(
            item_id=item_id, content_index=0, audio_end_ms=int(fox_ms)
        )
        await caller.next("conversation.item.truncated")
        await caller.append(audio.encode(silence(1, 24_000), PCM_24K))
        await caller.until("response.done")
    assert prompt_of(scripted)[1] == ("assistant", "Once there was a small red fox.")
    assert words(prompt_of(scripted)[2][1]) == ["stop", "please"]


async def test_truncating_at_zero_and_past_the_end_and_by_playback_position(scripted):
    scripted.llm.reply(STORY)
    async with sdk_call(scripted.gateway) as caller:
        await caller.write("Tell me a story.", id="question")
        events = await caller.respond()
        item_id = events[-1].response.output[0].id
        length_ms = int(PCM_24K.duration_ms(len(sound_of(events))))

        async def kept():
            return (await caller.retrieve(item_id)).content[0].transcript

        cut = {"item_id": item_id, "content_index": 0, "audio_end_ms": length_ms + 50}
        assert (await caller.error_for("conversation.item.truncate", **cut)).param == "audio_end_ms"
        not_ours = cut | {"item_id": "question", "audio_end_ms": 0}
        assert (await caller.error_for("conversation.item.truncate", **not_ours)).param == "item_id"
        assert await kept() == STORY
        await caller.sdk.send({"type": "playback.ack", "played_ms": length_ms * 3 // 4})
        assert STORY.startswith(partial := await kept())
        assert 7 < len(partial.split()) < 13
        await caller.sdk.send({"type": "playback.ack", "played_ms": length_ms})
        assert await kept() == STORY
        await caller.sdk.conversation.item.truncate(**cut | {"audio_end_ms": 0})
        await caller.write("Go on.")
        await caller.respond(**TEXT)
    assert prompt_of(scripted) == [("user", "Tell me a story.\nGo on.")]


@both
async def test_cancel_and_its_errors(scripted, flavour):
    scripted.llm.answer(llm.say("Well then, let me"), llm.stall)
    async with sdk_call(scripted.gateway, flavour) as caller:
        assert (await caller.error_for("response.cancel")).code == "response_cancel_not_active"
        await caller.sdk.response.create()
        await caller.next(caller.audio_delta)
        error = await caller.error_for("response.create")
        assert error.code == "conversation_already_has_active_response"
        error = await caller.error_for("response.cancel", response_id="resp_other")
        assert error.code == "response_cancel_not_active"
        await caller.sdk.response.cancel()
        assert (
            await caller.next("response.done")
        ).response.status_details.reason == "client_cancelled"
        await eventually(lambda: scripted.llm.disconnects)
        assert said_in(await caller.respond()) == "All right."


async def test_a_disconnect_stops_the_model_and_frees_the_slot(scripted):
    scripted.llm.answer(llm.say("Well then, let me"), llm.stall)
    async with plain_call(scripted.gateway, model="voice") as wire:
        await wire.send("response.create")
        await wire.until("response.output_audio.delta")
        wire.abort()
    await eventually(lambda: scripted.llm.disconnects and not scripted.gateway.active_sessions())


async def test_a_failed_response_ends_and_the_session_goes_on(scripted):
    scripted.llm.answer(llm.say("Well then, let me"), llm.drop)
    async with sdk_call(scripted.gateway) as caller:
        await caller.sdk.response.create()
        done = (await caller.next("response.done")).response  # An `error` event would fail this.
        error = done.status_details.error
        assert (done.status, error.type, error.code) == (
            "failed",
            "server_error",
            "response_failed",
        )
        assert "language server" in error.message
        assert said_in(await caller.respond()) == "All right."


@both
async def test_a_function_call_and_its_result(scripted, flavour):
    call = llm.call("get_weather", '{"city":', '"Oslo"}', call_id="call_1")
    scripted.llm.answer(llm.say("One moment."), call, llm.finish("tool_calls"))
    async with sdk_call(scripted.gateway, flavour) as caller:
        updated = await caller.update(tools=[WEATHER])
        assert updated.session.tools[0].parameters == WEATHER["parameters"]
        await caller.write("Is it warm in Oslo?")
        events = await caller.respond()
        message, made = events[-1].response.output
        assert (message.type, made.name, made.arguments) == (
            "message",
            "get_weather",
            '{"city":"Oslo"}',
        )
        deltas = of(events, "response.function_call_arguments.delta")
        assert ("".join(d.delta for d in deltas), deltas[0].output_index) == (made.arguments, 1)
        result = {"type": "function_call_output", "call_id": "call_2", "output": "21 degrees"}
        assert (
            await caller.error_for("conversation.item.create", item=result)
        ).param == "item.call_id"
        await caller.sdk.conversation.item.create(item=result | {"call_id": made.call_id})
        await caller.respond()
    assert prompt_of(scripted)[1:] == [("assistant", "One moment."), ("tool", "21 degrees")]


async def test_out_of_band_responses_run_beside_the_conversation_and_stay_out_of_it(scripted):
    scripted.llm.answer(llm.say("Thinking"), llm.stall)
    spoken = {"type": "input_audio", "audio": b64(utterance("Is this about billing?"))}
    aside = TEXT | {"conversation": "none", "metadata": {"topic": "routing"}}
    own_input = [
        {"type": "item_reference", "id": "first"},
        {"type": "message", "role": "user", "content": [spoken]},
    ]
    async with sdk_call(scripted.gateway) as caller:
        await caller.write("My invoice is wrong.", id="first")
        await caller.write("Also, hello.")
        await caller.sdk.response.create(response=aside | {"input": own_input})
        out_of_band = (await caller.next("response.created")).response
        assert (out_of_band.conversation_id, out_of_band.metadata) == (None, {"topic": "routing"})
        assert "conversation.item.added" not in outline(
            await caller.until("response.output_text.delta")
        )
        assert words(prompt_of(scripted)[0][1]) == words(
            "My invoice is wrong. Is this about billing?"
        )
        assert (await caller.respond(**TEXT))[-1].response.id != out_of_band.id
        assert (await caller.error_for("response.cancel")).code == "response_cancel_not_active"
        await caller.sdk.response.cancel(response_id=out_of_band.id)
        assert (await caller.next("response.done")).response.id == out_of_band.id
        await caller.respond(**TEXT)
    assert prompt_of(scripted) == [
        ("user", "My invoice is wrong.\nAlso, hello."),
        ("assistant", "All right."),
        ("user", "(Go on.)"),
    ]


@both
async def test_items_are_inserted_retrieved_and_deleted(scripted, flavour):
    pcm = utterance(QUESTION, after_s=0.5)
    spoken = {
        "type": "message",
        "role": "user",
        "content": [{"type": "input_audio", "audio": b64(pcm)}],
    }
    async with sdk_call(scripted.gateway, flavour) as caller:
        await caller.update(TRANSCRIBED)
        await caller.write("Forget me.", id="gone")
        await caller.sdk.conversation.item.create(item=spoken | {"id": "spoken"})
        await caller.next(TRANSCRIPT)
        (part,) = (await caller.retrieve("spoken")).content
        assert words(part.transcript) == words(QUESTION)
        sent, kept = (audio.decode(data, PCM_24K) for data in (pcm, base64.b64decode(part.audio)))
        assert np.corrcoef(sent[:-10], kept[: len(sent) - 10])[0, 1] > 0.95
        first = {
            "type": "message",
            "role": "user",
            "content": [{"type": "input_text", "text": "Hi."}],
        }
        await caller.sdk.conversation.item.create(item=first, previous_item_id="root")
        await caller.sdk.conversation.item.delete(item_id="gone")
        await caller.next("conversation.item.deleted")
        for kind, fields, code in [
            ("delete", {"item_id": "gone"}, "item_delete_invalid_item_id"),
            ("retrieve", {"item_id": "gone"}, "item_retrieve_invalid_item_id"),
            ("create", {"item": first, "previous_item_id": "gone"}, "item_not_found"),
            ("create", {"item": first | {"id": "spoken"}}, "item_create_duplicate_item_id"),
        ]:
            assert (await caller.error_for(f"conversation.item.{kind}", **fields)).code == code
        await caller.respond()
    assert prompt_of(scripted) == [("user", f"Hi.\n{part.transcript}")]


async def test_turn_boundaries_agree_at_8_16_and_24_khz_and_both_laws_are_spoken(scripted):
    boundaries, levels = [], []
    for wire_format, layout in [
        ({"type": "audio/pcmu"}, AudioFormat("mulaw", 8000)),
        ({"type": "audio/pcma"}, AudioFormat("alaw", 8000)),
        ({"type": "audio/pcm", "rate": 16_000}, AudioFormat("pcm_s16le", 16_000)),
        ({"type": "audio/pcm", "rate": 24_000}, PCM_24K),
    ]:
        scripted.llm.reply(STORY)
        async with plain_call(scripted.gateway, model="voice") as wire:
            formats = {"input": {"format": wire_format}, "output": {"format": wire_format}}
            await wire.send("session.update", session={"type": "realtime", "audio": formats})
            await wire.send("input_audio_buffer.append", audio=b64(utterance(QUESTION, layout)))
            updated, started, stopped, *events = await wire.until("response.done")
        assert updated["session"]["audio"]["output"]["format"] == wire_format
        assert words(prompt_of(scripted)[0][1]) == words(QUESTION)
        boundaries.append((started["audio_start_ms"], stopped["audio_end_ms"]))
        deltas = [e["delta"] for e in events if e["type"] == "response.output_audio.delta"]
        reply = audio.decode(b"".join(map(base64.b64decode, deltas)), layout)
        levels.append((len(reply) / layout.rate_hz, np.abs(reply).mean()))
    assert np.ptp(boundaries, axis=0).max() <= 100
    assert np.allclose(levels, levels[-1], rtol=0.4)  # Piper never says a thing twice the same.


async def test_each_option_of_server_vad_has_its_effect(scripted):
    parts = [silence(1), say("Good morning."), silence(1), say("How are you?"), silence(2)]
    pcm = audio.encode(audio.resample(np.concatenate(parts), 16_000, 24_000), PCM_24K)

    async def turns(**options):
        async with sdk_call(scripted.gateway) as caller:
            vad = {"type": "server_vad", "create_response": False, **options}
            await caller.update({"turn_detection": vad})
            await caller.append(pcm)
            await caller.sdk.input_audio_buffer.clear()
            events = await caller.until("input_audio_buffer.cleared")
        assert "response.created" not in outline(events)
        starts = [e.audio_start_ms for e in of(events, "input_audio_buffer.speech_started")]
        ends = [e.audio_end_ms for e in of(events, "input_audio_buffer.speech_stopped")]
        return list(zip(starts, ends, strict=True))

    (start, _), (_, end) = await turns()
    assert await turns(silence_duration_ms=1524, prefix_padding_ms=0) == [(start + 300, end + 1024)]
    assert await turns(threshold=1.0) == []


async def test_without_interruption_a_turn_is_answered_after_the_reply_in_progress(scripted):
    proceed = threading.Event()
    scripted.llm.answer(llm.say("Well, "), llm.wait_for(proceed), llm.say("no."), llm.finish())
    async with sdk_call(scripted.gateway) as caller:
        await caller.update({"turn_detection": {"type": "server_vad", "interrupt_response": False}})
        await caller.write("Is it late?")
        await caller.sdk.response.create()
        await caller.speak("Are you sure?")
        await caller.next("input_audio_buffer.committed")
        proceed.set()
        assert (await caller.next("response.done")).response.status == "completed"
        await caller.until("response.done")
    assert [role for role, _ in prompt_of(scripted)] == ["user", "assistant", "user"]


async def test_a_long_silence_prompts_the_caller(scripted):
    async with sdk_call(scripted.gateway) as caller:
        await caller.update({"turn_detection": {"type": "server_vad", "idle_timeout_ms": 5000}})
        await caller.append(audio.encode(silence(6, 24_000), PCM_24K))
        timed_out, committed, *events = await caller.until("response.done")
    assert (timed_out.type, timed_out.item_id) == (
        "input_audio_buffer.timeout_triggered",
        committed.item_id,
    )
    assert 5000 <= timed_out.audio_end_ms - timed_out.audio_start_ms <= 5200
    assert said_in(events) == "All right."


@pytest.mark.parametrize("level", [0, 0.1])
async def test_silence_or_noise_gives_no_transcript_and_no_reply(scripted, level):
    pcm = audio.encode(np.random.default_rng(0).normal(0, level, 72_000), PCM_24K)
    async with sdk_call(scripted.gateway) as caller:
        await caller.update(TRANSCRIBED)
        await caller.append(pcm)
        await caller.sdk.input_audio_buffer.commit()  # The server has ended no turn of its own.
        assert (await caller.receive()).type == "input_audio_buffer.committed"
        events = await caller.respond()
    assert [event.transcript for event in of(events, TRANSCRIPT)] == [""]
    assert (events[-1].response.output, scripted.llm.requests) == ([], [])


async def test_old_turns_roll_off_and_instructions_stay(scripted):
    async with sdk_call(scripted.gateway) as caller:
        await caller.update(instructions="Be a pirate.", **TEXT)
        await caller.write("The caller is a child.", role="system")
        for number in range(12):
            await caller.write(f"Turn {number}: " + "and so on " * 150)
            await caller.respond()
        system, oldest, *_, newest = scripted.llm.requests[-1]["messages"]
        assert system["content"] == "Be a pirate.\n\nThe caller is a child."
        assert newest["content"].startswith("Turn 11")
        assert 4 < int(words(oldest["content"])[1]) < 11
        await caller.update(truncation="disabled")
        await caller.sdk.response.create()
        assert (await caller.next("error")).error.code == "limit_exceeded"


async def test_what_cannot_be_honoured_is_reported_and_the_rest_is_applied(scripted):
    audio_input = {
        "noise_reduction": {"type": "near_field"},
        "turn_detection": {"type": "semantic_vad", "eagerness": "low"},
        "transcription": {"model": "gpt-4o-transcribe", "language": "tlh"},
    }
    async with sdk_call(scripted.gateway) as caller:
        assert caller.greeting.session.model == "scripted"
        updated = await caller.update(
            audio={"input": audio_input, "output": {"voice": "nobody", "speed": 1.5}},
            tools=[WEATHER, {"type": "mcp", "server_label": "wiki"}],
            model="another",
            max_output_tokens=4096,
            tracing="auto",
            prompt=None,
        )
        assert {warning["param"] for warning in updated.warnings} == {
            "session.audio.input.noise_reduction",
            "session.tools[1]",
            "session.tracing",
            *("language", "max_output_tokens", "model", "voice"),
        }
        session = updated.session
        assert session.audio.input.turn_detection.eagerness == "low"
        assert (session.audio.output.voice, len(session.tools)) == ("en_US-ljspeech-medium", 1)

        scripted.llm.reply(STORY)
        quick = await caller.respond(reasoning={"effort": "low"})
        assert [warning["param"] for warning in quick[0].warnings] == ["response.reasoning"]
        scripted.llm.reply(STORY)
        updated = await caller.update(audio={"output": {"voice": "marin", "speed": 0.5}})
        assert not hasattr(updated, "warnings")
        assert len(sound_of(await caller.respond())) > 1.7 * len(sound_of(quick))
        john = await caller.respond(audio={"output": {"voice": "en_US-john-medium"}})
        assert john[-1].response.audio.output.voice == "en_US-john-medium"


async def test_a_bad_update_changes_nothing(scripted):
    async with sdk_call(scripted.gateway) as caller:
        for session, param in [
            ({"audio": {"output": {"speed": "fast"}}}, "session.audio.output.speed"),
            ({"tool_choice": {"type": "function", "name": "absent"}}, "tool_choice"),
        ]:
            session |= {"type": "realtime", "instructions": "Changed."}
            assert (await caller.error_for("session.update", session=session)).param == param
        error = await caller.error_for("input_audio_buffer.append", audio="*")
        assert error.code == "invalid_audio"
        assert (await caller.update()).session == caller.greeting.session


@both
async def test_a_transcription_session_only_transcribes(scripted, flavour):
    query = {"extra_query": {"intent": "transcription"}}
    async with sdk_call(scripted.gateway, flavour, **query) as caller:
        if flavour == "beta":
            hints = {"input_audio_transcription": {"model": "gpt-4o-transcribe", "language": "en"}}
            await caller.sdk.transcription_session.update(session=hints)
            await caller.next("transcription_session.updated")
        else:
            assert (
                await caller.update(TRANSCRIBED, type="transcription")
            ).session.type == "transcription"
        await caller.speak(QUESTION)
        events = await caller.until(TRANSCRIPT)
        assert (await caller.error_for("response.create")).code == "invalid_event"
    deltas = of(events, "conversation.item.input_audio_transcription.delta")
    assert "".join(event.delta for event in deltas) == events[-1].transcript
    assert words(events[-1].transcript) == words(QUESTION)
    assert events[-1].usage.output_tokens >= 6
    assert not scripted.llm.requests


async def test_the_first_event_tells_beta_from_ga_when_the_upgrade_does_not(scripted):
    for session, kind in [
        ({"modalities": ["text"]}, "response.text.delta"),
        ({"type": "realtime", "model": "scripted", **TEXT}, "response.output_text.delta"),
    ]:
        async with plain_call(scripted.gateway) as wire:
            await wire.send("session.update", session=session)
            await wire.send("response.create")
            kinds = [event["type"] for event in await wire.until("response.done")]
        assert (kinds[0], kind in kinds) == ("session.updated", True)


async def test_a_browser_gives_its_key_as_a_subprotocol(scripted):
    gateway = scripted.fleet.gateway("--auth-token", "hunter2")

    def offering(key):
        offers = ["realtime", f"openai-insecure-api-key.{key}", "openai-beta.realtime-v1"]
        return plain_call(
            gateway, {"subprotocols": offers, "origin": "https://a.example"}, model="voice"
        )

    async with offering("hunter2") as wire:
        assert wire.socket.subprotocol == "realtime"
        assert wire.greeting["session"]["input_audio_format"] == "pcm16"
    with pytest.raises(websockets.InvalidStatus, match="403"):
        async with offering("hunter3"):
            pass
    async with sdk_call(gateway, key="hunter2") as caller:
        assert caller.greeting.session.model == "scripted"


async def test_a_fast_upload_is_slowed_without_an_error(scripted):
    gateway = scripted.fleet.gateway("--max-message-rate", 20)
    async with sdk_call(gateway, extra_query={"temperature": "0.8"}) as caller:
        await caller.speak(QUESTION)
        assert said_in(await caller.until("response.done")) == "All right."
    assert scripted.llm.requests[0]["temperature"] == 0.8


async def test_the_largest_append_is_taken_and_a_larger_one_is_named(scripted):
    async with sdk_call(scripted.gateway) as caller:
        error = await caller.error_for(
            "input_audio_buffer.append", audio=b64(bytes(15 * 2**20 + 2))
        )
        assert "15728640" in error.message
        await caller.append(bytes(15 * 2**20), chunk_bytes=15 * 2**20)
        await caller.speak("Hello there.")
        started = await caller.next("input_audio_buffer.speech_started")
    assert abs(started.audio_start_ms - PCM_24K.duration_ms(15 * 2**20) - 200) < 150
