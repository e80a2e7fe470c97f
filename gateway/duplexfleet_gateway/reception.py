"""Getting one caller a slot, and keeping it company while it waits in line."""

import asyncio
from time import monotonic
from typing import Any, NoReturn

from duplexfleet.errors import FleetError
from duplexfleet.events import Open
from duplexfleet.limits import PING_S
from duplexfleet.plane.admission import RecordingTerms, Request, ResumeToken, admit
from duplexfleet.plane.leases import Lease
from duplexfleet.plane.link import Link
from duplexfleet.tasks import first_of, wait_up_to
from duplexfleet_gateway.connection import Connection
from duplexfleet_gateway.dialects.base import Admission, Dialect
from duplexfleet_gateway.relay import SHUTTING_DOWN
from duplexfleet_gateway.settings import GatewaySettings


class Reception:
    def __init__(
        self,
        link: Link[Any, Any],
        settings: GatewaySettings,
        draining: asyncio.Event,
        connection: Connection,
        dialect: Dialect,
        token: ResumeToken | None,
    ) -> None:
        self.waiting_since: float | None = None
        self._link = link
        self._settings = settings
        self._draining = draining
        self._connection = connection
        self._dialect = dialect
        self._token = token
        self._position = 0
        self._has_moved = asyncio.Event()

    async def admit(self, model: str, opening: Open) -> Admission:
        if self._draining.is_set():
            await self._refuse_on_drain()
        request = self._request(model, opening.session_id)
        lease: Lease = await first_of(admit(self._link, request, self._on_wait), self._attend())
        return Admission(lease, opening)

    def _request(self, model: str, session_id: str) -> Request:
        settings, caller = self._settings, self._connection.caller
        recording = RecordingTerms(
            settings.recording_retention_s, settings.max_recording_bytes, settings.max_recordings
        )
        is_recorded = settings.record or (caller.key is not None and caller.key.is_recorded)
        return Request(
            session_id,
            model,
            caller,
            max_sessions=settings.max_sessions or 0,
            max_waiting=settings.max_waiting,
            max_wait_s=settings.max_wait_s,
            token=self._token,
            hold_s=settings.resume_hold_s,
            recording=recording if is_recorded else None,
        )

    def _on_wait(self, position: int) -> None:
        if self.waiting_since is None or position != self._position:
            self.waiting_since = self.waiting_since or monotonic()
            self._position = position
            self._has_moved.set()

    async def _attend(self) -> NoReturn:
        """Raises if the caller leaves, or has to."""
        await self._has_moved.wait()
        await first_of(self._tell(), self._connection.read_ahead(), self._refuse_on_drain())

    async def _tell(self) -> NoReturn:
        while True:
            self._has_moved.clear()
            for frame in self._dialect.waiting(self._position) if self._position else ():
                await self._connection.send(frame)
            await wait_up_to(self._has_moved, PING_S)

    async def _refuse_on_drain(self) -> NoReturn:
        await self._draining.wait()
        raise FleetError(SHUTTING_DOWN.code, SHUTTING_DOWN.message)
