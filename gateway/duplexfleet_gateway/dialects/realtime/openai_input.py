"""OpenAI's client events, GA and beta, to typed events."""

import re

import msgspec
from msgspec.structs import replace

from duplexfleet import events
from duplexfleet.conversation import (
    Item,
    Message,
    Reference,
    Role,
    Speech,
    ToolCall,
    ToolResult,
    new_id,
)
from duplexfleet.errors import Code, FleetError
from duplexfleet.limits import KIB
from duplexfleet_gateway.dialects.fields import invalid, over_limit, unknown_event
from duplexfleet_gateway.dialects.openai_style import errors_about, event_id_in
from duplexfleet_gateway.dialects.realtime import openai_settings
from duplexfleet_gateway.dialects.values import Value

_MAX_ITEM_BYTES = 256 * KIB
_MAX_PARTS = 64
_MAX_INPUT_ITEMS = 1024
_MAX_METADATA_KEYS = 16
_ROLES: tuple[Role, ...] = "system", "user", "assistant"
_TEXT_PARTS = "input_text", "output_text", "text"
_AUDIO_PARTS = "input_audio", "output_audio", "audio"


def parse(message: Value, response_prefix: str) -> events.Input:
    """A response's id is `response_prefix` and its index."""
    request_id = event_id_in(message)
    with errors_about(message):
        return replace(_event(message, response_prefix), request_id=request_id)


def _event(message: Value, response_prefix: str) -> events.Input:
    match kind := message["type"].text():
        case "input_audio_buffer.append":
            return events.Audio(message["audio"].audio())
        case "input_audio_buffer.commit":
            return events.Commit()
        case "input_audio_buffer.clear":
            return events.ClearAudio()
        case "session.update":
            return events.Configure(openai_settings.session_change(message["session"]))
        case "transcription_session.update":
            implied = openai_settings.transcribing(True)
            return events.Configure(openai_settings.session_change(message["session"], **implied))
        case "conversation.item.create":
            after = message["previous_item_id"].text(default="") or None
            return events.CreateItem(_item(message["item"]), "" if after == "root" else after)
        case "conversation.item.retrieve":
            return events.RetrieveItem(message["item_id"].name())
        case "conversation.item.delete":
            return events.DeleteItem(message["item_id"].name())
        case "conversation.item.truncate":
            if message["content_index"].raw not in (None, 0):
                raise invalid("content_index", "0")
            return events.TruncateItem(message["item_id"].name(), message["audio_end_ms"].integer())
        case "response.create":
            return _request(message["response"]) if message["response"] else events.Respond()
        case "response.cancel":
            return _cancel(message["response_id"], response_prefix)
        case "playback.ack":
            item_id = message["item_id"].text(default="") or None
            return events.PlaybackAck(message["played_ms"].integer(), item_id)
        case "output_audio_buffer.clear":
            advice = "over a WebSocket the client holds the audio: use conversation.item.truncate"
            raise FleetError(Code.UNKNOWN_EVENT, advice, "type")
    raise unknown_event(kind)


def _cancel(response_id: Value, prefix: str) -> events.Cancel:
    if not (given := response_id.text(default="")):
        return events.Cancel()
    ours = re.fullmatch(re.escape(prefix) + r"([0-9]{1,12})", given)
    return events.Cancel(int(ours[1]) if ours else 0)  # No response has the index 0.


def _request(response: Value) -> events.Respond:
    place, given, labels = response["conversation"], response["input"], response["metadata"]
    is_aside = bool(place) and place.one_of(("auto", "none")) == "none"
    items = tuple(map(_input_item, given.elements(_MAX_INPUT_ITEMS))) if given else None
    if items and len(msgspec.msgpack.encode(list(map(_without_audio, items)))) > _MAX_ITEM_BYTES:
        raise _too_long(given)
    metadata = None
    if labels:
        fields = labels.fields(_MAX_METADATA_KEYS)
        metadata = {Value(key, label.path).text(): label.text(2 * KIB) for key, label in fields}
    return events.Respond(openai_settings.response_change(response), is_aside, items, metadata)


def _without_audio(item: Item | Reference) -> object:
    return item.words if isinstance(item, Message) else item


def _input_item(item: Value) -> Item | Reference:
    return Reference(item["id"].name()) if item["type"].raw == "item_reference" else _item(item)


def _item(item: Value) -> Item:
    item_id, kind = item["id"].text(default=""), item["type"]
    match kind.one_of(("message", "function_call", "function_call_output")) if kind else "message":
        case "function_call":
            call_id = item["call_id"].text(default="") or new_id("call")
            arguments = item["arguments"].text(_MAX_ITEM_BYTES, default="")
            return ToolCall(item_id, call_id, item["name"].name(), arguments)
        case "function_call_output":
            return ToolResult(item_id, item["call_id"].name(), item["output"].text(_MAX_ITEM_BYTES))
    return _message(item_id, item)


def _message(item_id: str, item: Value) -> Message:
    """Its parts are joined: it has one text and one stretch of speech."""
    texts, sounds = [], []
    for part in item["content"].elements(_MAX_PARTS):
        if part["type"].raw == "input_image":
            message = "a voice model takes no images"
            raise FleetError(Code.UNSUPPORTED_MODALITY, message, part["type"].path)
        if part["type"].one_of(_TEXT_PARTS + _AUDIO_PARTS) in _TEXT_PARTS:
            texts.append(part["text"].text(_MAX_ITEM_BYTES))
        else:
            sounds.append(part)
    role = item["role"].one_of(_ROLES)
    if sounds and role == "system":
        raise invalid(sounds[0]["type"].path, "input_text in a system message")
    message_item = Message(item_id, role, "\n".join(texts), _speech(sounds) if sounds else None)
    if len(message_item.words.encode()) > _MAX_ITEM_BYTES:
        raise _too_long(item["content"])
    return message_item


def _speech(parts: list[Value]) -> Speech:
    if all(part["transcript"].raw or not part["audio"] for part in parts):
        return Speech(
            " ".join(part["transcript"].text(_MAX_ITEM_BYTES, default="") for part in parts)
        )
    if not (data := b"".join(part["audio"].audio() for part in parts)):
        field = parts[0]["audio"].path
        raise FleetError(Code.INVALID_AUDIO, f"{field} is empty", field)
    return Speech(None, data)


def _too_long(value: Value) -> FleetError:
    return over_limit(value.path, f"{_MAX_ITEM_BYTES} bytes of text")
