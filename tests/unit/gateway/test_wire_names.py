"""The names that `tail` shows are the ones that the dialects take and send."""

import itertools
import json
import random

import pytest

from duplexfleet import conversation as c
from duplexfleet import events as e
from duplexfleet.recording.wire_names import PROTOCOLS, WireNames
from duplexfleet_gateway.dialects.lockstep import moshi
from tests.unit.gateway import test_dialect_state as scripts
from tests.unit.gateway import test_live as live
from tests.unit.gateway.test_lockstep_parsing import OPEN, negotiated
from tests.unit.media.test_ogg import STREAM

APPEND, FAILURE = scripts.APPEND, e.Error("model_error", "no")
ITEM = c.Message("u", "user", "Eh?")


def typed(kind, **fields):
    return {"type": kind, **fields}


OPENAI_CLIENT = [
    APPEND,
    *map(typed, ("input_audio_buffer.commit", "input_audio_buffer.clear")),
    *map(typed, ("response.create", "response.cancel")),
    typed("session.update", session={"instructions": "Be brief."}),
    typed("conversation.item.create", item={"role": "user", "content": []}),
    typed("conversation.item.retrieve", item_id="u"),
    typed("conversation.item.delete", item_id="u"),
    typed("conversation.item.truncate", item_id="u", audio_end_ms=1),
    typed("playback.ack", played_ms=1),
]
TRANSCRIBING = typed("transcription_session.update", session={})
VLLM_CLIENT = [scripts.VLLM_UPDATE, scripts.START, APPEND, scripts.END]
MAGE_CLIENT = [
    *(typed("input.append", modality=kind, data="AAAA") for kind in ("text", "audio", "image")),
    *map(typed, ("input.commit", "response.create", "response.cancel", "playback.ack", "close")),
]
OMNI_CLIENT = [
    APPEND,
    scripts.update(voice="other"),
    typed("playback.ack", played_ms=1),
    *map(typed, ("response.cancel", "session.close")),
]
# What the other tests' workers never send.
VOICE_EVENTS = [
    *(e.SpeechStarted("u", 0), e.SpeechStopped("u", 1), e.SilenceTimedOut("u", 0, 1)),
    *(e.Committed("u"), e.AudioCleared(), e.ItemAdded(ITEM), e.ItemDone(ITEM)),
    *(e.ItemRetrieved(ITEM), e.ItemDeleted("u"), e.ItemTruncated("u", 1), e.NothingToCancel()),
    *(e.TranscriptFailed("u", FAILURE), e.Configured(c.Setup(transcribes_only=True))),
    *(e.ResponseStarted(99), e.Error("model_error", "no", index=99), e.ResponseEnded(99, "failed")),
]
# The dialect's case in the other tests, more for its query, and one of each message that it takes.
CASES = {
    "openai": ("ga", {}, OPENAI_CLIENT),
    "openai-beta": ("beta", {}, [*OPENAI_CLIENT, TRANSCRIBING]),
    "vllm": ("vllm", {}, VLLM_CLIENT),
    "vllm-output-audio": ("vllm", {"audio_event_names": "output_audio"}, VLLM_CLIENT),
    "duplex": ("omni", {}, OMNI_CLIENT),
    "live": ("live", {}, [live.START, live.APPEND, live.CLOSE]),
    "moshi": ("moshi", {}, [b"\x01" + STREAM, b"\x03\x03"]),
    "pcm": ("pcm", {}, [bytes(8), OPEN, typed("close")]),
    "mage-vl": ("mage_vl", {}, MAGE_CLIENT),
    "video": ("video", {}, [scripts.STEER, scripts.PLAYBACK, typed("session.stop")]),
}


def name_on_the_wire(frame, protocol):
    if isinstance(frame, bytes):
        return moshi._Tag(frame[0]).name.lower() if protocol == "moshi" else "audio"
    return (frame if isinstance(frame, dict) else json.loads(frame))["type"]


# Twilio's audio goes through the playout layer, so test_twilio.py checks its names.
@pytest.mark.parametrize("protocol", sorted(PROTOCOLS.keys() - {"twilio"}))
async def test_each_name_is_the_dialects_own_and_each_message_has_one(protocol):
    case, more_query, client = CASES[protocol]
    build, query, first, _, worker = scripts.CASES[case]
    named = set()
    for seed in range(12):
        dialect, names = build(), WireNames()
        admission = await negotiated(dialect, *first, **query, **more_query)
        if opening := names.name_of(admission.opening, protocol):
            assert opening == first[0]["type"]
        for message in first[: case == "beta"]:
            scripts.take(dialect, message)
        named.add(opening)
        for message in client:
            for event in scripts.take(dialect, message)[0]:
                named.add(name := names.name_of(event, protocol))
                assert name == name_on_the_wire(message, protocol)
        assert dialect.protocol == protocol

        outputs = list(itertools.islice(worker(random.Random(seed), []), 40))
        outputs += VOICE_EVENTS * (worker is scripts.voice_worker)
        outputs += [e.Primed(scripts.DEFAULT_SETUP)] * (worker is scripts.lockstep_worker)
        for event in [*outputs, FAILURE, e.Closed(FAILURE if seed % 2 else None)]:
            if case == "vllm" and not isinstance(event, e.Closed):
                scripts.messages_after(dialect, scripts.VLLM_UPDATE, scripts.START)  # In a round.
            sent = [name_on_the_wire(frame, protocol) for frame in dialect.encode(event)]
            named.add(name := names.name_of(event, protocol))
            if name is None:
                assert not sent or is_incidental(event, case), event
            else:
                assert name in sent or is_incidental(event, case), event
    assert named - {None} == set(PROTOCOLS[protocol].values()) - {None}


def is_incidental(event, case):
    """Whether the event's messages depend on state that only the gateway has."""
    match case, event:
        case "vllm", e.Configured() | e.Closed():  # A refused model, and a round that is cut short.
            return True
        case "beta", e.Opened():  # This client was greeted before it had a worker.
            return True
        case "live", e.Primed():  # Only the one that follows the instructions starts the session.
            return True
        case "live", e.ResponseEnded():  # The gateway's resampler gives up its last samples.
            return True
        case "moshi", e.Dropped():  # Before the call is ready, the count is kept for later.
            return True
    return False
