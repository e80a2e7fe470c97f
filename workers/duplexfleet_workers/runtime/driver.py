"""The session loop: it feeds one channel's inputs to one adapter."""

import asyncio
import contextlib
from collections.abc import Awaitable
from concurrent.futures import Executor
from typing import TypeVar

from msgspec.structs import replace

from duplexfleet.envelope import EnvelopeError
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
from duplexfleet.limits import MAX_OPEN_S
from duplexfleet.plane.channel import Channel, ChannelEndedError
from duplexfleet.tasks import first_of
from duplexfleet_workers.runtime.seam import Adapter, Model
from duplexfleet_workers.runtime.session import Session, explain

T = TypeVar("T")

_SHUTTING_DOWN = Error(Code.SHUTTING_DOWN, "the worker is shutting down; connect again")


class Driver:
    def __init__(self, model: Model, channel: Channel[Output, Input], threads: Executor) -> None:
        self._model = model
        self._channel = channel
        self._threads = threads
        self._session: Session | None = None
        self._adapter: Adapter | None = None
        self._cancels_answered = 0
        self._has_finished = False

    async def run(self, stop: asyncio.Event) -> None:
        """Returns only when nothing of the session is running any more."""

        async def stopped() -> Error:
            await stop.wait()
            return _SHUTTING_DOWN

        async def abandoned() -> None:
            await self._channel.ended.wait()

        error = None
        with contextlib.suppress(ChannelEndedError):
            error = await first_of(self._serve(), abandoned(), stopped())
        # The gateway gives each response that is still open its terminal event.
        self._channel.post(Closed(error))
        self._channel.seal()
        if self._session is not None:
            await self._close(self._session)
        await self._channel.flush()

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
            async with asyncio.timeout(MAX_OPEN_S) as deadline:
                session, adapter = await self._open()
        except ChannelEndedError:
            raise
        except Exception as error:
            if deadline.expired():
                return Error(Code.MODEL_ERROR, f"opening is over the limit of {MAX_OPEN_S} s")
            return explain(error, self._channel.lease.session, Code.MODEL_ERROR, "opening failed")
        return await first_of(
            self._run_adapter(session, adapter), self._feed(session, adapter), session.failure()
        )

    async def _run_adapter(self, session: Session, adapter: Adapter) -> Error | None:
        try:
            await _guarded(adapter.run())
        except Exception as error:
            return explain(error, session.id, Code.MODEL_ERROR, "the model failed")
        await session.complete_responses()
        return None

    async def _open(self) -> tuple[Session, Adapter]:
        opening = await self._channel.receive()
        if not isinstance(opening, Open):
            raise FleetError(Code.INVALID_EVENT, "the first input must open the session")
        spec = self._model.spec
        if not isinstance(opening.setup, spec.setup_type or type(None)):
            raise FleetError(Code.MODEL_NOT_FOUND, f"{spec.id} is not served on this route")
        outlet = _GreetingFirst(self._channel)
        self._session = session = Session(opening.session_id, outlet, self._threads, opening.setup)
        self._adapter = adapter = await _guarded(self._model.open(session))
        modalities = spec.input_modalities, adapter.output_modalities or spec.output_modalities
        outlet.greet(Opened(session.id, spec.id, *modalities, spec.proactive, adapter.setup))
        self._channel.on_arrival = self._overtake
        return session, adapter

    def _overtake(self, event: Input) -> None:
        # The cancel keeps its place in the queue as well, to undo what the input before it starts.
        if isinstance(event, Cancel) and self._session:
            self._cancels_answered += self._session.cancel_responses("client", event.index)

    async def _feed(self, session: Session, adapter: Adapter) -> None:
        while not self._has_finished:
            await self._channel.room()  # Every input may cause output, an error at least.
            try:
                event = await self._channel.receive()
            except EnvelopeError:
                message = "this worker's release cannot read the event"
                self._channel.post(Error(Code.UNKNOWN_EVENT, message))
                continue
            try:
                await _guarded(self._dispatch(event, session, adapter))
            except Exception as error:
                failure = explain(error, session.id, Code.MODEL_ERROR, "the input failed")
                self._channel.post(replace(failure, request_id=event.request_id))
        await session.complete_responses()

    async def _dispatch(self, event: Input, session: Session, adapter: Adapter) -> None:
        if isinstance(event, Finish):
            self._has_finished = True
            await adapter.finish()
            return
        if isinstance(event, Media) and event.modality not in self._model.spec.input_modalities:
            message = f"unsupported input modality: {event.modality}"
            raise FleetError(Code.UNSUPPORTED_MODALITY, message, "modality")
        if isinstance(event, Cancel):
            cancelled = session.cancel_responses("client", event.index)
            if self._cancels_answered:
                self._cancels_answered -= 1
            elif not cancelled:
                self._channel.post(NothingToCancel(request_id=event.request_id))
        await adapter.handle(event)


async def _guarded(call: Awaitable[T]) -> T:
    """A model that awaits a task that it has cancelled has failed; it has not cancelled us."""
    try:
        return await call
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task is not None and task.cancelling():
            raise
        raise RuntimeError("the model let a cancellation escape") from error


class _GreetingFirst:
    """Holds back what a model says while it opens, since `Opened` has to come first."""

    def __init__(self, channel: Channel[Output, Input]) -> None:
        self._channel = channel
        self._early: list[Output] | None = []

    def greet(self, opened: Opened) -> None:
        early, self._early = self._early or [], None
        for event in (opened, *early):
            self._channel.post(event)

    def post(self, event: Output) -> None:
        if self._early is None:
            self._channel.post(event)
        else:
            self._early.append(event)

    def hold(self) -> None:
        pass

    async def room(self) -> None:
        await self._channel.room()
