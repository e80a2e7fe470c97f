"""What arrives on a process's pub/sub channels.

Any message may be lost. The next sync or advertisement makes up for it, except for `DRAIN`, which
is stored nowhere and which its sender repeats.
"""

import struct
from collections import deque
from collections.abc import Callable, Iterator
from enum import IntEnum

_HEADER = struct.Struct(">B32sQI")  # kind, session, sequence number, length of the body

OnNotification = Callable[[int, str, int, bytes], None]  # Given what `parse` yields.


class Notification(IntEnum):
    ENTRY = 1  # The peer wrote entry `seq`. The body is that entry, or empty if it is large.
    DONE = 2  # Neither the peer nor any successor of it needs the entries up to `seq` any more.
    CLOSED = 3  # The peer has closed the session, and `seq` was its last entry.
    OFFER = 4  # This worker has been chosen for a session, and should advertise to get it.
    CHANGED = 5  # A side has a new owner, or the session is to end. A sync tells which.
    DRAIN = 6  # An operator asks this worker to drain.
    ENTRY_FOLLOWS = 7  # As `ENTRY`, but its body is a message of its own on the entries channel.
    WAKE = 8  # For `Link.watch`: Redis has news on topic `seq` of this session or sideband.


def pack(kind: Notification) -> bytes:
    """Make a notification that is about no session. Lua makes all the others."""
    return _HEADER.pack(kind, b"", 0, 0)


def parse(message: bytes) -> Iterator[tuple[int, str, int, bytes]]:
    """Yield the kind, session, sequence number and body of each whole notification in `message`."""
    start = 0
    while (body_start := start + _HEADER.size) <= len(message):
        kind, session, seq, length = _HEADER.unpack_from(message, start)
        start = body_start + length
        if start <= len(message):
            yield kind, session.decode("latin-1"), seq, message[body_start:start]


class NotificationReader:
    """Joins one connection's two channels, so that an `ENTRY_FOLLOWS` is passed on as an `ENTRY`.

    A script publishes its notifications and then their entries, with nothing in between.
    """

    def __init__(self, on_notification: OnNotification) -> None:
        self._on_notification = on_notification
        self._announced: deque[tuple[str, int]] = deque()

    def on_notifications(self, message: bytes) -> None:
        self._announced.clear()  # The entries of any that are left were lost with a connection.
        for kind, session, seq, body in parse(message):
            if kind == Notification.ENTRY_FOLLOWS:
                self._announced.append((session, seq))
            else:
                self._on_notification(kind, session, seq, body)

    def on_entry(self, entry: bytes) -> None:
        if self._announced:
            session, seq = self._announced.popleft()
            self._on_notification(Notification.ENTRY, session, seq, entry)
