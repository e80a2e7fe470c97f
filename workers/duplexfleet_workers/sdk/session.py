"""What an adapter holds of its session: responses, tasks and threads, under the session rules."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Executor
from time import time_ns
from typing import Any, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from duplexfleet.errors import Code, FleetError
from duplexfleet.events import (
    MOVED,
    Announcement,
    AnySetup,
    Content,
    Delta,
    Dropped,
    Error,
    Output,
    ResponseEnded,
    ResponseStarted,
    ResponseStatus,
)
from duplexfleet.metering import UsageTotals
from duplexfleet.process.tasks import cancel_and_wait, wait_uninterrupted
from duplexfleet.timing.turn import FIRST_TOKEN, TURN_DECIDED
from duplexfleet_workers.sdk.response import (
    DeltasToSkip,
    MoveEnding,
    OutputSink,
    Response,
    ResponseObserver,
)
from duplexfleet_workers.sdk.stopwatch import Stopwatch

log = logging.getLogger(__name__)

T = TypeVar("T")

THREADS_PER_SESSION = 3


class _OpenResponse(Struct, frozen=True):
    """A stored format: a response that was in progress at the checkpoint."""

    index: int
    # It is None for a response that a move cancels. For one that survives a move, it is usually
    # empty: it has items only while a successor has yet to skip deltas that were sent before.
    deltas_to_skip: tuple[bool, ...] | None = field(name="repeats")
    ending: MoveEnding = field(name="last_words")


class SessionState(Struct, frozen=True):
    """The session's part of a checkpoint. It is a stored format."""

    latest_index: int
    responses: tuple[_OpenResponse, ...]
    progress: int  # How far `Session.pieces` has got in the input that is being handled.


def log_failure(error: Exception, session_id: str, failure: str) -> None:
    """A `FleetError` is an answer that a model gives on purpose, and is not logged."""
    if not isinstance(error, FleetError):
        log.error("session %s: %s", session_id, failure, exc_info=error)


def error_event_for(error: Exception, session_id: str, code: Code, failure: str) -> Error:
    """Make the event that tells the caller of an exception.

    A `FleetError` is written for callers. Any other may contain a secret, so it is only logged.
    """
    log_failure(error, session_id, failure)
    if isinstance(error, FleetError):
        return Error.of(error)
    return Error(code, f"{failure}: {type(error).__name__} (the worker's log has the details)")


class Session:
    """An adapter's way to send output and to start work, under the session rules.

    It owns the session's responses, tasks and calls on helper threads. The runtime stops and awaits
    all of them before the slot is used again. A response whose generator raises fails alone, and a
    task from `spawn` that raises ends this session and no other.
    """

    def __init__(
        self,
        session_id: str,
        sink: OutputSink,
        threads: Executor,
        setup: AnySetup | None = None,
        used: UsageTotals | None = None,
    ) -> None:
        self.id = session_id  # The name that the client sees, not the id in Redis's keys.
        self.log_id = session_id  # The runtime sets it to the id that operators know.
        self.opening_setup = setup
        self.continued: Response | None = None  # After a move: the response that goes on.
        self.has_moved = False  # Whether it comes from a checkpoint, which is known before `open`.
        # While an input is being handled: when it reached the gateway, on the gateway's clock.
        self.input_at_us: int | None = None
        self._gateway_ahead_us = 0  # The least by which that clock must be ahead of ours.
        # For a task that is answering an input: that input's `input_at_us`.
        self._answering: dict[asyncio.Task[Any] | None, int | None] = {}
        self._sink = sink
        self._used = used or UsageTotals()
        self._progress = 0
        self._threads = threads
        self._free_threads = asyncio.Semaphore(THREADS_PER_SESSION)
        self._thread_calls: set[asyncio.Future[Any]] = set()
        self._latest_index = 0
        self._responses: set[Response] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()  # To look it up for each event costs a system call.
        self._failure: asyncio.Future[Error] = self._loop.create_future()

    # For the adapter.

    def begin_response(
        self,
        observer: ResponseObserver | None = None,
        goes_on: bool = False,
        stopwatch: Stopwatch | None = None,
    ) -> Response:
        """Open a response to `send` to. It stays open until it is ended or cancelled.

        A move cancels it, unless it `goes_on`. The adapter then promises that its checkpoint and
        the same input make the same deltas again, and those that the caller has are left out. The
        successor's adapter finds that response in `continued`. If several are open, only the latest
        goes on, and the move cancels the others.

        Without a `stopwatch`, it is timed from the input that this task is `answering`.
        """
        self._latest_index += 1
        stopwatch = stopwatch or self.stopwatch()
        response = self._response(self._latest_index, observer, stopwatch)
        summary = response.observer.started(response.index)
        response.survives_move = goes_on
        stages_ms, input_at_us = stopwatch.read_ms(), stopwatch.input_at_us
        if stopwatch.stage == TURN_DECIDED:
            stopwatch.begin(FIRST_TOKEN)
        self._sink.post(
            ResponseStarted(response.index, summary, stages_ms, input_at_us=input_at_us)
        )
        return response

    def respond(
        self,
        contents: AsyncGenerator[Content, None],
        observer: ResponseObserver | None = None,
        stopwatch: Stopwatch | None = None,
    ) -> Response:
        """Stream `contents` as a response, in the background. A cancel stops the generator."""
        response = self.begin_response(observer, stopwatch=stopwatch)
        response.producer = self.spawn(self._stream(response, contents))
        return response

    def stopwatch(self, input_at_us: int | None = None) -> Stopwatch:
        """Time a wait from an earlier `input_at_us`, or else from the input that this task answers.

        It includes the time for which that input was queued. With no input, the wait begins now.
        """
        if (input_at_us := input_at_us or self.answered_input_at_us()) is None:
            return Stopwatch()
        return Stopwatch(input_at_us, self.seconds_since(input_at_us))

    def seconds_since(self, input_at_us: int) -> float:
        """How long ago that time on the gateway's clock was, or 0 if it is yet to come."""
        return max(time_ns() // 1000 + self._gateway_ahead_us - input_at_us, 0) / 1e6

    @contextlib.contextmanager
    def answering(self, input_at_us: int | None) -> Iterator[None]:
        """Say which input this task's output answers during the block, or `None` for none.

        Otherwise output from within `handle` answers the input that is being handled, and that of
        other tasks answers none. An operator sees each output's lag behind its input.
        """
        task = asyncio.current_task(self._loop)
        before, self._answering[task] = self._answering.get(task), input_at_us
        try:
            yield
        finally:
            self._answering[task] = before
            if before is None:
                del self._answering[task]

    def cancel_responses(self, reason: str, index: int | None = None) -> bool:
        """Cancel response `index`, or else all that a general cancel applies to.

        Return whether there was one.
        """
        cancelled = [
            response
            for response in sorted(self._responses, key=lambda response: response.index)
            if response.index == index
            or (index is None and not response.observer.ignores_general_cancel)
        ]
        for response in cancelled:
            response.end("cancelled", reason)
        return bool(cancelled)

    def announce(self, event: Announcement) -> None:
        """Tell the caller of something that is not a response's content."""
        self._sink.post(event)

    def report_dropped(self, modality: str, count: int) -> None:
        self._sink.post(Dropped(modality, count))

    def report_late(self, frames: int) -> None:
        """Count, for the metrics, frames that were made after they were due."""
        self._used.late_frames += frames

    def count_tokens(self, input_tokens: int = 0, output_tokens: int = 0) -> None:
        """Add to the tenant's usage. Tokens in a response's `Summary` are counted already."""
        self._used.input_tokens += input_tokens
        self._used.output_tokens += output_tokens

    def checkpoint_first(self) -> None:
        """No later output reaches the caller until a checkpoint is stored. It is for a choice that
        a replay would not make again, such as a reading of the clock."""
        self._sink.defer_later_events()

    def pieces(self, length: int, step: int) -> Iterator[slice]:
        """Yield slices of a long input that is handled a piece at a time, with waits in between.

        After a move the successor is given the whole input again, and this then skips the pieces
        that the checkpoint includes. A piece counts as handled when the next is asked for. A
        checkpoint can be taken at any await, so the loop's body must not await after it has changed
        its state.
        """
        while (start := self._progress) < length:
            yield slice(start, start + step)
            self._progress = start + step

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` in the background. If it raises, this session ends, and no other."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    async def run_blocking(self, function: Callable[..., T], *args: object) -> T:
        """Call `function` on a helper thread. It is for work beside the model's, like decoding.

        A cancelled caller returns at once, but the session's slot stays taken until the call ends.
        """
        await self._free_threads.acquire()
        work = asyncio.get_running_loop().run_in_executor(self._threads, function, *args)
        self._thread_calls.add(work)
        work.add_done_callback(self._on_thread_call_ended)
        return await asyncio.shield(work)

    def _on_thread_call_ended(self, work: asyncio.Future[Any]) -> None:
        self._thread_calls.discard(work)
        self._free_threads.release()
        if not work.cancelled():
            # A caller that was cancelled has no use for the call's error. Reading that error keeps
            # asyncio from logging it as never retrieved.
            work.exception()

    # For the runtime.

    @property
    def has_deltas_to_skip(self) -> bool:
        """Whether, after a move, deltas that the caller already has are yet to be made again."""
        response = self.continued
        return response is not None and response.is_open and bool(response.deltas_to_skip.are_text)

    def answered_input_at_us(self) -> int | None:
        """When the input came that an event answers, if that event is posted now."""
        return self._answering.get(asyncio.current_task(self._loop))

    def on_input(self, input_at_us: int) -> None:
        """Call this from the task that handles the input."""
        self.input_at_us = self._answering[asyncio.current_task(self._loop)] = input_at_us
        self._gateway_ahead_us = max(self._gateway_ahead_us, input_at_us - time_ns() // 1000)

    def on_input_handled(self) -> None:
        self._progress, self.input_at_us = 0, None
        self._answering.pop(asyncio.current_task(self._loop), None)

    def state(self) -> SessionState:
        responses = (
            _OpenResponse(
                r.index,
                tuple(r.deltas_to_skip.are_text) if r.survives_move else None,
                r.observer.move_ending(),
            )
            for r in sorted(self._responses, key=lambda response: response.index)
        )
        return SessionState(self._latest_index, tuple(responses), self._progress)

    def restore(self, state: SessionState) -> None:
        """Go on from a checkpoint. Call this before the model opens the session."""
        self.has_moved = True
        self._latest_index, self._progress = state.latest_index, state.progress
        surviving = [stored for stored in state.responses if stored.deltas_to_skip is not None]
        for stored in state.responses:
            # The adapter is given only one, so it could never send to another or end it.
            if stored.deltas_to_skip is None or stored is not surviving[-1]:
                ending = ResponseEnded(stored.index, "cancelled", MOVED, stored.ending.summary)
                for event in (*stored.ending.announcements, ending):
                    self._sink.post(event)
            else:
                self.continued = response = self._response(stored.index)
                response.survives_move = True
                response.deltas_to_skip = DeltasToSkip(stored.deltas_to_skip)

    def skip_sent(self, outputs: Iterable[Output]) -> None:
        """Leave out, when they are made again, the deltas that were sent after the checkpoint."""
        by_index = {r.index: r.deltas_to_skip for r in self._responses if r.survives_move}
        for event in outputs:
            if isinstance(event, Delta) and (known := by_index.get(event.index)):
                known.add(event.content)

    async def wait_for_responses_to_end(self) -> None:
        """Return at a moment when no response is open, apart from those that survive a move."""
        while response := next((r for r in self._responses if not r.survives_move), None):
            await response.ended()

    def fail(self, error: Exception, failure: str) -> None:
        if not self._failure.done():
            self._failure.set_result(error_event_for(error, self.log_id, Code.MODEL_ERROR, failure))

    async def wait_for_failure(self) -> Error:
        return await asyncio.shield(self._failure)

    async def complete_responses(self) -> None:
        """Let streamed responses run to their end, and end the open-ended ones."""
        while self._responses:
            response = min(self._responses, key=lambda response: response.index)
            if response.producer is None:
                response.end()
            await response.ended()

    async def stop_work(self) -> None:
        # This is a loop because a task may start another as it is being cancelled.
        while running := [task for task in self._tasks if not task.done()]:
            await cancel_and_wait(running)
        await wait_uninterrupted(asyncio.gather(*self._thread_calls, return_exceptions=True))

    def _response(
        self,
        index: int,
        observer: ResponseObserver | None = None,
        stopwatch: Stopwatch | None = None,
    ) -> Response:
        observer = observer or ResponseObserver()
        return Response(index, self._sink, self._responses, observer, stopwatch)

    async def _stream(self, response: Response, contents: AsyncGenerator[Content, None]) -> None:
        status: ResponseStatus = "failed"
        reason = None
        try:
            async with contextlib.aclosing(contents):
                async for content in contents:
                    await response.send(content)
                    await asyncio.sleep(0)  # A generator that never waits must not hold the loop.
            status = "completed"
        except Exception as error:
            event = error_event_for(error, self.log_id, Code.RESPONSE_FAILED, "response failed")
            reason = event.code
            if response.is_open:
                self._sink.post(replace(event, index=response.index))
        finally:
            response.end(status, reason)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Exception):
            self.fail(error, "the model failed")
