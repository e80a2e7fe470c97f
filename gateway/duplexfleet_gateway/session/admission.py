"""Getting one client a slot, and attending to its connection while it waits in line."""

import asyncio
from time import monotonic
from typing import NoReturn

from duplexfleet.errors import FleetError
from duplexfleet.events import Open
from duplexfleet.limits import PING_S
from duplexfleet.plane.fleet import Caller
from duplexfleet.plane.session import (
    GatewayLink,
    Lease,
    RecordingTerms,
    ResumeToken,
    SessionRequest,
)
from duplexfleet.process.tasks import first_of, wait_up_to
from duplexfleet_gateway.session.connection import ClientConnection
from duplexfleet_gateway.session.drain import SHUTTING_DOWN
from duplexfleet_gateway.session.negotiation import Admission
from duplexfleet_gateway.session.newcomers import Newcomer
from duplexfleet_gateway.settings import GatewaySettings


def session_request(
    settings: GatewaySettings,
    caller: Caller,
    session_id: str,
    model: str,
    token: ResumeToken | None = None,
    protocol: str = "",
) -> SessionRequest:
    """A request for a session under this gateway's limits, which are the same on every route."""
    recording = RecordingTerms(
        settings.recording_retention_s, settings.max_recording_bytes, settings.max_recordings
    )
    is_recorded = settings.record or (caller.key is not None and caller.key.is_recorded)
    return SessionRequest(
        session_id,
        model,
        caller,
        max_sessions=settings.max_sessions or 0,
        max_waiting=settings.max_waiting,
        max_wait_s=settings.max_wait_s,
        token=token,
        hold_s=settings.resume_hold_s,
        grace_s=settings.gateway_grace_s,
        recording=recording if is_recorded else None,
        protocol=protocol,
    )


class AdmissionWaiter:
    """Asks the fleet for one client's session, and waits for the answer, whether or not in line.

    While the client is in line, it is told its position and watched for leaving. `admit` raises
    `FleetError` for a refusal or a drain, and `ClientGoneError` if the client leaves. Either way
    the client's position in line is given up.
    """

    def __init__(
        self,
        link: GatewayLink,
        settings: GatewaySettings,
        draining: asyncio.Event,
        connection: ClientConnection,
        newcomer: Newcomer,
        caller: Caller,
        token: ResumeToken | None,
    ) -> None:
        self.waiting_since: float | None = None
        self._link = link
        self._settings = settings
        self._draining = draining
        self._connection = connection
        self._newcomer = newcomer
        self._caller = caller
        self._token = token
        self._position = 0
        self._position_changed = asyncio.Event()

    async def admit(self, model: str, opening: Open) -> Admission:
        if self._draining.is_set():
            await self._refuse_on_drain()
        self._newcomer.on_checking()
        protocol = self._connection.dialect.protocol
        request = session_request(
            self._settings, self._caller, opening.session_id, model, self._token, protocol
        )
        lease: Lease = await first_of(
            self._link.admit(request, self._on_wait), self._while_waiting()
        )
        return Admission(lease, opening)

    def _on_wait(self, position: int) -> None:
        if self.waiting_since is None or position != self._position:
            self.waiting_since = self.waiting_since or monotonic()
            self._position = position
            self._position_changed.set()

    async def _while_waiting(self) -> NoReturn:
        """This does nothing for a client that is admitted at once."""
        await self._position_changed.wait()
        self._newcomer.on_in_line()
        await first_of(self._report_position(), self._read_input(), self._refuse_on_drain())

    async def _read_input(self) -> NoReturn:
        if self._connection.dialect.keeps_input_in_line:
            await self._connection.reader.read_ahead()
        while True:
            await self._connection.transport.receive()
            self._newcomer.on_input_dropped()

    async def _report_position(self) -> NoReturn:
        connection = self._connection
        while True:
            self._position_changed.clear()
            for frame in connection.dialect.waiting(self._position) if self._position else ():
                await connection.transport.send(frame)
            await wait_up_to(self._position_changed, PING_S)

    async def _refuse_on_drain(self) -> NoReturn:
        await self._draining.wait()
        raise FleetError(SHUTTING_DOWN.code, SHUTTING_DOWN.message)
