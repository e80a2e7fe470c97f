"""The bounds on sockets that have no session yet."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import NoReturn

from duplexfleet.errors import Code, FleetError
from duplexfleet.limits import KIB, MIB
from duplexfleet_gateway.transports.base import InputControl

# Up to this much, a socket's input is read whatever the others have sent.
_SMALL_INPUT_BYTES = 16 * KIB
_SPARE_BYTES = 4 * MIB


def too_many_newcomers() -> FleetError:
    message = "the gateway has too many connections that have no session yet; try again shortly"
    return FleetError(Code.AT_CAPACITY, message)


class _Stage:
    """The newcomers that wait for the same thing, oldest first, and the bytes that they have sent.

    One API key may have a quarter of the sockets and half of the bytes. Callers without a key are
    the operator's, or anyone in an open fleet, and may have all. When the whole is over its bound,
    it is always the key that has the most which loses a socket.
    """

    def __init__(self, max_count: int, max_bytes: int) -> None:
        self.count = 0
        self.paused: dict[Newcomer, None] = {}  # Those that are not read until there is room again.
        self._max_count = max_count
        self._max_bytes = max_bytes
        self._by_key: dict[str, dict[Newcomer, None]] = {}
        self._bytes_by_key: Counter[str] = Counter()

    def add(self, newcomer: "Newcomer") -> None:
        self.count += 1
        self._by_key.setdefault(newcomer.key_id, {})[newcomer] = None
        self.add_bytes(newcomer.key_id, newcomer.size_bytes)

    def add_bytes(self, key_id: str, size_bytes: int) -> None:
        self._bytes_by_key[key_id] += size_bytes

    def remove(self, newcomer: "Newcomer") -> None:
        key_id = newcomer.key_id
        self.count -= 1
        self.add_bytes(key_id, -newcomer.size_bytes)
        del self._by_key[key_id][newcomer]
        self.paused.pop(newcomer, None)
        if not self._by_key[key_id]:
            del self._by_key[key_id], self._bytes_by_key[key_id]

    def one_too_many(self, key_id: str) -> "Newcomer | None":
        """Return the socket that has to go, if any, now that this key has one more."""
        if not key_id or len(self._by_key[key_id]) <= max(self._max_count // 4, 1):
            if self.count <= self._max_count:
                return None
            key_id = max(self._by_key, key=lambda key_id: len(self._by_key[key_id]))
        return next(iter(self._by_key[key_id]))

    def one_too_large(self, key_id: str) -> "Newcomer | None":
        """Return the socket that has to go, if any, now that this key has more bytes."""
        if self.has_room_for_bytes(key_id):
            return None
        if self._is_within_share_of_bytes(key_id):
            ((key_id, _),) = self._bytes_by_key.most_common(1)
        return max(self._by_key[key_id], key=lambda newcomer: newcomer.size_bytes)

    def has_room_for_bytes(self, key_id: str) -> bool:
        is_within_total = self._bytes_by_key.total() <= self._max_bytes
        return is_within_total and self._is_within_share_of_bytes(key_id)

    def _is_within_share_of_bytes(self, key_id: str) -> bool:
        return not key_id or self._bytes_by_key[key_id] <= self._max_bytes // 2


class Newcomers:
    """All of a gateway's sockets between their handshake and their session, in three stages.

    opening     The client has yet to say what it wants. Past a bound, the oldest or the largest
                socket is refused, so those that stay silent cannot lock others out.
    checking    Redis has yet to answer about its credential or its admission. It is not read.
                Past the bound, new sockets are refused.
    in_line     It waits for a slot, and `--max-waiting` bounds their number. Past the bound on
                bytes it is not read until there is room, and so loses nothing.
    """

    def __init__(self, max_count: int, max_frame_bytes: int) -> None:
        max_bytes = 2 * (max_frame_bytes + _SPARE_BYTES)  # A key's half holds the largest frame.
        self.opening = _Stage(max_count, max_bytes)
        self.checking = _Stage(max_count, max_bytes)
        self.in_line = _Stage(max_count, max_bytes)
        self._max_count = max_count

    @property
    def count(self) -> int:
        return self.opening.count + self.checking.count + self.in_line.count

    def is_full(self, is_resuming: bool = False) -> bool:
        """A client that resumes has a call in progress, so as many places again are kept for such
        clients. Their claim has not been checked yet, and therefore needs a bound too."""
        return self.checking.count >= self._max_count * (2 if is_resuming else 1)

    @contextlib.contextmanager
    def arrival(self, control: InputControl) -> Iterator["Newcomer"]:
        newcomer = Newcomer(self, control)
        try:
            yield newcomer
        finally:
            newcomer.on_refused()


class Newcomer:
    """One socket's stage among the `Newcomers`. It decides whether the socket is read.

    If `is_evicted` is set, the socket's input is being discarded, and its owner must refuse it.
    """

    def __init__(self, newcomers: Newcomers, control: InputControl) -> None:
        self.key_id = ""
        self.size_bytes = 0
        self.is_evicted = asyncio.Event()
        self._newcomers = newcomers
        self._control = control
        self._stage: _Stage | None = None
        self._is_admitted = False
        self.on_checking()
        control.watch_input(self._on_input)

    @property
    def is_in_line(self) -> bool:
        return self._stage is self._newcomers.in_line

    async def refuse_if_evicted(self) -> NoReturn:
        await self.is_evicted.wait()
        raise too_many_newcomers()

    def on_identified(self, key_id: str) -> None:
        self._move_to(None)
        self.key_id = key_id
        self.on_checking()

    def on_checking(self) -> None:
        """Raises `FleetError` if the socket has been evicted, though its frame came in time, or if
        there is no room for that frame."""
        if self.is_evicted.is_set():
            raise too_many_newcomers()
        has_large_frame = self._stage is not None and self.size_bytes > _SMALL_INPUT_BYTES
        self._move_to(checking := self._newcomers.checking)
        self._control.pause_input()
        if has_large_frame and not checking.has_room_for_bytes(self.key_id):
            raise too_many_newcomers()

    def on_opening(self) -> None:
        self._move_to(opening := self._newcomers.opening)
        self._control.resume_input()
        if oldest := opening.one_too_many(self.key_id):
            oldest._evict()

    def on_in_line(self) -> None:
        """Raises `FleetError` if the line has no room for what the client has sent so far."""
        self._move_to(line := self._newcomers.in_line)
        if self.size_bytes > _SMALL_INPUT_BYTES and not line.has_room_for_bytes(self.key_id):
            raise too_many_newcomers()
        self._control.resume_input()

    def on_input_dropped(self) -> None:
        """What the client has sent so far takes no room any more."""
        if self._stage is not None:
            self._stage.add_bytes(self.key_id, -self.size_bytes)
        self.size_bytes = 0

    def on_admitted(self) -> None:
        self._is_admitted = True
        self._leave()

    def on_refused(self) -> None:
        """Call this too if the client leaves. It does nothing once the socket is admitted."""
        if not self._is_admitted:
            self._leave()
            self._control.expect_close()

    def _on_input(self, size_bytes: int) -> None:
        stage = self._stage
        assert stage is not None
        self.size_bytes += size_bytes
        stage.add_bytes(self.key_id, size_bytes)
        if self.size_bytes <= _SMALL_INPUT_BYTES:
            return
        if stage is self._newcomers.opening:
            while largest := stage.one_too_large(self.key_id):
                largest._evict()
        elif not stage.has_room_for_bytes(self.key_id):
            self._control.pause_input()
            if self.is_in_line:
                stage.paused[self] = None

    def _evict(self) -> None:
        self.is_evicted.set()
        self.on_refused()

    def _leave(self) -> None:
        self._move_to(None)
        self._control.watch_input(None)
        self._control.resume_input()

    def _move_to(self, stage: _Stage | None) -> None:
        if (left := self._stage) is not None:
            left.remove(self)
            for waiting in [each for each in left.paused if left.has_room_for_bytes(each.key_id)]:
                del left.paused[waiting]
                waiting._control.resume_input()
        self._stage = stage
        if stage is not None:
            stage.add(self)
