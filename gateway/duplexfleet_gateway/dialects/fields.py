"""JSON messages, and reading their fields with errors that name the field."""

import re
from typing import Any

import msgspec
import pybase64

from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet_gateway.connection import Frame

Json = dict[str, Any]

_DATA_URL = re.compile(r"data:.{0,200}?;base64,")  # A browser's lists its codecs, with commas.
_MAX_VALUES = 65_536

_encode_json = msgspec.json.Encoder().encode


def as_json(message: object) -> str:
    return _encode_json(message).decode()


def text_of(frame: Frame) -> str:
    if isinstance(frame, bytes):
        raise FleetError(Code.INVALID_EVENT, "this route takes JSON in text frames, not binary")
    return frame


def check_shape(text: str) -> None:
    """Every array and object needs a bracket, and every element but the first a comma. So this
    bounds the time and memory that decoding takes, which could be forty times the text's size."""
    if len(text) > _MAX_VALUES and (_has_too_many(text, ",") or _has_too_many(text, "[{")):
        message = f"the message is over the limit of {_MAX_VALUES} values, commas or brackets"
        raise FleetError(Code.LIMIT_EXCEEDED, message)


def _has_too_many(text: str, marks: str) -> bool:
    """`find` passes over base64 ten times as fast as `count` does, and can stop early."""
    count = 0
    for mark in marks:
        at = -1
        while count <= _MAX_VALUES and (at := text.find(mark, at + 1)) >= 0:
            count += 1
    return count > _MAX_VALUES


def from_base64(text: str, field: str) -> bytes:
    if prefix := _DATA_URL.match(text):
        text = text[prefix.end() :]
    if not text.isascii():
        raise invalid(field, "valid base64")
    try:
        return pybase64.b64decode(text, validate=True)
    except ValueError:
        pass
    # What common tools make: wrapped lines, no padding, the URL-safe alphabet.
    tidy = text.encode().translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
    try:
        return pybase64.b64decode(tidy + b"=" * (-len(tidy) % 4), validate=True)
    except ValueError:
        raise invalid(field, "valid base64") from None


def whole_number(text: str, field: str, code: Code = Code.INVALID_EVENT) -> int:
    """In a query string."""
    if not re.fullmatch("[0-9]{1,15}", text):
        raise FleetError(code, f"{field} must be a whole number", field)
    return int(text)


def invalid(field: str, expected: str) -> FleetError:
    return FleetError(Code.INVALID_EVENT, f"{field} must be {expected}", field)


def over_limit(field: str, limit: str, code: Code = Code.LIMIT_EXCEEDED) -> FleetError:
    return FleetError(code, f"{field} is over the limit of {limit}", field)


def unknown_event(kind: str) -> FleetError:
    return FleetError(Code.UNKNOWN_EVENT, f"unsupported event type: {excerpt(kind)}", "type")


def not_json(error: Exception) -> FleetError:
    return FleetError(Code.INVALID_JSON, f"the message is not valid JSON: {error}")
