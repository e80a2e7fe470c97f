"""The relay, which carries one session's frames and events both ways, on any route."""

import asyncio
import logging
import math
from collections import deque
from time import monotonic
from typing import NoReturn

from duplexfleet.errors import Code
from duplexfleet.events import Closed, Error
from duplexfleet.plane.session import ChannelEndedError, FleetSession, error_for
from duplexfleet.process.tasks import Wakeup, first_of, wait_up_to
from duplexfleet_gateway.session.connection import ClientConnection
from duplexfleet_gateway.session.deadlines import MessageRate
from duplexfleet_gateway.session.drain import SHUTTING_DOWN
from duplexfleet_gateway.session.playout import Effect, Playout
from duplexfleet_gateway.session.resuming import ResumePolicy
from duplexfleet_gateway.transports.base import ClientGoneError, Frame

log = logging.getLogger(__name__)

_SLOT_RELEASE_TIMEOUT_S = 5.0
# After a frame that took longer than this to decode, other sessions run before the next is read.
_MAX_DECODE_S = 0.002
_LONGEST_TIMER_S = 3600.0  # A timer cannot be set to infinity.


class Relay:
    """Runs a session's loops: input, output, playout, sending, and watching deadlines and moves.

    It owns those tasks and no state that outlives them; that is in the connection's `RelayState`.
    Flow control is end to end: a worker that is behind stops the reading of the client, and a
    client that is behind stops the reading of the worker.

    `run` raises `ClientGoneError` if the client leaves. Every other ending, even a bug in a
    dialect, is returned as the error that the client is to be told.
    """

    def __init__(
        self,
        connection: ClientConnection,
        session: FleetSession,
        policy: ResumePolicy,
        max_messages_per_s: int,
        stopping: asyncio.Event,
    ) -> None:
        self._connection = connection
        self._state = connection.state
        self._deadlines = connection.deadlines
        self._session = session
        self._policy = policy
        self._rate = MessageRate(max_messages_per_s, monotonic())
        self._stopping = stopping
        # For each first output that is queued: `RelayState.frames_sent` once it has been sent.
        self._first_outputs: deque[int] = deque()
        self._has_frames = Wakeup()
        self._playout_is_due = Wakeup()
        self._playout_wakes_at = math.inf

    async def run(self) -> Error | None:
        """Relay until the session ends. Return why, or None if it ended well."""
        if self._state.closed is not None:  # The client resumes a session whose end it has missed.
            return self._state.closed.error
        tick_s = self._connection.dialect.tick_s
        try:
            return await first_of(
                self._relay_input(),
                self._relay_output(),
                self._send_frames(),
                self._watch_deadlines(),
                *([self._watch_moves()] if self._state.reports_moves else []),
                *([self._relay_ticks(tick_s)] if tick_s else []),
                *([self._play(self._state.playout)] if self._state.playout else []),
            )
        except ChannelEndedError as ended:
            return error_for(ended)
        except ClientGoneError:
            raise
        except Exception:
            log.exception("session %s: the relay failed", self._session.id)
            return Error(Code.INTERNAL_ERROR, "the gateway failed; its log has the details")

    async def _relay_input(self) -> None:
        dialect = self._connection.dialect
        protocol = dialect.protocol
        while True:
            if not self._session.has_room and not self._state.has_client_finished:
                # The transport is not read meanwhile, which makes the client wait too.
                self._deadlines.set_waiting_for_worker(True, monotonic())
                await self._session.wait_for_room()
                self._deadlines.set_waiting_for_worker(False, monotonic())
            while not self._state.has_room_for_replies:
                await self._connection.wait_for_next_send()
            frame, now = await self._connection.reader.receive(), monotonic()
            pause_s = self._handle_frame(frame, now)
            # A frame may be megabytes, and this variable would keep it until the next one came.
            del frame
            if not protocol and (protocol := dialect.protocol):  # This frame has chosen it.
                self._session.set_protocol(protocol)
            if pause_s or monotonic() - now > _MAX_DECODE_S:
                await asyncio.sleep(pause_s)

    def _handle_frame(self, frame: Frame, now: float) -> float:
        """Pass one frame on, and return how long to pause before reading the next."""
        state = self._state
        pause_s, rate_warning = self._rate.count(now)
        if self._policy.consume_ack(frame):
            return pause_s
        had_finished = state.has_client_finished
        if not had_finished:
            self._deadlines.on_received(now)
            if rate_warning is not None and self._connection.dialect.warns_of_rate:
                state.queue_direct_reply(rate_warning)
        self._session.prepare_for_input(len(frame))
        for event in state.decode_frame(frame):
            self._session.post(event)
        if state.has_client_finished and not had_finished:
            self._deadlines.set_waiting_for_worker(True, now)
        self._on_state_changed()
        return pause_s

    async def _relay_ticks(self, tick_s: float) -> NoReturn:
        """Pass on the dialect's own input. Ticks that are missed are skipped, and not made up."""
        due_at = monotonic()
        while True:
            due_at = max(due_at + tick_s, monotonic())
            await asyncio.sleep(due_at - monotonic())
            is_over = self._state.has_client_finished or self._state.closed is not None
            if self._session.has_room and not is_over:
                for event in self._connection.dialect.on_tick():
                    self._session.post(event)
                    self._on_state_changed()

    async def _relay_output(self) -> Error | None:
        while True:
            while not self._state.has_room_for_output:
                await self._connection.wait_for_next_send()
            event = await self._session.receive()
            if isinstance(event, Closed):
                break
            self._state.queue_event(event)
            if playout := self._state.playout:
                self._apply_playout(playout.on_output(event, monotonic()))
            if self._session.turns.on_output(event):
                self._first_outputs.append(self._state.frames_sent + len(self._state.unsent))
                self._report_sent()  # A dialect may have no frame for it.
            self._on_state_changed()
        # The last frames go out as the connection closes, which is after we have left the session.
        while self._first_outputs:
            self._first_outputs.popleft()
            self._session.turns.on_sent()
        self._state.queue_ending(event.error)
        self._on_state_changed()
        self._session.acknowledge()
        # The worker frees its slot by leaving the session. We wait for that, so that a client
        # which reconnects as soon as it sees the close is not refused for its own old slot.
        await wait_up_to(self._session.status.ended, _SLOT_RELEASE_TIMEOUT_S)
        return event.error

    async def _play(self, playout: Playout) -> NoReturn:
        loop = asyncio.get_running_loop()
        while True:
            while playout.has_unsent_audio:
                await self._connection.wait_for_next_send()
            self._apply_playout(playout.advance(monotonic()))
            self._playout_wakes_at = playout.due_at
            self._on_state_changed()
            wait_s = min(self._playout_wakes_at - monotonic(), _LONGEST_TIMER_S)
            timer = loop.call_later(wait_s, self._playout_is_due.wake)
            try:
                await self._playout_is_due.wait()
            finally:
                timer.cancel()

    def _apply_playout(self, effects: list[Effect]) -> None:
        for event in self._state.queue_playout(effects):
            self._session.post(event)

    def _on_state_changed(self) -> None:
        self._policy.on_state_changed()
        if self._state.unsent:
            self._has_frames.wake()
        if (playout := self._state.playout) and playout.due_at < self._playout_wakes_at:
            self._playout_is_due.wake()

    async def _send_frames(self) -> None:
        while True:
            # The frames that end a session are left to `ClientConnection.close`, which runs once
            # the slot is free.
            if not (count := len(self._state.unsent)) or self._state.closed is not None:
                await self._has_frames.wait()
                continue
            # Frames that are queued during this wait need a later checkpoint, so only `count` go.
            await self._policy.wait_until_sendable()
            if self._first_outputs:  # Its turn ends before the frames behind it are sent.
                count = min(count, self._first_outputs[0] - self._state.frames_sent)
            await self._connection.send_queued(count)
            self._report_sent()

    def _report_sent(self) -> None:
        while self._first_outputs and self._first_outputs[0] <= self._state.frames_sent:
            self._first_outputs.popleft()
            self._session.turns.on_sent()

    async def _watch_deadlines(self) -> Error:
        while (overdue := self._deadlines.overdue(monotonic())) is None:
            if await wait_up_to(self._stopping, self._deadlines.next_check_s(monotonic())):
                return SHUTTING_DOWN
        return overdue

    async def _watch_moves(self) -> NoReturn:
        state, status = self._state, self._session.status
        while True:
            await (status.peer_present if state.is_moving else status.peer_missing).wait()
            state.queue_move(not state.is_moving)
            self._on_state_changed()
