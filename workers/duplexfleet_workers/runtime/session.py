"""What an adapter holds of its session: responses, tasks and threads, under the session rules."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Executor
from typing import Any, TypeVar

from msgspec import Struct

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
from duplexfleet.metering import Used
from duplexfleet.tasks import see_through, stop
from duplexfleet_workers.runtime.response import LastWords, Outlet, Repeats, Reporter, Response

log = logging.getLogger(__name__)

T = TypeVar("T")

THREADS_PER_SESSION = 3


class _OpenResponse(Struct, frozen=True):
    index: int
    repeats: tuple[bool, ...] | None  # Only if it goes on after a move.
    last_words: LastWords


class SessionState(Struct, frozen=True):
    """The session's part of a checkpoint."""

    latest_index: int
    responses: tuple[_OpenResponse, ...]
    progress: int


def explain(error: Exception, session_id: str, code: Code, failure: str) -> Error:
    """The event for an exception. Only a `FleetError` is quoted: another may hold a secret."""
    if isinstance(error, FleetError):
        return Error.of(error)
    log.error("session %s: %s", session_id, failure, exc_info=error)
    return Error(code, f"{failure}: {type(error).__name__} (the worker's log has the details)")


class Session:
    """All work started here is stopped and awaited before the session's slot is used again."""

    def __init__(
        self,
        session_id: str,
        outlet: Outlet,
        threads: Executor,
        setup: AnySetup | None = None,
        used: Used | None = None,
    ) -> None:
        self.id = session_id
        self.opening_setup = setup
        self.continued: Response | None = None  # After a move: the response that goes on.
        self._outlet = outlet
        self._used = used or Used()
        self._progress = 0
        self._threads = threads
        self._free_threads = asyncio.Semaphore(THREADS_PER_SESSION)
        self._on_threads: set[asyncio.Future[Any]] = set()
        self._latest_index = 0
        self._responses: set[Response] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: asyncio.Future[Error] = asyncio.get_running_loop().create_future()

    # For the adapter.

    def begin_response(self, reporter: Reporter | None = None, goes_on: bool = False) -> Response:
        """Open a response to `send` to. It stays open until it is ended or cancelled.

        A move cancels it, unless it `goes_on`. That promises that the checkpoint and the input
        make the same deltas again; those that the caller already has are then left out.
        """
        self._latest_index += 1
        response = self._response(self._latest_index, reporter)
        summary = response.reporter.started(response.index)
        response.is_aside = summary is not None and summary.is_aside
        response.repeats = Repeats() if goes_on else None
        self._outlet.post(ResponseStarted(response.index, summary))
        return response

    def respond(
        self, contents: AsyncGenerator[Content, None], reporter: Reporter | None = None
    ) -> Response:
        """Stream `contents` as a response, in the background. A cancel stops the generator."""
        response = self.begin_response(reporter)
        response.producer = self.spawn(self._stream(response, contents))
        return response

    def cancel_responses(self, reason: str, index: int | None = None) -> bool:
        """Cancel response `index`, or all but the asides, and return whether there was one."""
        cancelled = [
            response
            for response in sorted(self._responses, key=lambda response: response.index)
            if response.index == index or (index is None and not response.is_aside)
        ]
        for response in cancelled:
            response.end("cancelled", reason)
        return bool(cancelled)

    def announce(self, event: Announcement) -> None:
        """Tell the caller of something that is not a response's content."""
        self._outlet.post(event)

    def report_dropped(self, modality: str, count: int) -> None:
        self._outlet.post(Dropped(modality, count))

    def report_late(self, frames: int) -> None:
        """For the metrics: frames that were made after they were due."""
        self._used.late_frames += frames

    def count_tokens(self, input_tokens: int = 0, output_tokens: int = 0) -> None:
        """For the tenant's usage. Tokens in a response's `Summary` are counted already."""
        self._used.input_tokens += input_tokens
        self._used.output_tokens += output_tokens

    def checkpoint_first(self) -> None:
        """No later output reaches the caller until a checkpoint is stored. It is for a choice that
        a replay would not make again, such as a reading of the clock."""
        self._outlet.hold()

    def pieces(self, length: int, step: int) -> Iterator[slice]:
        """For an input that is taken in a piece at a time, with waits in between. If it is handed
        over again after a move, the pieces that the checkpoint holds are left out.

        A piece counts as taken when the next is asked for: wait first, and then change state.
        """
        while (start := self._progress) < length:
            yield slice(start, start + step)
            self._progress = start + step

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` in the background. If it raises, this session ends, and no other."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    async def run_blocking(self, function: Callable[..., T], *args: object) -> T:
        """Call `function` on a helper thread. It is for work beside the model's, like decoding.

        A cancelled caller returns at once, but the session's slot stays taken until the call ends.
        """
        await self._free_threads.acquire()
        work = asyncio.get_running_loop().run_in_executor(self._threads, function, *args)
        self._on_threads.add(work)
        work.add_done_callback(self._on_threads.discard)
        work.add_done_callback(lambda _: self._free_threads.release())
        return await asyncio.shield(work)

    # For the runtime.

    def input_handled(self) -> None:
        self._progress = 0

    def state(self) -> SessionState:
        responses = (
            _OpenResponse(
                r.index,
                None if r.repeats is None else tuple(r.repeats.are_text),
                r.reporter.last_words(),
            )
            for r in sorted(self._responses, key=lambda response: response.index)
        )
        return SessionState(self._latest_index, tuple(responses), self._progress)

    def restore(self, state: SessionState) -> None:
        """Before the model opens it."""
        self._latest_index, self._progress = state.latest_index, state.progress
        for stored in state.responses:
            if stored.repeats is None:
                ending = ResponseEnded(stored.index, "cancelled", MOVED, stored.last_words.summary)
                for event in (*stored.last_words.announcements, ending):
                    self._outlet.post(event)
            else:
                self.continued = response = self._response(stored.index)
                response.repeats = Repeats()
                response.repeats.are_text.extend(stored.repeats)

    def note_sent(self, outputs: Iterable[Output]) -> None:
        """Learn what the last worker sent after its checkpoint."""
        repeats = {response.index: response.repeats for response in self._responses}
        for event in outputs:
            if isinstance(event, Delta) and (known := repeats.get(event.index)):
                known.add(event.content)

    async def replies_ended(self) -> None:
        """Return at a moment when a move would cut no response short."""
        while reply := next((r for r in self._responses if r.repeats is None), None):
            await reply.ended()

    def fail(self, error: Exception, failure: str) -> None:
        if not self._failure.done():
            self._failure.set_result(explain(error, self.id, Code.MODEL_ERROR, failure))

    async def failure(self) -> Error:
        return await asyncio.shield(self._failure)

    async def complete_responses(self) -> None:
        """Let streamed responses run to their end, and end the open-ended ones."""
        while self._responses:
            response = min(self._responses, key=lambda response: response.index)
            if response.producer is None:
                response.end()
            await response.ended()

    async def stop_work(self) -> None:
        # A task may start another on its way out.
        while running := [task for task in self._tasks if not task.done()]:
            await stop(running)
        await see_through(asyncio.gather(*self._on_threads, return_exceptions=True))

    def _response(self, index: int, reporter: Reporter | None = None) -> Response:
        return Response(index, self._outlet, self._responses, reporter or Reporter())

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
            event = explain(error, self.id, Code.RESPONSE_FAILED, "response failed")
            reason = event.code
            if response.is_open:
                self._outlet.post(event)
        finally:
            response.end(status, reason)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Exception):
            self.fail(error, "the model failed")
