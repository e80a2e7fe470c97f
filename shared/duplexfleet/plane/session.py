"""The gateway's side of a session, with no transport. Routes, jobs and `replay` use it."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Self

from duplexfleet.errors import Code, FleetError
from duplexfleet.events import AnySetup, Closed, Dropped, Error, Input, Open, Opened, Output
from duplexfleet.plane.admission.admit import (
    RecordingTerms,
    SessionRequest,
    admit,
    new_session_id,
    readmit,
)
from duplexfleet.plane.admission.resume_token import ResumeToken, session_of_token
from duplexfleet.plane.admission.scripts import set_protocol
from duplexfleet.plane.channel.channel import Channel
from duplexfleet.plane.channel.checkpoints import Changes
from duplexfleet.plane.channel.envelope import EnvelopeError
from duplexfleet.plane.channel.lease import GATEWAY_SIDE, Lease
from duplexfleet.plane.channel.link import Link
from duplexfleet.plane.channel.status import ChannelEndedError, Ending, termination_error
from duplexfleet.plane.failover.crashes import expire_dead_workers
from duplexfleet.plane.failover.handover import Handover
from duplexfleet.plane.failover.recovery import replace_lost_workers
from duplexfleet.plane.failover.scripts import CheckpointPreview, peek_checkpoint
from duplexfleet.plane.fleet import Fleet
from duplexfleet.plane.inspect.turns import store_turn
from duplexfleet.plane.redis.connection import RedisUnavailableError
from duplexfleet.plane.sideband.calls import CallControl
from duplexfleet.plane.sideband.channel import SidebandChannel, SidebandEndedError
from duplexfleet.process.settings import PlaneSettings
from duplexfleet.process.tasks import first_of, running
from duplexfleet.timing.reporter import TurnReporter

__all__ = [
    "ChannelEndedError",
    "FleetSession",
    "GatewayLink",
    "Lease",
    "RecordingTerms",
    "ResumeToken",
    "SessionRequest",
    "SidebandChannel",
    "SidebandEndedError",
    "error_for",
    "in_order",
    "incomplete_response_error",
    "session_of_token",
]

log = logging.getLogger(__name__)

_RECOVERY_TIMEOUT_S = 30.0  # For jobs and replay. A gateway has --recovery-timeout.
_MAX_SILENCE_S = 300.0  # In an `exchange`.


def error_for(ended: ChannelEndedError) -> Error:
    """What a client is told when its session ends without the worker's own `Closed`."""
    if ended.ending is Ending.REPLACED:
        return Error(Code.SESSION_REPLACED, "the session has been resumed on another connection")
    if ended.ending is Ending.DATA_DAMAGED:
        return termination_error(Code.INTERNAL_ERROR)
    if ended.ending is Ending.CHECKPOINT_FAILED:
        return Error(Code.INTERNAL_ERROR, "the gateway failed; its log has the details")
    if ended.ending is Ending.ENTRIES_LOST:
        return Error(Code.REDIS_UNAVAILABLE, "Redis has lost some of the session's output")
    if ended.ending.loses_the_side:
        return Error(Code.REDIS_UNAVAILABLE, "the session's lease could not be renewed")
    return Error(Code.WORKER_LOST, "the worker that served this session was lost")


def incomplete_response_error() -> FleetError:
    return FleetError(Code.MODEL_ERROR, "the model ended the session without a whole response")


async def in_order(*inputs: Input) -> AsyncGenerator[Input, None]:
    """For `FleetSession.exchange`: inputs that are at hand."""
    for event in inputs:
        yield event


class FleetSession:
    """One admitted session: inputs go to whichever worker has it, and its outputs come back.

    It owns the gateway's side of the session and the search for a new worker when one is lost. It
    knows no socket and no wire protocol, and only `exchange` puts a deadline on silence.

    `GatewayLink.open` gives a session to `send` to and to iterate over, which raises any failure as
    a `FleetError`. Code that needs more control, such as the relay, uses `GatewayLink.attach`.
    It then runs `supervise` beside its own tasks, and `receive` raises `ChannelEndedError`.
    """

    def __init__(self, link: Link, channel: Channel[Input, Output], handover: Handover) -> None:
        assert channel.lease.record is not None
        self.id = channel.lease.session_id
        self.record = channel.lease.record
        self.status = channel.status
        self.is_opened = asyncio.Event()  # It is set as `receive` returns the worker's `Opened`.
        self._store_turn = functools.partial(store_turn, link.control, self.id)
        # It is told of each input here. Whoever passes outputs on to a client tells it of those.
        self.turns = TurnReporter(self._store_turn)
        self._link = link
        self._channel = channel
        self._handover = handover
        self._is_resumable = False

    async def supervise(
        self, recovery_timeout_s: float, on_failover: Callable[[], None] = lambda: None
    ) -> Error:
        """Replace the worker whenever it is lost. Return the error to close with when that fails,
        or when the session is kicked or preempted."""
        recovery = replace_lost_workers(
            self.id, self.status.peer_missing, self._handover, recovery_timeout_s, on_failover
        )
        return await first_of(recovery, self.status.wait_terminated())

    def set_protocol(self, protocol: str) -> None:
        """Name the client's protocol in the session's hash, if its `SessionRequest` could not."""
        set_protocol(self._link.control, self._link.owner, self._channel.lease, protocol)

    # Input. Once the session has ended, events are discarded.

    @property
    def has_room(self) -> bool:
        return self._channel.has_room

    async def wait_for_room(self) -> None:
        await self._channel.wait_for_room()

    def prepare_for_input(self, size_bytes: int) -> None:
        """Call this before a frame is decoded, so that a large one can be written in slices."""
        self._channel.checkpointer.prepare_for_event(size_bytes)

    def post(self, event: Input) -> None:
        """Queue `event` at once. Code that posts without bound waits for room first."""
        self.turns.on_input(event)
        self._channel.post(event, is_deferred=self._is_resumable)

    async def send(self, event: Input) -> None:
        """Wait for room, and post. Receive in another task, or both sides can wait for ever."""
        await self.wait_for_room()
        self.post(event)

    # Output.

    async def receive(self) -> Output:
        """Return the next event, `Opened` first. One that only a newer version knows is skipped."""
        while True:
            try:
                event = await self._channel.receive()
            except EnvelopeError as error:
                log.warning("session %s: skipped an output: %s", self.id, error)
                continue
            if type(event) is Opened:
                self.is_opened.set()
            return event

    def acknowledge(self) -> None:
        """Call this after `Closed`. The worker frees its slot once it knows that all was read."""
        self._channel.acknowledge()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        try:
            event = await self.receive()
        except ChannelEndedError as ended:
            event = Closed(self.status.error or error_for(ended))
        if not isinstance(event, Closed):
            return event
        self.acknowledge()
        self.status.error = error = event.error
        if error is None:
            raise StopAsyncIteration
        raise FleetError(error.code, error.message, error.field)

    # For a session whose input is all known in advance, as that of a job or an HTTP request is.

    @contextlib.asynccontextmanager
    async def exchange(
        self, inputs: AsyncGenerator[Input, None]
    ) -> AsyncIterator[AsyncIterator[Output]]:
        """Send `inputs` in the background, as fast as there is room, and yield the model's events.

        A live client could carry on after an `Error` or `Dropped` event, but here the result would
        be incomplete. So both are raised as `FleetError`, as is a long silence.
        """

        async def send_all() -> None:
            async with contextlib.aclosing(inputs):
                async for event in inputs:
                    await self.send(event)
                    # `send` waits only when the session's buffer is full, which takes megabytes.
                    await asyncio.sleep(0)

        async with running(send_all()), contextlib.aclosing(self._complete_outputs()) as outputs:
            try:
                yield outputs
            except FleetError:
                self.turns.end_all("failed")
                raise

    async def _complete_outputs(self) -> AsyncGenerator[Output, None]:
        while True:
            try:
                async with asyncio.timeout(_MAX_SILENCE_S):
                    event = await anext(self, None)
            except TimeoutError:
                message = f"the model was silent for {_MAX_SILENCE_S:g} s"
                raise FleetError(Code.MODEL_ERROR, message) from None
            match event:
                case None:
                    return
                case Error(code, message, field):
                    raise FleetError(code, message, field)
                case Dropped(modality):
                    raise FleetError(Code.MODEL_ERROR, f"the model dropped some of the {modality}")
            is_first_output = self.turns.on_output(event)
            yield event
            if is_first_output:
                self.turns.on_sent()

    def end_turns(self) -> None:
        """This gateway is leaving the session, perhaps while its caller waits for an answer."""
        if self.status.ending is Ending.REPLACED:
            return
        if not self.status.closes_session_on_exit:
            # The client may yet resume. The next gateway then counts the turn, and stores it anew.
            self.turns.listeners = [self._store_turn]
        self.turns.end_all("failed" if self.status.error else "abandoned")

    # For a session that its client can resume on another gateway.

    def start_checkpoints(self, take_changes: Callable[[], Changes]) -> None:
        """From now on, each input reaches the worker only with a checkpoint that includes it.

        `take_changes` returns the parts of the gateway's state that have changed since its last
        call. If it raises, this session ends, and no other.
        """

        def snapshot() -> tuple[Changes, int] | None:
            try:
                return take_changes(), self._channel.popped_seq
            except Exception:
                log.exception("session %s: checkpoint failed", self.id, extra={"session": self.id})
                self._channel.seal()
                self.status.end(Ending.CHECKPOINT_FAILED)
                return None

        self._is_resumable = True
        self._channel.checkpointer.start(snapshot)

    def request_checkpoint(self) -> int:
        """Have a checkpoint taken soon, and return its generation."""
        return self._channel.checkpointer.request()

    async def wait_for_checkpoint(self, generation: int) -> None:
        await self._channel.checkpointer.wait_stored(generation)

    async def flush(self) -> None:
        """Wait until Redis has every input, and a checkpoint of the state as it is now."""
        self.request_checkpoint()
        await self._channel.flush()

    async def take_over(self) -> dict[str, bytes]:
        """After `GatewayLink.readmit`: go on from the last gateway, and return its checkpoint."""
        try:
            parts = await self._handover.load_checkpoint()
            await self._handover.continue_streams()
        except ChannelEndedError:
            # Redis has lost the checkpoint, or another connection has resumed the session since.
            # This error tells the client to try again.
            raise RedisUnavailableError from None
        return parts


class GatewayLink:
    """What a process needs in order to open sessions: a gateway, a job runner or `replay`.

    While `connected` runs, it owns four connections to each primary that it uses, however many
    sessions it has, and watches for workers that die. A refusal, and a Redis that cannot be
    reached, are raised as a `FleetError`.
    """

    def __init__(self, settings: PlaneSettings) -> None:
        self._link = link = Link(settings, GATEWAY_SIDE)
        self.fleet = Fleet(link.admissions, link.reads)
        self.calls = CallControl(link, settings.outage_timeout_s)
        self.lease_ms, self.heartbeat_s = link.lease_ms, link.heartbeat_s

    @property
    def is_after_outage(self) -> bool:
        """Whether Redis was away so recently that other processes may not have reached it again."""
        return self._link.is_after_outage()

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[Self]:
        """Raises `SetupError` if Redis is unusable now. Later failures are retried."""
        async with self._link.connected(), running(expire_dead_workers(self._link)):
            yield self

    def new_resume_token(self, dialect: str, tenant: str) -> ResumeToken:
        """For a `SessionRequest`. It has the id that the session will get."""
        return ResumeToken.new(dialect, tenant, new_session_id(self._link))

    async def admit(
        self, request: SessionRequest, on_wait: Callable[[int], None] = lambda position: None
    ) -> Lease:
        """Get a slot for a new session. While it waits in line, `on_wait` is given its position."""
        return await admit(self._link, request, on_wait)

    async def peek_checkpoint(self, token: ResumeToken, part: str) -> CheckpointPreview | None:
        """Look at a resumable session's checkpoint, and leave its connection alone. Returns None
        if there is nothing to see, and `readmit` then says why."""
        return await peek_checkpoint(
            self._link.control, token.session, token_digest=token.digest, part=part
        )

    async def readmit(self, token: ResumeToken, attempt: int = 0) -> Lease:
        """Get the lease on an existing session, for a client that resumes it."""
        return await readmit(self._link, token, attempt)

    @contextlib.asynccontextmanager
    async def attach(self, lease: Lease) -> AsyncIterator[FleetSession]:
        """Keep the lease while the block runs. A new session's first input must be `Open`."""
        async with self._link.attach(lease) as endpoint:
            session = FleetSession(self._link, Channel(endpoint), Handover(self._link, endpoint))
            try:
                yield session
            finally:
                session.end_turns()

    @contextlib.asynccontextmanager
    async def open(
        self, request: SessionRequest, setup: AnySetup | None = None
    ) -> AsyncIterator[FleetSession]:
        """Admit a session, and `start` it."""
        async with self.start(await self.admit(request), Open(request.name, setup)) as session:
            yield session

    @contextlib.asynccontextmanager
    async def start(
        self,
        lease: Lease,
        opening: Open,
        recovery_timeout_s: float = _RECOVERY_TIMEOUT_S,
        on_failover: Callable[[], None] = lambda: None,
    ) -> AsyncIterator[FleetSession]:
        """Attach and open a session that has been admitted. Supervise it while the block runs."""
        async with self.attach(lease) as session:

            async def end_on_failure() -> None:
                session.status.error = await session.supervise(recovery_timeout_s, on_failover)
                session.status.end(Ending.ABANDONED)

            session.post(opening)
            async with running(end_on_failure()):
                yield session
