"""The relay: it carries one session between a client's socket and its channel, on any route."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from time import monotonic

from duplexfleet.envelope import EnvelopeError
from duplexfleet.errors import Code
from duplexfleet.events import Closed, Error, Input, Open, Output
from duplexfleet.metering import FirstOutput
from duplexfleet.plane.channel import Channel
from duplexfleet.plane.checkpoints import Changes
from duplexfleet.plane.leases import ChannelEndedError, Ending
from duplexfleet.plane.recovery import ENDINGS
from duplexfleet.tasks import first_of, wait_up_to
from duplexfleet_gateway.connection import ClientGoneError, Connection, Frame
from duplexfleet_gateway.dialects.base import Dialect, Resumption
from duplexfleet_gateway.exchange import Exchange
from duplexfleet_gateway.journal import Journal, ack_in
from duplexfleet_gateway.rules import Activity, MessageRate
from duplexfleet_gateway.settings import GatewaySettings

log = logging.getLogger(__name__)

SHUTTING_DOWN = Error(Code.SHUTTING_DOWN, "the gateway is shutting down; connect again")
# Long enough for a client that had stopped reading to come back and learn why it was closed.
_FAREWELL_S = 60.0
LAST_WORDS_S = 1.0  # The same, when the gateway is stopping.
_SLOT_RELEASE_S = 5.0
_MAX_TURN_S = 0.002  # A frame that took longer to decode lets other sessions run before the next.

GatewayChannel = Channel[Input, Output]


class Relay:
    """For a resumable session, no frame is sent and no event posted until Redis has the checkpoint
    that holds it. So wherever this gateway dies, the next knows what the client and worker have."""

    def __init__(
        self,
        connection: Connection,
        dialect: Dialect,
        settings: GatewaySettings,
        stop: asyncio.Event,
    ) -> None:
        now = monotonic()
        self._activity = Activity(
            settings.idle_timeout_s, settings.slow_client_timeout_s, now, dialect.stall_timeout_s
        )
        max_bytes = settings.max_message_bytes or dialect.max_message_bytes
        self.exchange = Exchange(dialect, self._activity, max_bytes)
        self.on_first_output: Callable[[float], None] = lambda wait_s: None
        self._first_output = FirstOutput()
        self._connection = connection
        self._dialect = dialect
        self._settings = settings
        self._stop = stop
        self._rate = MessageRate(settings.max_message_rate, now)
        self._generation = 0  # Of the checkpoint that holds all frames so far.
        self._has_frames = asyncio.Event()
        self._has_room = asyncio.Event()

    @property
    def is_resumable(self) -> bool:
        return self.exchange.journal is not None

    def open(self, channel: GatewayChannel, opening: Open, token: str | None) -> None:
        exchange = self.exchange
        self._activity.received(monotonic())  # It may have waited in line for minutes.
        exchange.inputs_received = self._connection.frames_received
        if token is not None:
            exchange.journal = Journal()
            exchange.queue(self._dialect.offer_resume(token, self._settings.resume_hold_s))
            self._keep_checkpoints(channel)
        channel.post(opening, is_held=self.is_resumable)
        self._stepped(channel)

    async def resume(
        self, channel: GatewayChannel, parts: Mapping[str, bytes], wish: Resumption
    ) -> None:
        greeting = self.exchange.restore(parts, wish.last_seq, wish.token)
        self._keep_checkpoints(channel)
        await self._connection.send(greeting)

    async def run(self, channel: GatewayChannel) -> Error | None:
        """Relay until the session ends, and return why, unless it ended well."""
        if self.exchange.outcome is not None:  # Its client has only missed the end.
            return self.exchange.outcome.error
        try:
            return await first_of(
                self._relay_input(channel),
                self._relay_output(channel),
                self._send_frames(channel),
                self._watch(),
            )
        except ChannelEndedError as ended:
            return ENDINGS[ended.ending]
        except ClientGoneError:
            raise
        except Exception:
            log.exception("session %s: the relay failed", channel.lease.session)
            return Error(Code.INTERNAL_ERROR, "the gateway failed; its log has the details")

    async def close(self, error: Error | None, admitted: bool) -> None:
        """Give the client the events that it is still owed, and close its socket."""

        async def say_farewell() -> None:
            await self._send_first(len(self.exchange.unsent))
            await self._connection.close(*self.exchange.close_frame(admitted))

        async def patience() -> None:
            if await wait_up_to(self._stop, _FAREWELL_S):
                await asyncio.sleep(LAST_WORDS_S / 2)

        self.exchange.conclude(error)
        await first_of(say_farewell(), patience())

    def _keep_checkpoints(self, channel: GatewayChannel) -> None:
        def snapshot() -> tuple[Changes, int]:
            try:
                return self.exchange.checkpoint_changes(), channel.inbox.read_seq
            except Exception:  # This is the link's task, which serves every session.
                session = channel.lease.session
                log.exception("session %s: checkpoint failed", session, extra={"session": session})
                channel.seal()
                channel.end(Ending.LEASE_LOST)
                return {}, 0

        channel.keep_checkpoints(snapshot)

    def _stepped(self, channel: GatewayChannel) -> None:
        if self.is_resumable:
            self._generation = channel.save()
        if self.exchange.unsent:
            self._has_frames.set()

    async def _relay_input(self, channel: GatewayChannel) -> None:
        exchange = self.exchange
        while True:
            if not channel.outbox.has_room and not exchange.has_finished:
                self._activity.waiting_for_model(True, monotonic())
                await channel.room()  # Until then the socket is not read, so the client waits.
                self._activity.waiting_for_model(False, monotonic())
            while not exchange.has_room_for_replies:
                await self._more_room()
            frame, now = await self._connection.receive(), monotonic()
            pause_s = self._take(frame, channel, now)
            del frame  # Else a quiet session would keep its last, which may be huge.
            if pause_s or monotonic() - now > _MAX_TURN_S:
                await asyncio.sleep(pause_s)

    def _take(self, frame: Frame, channel: GatewayChannel, now: float) -> float:
        """Pass one frame on, and return how long to pause before the next."""
        exchange = self.exchange
        pause_s, warning = self._rate.count(now)
        if self.is_resumable and (acknowledged_seq := ack_in(frame)) is not None:
            exchange.trim_journal(acknowledged_seq)
            return pause_s
        if not exchange.has_finished:
            self._activity.received(now)
            if warning is not None and self._dialect.warns_of_rate:
                exchange.reply(warning)
        had_finished = exchange.has_finished
        for event in exchange.from_client(frame):
            self._first_output.note(event, now)
            channel.post(event, is_held=self.is_resumable)
        if exchange.has_finished and not had_finished:
            self._activity.waiting_for_model(True, now)
        self._stepped(channel)
        return pause_s

    async def _relay_output(self, channel: GatewayChannel) -> Error | None:
        while True:
            while not self.exchange.has_room_for_output:
                await self._more_room()
            try:
                event = await channel.receive()
            except EnvelopeError as error:
                log.warning("session %s: skipped an output: %s", channel.lease.session, error)
                continue
            if isinstance(event, Closed):
                self.exchange.conclude(event.error)
                self._stepped(channel)
                channel.report()
                # A worker leaves once the slot is free. By waiting for that, we let a client that
                # has seen its socket close count on being admitted again.
                await wait_up_to(channel.ended, _SLOT_RELEASE_S)
                return event.error
            if (wait_s := self._first_output.note(event, monotonic())) is not None:
                self.on_first_output(wait_s)
            self.exchange.from_worker(event)
            self._stepped(channel)

    async def _send_frames(self, channel: GatewayChannel) -> None:
        while True:
            self._has_frames.clear()
            # The last frames wait until the slot is free, and are sent with the closing one.
            if not (count := len(self.exchange.unsent)) or self.exchange.outcome is not None:
                await self._has_frames.wait()
                continue
            await channel.saved(self._generation)
            await self._send_first(count)

    async def _send_first(self, count: int) -> None:
        """If it is cancelled, the next call sends what is left."""
        for _ in range(count):
            self._activity.sending(monotonic())
            await self._connection.send(self.exchange.unsent[0])
            self.exchange.sent()
            self._has_room.set()
        self._activity.sent(monotonic())

    async def _more_room(self) -> None:
        self._has_room.clear()
        await self._has_room.wait()

    async def _watch(self) -> Error:
        while (overdue := self._activity.overdue(monotonic())) is None:
            if await wait_up_to(self._stop, self._activity.next_check_s(monotonic())):
                return SHUTTING_DOWN
        return overdue
