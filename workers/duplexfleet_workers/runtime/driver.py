"""The session loop: it feeds one channel's inputs to one adapter."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Awaitable, Iterator
from concurrent.futures import Executor
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from duplexfleet.envelope import EnvelopeError, Unpacker
from duplexfleet.errors import Code, FleetError
from duplexfleet.events import (
    Cancel,
    Closed,
    Error,
    Finish,
    Input,
    Media,
    NothingToCancel,
    Open,
    Opened,
    Output,
)
from duplexfleet.limits import MAX_OPEN_S, MAX_RESTORE_S
from duplexfleet.plane.channel import Channel
from duplexfleet.plane.checkpoints import Changes
from duplexfleet.plane.leases import ChannelEndedError, Ending
from duplexfleet.plane.pipe import RedisUnavailableError
from duplexfleet.tasks import first_of
from duplexfleet_workers.runtime import snapshots
from duplexfleet_workers.runtime.moves import Moves
from duplexfleet_workers.runtime.outlet import ChannelOutlet
from duplexfleet_workers.runtime.seam import Adapter, Model
from duplexfleet_workers.runtime.session import Session, SessionState, explain
from duplexfleet_workers.runtime.tally import Tally

T = TypeVar("T")

_SHUTTING_DOWN = Error(Code.SHUTTING_DOWN, "the worker is shutting down; connect again")
_NOT_RESUMED = Error(Code.SESSION_RESUME_EXPIRED, "the session's gateway was away for too long")


class Driver:
    def __init__(
        self, model: Model, channel: Channel[Output, Input], threads: Executor, moves: Moves
    ) -> None:
        self._model = model
        self._channel = channel
        self._threads = threads
        self._moves = moves
        self.tally = Tally()
        self._outlet = ChannelOutlet(channel, self.tally)
        self._session: Session | None = None
        self._adapter: Adapter | None = None
        self._log_context = contextvars.Context()
        self._opening = b""
        self._handled_seq = 0
        self._cancels_answered = 0

    async def run(self, stop: asyncio.Event) -> None:
        """Returns only when nothing of the session is running any more."""
        channel = self._channel
        self._log_context = contextvars.copy_context()  # For what the link's task calls.

        async def on(event: asyncio.Event, error: Error | None) -> Error | None:
            await event.wait()
            return error

        error = None
        channel.keep_checkpoints(None)
        with contextlib.suppress(ChannelEndedError):
            error = await first_of(
                self._serve(),
                on(channel.ended, None),
                on(channel.peer_missing, _NOT_RESUMED),
                channel.dismissal(),
                on(stop, _SHUTTING_DOWN),
            )
        if not channel.is_ours or (error is _SHUTTING_DOWN and await self._moves.has_a_way_on()):
            channel.end(Ending.LEASE_LOST)  # The session is left for another worker.
        # The gateway gives each response that is still open its terminal event.
        channel.post(Closed(error))
        channel.outcome = error
        channel.seal()
        if self._session is not None:
            await self._close(self._session)
        # Until the gateway has read it all, ours is the copy that outlasts a loss of Redis.
        await first_of(channel.delivered(), on(channel.peer_missing, None), on(stop, None))
        await first_of(channel.flush(), on(channel.ended, None))

    async def _close(self, session: Session) -> None:
        await session.stop_work()
        try:
            if self._adapter is not None:
                await _guarded(self._adapter.close())
        except Exception as error:
            explain(error, session.id, Code.MODEL_ERROR, "closing failed")
        await session.stop_work()

    async def _serve(self) -> Error | None:
        try:
            if not self._channel.is_ours and await self._inherit():
                self._channel.seal()
                return None
            if self._session is None:
                await self._open_afresh()
        except ChannelEndedError:
            raise
        except Exception as error:
            return explain(error, self._channel.lease.session, Code.MODEL_ERROR, "opening failed")
        session, adapter = self._session, self._adapter
        assert session is not None
        assert adapter is not None
        self._handled_seq = self._channel.inbox.read_seq
        self.tally.start_clock()
        self._channel.on_arrival = self._overtake
        self._channel.keep_checkpoints(lambda: self._snapshot(session, adapter))
        session.spawn(self._moves.hand_on(session, adapter))
        if self._channel.lease.is_inherited:
            backlog_seq = self._channel.inbox.peer_seq
            session.spawn(
                self._moves.stand_trial(
                    session, lambda: self._handled_seq >= backlog_seq, self._outlet.has_sent_a_delta
                )
            )
        return await first_of(
            self._run_adapter(session, adapter), self._feed(session, adapter), session.failure()
        )

    # Opening.

    async def _open_afresh(self) -> None:
        async with _limited("opening", MAX_OPEN_S):
            opening = await self._channel.receive()
            if not isinstance(opening, Open):
                raise FleetError(Code.INVALID_EVENT, "the first input must open the session")
            session, adapter = await self._open(opening)
        spec = self._model.spec
        modalities = spec.input_modalities, adapter.output_modalities or spec.output_modalities
        self._outlet.open(Opened(session.id, spec.id, *modalities, spec.proactive, adapter.setup))

    async def _open(
        self, opening: Open, state: SessionState | None = None
    ) -> tuple[Session, Adapter]:
        spec = self._model.spec
        if not isinstance(opening.setup, spec.setup_type or type(None)):
            raise FleetError(Code.MODEL_NOT_FOUND, f"{spec.id} is not served on this route")
        self._opening = msgspec.msgpack.encode(opening)
        self._session = Session(
            opening.session_id, self._outlet, self._threads, opening.setup, self.tally.used
        )
        if state is not None:
            self._session.restore(state)
        self._adapter = await _guarded(self._model.open(self._session))
        return self._session, self._adapter

    async def _inherit(self) -> bool:
        """Restore the checkpoint, if there is one, and take over. Return whether it was over."""
        handover = self._moves.handover
        try:
            parts = await handover.load()
            try:
                if parts:
                    await self._restore(snapshots.Stored.of(parts))
            except Exception as error:
                failure = explain(
                    error, self._channel.lease.session, Code.MODEL_ERROR, "restoring failed"
                )
                # A worker that lives can go on. Otherwise it falls to us to tell the caller.
                await handover.succeed(only_if_lost=True)
                await handover.take_up()
                raise FleetError(failure.code, failure.message) from None
            await handover.succeed()
            sent = list(_events_in(await handover.take_up()))
        except RedisUnavailableError:
            raise ChannelEndedError(Ending.LEASE_LOST) from None
        if self._session is not None:
            self._session.note_sent(sent)
            self._outlet.open()
        return any(isinstance(event, Closed) for event in sent)

    async def _restore(self, stored: snapshots.Stored) -> None:
        async with _limited("restoring", MAX_RESTORE_S):
            _, adapter = await self._open(stored.opening, stored.state.session)
            await _guarded(adapter.restore(stored.adapter))
        self._cancels_answered = stored.state.cancels_answered

    # Running.

    def _snapshot(self, session: Session, adapter: Adapter) -> tuple[Changes, int]:
        try:
            state = snapshots.LoopState(snapshots.VERSION, session.state(), self._cancels_answered)
            parts = snapshots.parts_of(self._opening, state, adapter.checkpoint())
        except Exception as error:
            self._channel.keep_checkpoints(None)
            self._log_context.run(session.fail, error, "the checkpoint failed")
            return {}, 0
        return self._channel.writer.checkpoints.changes_to(parts), self._handled_seq

    def _overtake(self, event: Input) -> None:
        # The cancel keeps its place in the queue as well, to undo what the input before it starts.
        if isinstance(event, Cancel) and self._session:
            try:
                self._cancels_answered += self._session.cancel_responses("client", event.index)
            except Exception as error:  # This is the link's task, which serves every session.
                self._log_context.run(self._session.fail, error, "cancelling failed")

    async def _run_adapter(self, session: Session, adapter: Adapter) -> Error | None:
        try:
            await _guarded(adapter.run())
        except Exception as error:
            return explain(error, session.id, Code.MODEL_ERROR, "the model failed")
        await session.complete_responses()
        return None

    async def _feed(self, session: Session, adapter: Adapter) -> None:
        channel = self._channel
        while True:
            await channel.room()  # Every input may cause output, an error at least.
            event = None
            try:
                event = await channel.receive()
                await _guarded(self._dispatch(event, session, adapter))
                self.tally.handled(event, adapter.setup)
            except ChannelEndedError:
                raise
            except EnvelopeError:
                message = "this worker's release cannot read the event"
                session.announce(Error(Code.UNKNOWN_EVENT, message))
            except Exception as error:
                failure = explain(error, session.id, Code.MODEL_ERROR, "the input failed")
                session.announce(replace(failure, request_id=event.request_id if event else None))
            if isinstance(event, Finish):  # It never counts as handled: an heir needs it too.
                return await session.complete_responses()
            self._handled_seq = channel.inbox.read_seq
            session.input_handled()

    async def _dispatch(self, event: Input, session: Session, adapter: Adapter) -> None:
        if isinstance(event, Finish):
            return await adapter.finish()
        if isinstance(event, Media) and event.modality not in self._model.spec.input_modalities:
            message = f"unsupported input modality: {event.modality}"
            raise FleetError(Code.UNSUPPORTED_MODALITY, message, "modality")
        if not isinstance(event, Cancel):
            return await adapter.handle(event)
        cancelled = session.cancel_responses("client", event.index)
        self._cancels_answered = max(self._cancels_answered, int(cancelled))
        try:
            await adapter.handle(event)
        finally:  # Only now: until then, a move would have it handled again.
            if self._cancels_answered:
                self._cancels_answered -= 1
            else:
                self._outlet.post(NothingToCancel(request_id=event.request_id))


@contextlib.asynccontextmanager
async def _limited(doing: str, limit_s: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(limit_s) as deadline:
            yield
    except TimeoutError:
        if not deadline.expired():
            raise
        raise FleetError(Code.MODEL_ERROR, f"{doing} is over the limit of {limit_s} s") from None


def _events_in(entries: list[bytes]) -> Iterator[Output]:
    unpacker: Unpacker[Output] = Unpacker(Output)
    for entry in entries:
        with contextlib.suppress(EnvelopeError):
            if (event := unpacker.feed(entry)) is not None:
                yield event


async def _guarded(call: Awaitable[T]) -> T:
    """A model that awaits a task that it has cancelled has failed; it has not cancelled us."""
    try:
        return await call
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task is not None and task.cancelling():
            raise
        raise RuntimeError("the model let a cancellation escape") from error
