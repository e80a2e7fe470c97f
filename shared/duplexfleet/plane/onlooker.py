"""Reading a session's events from outside. It takes no lease, so neither side can tell."""

import asyncio
import heapq
from collections.abc import AsyncIterator

from duplexfleet.moments import Assembler, Direction, Moment
from duplexfleet.plane.pipe import Pipe
from duplexfleet.plane.sessions import SessionInfo

_PAGE_ENTRIES = 32  # Up to 2 MiB, which keeps Redis for a millisecond or two.
_DIRECTIONS: dict[bytes, Direction] = {b"gateway": "in", b"worker": "out"}


class Onlooker:
    """Each read returns only what is new. Its memory is bounded as the session's is in Redis."""

    def __init__(self, pipe: Pipe, session: str) -> None:
        self._pipe = pipe
        self._session = session
        self._streams = {direction: Assembler(direction) for direction in _DIRECTIONS.values()}
        self._recording_read_to = b"0-0"
        self._unreturned: dict[Direction, list[Moment]] = {"in": [], "out": []}

    def skip_to(self, direction: Direction, seq: int) -> None:
        """Before the first read: leave out the entries up to `seq`."""
        self._streams[direction].last_seq = max(seq, 0)

    async def recorded(self) -> AsyncIterator[list[Moment]]:
        """The recording, a page at a time, in the order in which Redis stored it."""
        key = self._pipe.keys("recording", self._session)
        while True:
            page = await self._page(key, self._recording_read_to, b"+")
            moments = []
            for entry_id, (_, side, _, seq, _, entry) in page:
                self._recording_read_to = entry_id
                stream = self._streams[_DIRECTIONS[side]]
                moments.append(stream.feed(int(seq), entry, _first_number(entry_id)))
            yield list(filter(None, moments))
            if len(page) < _PAGE_ENTRIES:
                return

    async def news(self, session: SessionInfo) -> AsyncIterator[list[Moment]]:
        """All that had been written when `session` was read, as far as Redis still holds it."""
        if session.recording:
            async for moments in self.recorded():
                yield moments
        if session.recording != "on":
            # Side by side, since whatever is not read soon is trimmed.
            outcomes = await asyncio.gather(
                self._read_live("in", "input", session.inputs),
                self._read_live("out", "output", session.outputs),
                return_exceptions=True,
            )
            for failure in filter(None, outcomes):
                raise failure
            both, self._unreturned = self._unreturned.values(), {"in": [], "out": []}
            yield list(heapq.merge(*both, key=lambda moment: moment.written_us))

    async def _read_live(self, direction: Direction, name: str, last_seq: int) -> None:
        key, stream = self._pipe.keys(name, self._session), self._streams[direction]
        while stream.last_seq < last_seq:
            if not (page := await self._page(key, b"%d-0" % stream.last_seq, b"%d-0" % last_seq)):
                return
            fed = (stream.feed(_first_number(entry_id), entry) for entry_id, (_, entry) in page)
            self._unreturned[direction] += filter(None, fed)

    async def _page(self, key: str, after: bytes, last: bytes) -> list[tuple[bytes, list[bytes]]]:
        return list(
            await self._pipe.command("XRANGE", key, b"(" + after, last, "COUNT", _PAGE_ENTRIES)
        )


def _first_number(entry_id: bytes) -> int:
    return int(entry_id.partition(b"-")[0])
