"""A sideband's socket, on whichever gateway its client has reached."""

import asyncio
import contextlib
from time import monotonic
from typing import NoReturn

from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Error
from duplexfleet.plane.session import SidebandChannel, SidebandEndedError
from duplexfleet.process.tasks import first_of
from duplexfleet_gateway.dialects.fields import text_of
from duplexfleet_gateway.session.connection import ClientConnection
from duplexfleet_gateway.session.deadlines import MessageRate
from duplexfleet_gateway.session.drain import SHUTTING_DOWN
from duplexfleet_gateway.settings import GatewaySettings
from duplexfleet_gateway.transports.base import ClientGoneError, Frame, check_size


class SidebandRelay:
    """Passes text frames between a socket and its call, unread. The call's dialect reads them.

    It owns a task for each direction. The connection's own dialect only words the errors that are
    for this socket alone. `run` closes the connection, or raises `ClientGoneError`.
    """

    def __init__(
        self,
        connection: ClientConnection,
        channel: SidebandChannel,
        settings: GatewaySettings,
        stopping: asyncio.Event,
    ) -> None:
        self._connection = connection
        self._channel = channel
        self._settings = settings
        self._stopping = stopping
        self._is_greeted = asyncio.Event()
        self._sending = asyncio.Lock()

    async def run(self) -> None:
        self._connection.state.progress.is_open = True  # So that an ending is no refusal.
        error: Error | None
        try:
            error = await first_of(self._relay_input(), self._relay_output(), self._wait_for_stop())
        except SidebandEndedError as ended:
            error = ended.error
        except TimeoutError:
            message = f"the client read nothing for {self._settings.slow_client_timeout_s:g} s"
            error = Error(Code.SLOW_CLIENT, message)
        await self._connection.close(error, admitted=True)

    async def _relay_input(self) -> NoReturn:
        dialect = self._connection.dialect
        max_bytes = self._settings.max_message_bytes or dialect.max_message_bytes
        rate = MessageRate(self._settings.max_message_rate, monotonic())
        while True:
            await self._channel.wait_for_room()
            frame = await self._connection.transport.receive()
            try:
                check_size(frame, max_bytes)
                # The call would take a binary frame for its client's audio.
                self._channel.post(text_of(frame))
            except FleetError as error:
                await self._is_greeted.wait()
                for reply in dialect.encode(Error.of(error)):
                    await self._send(reply)
            del frame  # It may be megabytes.
            pause_s, _ = rate.count(monotonic())
            await asyncio.sleep(pause_s)

    async def _relay_output(self) -> NoReturn:
        while True:
            await self._send(await self._channel.receive())
            self._is_greeted.set()

    async def _send(self, frame: Frame) -> None:
        # A client that has left may have sent frames that are still unread. So only the input
        # loop ends the relay for that, once it has passed them on.
        with contextlib.suppress(ClientGoneError):
            async with asyncio.timeout(self._settings.slow_client_timeout_s), self._sending:
                await self._connection.transport.send(frame)

    async def _wait_for_stop(self) -> Error:
        await self._stopping.wait()
        return SHUTTING_DOWN
