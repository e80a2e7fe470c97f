"""What arrives on a process's pub/sub channel. Any notice may be lost: a sync makes up for it."""

import struct
from collections.abc import Iterator
from enum import IntEnum

_HEADER = struct.Struct(">B32sQI")  # kind, session, sequence number, length of the body


class Notice(IntEnum):
    ENTRY = 1  # The peer wrote entry `seq`. The body is that entry, or empty if it is large.
    READ = 2  # The peer has consumed everything up to `seq`.
    LEFT = 3  # The peer has left the session, and `seq` was its last entry.
    OFFER = 4  # A session was placed on this worker.
    CHANGED = 5  # A side of the session has passed to another process.
    DRAIN = 6  # An operator asks this worker to drain.


def pack(kind: Notice) -> bytes:
    """One that is about no session."""
    return _HEADER.pack(kind, b"", 0, 0)


def parse(message: bytes) -> Iterator[tuple[int, str, int, bytes]]:
    """Yield the kind, session, sequence number and body of each whole notice in `message`."""
    start = 0
    while (body_start := start + _HEADER.size) <= len(message):
        kind, session, seq, length = _HEADER.unpack_from(message, start)
        start = body_start + length
        if start <= len(message):
            yield kind, session.decode("latin-1"), seq, message[body_start:start]
