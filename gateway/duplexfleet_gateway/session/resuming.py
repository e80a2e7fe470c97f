"""Whether a session outlives its connection, and how it passes to the next one."""

import asyncio
from collections.abc import Coroutine, Mapping
from time import monotonic
from typing import Any, Protocol

from duplexfleet import json
from duplexfleet.errors import Code
from duplexfleet.events import Error
from duplexfleet.plane.session import FleetSession
from duplexfleet.process.tasks import first_of, wait_up_to
from duplexfleet_gateway.dialects.base import ResumeRequest
from duplexfleet_gateway.dialects.fields import whole_number
from duplexfleet_gateway.session.connection import ClientConnection
from duplexfleet_gateway.session.drain import SHUTTING_DOWN, STOP_GRACE_S, DrainSignals
from duplexfleet_gateway.session.replay_buffer import ack_in
from duplexfleet_gateway.transports.base import ClientGoneError, Frame

_CLOSE_TO_RESUME = 1012, "resume"
_CLOSE_AS_REPLACED = 4409, Code.SESSION_REPLACED
# A draining gateway tells its clients to resume elsewhere. One may come back to it, if there is no
# other gateway or the load balancer has not noticed yet. So the gateway waits this long for each
# client to resume, and serves one that came back for this long before telling it again.
_RESUME_ELSEWHERE_S = 5.0

Work = Coroutine[Any, Any, Error | None]


def resume_request_in(query: Mapping[str, str]) -> ResumeRequest | None:
    if "resume_token" not in query:
        return None
    last_seq, attempt = (
        whole_number(query.get(name, default), name, Code.INVALID_SESSION_RESUME)
        for name, default in (("last_seq", ""), ("resume_attempt", "0"))
    )
    return ResumeRequest(query["resume_token"], last_seq, attempt)


class ResumePolicy(Protocol):
    """What resuming adds to the relay."""

    def consume_ack(self, frame: Frame) -> bool:
        """Return True if the frame only acknowledged ours, and is not for the dialect."""

    def on_state_changed(self) -> None:
        """Called after each frame or event that may have changed the `RelayState`."""

    async def wait_until_sendable(self) -> None:
        """Return when the frames that are queued now may be sent."""

    async def run(self, *work: Work) -> Error | None:
        """Run `work` until one part returns, and give the error with which the session ends."""


class NotResumable:
    """The default policy, which adds nothing: the session ends with its connection."""

    def consume_ack(self, frame: Frame) -> bool:
        return False

    def on_state_changed(self) -> None:
        pass

    async def wait_until_sendable(self) -> None:
        pass

    async def run(self, *work: Work) -> Error | None:
        return await first_of(*work)


class Resumable:
    """Lets a client go on with its session over another connection, on any gateway.

    No frame is sent to the client, and no event reaches the worker, until Redis has a checkpoint of
    the `RelayState` that includes it. So wherever this gateway dies, the next one knows exactly
    what the client and the worker can have seen.

    When the connection ends the session is held for its client, unless it is certainly over.
    """

    def __init__(
        self, connection: ClientConnection, session: FleetSession, signals: DrainSignals
    ) -> None:
        self._connection = connection
        self._state = connection.state
        self._session = session
        self._signals = signals
        self._generation = 0  # The checkpoint that includes every frame queued so far.

    def offer(self, token: str, hold_s: float) -> None:
        """Make a new session resumable, and queue the frame that gives the client its token."""
        self._state.start_numbering()
        self._state.queue_frames(self._connection.dialect.offer_resume(token, hold_s))
        self._session.start_checkpoints(self._state.take_checkpoint_changes)

    async def restore(self, request: ResumeRequest) -> None:
        """Go on from the last gateway. If this fails, the session stays held for another try."""
        self._session.status.closes_session_on_exit = False
        parts = await self._session.take_over()
        greeting = self._state.restore(parts, request.last_seq, request.token)
        self._session.start_checkpoints(self._state.take_checkpoint_changes)
        if self._connection.dialect.counts_frames:
            await self._connection.transport.send(greeting)

    def consume_ack(self, frame: Frame) -> bool:
        if (acknowledged_seq := ack_in(frame)) is None:
            return False
        self._state.trim_replay_buffer(acknowledged_seq)
        return True

    def on_state_changed(self) -> None:
        self._generation = self._session.request_checkpoint()

    async def wait_until_sendable(self) -> None:
        await self._session.wait_for_checkpoint(self._generation)

    async def run(self, *work: Work) -> Error:
        """Return only if this gateway ends the session for good, and has yet to tell the client.

        In every other case this closes the connection itself, and then raises `ClientGoneError`.
        """
        connection, status = self._connection, self._session.status
        status.closes_session_on_exit = False
        try:
            error = await first_of(*work, self._wait_until_draining())
        except ClientGoneError:
            # A client that closes properly has hung up. Any other has lost its connection.
            # One that has finished can resume only for the frames that it missed, if it counts.
            is_over = self._state.has_client_finished and not connection.dialect.counts_frames
            status.closes_session_on_exit = is_over or await connection.transport.closed_cleanly()
            await self._store_for_next_gateway()
            raise
        if error is None or self._state.closed is not None:
            # The worker has closed the session, but the last frames may not reach the client. The
            # session is held until the client has confirmed the close, so it can resume for them.
            await self._store_for_next_gateway()
            await connection.close(error, admitted=True)
            status.closes_session_on_exit = await connection.transport.closed_cleanly()
        elif error.code == Code.SESSION_REPLACED:
            notice = json.encode_text(connection.dialect.notice("session.replaced"))
            await connection.disconnect(*_CLOSE_AS_REPLACED, last_frame=notice)
        elif error.code in (Code.SHUTTING_DOWN, Code.SLOW_CLIENT):
            await self._tell_client_to_resume()
        else:
            status.closes_session_on_exit = True
            return error
        raise ClientGoneError

    async def _tell_client_to_resume(self) -> None:
        await self._store_for_next_gateway()
        await self._connection.disconnect(*_CLOSE_TO_RESUME)
        if self._signals.draining.is_set():
            # Our side ends when another connection takes it over. Until then this connection still
            # counts, so the gateway stays up in case the client finds no other.
            resumed = wait_up_to(self._session.status.ended, _RESUME_ELSEWHERE_S)
            await first_of(resumed, self._signals.stopping.wait())

    async def _store_for_next_gateway(self) -> None:
        async def time_out_if_stopping() -> None:
            await self._signals.stopping.wait()
            await asyncio.sleep(STOP_GRACE_S / 2)

        if not self._session.status.closes_session_on_exit:
            await first_of(self._session.flush(), time_out_if_stopping())

    async def _wait_until_draining(self) -> Error:
        has_come_back = self._signals.draining.is_set()
        stays_until = monotonic() + (_RESUME_ELSEWHERE_S if has_come_back else 0)
        await self._signals.draining.wait()
        await asyncio.sleep(stays_until - monotonic())
        return SHUTTING_DOWN
