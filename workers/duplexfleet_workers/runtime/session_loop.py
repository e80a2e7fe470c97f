"""One session's life on a worker: open or restore it, feed it input, checkpoint it, close it."""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable
from concurrent.futures import Executor

import msgspec
from msgspec.structs import replace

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
from duplexfleet.plane.worker import (
    Changes,
    ChannelEndedError,
    Ending,
    EnvelopeError,
    Handover,
    RedisUnavailableError,
    WorkerChannel,
    readable_events,
)
from duplexfleet.process.tasks import first_of
from duplexfleet_workers.runtime import checkpoint
from duplexfleet_workers.runtime.cancels import QueuedCancels
from duplexfleet_workers.runtime.lag import InputLag
from duplexfleet_workers.runtime.migration import Migration
from duplexfleet_workers.runtime.model_tasks import ModelTasks, call_model, time_limit
from duplexfleet_workers.runtime.output import ChannelSink
from duplexfleet_workers.runtime.probation import Probation
from duplexfleet_workers.runtime.usage import UsageCounter
from duplexfleet_workers.sdk.model import Adapter, Model
from duplexfleet_workers.sdk.session import Session, SessionState, error_event_for, log_failure

_SHUTTING_DOWN = Error(Code.SHUTTING_DOWN, "the worker is shutting down; connect again")
_GATEWAY_GONE = Error(Code.SESSION_RESUME_EXPIRED, "the session's gateway was away for too long")


class SessionLoop:
    """Joins one channel to one adapter, and owns that adapter and its `Session`.

    An exception from the model never leaves this class. One from handling an input becomes an error
    event and the session goes on. Any other closes the session with an error. If the channel ends,
    because the session has moved or its lease is lost, the work is stopped and nothing is sent.

    Work that will not stop keeps `run` from returning. The worker notices that by `stopping_since`.
    """

    def __init__(
        self,
        model: Model,
        channel: WorkerChannel,
        handover: Handover,
        migration: Migration,
        probation: Probation,
        helper_threads: Executor,
    ) -> None:
        self.usage = UsageCounter()
        self._model = model
        self._channel = channel
        self._handover = handover
        self._migration = migration
        self._probation = probation
        self._helper_threads = helper_threads
        self._sink = ChannelSink(channel, self.usage)
        self._session: Session | None = None
        self._adapter: Adapter | None = None
        self._context = contextvars.Context()
        self._encoded_opening = b""
        self._handled_seq = 0  # The last input entry whose handling has returned.
        self._tasks = ModelTasks()
        self._has_closed_adapter = False
        self._is_measured = False
        self._input_lag = InputLag()
        self._cancels = QueuedCancels()
        channel.watch_arrivals(self._on_arrival)

    @property
    def stopping_since(self) -> float | None:
        """When the session ended, for as long as the model has not finished with it."""
        return None if self._has_closed_adapter else self._tasks.stopping_since

    def sample_lag_s(self, now: float, model_wait_s: float) -> float | None:
        """Return how far behind the session is, given how long it has waited for the model.

        Return None if its lag would say nothing of the worker: for a job, while it opens, catches
        up after a move or closes, and while it is paused because its client does not read.
        """
        channel, session, adapter = self._channel, self._session, self._adapter
        is_serving = self._is_measured and self._tasks.stopping_since is None
        if not is_serving or not channel.has_room or channel.lease.is_job:
            self._input_lag.reset()
            return None
        assert session is not None
        assert adapter is not None
        input_lag_s = self._input_lag.sample(
            now, channel.peer_wrote_seq, self._handled_seq, self.usage.total_input_audio_s
        )
        try:
            return max(input_lag_s, model_wait_s, adapter.output_lag_s())
        except Exception as error:
            self._context.run(session.fail, error, "measuring the lag failed")
            return None

    async def run(
        self, stopping: asyncio.Event, on_serving: Callable[[], None] = lambda: None
    ) -> None:
        """Return only when nothing of the session is running any more.

        `on_serving` is called once the session is open, or has been taken over.
        """
        channel, status = self._channel, self._channel.status
        # The link's tasks call `_snapshot` and `_on_arrival`. What those log, and any task that
        # they start, belongs to this session.
        self._context = contextvars.copy_context()
        channel.checkpointer.retain_input()  # This worker may die before its first checkpoint.
        error = None
        with contextlib.suppress(ChannelEndedError):
            error = await first_of(
                self._tasks.run(self._serve(on_serving)),
                _return_when_set(status.ended, None),
                _return_when_set(status.peer_missing, _GATEWAY_GONE),
                status.wait_terminated(),
                _return_when_set(stopping, _SHUTTING_DOWN),
            )
        self._tasks.begin_stopping()
        if self._handover.is_taking_over or (
            error is _SHUTTING_DOWN and await self._migration.make_room_elsewhere()
        ):
            # The session stays open, with its last worker or for a successor.
            status.end(Ending.HANDED_ON)
        else:
            # The gateway then ends each response that is still open. `Closed` is not deferred,
            # since no checkpoint follows. A channel that has ended already discards it.
            channel.post(Closed(error), is_deferred=False)
        status.error = error
        channel.seal()
        if self._session is not None:
            await self._close_adapter(self._session)
        self._has_closed_adapter = True
        # We stay until the gateway has read all our output. If Redis lost its data before that,
        # only this process could write the output again.
        await first_of(
            channel.wait_delivered(),
            _return_when_set(status.peer_missing, None),
            _return_when_set(stopping, None),
        )
        await first_of(channel.flush(), _return_when_set(status.ended, None))

    async def _close_adapter(self, session: Session) -> None:
        await session.stop_work()
        await self._tasks.wait_until_stopped()
        await session.stop_work()  # The adapter may have started more while it was stopping.
        try:
            if self._adapter is not None:
                await call_model(self._adapter.close())
        except Exception as error:
            log_failure(error, session.log_id, "closing failed")
        await session.stop_work()  # `close` may have started work of its own.

    async def _serve(self, on_serving: Callable[[], None]) -> Error | None:
        channel = self._channel
        try:
            if self._handover.is_taking_over:
                already_sent = await self._take_over()
                if any(isinstance(event, Closed) for event in already_sent):
                    channel.seal()  # The last worker has sent `Closed`, so we send no other.
                    return None
            if self._session is None:  # The session is new, or its last worker never opened it.
                await self._open_new()
        except ChannelEndedError:
            raise
        except Exception as error:
            return error_event_for(
                error, channel.lease.session_id, Code.MODEL_ERROR, "opening failed"
            )
        session, adapter = self._session, self._adapter
        assert session is not None
        assert adapter is not None
        on_serving()
        self._handled_seq = channel.popped_seq
        self.usage.start_clock()
        channel.checkpointer.start(lambda: self._snapshot(session, adapter))
        session.spawn(self._migration.move_on_drain(session, adapter))
        if channel.lease.is_takeover:
            backlog_seq = channel.peer_wrote_seq
            probation = self._probation.run(
                session, lambda: self._handled_seq >= backlog_seq, self._sink.has_sent_a_delta
            )
            session.spawn(probation).add_done_callback(lambda _: self._begin_measuring())
        else:
            self._begin_measuring()
        return await first_of(
            self._tasks.run(self._run_adapter(session, adapter)),
            self._tasks.run(self._feed_adapter(session, adapter)),
            session.wait_for_failure(),
        )

    def _begin_measuring(self) -> None:
        self._is_measured = True

    # Opening.

    async def _open_new(self) -> None:
        async with time_limit("opening", MAX_OPEN_S):
            opening = await self._channel.receive()
            if not isinstance(opening, Open):
                raise FleetError(Code.INVALID_EVENT, "the first input must open the session")
            session, adapter = await self._open_adapter(opening)
        spec = self._model.spec
        modalities = spec.input_modalities, adapter.output_modalities or spec.output_modalities
        with session.answering(self._channel.popped_written_us):
            self._sink.open(Opened(session.id, spec.id, *modalities, spec.proactive, adapter.setup))

    async def _open_adapter(
        self, opening: Open, state: SessionState | None = None
    ) -> tuple[Session, Adapter]:
        spec = self._model.spec
        if not isinstance(opening.setup, spec.setup_type or type(None)):
            raise FleetError(Code.MODEL_NOT_FOUND, f"{spec.id} is not served on this route")
        self._encoded_opening = msgspec.msgpack.encode(opening)
        self._session = Session(
            opening.session_id, self._sink, self._helper_threads, opening.setup, self.usage.used
        )
        self._session.log_id = self._channel.lease.session_id
        self._sink.answered_input_at_us = self._session.answered_input_at_us
        if state is not None:
            self._session.restore(state)
        self._adapter = await call_model(self._model.open(self._session))
        self._tasks.raise_if_stopping()
        return self._session, self._adapter

    async def _take_over(self) -> list[Output]:
        """Restore the checkpoint, if there is one, and become the session's worker.

        Return the events that the last worker sent after that checkpoint.
        """
        handover = self._handover
        try:
            parts = await handover.load_checkpoint()
            try:
                if parts:
                    await self._restore(checkpoint.WorkerCheckpoint.of(parts))
            except Exception as error:
                failure = error_event_for(
                    error, self._channel.lease.session_id, Code.MODEL_ERROR, "restoring failed"
                )
                # If the last worker is alive it keeps the session, and this call raises. If it is
                # dead, we take the session only in order to close it with the reason.
                await handover.take_ownership(only_if_worker_lost=True)
                await handover.continue_streams()
                raise FleetError(failure.code, failure.message) from None
            await handover.take_ownership()
            sent: list[Output] = list(readable_events(await handover.continue_streams(), Output))
        except RedisUnavailableError:
            raise ChannelEndedError(Ending.TAKEOVER_FAILED) from None
        if self._session is not None:
            self._session.skip_sent(sent)
            self._sink.open()
        return sent

    async def _restore(self, stored: checkpoint.WorkerCheckpoint) -> None:
        async with time_limit("restoring", MAX_RESTORE_S):
            _, adapter = await self._open_adapter(stored.opening, stored.state.session)
            await call_model(adapter.restore(stored.adapter))
        self._tasks.raise_if_stopping()
        state = stored.state
        self._cancels.restore(state.answered_cancel_positions or range(state.cancels_answered))

    # Running.

    def _snapshot(self, session: Session, adapter: Adapter) -> tuple[Changes, int] | None:
        checkpointer = self._channel.checkpointer
        try:
            answered = self._cancels.answered_positions
            state = checkpoint.LoopState(
                checkpoint.VERSION, session.state(), len(answered), answered
            )
            parts = checkpoint.parts_of(self._encoded_opening, state, adapter.checkpoint())
        except Exception as error:
            checkpointer.pause()
            self._context.run(session.fail, error, "the checkpoint failed")
            return None
        return checkpointer.changes_to(parts), self._handled_seq

    def _on_arrival(self, event: Input) -> None:
        if isinstance(event, Cancel):
            self._cancels.on_arrival(event, self._channel.arrived_written_us)
            self._context.run(self._apply_cancels_early)

    def _apply_cancels_early(self) -> None:
        if self._session is not None and self._adapter is not None:
            try:
                self._cancels.apply_early(self._session)
            except Exception as error:
                self._session.fail(error, "cancelling failed")

    async def _run_adapter(self, session: Session, adapter: Adapter) -> Error | None:
        try:
            await call_model(adapter.run())
        except Exception as error:
            return error_event_for(error, session.log_id, Code.MODEL_ERROR, "the model failed")
        self._tasks.raise_if_stopping()
        await session.complete_responses()
        return None

    async def _feed_adapter(self, session: Session, adapter: Adapter) -> None:
        channel = self._channel
        while True:
            if not channel.has_room:  # Any input may cause output, if only an error.
                await channel.wait_for_room()
            event = None
            try:
                event = await channel.receive()
                session.on_input(channel.popped_written_us)
                await call_model(self._dispatch(event, session, adapter))
                self.usage.on_input(event, adapter.setup)
            except ChannelEndedError:
                raise
            except EnvelopeError:
                message = "this worker's release cannot read the event"
                session.announce(Error(Code.UNKNOWN_EVENT, message))
            except Exception as error:
                failure = error_event_for(
                    error, session.log_id, Code.MODEL_ERROR, "the input failed"
                )
                session.announce(replace(failure, request_id=event.request_id if event else None))
            self._tasks.raise_if_stopping()
            if isinstance(event, Finish):
                # `Finish` never counts as handled. If the session moves while its last responses
                # are being completed, the successor reads it again, and so knows to close.
                return await session.complete_responses()
            self._handled_seq = channel.popped_seq
            session.on_input_handled()
            self._apply_cancels_early()
            if self._handled_seq < channel.peer_wrote_seq:
                # Queued input is received without a wait. If every session worked through its whole
                # queue at once, a busy worker would miss heartbeats and lose its calls.
                await asyncio.sleep(0)

    async def _dispatch(self, event: Input, session: Session, adapter: Adapter) -> None:
        if isinstance(event, Finish):
            return await adapter.finish()
        if isinstance(event, Media) and event.modality not in self._model.spec.input_modalities:
            message = f"unsupported input modality: {event.modality}"
            raise FleetError(Code.UNSUPPORTED_MODALITY, message, "modality")
        if not isinstance(event, Cancel):
            return await adapter.handle(event)
        try:
            self._cancels.apply_next(session, event)
            await adapter.handle(event)
        finally:
            # It leaves the queue only now. A checkpoint that is taken during `handle` has the
            # successor handle this cancel again, and it must still know that it was answered.
            if not self._cancels.pop_next():
                self._sink.post(NothingToCancel(request_id=event.request_id))


async def _return_when_set(signal: asyncio.Event, result: Error | None) -> Error | None:
    await signal.wait()
    return result
