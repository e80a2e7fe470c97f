"""What an adapter holds of its session: responses, tasks and threads, under the session rules."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import Executor
from typing import Any, Protocol, TypeVar

from msgspec import json

from duplexfleet.conversation import Summary
from duplexfleet.errors import Code, FleetError
from duplexfleet.events import (
    Announcement,
    AnySetup,
    Content,
    Custom,
    Delta,
    Dropped,
    Error,
    Output,
    ResponseEnded,
    ResponseStarted,
    ResponseStatus,
)
from duplexfleet.tasks import see_through, stop

log = logging.getLogger(__name__)

T = TypeVar("T")

THREADS_PER_SESSION = 3


class Outlet(Protocol):
    """Where output goes: in a worker, the session's channel."""

    def post(self, event: Output) -> None: ...

    async def room(self) -> None: ...


def explain(error: Exception, session_id: str, code: Code, failure: str) -> Error:
    """The event for an exception. Only a `FleetError` is quoted: another may hold a secret."""
    if isinstance(error, FleetError):
        return Error.of(error)
    log.error("session %s: %s", session_id, failure, exc_info=error)
    return Error(code, f"{failure}: {type(error).__name__} (the worker's log has the details)")


class Reporter:
    """Follows one response. It is called as each thing happens, with no wait in between, so what
    it records and announces is exactly what the caller gets, wherever a cancel lands."""

    def started(self, index: int) -> Summary | None:
        return None

    def sending(self, content: Content) -> None:
        pass

    def ended(self, status: ResponseStatus) -> Summary | None:
        return None


class Response:
    """One response. It ends exactly once, and whatever is sent after that is discarded."""

    def __init__(
        self, index: int, outlet: Outlet, in_progress: set["Response"], reporter: Reporter
    ) -> None:
        self.index = index
        self.producer: asyncio.Task[None] | None = None
        self._outlet = outlet
        self._in_progress = in_progress
        self._reporter = reporter
        self._ended = asyncio.Event()
        summary = reporter.started(index)
        self.is_aside = summary is not None and summary.is_aside
        in_progress.add(self)
        outlet.post(ResponseStarted(index, summary))

    @property
    def is_open(self) -> bool:
        return not self._ended.is_set()

    async def send(self, content: Content) -> None:
        """Waits while the client is too far behind, which pauses whatever produces the content."""
        if isinstance(content, Custom):  # Here, what JSON cannot hold fails only its producer.
            content = Custom(content.modality, json.decode(json.encode(content.data)))
        await self._outlet.room()
        if self.is_open:
            self._reporter.sending(content)
            self._outlet.post(Delta(self.index, content))

    def end(self, status: ResponseStatus = "completed", reason: str | None = None) -> None:
        if not self.is_open:
            return
        self._ended.set()
        self._in_progress.remove(self)
        self._outlet.post(ResponseEnded(self.index, status, reason, self._reporter.ended(status)))
        if self.producer is not None and self.producer is not asyncio.current_task():
            self.producer.cancel()

    async def ended(self) -> None:
        await self._ended.wait()


class Session:
    """All work started here is stopped and awaited before the session's slot is used again."""

    def __init__(
        self, session_id: str, outlet: Outlet, threads: Executor, setup: AnySetup | None = None
    ) -> None:
        self.id = session_id
        self.opening_setup = setup
        self._outlet = outlet
        self._threads = threads
        self._free_threads = asyncio.Semaphore(THREADS_PER_SESSION)
        self._on_threads: set[asyncio.Future[Any]] = set()
        self._latest_index = 0
        self._responses: set[Response] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: asyncio.Future[Error] = asyncio.get_running_loop().create_future()

    # For the adapter.

    def begin_response(self, reporter: Reporter | None = None) -> Response:
        """Open a response to `send` to. It stays open until it is ended or cancelled."""
        self._latest_index += 1
        return Response(self._latest_index, self._outlet, self._responses, reporter or Reporter())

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
        if isinstance(error, Exception) and not self._failure.done():
            self._failure.set_result(explain(error, self.id, Code.MODEL_ERROR, "the model failed"))
