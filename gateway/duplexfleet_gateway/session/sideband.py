"""A call's side of its sidebands: the transport that shares the call's events with them."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator

from duplexfleet import json
from duplexfleet.errors import Code
from duplexfleet.events import Error
from duplexfleet.plane.session import FleetSession, GatewayLink, SidebandChannel
from duplexfleet_gateway.dialects.fields import Json
from duplexfleet_gateway.dialects.openai_style import server_event
from duplexfleet_gateway.transports.base import Frame, Transport

CALL_ID_PREFIX = "rtc_"  # A call's id is this and its session's.

_SESSION_EVENTS = "session.created", "session.updated"
_SESSION_FIELDS = "session", "session_id"
_TOO_SLOW = Error(Code.SLOW_CLIENT, "the sideband fell too far behind the call's events")


def session_id_of(call_id: str) -> str:
    """It is empty, and so matches no call, if `call_id` has another form."""
    return call_id.removeprefix(CALL_ID_PREFIX) if call_id.startswith(CALL_ID_PREFIX) else ""


class SharedTransport:
    """A `Transport` around a call's own, which also carries the frames of the call's sidebands.

    Within `open_to_sidebands`, `receive` returns their frames among the client's, `send` gives
    them a copy of each text frame, and a hang-up closes the call's transport. Neither ever waits
    for a sideband: one that falls too far behind is closed.

    The inner transport's `receive` must lose no frame if it is cancelled.
    """

    def __init__(self, transport: Transport, link: GatewayLink) -> None:
        self._transport = transport
        self._link = link
        self._session_fields: Json = {}  # The session, as the client was last told of it.
        self._sidebands: set[SidebandChannel] = set()
        # One frame of each sideband at most, so that none can starve the client's audio.
        self._offered: deque[tuple[str, asyncio.Event]] = deque()
        self._is_hung_up = False
        self._receiving: asyncio.Timeout | None = None

    @contextlib.asynccontextmanager
    async def open_to_sidebands(self, session: FleetSession) -> AsyncIterator[None]:
        """Once this is entered, the call's id works on every gateway."""
        async with self._link.calls.host(session.id, session.status, self._serve, self._hang_up):
            yield

    async def receive(self) -> Frame:
        while not self._offered:
            # A sideband's frame interrupts this wait by making its deadline due. Waiting for both
            # in any other way would cost a task, or a second wake-up, for every frame of audio.
            self._receiving = receiving = asyncio.timeout(None)
            try:
                async with receiving:
                    return await self._transport.receive()
            except TimeoutError:
                if not receiving.expired():
                    raise
            finally:
                self._receiving = None
        frame, is_taken = self._offered.popleft()
        is_taken.set()
        return frame

    async def send(self, frame: Frame) -> None:
        if self._is_hung_up and isinstance(frame, bytes):
            return  # A transport that is closing waits until its audio has played.
        # The copies come second, since a send that is cancelled is made again.
        await self._transport.send(frame)
        if isinstance(frame, str):
            self._share(frame)

    async def close(self, code: int, reason: str) -> None:
        await self._transport.close(code, reason)

    async def wait_closed(self) -> None:
        await self._transport.wait_closed()

    async def closed_cleanly(self) -> bool:
        return await self._transport.closed_cleanly()

    def _share(self, frame: str) -> None:
        # Few frames name these types, so few are decoded.
        if any(kind in frame for kind in _SESSION_EVENTS):
            event = json.decode(frame)
            if event.get("type") in _SESSION_EVENTS:
                self._session_fields = {k: event[k] for k in _SESSION_FIELDS if k in event}
        if not self._session_fields:
            return  # A sideband's first event must be the call's `session.created`.
        for sideband in tuple(self._sidebands):
            if sideband.has_room:
                sideband.post(frame)
            else:
                self._sidebands.remove(sideband)
                sideband.abort(_TOO_SLOW)

    async def _serve(self, sideband: SidebandChannel) -> None:
        if self._session_fields:
            greeting = server_event("session.created", **self._session_fields)
            sideband.post(json.encode_text(greeting))
        self._sidebands.add(sideband)
        try:
            while True:
                await self._offer(await sideband.receive())
        finally:
            self._sidebands.discard(sideband)

    async def _offer(self, frame: str) -> None:
        self._offered.append((frame, is_taken := asyncio.Event()))
        if self._receiving is not None and not self._receiving.expired():
            self._receiving.reschedule(0)
        await is_taken.wait()

    async def _hang_up(self) -> None:
        self._is_hung_up = True
        await self._transport.close(1000, "")
