"""A client's connection to one session, which goes on over another socket when one is lost."""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from time import monotonic

import msgspec
import websockets

from duplexfleet.errors import Code, FleetError
from duplexfleet.limits import KIB, MIB, PING_S
from duplexfleet.sockets import WAITING, Socket, open_socket
from duplexfleet.tasks import first_of, running

Frame = str | bytes
Dial = Callable[..., Awaitable[Socket]]

_MAX_UNREAD_FRAMES = 16
_MAX_UNCONFIRMED_BYTES = 64 * MIB  # More than can be under way to a gateway and within it.
_ACK_EVERY_FRAMES, _ACK_EVERY_BYTES = 32, 256 * KIB
_STAMP = '"inputs_received":'
_SILENT_S = 2 * PING_S + 2
_ATTEMPT_S = 5.0
_MAX_PAUSE_S = 0.5
_LEASE_S = 5.0  # A dead gateway's hold begins only when its lease has lapsed.
_GOING_AWAY = 1001, 1012
_FINAL = Code.INVALID_RESUME_TOKEN, Code.INVALID_SESSION_RESUME, Code.SESSION_RESUME_EXPIRED


class _Notice(msgspec.Struct):
    """Any of the messages about resuming."""

    type: str = ""
    resume_token: str | None = None
    hold_seconds: float = 0
    inputs_received: int = 0
    code: str = ""
    message: str = ""


class ResumingSocket:
    """Each message gets through once and in order, in both directions.

    When the session is over, it raises `ConnectionClosed` as a plain socket does, or `FleetError`
    if it could not be resumed.
    """

    def __init__(self, socket: Socket, dial: Dial) -> None:
        self.resumes = 0
        self._socket = socket
        self._dial = dial
        self._attempts = itertools.count(1)
        self._offer: _Notice | None = None
        self._unread: deque[Frame] = deque()
        self._received = 0
        self._unacknowledged_bytes = 0
        self._unconfirmed: deque[str] = deque()
        self._unconfirmed_bytes = 0
        self._confirmed = 0  # The messages that came before `_unconfirmed`.
        self._written = 0  # To the present socket, counted likewise.
        self._owes_an_ack = False
        self._end: Exception | None = None
        self._changed = asyncio.Event()

    async def send(self, text: str) -> None:
        """Returns once the message is on a socket, so it waits while the session is resumed."""
        if self._received and self._offer is None:  # It will never be sent again.
            await self._socket.send(text)
            return
        self._unconfirmed.append(text)
        self._unconfirmed_bytes += len(text)
        number = self._confirmed + len(self._unconfirmed)
        self._changed.set()
        await self._until(lambda: self._written >= number)

    async def recv(self) -> Frame:
        await self._until(lambda: bool(self._unread))
        self._changed.set()
        return self._unread.popleft()

    async def run(self) -> None:
        try:
            while True:
                try:
                    await first_of(self._read(), self._write(), self._drop_if_silent())
                except websockets.ConnectionClosed as closed:
                    if self._offer is None or _is_final(closed):
                        raise
                    await self._resume(self._offer)
        except (websockets.ConnectionClosed, FleetError) as error:
            self._end = error
            self._changed.set()

    async def close(self) -> None:
        await self._socket.close()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._end is not None:
                raise self._end
            self._changed.clear()
            await self._changed.wait()

    async def _read(self) -> None:
        while True:
            if len(self._unread) >= _MAX_UNREAD_FRAMES:  # A loss has to be noticed even so.
                has_room = self._until(lambda: len(self._unread) < _MAX_UNREAD_FRAMES)
                await first_of(has_room, self._socket.wait_closed())
            frame = await self._socket.recv()
            notice = None if self._received else _notice_in(frame)
            self._received += notice is None or notice.type != WAITING  # That is no session's yet.
            self._changed.set()
            if notice and notice.type == "session.resumable":
                self._offer = notice
                continue
            self._unread.append(frame)
            if self._offer is not None:
                self._note(frame)

    async def _drop_if_silent(self) -> None:
        """A frozen gateway, or a network that is gone, closes nothing."""
        socket, heard, silent_s = self._socket, 0, 0
        while True:
            await asyncio.sleep(1)  # Counted, not timed: the silence may be our own loop's.
            is_listening = self._offer is not None and socket.transport.is_reading()
            silent_s = silent_s + 1 if is_listening and socket.bytes_heard == heard else 0
            heard = socket.bytes_heard
            if silent_s >= _SILENT_S:
                socket.transport.abort()

    def _note(self, frame: Frame) -> None:
        if isinstance(frame, str) and (at := frame.rfind(_STAMP, -64)) >= 0:
            self._confirm(int(frame[at + len(_STAMP) : -1]))
        self._unacknowledged_bytes += len(frame)
        if self._received % _ACK_EVERY_FRAMES == 0 or self._unacknowledged_bytes > _ACK_EVERY_BYTES:
            self._owes_an_ack, self._unacknowledged_bytes = True, 0

    async def _write(self) -> None:
        with contextlib.suppress(websockets.ConnectionClosed):
            while True:
                await self._until(
                    lambda: (
                        self._owes_an_ack
                        or self._written < self._confirmed + len(self._unconfirmed)
                    )
                )
                if self._owes_an_ack:
                    self._owes_an_ack = False
                    ack = {"type": "session.event_ack", "server_event_seq": self._received}
                    await self._socket.send(msgspec.json.encode(ack), text=True)
                    continue
                number = self._written + 1
                await self._socket.send(self._unconfirmed[self._written - self._confirmed])
                self._written = max(self._written, number)
                while self._unconfirmed_bytes > _MAX_UNCONFIRMED_BYTES and self._confirmed < number:
                    self._confirm(self._confirmed + 1)
                self._changed.set()
        await asyncio.Future()  # The reader takes what is left, and then tells why it closed.

    def _confirm(self, count: int) -> None:
        while self._confirmed < count and self._unconfirmed:
            self._unconfirmed_bytes -= len(self._unconfirmed.popleft())
            self._confirmed += 1
        self._written = max(self._written, self._confirmed)

    async def _resume(self, offer: _Notice) -> None:
        give_up_at, pause_s = monotonic() + offer.hold_seconds + _LEASE_S, 0.01
        while True:
            try:
                async with asyncio.timeout(_ATTEMPT_S):
                    return await self._try_to_resume(offer)
            except (TimeoutError, websockets.ConnectionClosed):
                cause = "no answer"
            except FleetError as error:
                if error.code in (*_FINAL, Code.UNAUTHORIZED):
                    raise
                cause = error.message
            if monotonic() > give_up_at:
                message = f"the connection was lost, and the session could not be resumed: {cause}"
                raise FleetError(Code.CONNECTION_LOST, message)
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _MAX_PAUSE_S)

    async def _try_to_resume(self, offer: _Notice) -> None:
        socket = await self._dial(
            resume_token=offer.resume_token,
            last_seq=str(self._received),
            resume_attempt=str(next(self._attempts)),
        )
        try:
            answer = _notice_in(await socket.recv())
            if answer.type != "session.resumed":
                raise FleetError(answer.code, answer.message)
            if answer.inputs_received < self._confirmed:
                raise FleetError(Code.SESSION_RESUME_EXPIRED, "some input was lost on the way")
        except BaseException:
            socket.transport.abort()  # To close it properly would end the session.
            raise
        self._socket, self._written = socket, 0
        self._confirm(answer.inputs_received)
        self.resumes += 1
        self._changed.set()


def _is_final(closed: websockets.ConnectionClosed) -> bool:
    """A session that has ended gives its error code as the reason."""
    frame = closed.rcvd
    return frame is not None and (frame.code not in _GOING_AWAY or frame.reason in set(Code))


def _notice_in(frame: Frame) -> _Notice:
    try:
        return msgspec.json.decode(frame, type=_Notice)
    except msgspec.DecodeError:
        return _Notice()


@contextlib.asynccontextmanager
async def resuming_socket(
    urls: str | Sequence[str], route: str, token: str | None, resume: bool, **query: str | None
) -> AsyncIterator[ResumingSocket]:
    """With several URLs, each attempt to connect takes the next."""
    addresses = [urls] if isinstance(urls, str) else list(urls)
    if not addresses:
        raise ValueError("there is no URL to connect to")
    turns = itertools.cycle(addresses)

    async def dial(**more: str | None) -> Socket:
        return await open_socket(next(turns), route, token, **query, **more)

    for others_left in reversed(range(len(addresses))):
        try:
            socket = ResumingSocket(await dial(resume="1" if resume else None), dial)
            break
        except FleetError as error:
            if not others_left or error.code != Code.CONNECTION_LOST:
                raise
    try:
        async with running(socket.run()):
            yield socket
    finally:
        await socket.close()
