"""One client's connection: what is still to be sent on it, and its closing."""

import asyncio
from time import monotonic

from duplexfleet.errors import Code
from duplexfleet.events import Error
from duplexfleet.process.tasks import Wakeup, first_of, wait_up_to
from duplexfleet_gateway.dialects.base import REFUSED, Dialect
from duplexfleet_gateway.session.deadlines import Deadlines
from duplexfleet_gateway.session.drain import STOP_GRACE_S
from duplexfleet_gateway.session.frame_reader import FrameReader
from duplexfleet_gateway.session.state import RelayState
from duplexfleet_gateway.settings import GatewaySettings
from duplexfleet_gateway.transports.base import Frame, Transport

# This is long enough for a client that had stopped reading to come back and learn why it is closed.
_CLOSE_TIMEOUT_S = 60.0
_QUICK_SEND_S = STOP_GRACE_S / 2
# These refusals may pass by themselves, so the same request is worth trying again.
_BUSY = frozenset(
    {Code.AT_CAPACITY, Code.NO_WORKER, Code.TOO_MANY_SESSIONS, Code.RATE_LIMITED}
    | {Code.SHUTTING_DOWN, Code.REDIS_UNAVAILABLE}
)


class ClientConnection:
    """Owns one transport, with its dialect, its reader, its deadlines and its `RelayState`.

    Only this class closes an accepted transport. Sending raises `ClientGoneError` once the client
    has gone, and closing never waits without a deadline for a client that does not read.
    """

    def __init__(
        self,
        transport: Transport,
        dialect: Dialect,
        settings: GatewaySettings,
        stopping: asyncio.Event,
    ) -> None:
        self.transport = transport
        self.dialect = dialect
        self.reader = FrameReader(transport)
        max_message_bytes = settings.max_message_bytes or dialect.max_message_bytes
        self.state = RelayState(dialect, max_message_bytes)
        self.deadlines = Deadlines(
            self.state.progress,
            settings.idle_timeout_s,
            settings.slow_client_timeout_s,
            monotonic(),
            dialect.stall_timeout_s,
        )
        self._busy_close_code = int(settings.busy_close_code)
        self._stopping = stopping
        self._has_sent = Wakeup()

    def on_admitted(self) -> None:
        # The deadlines start again, since the client may have waited in line for minutes.
        self.deadlines.on_received(monotonic())
        self.state.inputs_received = self.reader.frames_received

    async def send_queued(self, count: int) -> None:
        """Send the first `count` queued frames. If this is cancelled, the rest stay queued."""
        for _ in range(count):
            self.deadlines.on_send_started(monotonic())
            await self.transport.send(self.state.unsent[0])
            self.state.on_sent()
            self._has_sent.wake()
        self.deadlines.on_send_ended(monotonic())

    async def wait_for_next_send(self) -> None:
        await self._has_sent.wait()

    async def close(self, error: Error | None, admitted: bool) -> None:
        """End the session for the client: send all that it is still owed, and close."""

        async def send_and_close() -> None:
            await self.send_queued(len(self.state.unsent))
            code, reason = self.state.close_frame(admitted)
            is_busy = code == REFUSED and error is not None and error.code in _BUSY
            await self.transport.close(self._busy_close_code if is_busy else code, reason)

        async def time_out() -> None:
            if await wait_up_to(self._stopping, _CLOSE_TIMEOUT_S):
                await asyncio.sleep(_QUICK_SEND_S)

        self.state.queue_ending(error)
        await first_of(send_and_close(), time_out())

    async def disconnect(self, code: int, reason: str, last_frame: Frame | None = None) -> None:
        """Close quickly, without the queued frames. The session goes on over another connection."""
        if last_frame is not None:
            await first_of(self.transport.send(last_frame), asyncio.sleep(_QUICK_SEND_S))
        await first_of(self.transport.close(code, reason), asyncio.sleep(_QUICK_SEND_S))
