"""Turns the vision route's client messages into events.

This is the one dialect that reads with msgspec and not with `duplexfleet.json`. A message may hold
megabytes of JSON of any shape, which only the worker needs. orjson would build all of it as Python
objects. msgspec leaves it as `Raw`, a view of the text, at the cost of one quick scan.
"""

from typing import Literal, TypeVar

import msgspec
import pybase64
from msgspec import Raw, Struct

from duplexfleet import json
from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet.events import (
    Audio,
    Cancel,
    Commit,
    Finish,
    Input,
    PlaybackAck,
    Respond,
    Text,
    Visual,
)
from duplexfleet.limits import KIB
from duplexfleet_gateway.dialects.fields import (
    check_shape,
    from_base64,
    invalid,
    not_json,
    over_limit,
    text_of,
    unknown_event,
)
from duplexfleet_gateway.transports.base import Frame

T = TypeVar("T")

_NULL = Raw(b"null")
_ABSENT = Raw()
_QUOTE = ord('"')
_NO_TEXT = (_NULL, Raw(b"false"), Raw(b"[]"), Raw(b"{}"))
_MAX_LABEL_CHARS = 256
_MAX_SIBLING_BYTES = 64 * KIB
_BARE_EVENTS: dict[str, Input] = {
    "input.commit": Commit(),
    "response.create": Respond(),
    "response.cancel": Cancel(),
    "close": Finish(),
}


class _RawMessage(Struct):
    """Any client message, with only its `type` decoded."""

    type: str
    modality: Raw = _NULL
    data: Raw = _NULL
    cursor: Raw = Raw(b"0")


class _RawFiles(Struct):
    video_base64: Raw = _ABSENT
    image_base64: Raw = _ABSENT


class _RawWindow(_RawFiles):
    """The `data` of a video or image. Its payload may be under any of the first four names."""

    data: Raw = _ABSENT
    frames: Raw = _ABSENT
    frame: Raw = _ABSENT
    codec: Raw = _ABSENT
    kind: Raw = _NULL
    segment_id: Raw = _NULL
    pts_ms: Raw = _NULL
    duration_ms: Raw = _NULL
    metadata: Raw = _NULL


_decode_message = msgspec.json.Decoder(_RawMessage).decode


def parse(frame: Frame) -> Input:
    try:
        message = _decode_message(text := text_of(frame))
    except msgspec.ValidationError:
        raise invalid("type", "a string, in a JSON object") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise not_json(error) from None
    if message.type == "input.append":
        modality = _read(message.modality, str, "modality", "a string")
        if modality in ("video", "image"):
            # The gateway skips most of a window, but a worker with custom hooks decodes all of it.
            check_shape(text)
        return _appended(modality, message.data)
    if message.type == "playback.ack":
        return PlaybackAck(_integer(message.cursor, "cursor"))
    if message.type in _BARE_EVENTS:
        return _BARE_EVENTS[message.type]
    raise unknown_event(message.type)


def _appended(modality: str, data: Raw) -> Input:
    match modality:
        case "text":
            return Text("" if data in _NO_TEXT else _stringified(data, "data"))
        case "audio":
            return Audio(_base64(data, "data"))
        case "video":
            return _visual("video", data)
        case "image":
            return _visual("image", data)
    message = f"unsupported input modality: {excerpt(modality)}"
    raise FleetError(Code.UNSUPPORTED_MODALITY, message, "modality")


def _visual(modality: Literal["video", "image"], data: Raw) -> Visual:
    if not _starts_with(data, b"{"):
        return Visual(modality, payload_json=bytes(data))
    window = _read(data, _RawWindow, "data", "an object")
    key = f"{modality}_base64"
    payload_key = next(
        (at for at in ("data", "frames", "frame", "codec") if getattr(window, at)), None
    )
    payload: Raw = getattr(window, payload_key) if payload_key else _NULL
    media, payload_json = None, None
    if getattr(window, key):
        media = _base64(getattr(window, key), f"data.{key}")
    elif _starts_with(payload, b"{"):
        field = f"data.{payload_key}"
        if encoded := getattr(_read(payload, _RawFiles, field, "an object"), key):
            media = _base64(encoded, f"{field}.{key}")
            payload_json = _payload_without(payload, key, len(encoded), field)
    return Visual(
        modality,
        media,
        kind=_label(window.kind, "data.kind"),
        segment_id=_label(window.segment_id, "data.segment_id"),
        pts_ms=_optional_integer(window.pts_ms, "data.pts_ms"),
        duration_ms=_optional_integer(window.duration_ms, "data.duration_ms"),
        payload_json=payload_json or bytes(payload),
        metadata_json=bytes(window.metadata),
    )


def _payload_without(payload: Raw, key: str, value_bytes: int, field: str) -> bytes:
    """Drop the base64 file from the payload, since the event already carries it as bytes."""
    if len(payload) - value_bytes > _MAX_SIBLING_BYTES:
        raise over_limit(field, f"{_MAX_SIBLING_BYTES} bytes beside {key}")
    fields = _read(payload, dict[str, Raw], field, "an object")
    del fields[key]
    return json.encode(fields)


def _base64(raw: Raw, field: str) -> bytes:
    text = memoryview(raw)
    if text[0] == _QUOTE:
        try:  # Most base64 has no escape, and so needs no reading as JSON.
            return pybase64.b64decode(text[1:-1], validate=True)
        except ValueError:
            pass
    return from_base64(_read(raw, str, field, "a base64 string"), field)


def _stringified(raw: Raw, field: str) -> str:
    return _read(raw, str, field, "a string") if _starts_with(raw, b'"') else bytes(raw).decode()


def _label(raw: Raw, field: str) -> str | None:
    if raw == _NULL:
        return None
    if len(label := _stringified(raw, field)) > _MAX_LABEL_CHARS:
        raise invalid(field, f"at most {_MAX_LABEL_CHARS} characters")
    return label


def _optional_integer(raw: Raw, field: str) -> int | None:
    return None if raw == _NULL else _integer(raw, field)


def _integer(raw: Raw, field: str) -> int:
    """Accept `12`, `12.5` and `"12"`, as vLLM-Omni's server does. Clients send all three."""
    try:
        number = int(msgspec.json.decode(raw, type=int | float, strict=False))
    except (msgspec.DecodeError, ValueError, OverflowError):
        raise invalid(field, "an integer") from None
    if abs(number) >= 2**63:
        raise invalid(field, "an integer of at most 64 bits")
    return number


def _read(raw: Raw, kind: type[T], field: str, expected: str) -> T:
    try:
        return msgspec.json.decode(raw, type=kind)
    except (msgspec.DecodeError, RecursionError):
        raise invalid(field, expected) from None


def _starts_with(raw: Raw, token: bytes) -> bool:
    return memoryview(raw)[:1] == token
