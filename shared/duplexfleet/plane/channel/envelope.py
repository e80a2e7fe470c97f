"""How an event is stored in a stream: a versioned header, then a slice of its MessagePack form.

A large event becomes many small entries, so that no single Redis command, and no step of an event
loop, takes long enough to delay other callers' audio.
"""

import contextlib
import struct
import time
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import msgspec

from duplexfleet.events import Event
from duplexfleet.limits import KIB

VERSION = 1
SLICE_BYTES = 64 * KIB

_HEADER = struct.Struct(">BBQ")  # version, flags, the writer's clock in microseconds
_FIRST, _LAST = 1, 2
_WHOLE = _FIRST | _LAST
_encode = msgspec.msgpack.Encoder().encode

EventT = TypeVar("EventT", bound=Event)


class EnvelopeError(ValueError):
    """An entry that this version of the software cannot read."""


def pack(event: Event) -> list[bytes]:
    """Return the stream entries that hold `event`."""
    encoded, now_us = _encode(event), time.time_ns() // 1000
    if len(encoded) <= SLICE_BYTES:
        return [_HEADER.pack(VERSION, _WHOLE, now_us) + encoded]
    body, entries = memoryview(encoded), []
    for start in range(0, len(body), SLICE_BYTES):
        end = start + SLICE_BYTES
        flags = _FIRST * (start == 0) | _LAST * (end >= len(body))
        entries.append(_HEADER.pack(VERSION, flags, now_us) + body[start:end])
    return entries


def ends_an_event(entry: bytes) -> bool:
    return bool(entry[1] & _LAST)


def written_us(entry: bytes) -> int:
    """When the entry was made, on its writer's clock. Its header must be whole."""
    return int(_HEADER.unpack_from(entry)[2])


class Unpacker(Generic[EventT]):
    """Turns one stream's entries, given in order, back into events of the type `events`."""

    def __init__(self, events: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[EventT] = msgspec.msgpack.Decoder(events)
        self._slices: list[memoryview] = []

    def feed(self, entry: bytes) -> EventT | None:
        """Return the event that `entry` completes, if any. It stays usable after an error."""
        if len(entry) < _HEADER.size or entry[0] != VERSION:
            raise EnvelopeError(f"the entry is not in envelope format {VERSION}")
        flags, body = entry[1], memoryview(entry)[_HEADER.size :]
        if flags & _FIRST:
            self._slices = []  # Any earlier slices are from a writer that died in mid-event.
        elif not self._slices:
            raise EnvelopeError("the entry continues an event whose start is missing")
        if not flags & _LAST:
            self._slices.append(body)
            return None
        earlier, self._slices = self._slices, []
        try:
            return self._decoder.decode(b"".join([*earlier, body]) if earlier else body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise EnvelopeError(f"the entry holds no known event: {error}") from error


def readable_events(entries: Iterable[bytes], events: Any) -> Iterator[Any]:
    """Yield the events of the type `events` in consecutive entries, and skip what is unreadable."""
    unpacker: Unpacker[Any] = Unpacker(events)
    for entry in entries:
        with contextlib.suppress(EnvelopeError):
            if (event := unpacker.feed(entry)) is not None:
                yield event
