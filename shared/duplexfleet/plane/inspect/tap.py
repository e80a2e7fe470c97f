"""Reading a session's events from outside. It takes no lease, so neither side can tell."""

import asyncio
import heapq
from collections.abc import AsyncIterator

from duplexfleet.events import Input, Output
from duplexfleet.plane.channel.envelope import EnvelopeError, Unpacker, written_us
from duplexfleet.plane.inspect.sessions import SessionInfo
from duplexfleet.plane.redis.connection import PipelinedConnection
from duplexfleet.recording.timed_events import Direction, TimedEvent

_PAGE_ENTRIES = 32  # That is up to 2 MiB, which keeps Redis busy for a millisecond or two.
_DIRECTION_OF_WRITER: dict[bytes, Direction] = {b"gateway": "in", b"worker": "out"}


class EventAssembler:
    """Makes timed events of one stream's entries, of which any may be missing or come twice."""

    def __init__(self, direction: Direction) -> None:
        self.last_seq = 0
        self._direction = direction
        self._events = Input if direction == "in" else Output
        self._unpacker: Unpacker[Input | Output] = Unpacker(self._events)
        self._missed_entries = 0

    def feed(self, seq: int, entry: bytes, stored_ms: int | None = None) -> TimedEvent | None:
        if seq <= self.last_seq:
            return None
        if skipped := seq - self.last_seq - 1:
            self._missed_entries += skipped
            # The old unpacker could join the start of one event to the end of another.
            self._unpacker = Unpacker(self._events)
        self.last_seq = seq
        try:
            event = self._unpacker.feed(entry)
        except EnvelopeError:
            self._missed_entries += 1
            return None
        if event is None:
            return None
        missed, self._missed_entries = self._missed_entries, 0
        return TimedEvent(
            direction=self._direction,
            seq=seq,
            written_us=written_us(entry),
            stored_ms=stored_ms,
            missed_entries=missed,
            event=event,
        )


class StreamTap:
    """Reads both streams of one session. Each read returns only the events that are new.

    Entries that were trimmed before the tap got to them are counted in the next event's
    `missed_entries`. Events that a failed read had got already are returned by the next read. The
    tap never has more in memory than the session has in Redis.
    """

    def __init__(self, connection: PipelinedConnection, session_id: str) -> None:
        self._connection = connection.partition(session_id)
        self._session_id = session_id
        self._assemblers = {way: EventAssembler(way) for way in _DIRECTION_OF_WRITER.values()}
        self._last_recording_id = b"0-0"
        self._unreturned: dict[Direction, list[TimedEvent]] = {"in": [], "out": []}

    def skip_to(self, direction: Direction, seq: int) -> None:
        """Before the first read: leave out the entries up to `seq`."""
        self._assemblers[direction].last_seq = max(seq, 0)

    async def read_recording(self) -> AsyncIterator[list[TimedEvent]]:
        """Yield the recording a page at a time, in the order in which Redis stored it."""
        key = self._connection.keys("recording", self._session_id)
        while True:
            page = await self._read_page(key, self._last_recording_id, b"+")
            events = []
            for entry_id, (_, side, _, seq, _, entry) in page:
                self._last_recording_id = entry_id
                assembler = self._assemblers[_DIRECTION_OF_WRITER[side]]
                events.append(assembler.feed(int(seq), entry, stored_ms=_first_number(entry_id)))
            yield list(filter(None, events))
            if len(page) < _PAGE_ENTRIES:
                return

    async def read_new(self, session: SessionInfo) -> AsyncIterator[list[TimedEvent]]:
        """Yield all that had been written when `session` was read, as far as Redis still has it."""
        if session.recording:
            async for events in self.read_recording():
                yield events
        if session.recording != "on":
            # The two streams are read at the same time, because each is trimmed as we read.
            failures = await asyncio.gather(
                self._read_stream("in", "input", session.inputs),
                self._read_stream("out", "output", session.outputs),
                return_exceptions=True,
            )
            for failure in filter(None, failures):
                raise failure
            both, self._unreturned = self._unreturned.values(), {"in": [], "out": []}
            yield list(heapq.merge(*both, key=lambda event: event.written_us))

    async def _read_stream(self, direction: Direction, key_kind: str, last_seq: int) -> None:
        key = self._connection.keys(key_kind, self._session_id)
        assembler = self._assemblers[direction]
        while assembler.last_seq < last_seq:
            page = await self._read_page(key, b"%d-0" % assembler.last_seq, b"%d-0" % last_seq)
            if not page:
                return
            events = (
                assembler.feed(_first_number(entry_id), entry) for entry_id, (_, entry) in page
            )
            self._unreturned[direction] += filter(None, events)

    async def _read_page(
        self, key: str, after_id: bytes, last_id: bytes
    ) -> list[tuple[bytes, list[bytes]]]:
        span = b"(" + after_id, last_id, "COUNT", _PAGE_ENTRIES
        return list(await self._connection.command("XRANGE", key, *span))


def _first_number(entry_id: bytes) -> int:
    """It is a sequence number in a session's stream, and Redis's time in a recording."""
    return int(entry_id.partition(b"-")[0])
