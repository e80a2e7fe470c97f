"""The relay: it carries one session between a client's socket and its channel, on any route."""

import asyncio
import logging
from collections import deque
from time import monotonic

from duplexfleet.envelope import EnvelopeError
from duplexfleet.errors import SERVERS_FAULT, Code, FleetError
from duplexfleet.events import Closed, Error, Finish, Input, Output, ResponseEnded
from duplexfleet.plane.channel import Channel, ChannelEndedError, Ending
from duplexfleet.tasks import first_of, wait_up_to
from duplexfleet_gateway.connection import ClientGoneError, Connection, Frame, check_size
from duplexfleet_gateway.dialects.base import Dialect, Reply
from duplexfleet_gateway.rules import Activity, MessageRate
from duplexfleet_gateway.settings import GatewaySettings

log = logging.getLogger(__name__)

SHUTTING_DOWN = Error(Code.SHUTTING_DOWN, "the gateway is shutting down; connect again")
_ENDINGS = {
    Ending.PEER_LEFT: Error(Code.WORKER_LOST, "the worker that served this session was lost"),
    Ending.LEASE_LOST: Error(Code.REDIS_UNAVAILABLE, "the session's lease could not be renewed"),
}
# Long enough for a client that had stopped reading to come back and learn why it was closed.
_FAREWELL_S = 60.0
LAST_WORDS_S = 1.0  # The same, when the gateway is stopping.
_SLOT_RELEASE_S = 5.0
_MAX_UNSENT_REPLIES = 1024
_MAX_TURN_S = 0.002  # A frame that took longer to decode lets other sessions run before the next.


class Relay:
    def __init__(
        self,
        connection: Connection,
        dialect: Dialect,
        settings: GatewaySettings,
        stop: asyncio.Event,
    ) -> None:
        self._connection = connection
        self._dialect = dialect
        self._settings = settings
        self._stop = stop
        now = monotonic()
        self._activity = Activity(
            settings.idle_timeout_s, settings.slow_client_timeout_s, now, dialect.stall_timeout_s
        )
        self._rate = MessageRate(settings.max_message_rate, now)
        self._has_finished = False
        self._greeted = asyncio.Event()
        self._turn_to_send = asyncio.Lock()
        self._unsent: deque[Frame] = deque()
        self._replies: asyncio.Queue[Error | Reply] = asyncio.Queue(_MAX_UNSENT_REPLIES)

    async def run(self, channel: Channel[Input, Output]) -> Error | None:
        """Relay until the session ends, and return why, unless it ended well."""
        try:
            return await first_of(
                self._relay_input(channel),
                self._relay_output(channel),
                self._relay_replies(),
                self._watch(),
            )
        except ClientGoneError:
            raise
        except Exception:
            log.exception("session %s: the relay failed", channel.lease.session)
            return Error(Code.INTERNAL_ERROR, "the gateway failed; its log has the details")

    async def close(self, error: Error | None, admitted: bool) -> None:
        """Give the client the events that it is still owed, and close its socket."""

        async def patience() -> None:
            if await wait_up_to(self._stop, _FAREWELL_S):
                await asyncio.sleep(LAST_WORDS_S / 2)

        await first_of(self._say_farewell(error, admitted), patience())

    async def _say_farewell(self, error: Error | None, admitted: bool) -> None:
        while self._greeted.is_set() and not self._replies.empty():
            await self._send(self._replies.get_nowait())
        if error is not None:
            await self._send(error)
        for index in sorted(self._activity.responses):
            await self._send(ResponseEnded(index, "failed", error.code if error else None))
        await self._send(Closed(error))
        if error is not None and not self._activity.is_open and error.code not in SERVERS_FAULT:
            admitted = False  # To the caller it is all one whether gateway or worker refused it.
        await self._connection.close(*self._dialect.close_frame(error, admitted))

    async def _relay_input(self, channel: Channel[Input, Output]) -> None:
        while True:
            if not channel.outbox.has_room and not self._has_finished:
                self._activity.waiting_for_model(True, monotonic())
                await channel.room()  # Until then the socket is not read, so the client waits.
                self._activity.waiting_for_model(False, monotonic())
            frame, now = await self._connection.receive(), monotonic()
            pause_s = await self._take(frame, channel, now)
            if pause_s or monotonic() - now > _MAX_TURN_S:
                await asyncio.sleep(pause_s)

    async def _take(self, frame: Frame, channel: Channel[Input, Output], now: float) -> float:
        """Pass one frame on, and return how long to pause before the next."""
        pause_s, warning = self._rate.count(now)
        if self._has_finished:  # We read on only to notice a disconnect.
            return pause_s
        self._activity.received(now)
        if warning is not None and self._dialect.warns_of_rate:
            await self._replies.put(warning)
        try:
            check_size(frame, self._settings.max_message_bytes or self._dialect.max_message_bytes)
            for event in self._dialect.decode(frame):
                if isinstance(event, Reply):
                    await self._replies.put(event)
                    continue
                channel.post(event)
                if isinstance(event, Finish):
                    self._has_finished = True
                    self._activity.waiting_for_model(True, now)
        except FleetError as error:
            await self._replies.put(Error.of(error))
        return pause_s

    async def _relay_output(self, channel: Channel[Input, Output]) -> Error | None:
        while True:
            try:
                event = await channel.receive()
            except ChannelEndedError as ended:
                return _ENDINGS[ended.ending]
            except EnvelopeError as error:
                log.warning("session %s: skipped an output: %s", channel.lease.session, error)
                continue
            if isinstance(event, Closed):
                # A worker leaves once the slot is free. By waiting for that, we let a client that
                # has seen its socket close count on being admitted again.
                await wait_up_to(channel.ended, _SLOT_RELEASE_S)
                return event.error
            await self._send(event)
            if isinstance(event, self._dialect.greets_at):
                self._greeted.set()

    async def _relay_replies(self) -> None:
        # A task of its own, so that input goes on while the client is not reading.
        await self._greeted.wait()
        while True:
            await self._send(await self._replies.get())

    async def _watch(self) -> Error:
        while (overdue := self._activity.overdue(monotonic())) is None:
            if await wait_up_to(self._stop, self._activity.next_check_s(monotonic())):
                return SHUTTING_DOWN
        return overdue

    async def _send(self, event: Output | Reply) -> None:
        """If it is cancelled, the next call sends what is left: an event is encoded only once."""
        if isinstance(event, Reply):
            self._unsent.append(event.frame)
        else:
            self._unsent.extend(self._dialect.encode(event))
            self._activity.note(event)
        async with self._turn_to_send:
            self._activity.sending(monotonic())
            while self._unsent:
                await self._connection.send(self._unsent[0])
                self._unsent.popleft()
            self._activity.sent(monotonic())
