"""The deadline, the retry and the health of a stage, wherever it runs."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import TypeVar

from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Output, Text
from duplexfleet.process.tasks import wait_up_to
from duplexfleet_workers.models.voice.remote.endpoint import Endpoint
from duplexfleet_workers.models.voice.remote.errors import ServerError, timeout_error
from duplexfleet_workers.models.voice.settings import StageSettings
from duplexfleet_workers.sdk.batching import in_background
from duplexfleet_workers.sdk.health import StageHealth
from duplexfleet_workers.sdk.session import THREADS_PER_SESSION, Session

log = logging.getLogger(__name__)

Piece = TypeVar("Piece")
Probe = Callable[[Session], AsyncGenerator[object, None]]

PROBE_SESSION_ID = "health-check"
CHECK_EVERY_S = 5.0
_RETRY_DELAY_S = 0.1


class StageGuard:
    """Runs all sessions' requests to one stage, and owns the stage's `StageHealth`.

    A request fails if the stage gives no output for its timeout. One that fails before its first
    output is made once more, unless the stage has refused it on purpose, by a `FleetError` or by a
    status such as 400.

    Callers' requests never take a stage down, since one caller's odd input may be all that is
    wrong. A failure only starts a probe, which is a small request of our own. The stage is down
    from a probe that fails until one that succeeds.
    """

    def __init__(self, stage: StageSettings, endpoint: Endpoint | None, probe: Probe) -> None:
        self.health = StageHealth(stage.name)
        self.prefix = stage.prefix
        self._timeout_s = stage.timeout_s
        self._subject = f"the {stage.name} {'server' if endpoint else 'model'}"
        self._code = Code.MODEL_ERROR if stage.prefix == "asr" else Code.RESPONSE_FAILED
        self._endpoint = endpoint
        self._probe = probe
        self._has_failed = asyncio.Event()

    async def stream(
        self, session: Session, request: Callable[[], AsyncGenerator[Piece, None]]
    ) -> AsyncGenerator[Piece, None]:
        """Yield the pieces of `request()`. A timeout or a server's failure raises `FleetError`."""
        self.health.requests += 1
        began_at, has_output, may_retry = monotonic(), False, True
        while True:
            try:
                async with contextlib.aclosing(self._within_deadline(request())) as pieces:
                    async for piece in pieces:
                        if not has_output:
                            has_output = True
                            self.health.on_first_output(monotonic() - began_at)
                        yield piece
                return
            except FleetError:
                raise
            except Exception as error:
                is_refusal = isinstance(error, ServerError) and error.is_refusal
                if has_output or is_refusal or not may_retry:
                    self.health.failures += 1
                    self._has_failed.set()
                    if not isinstance(error, ServerError):
                        raise
                    self._warn(f"session {session.log_id}: %s", error)
                    raise FleetError(self._code, f"{self._subject} {error.cause}") from None
                self._warn(f"session {session.log_id}: %s: trying again", error)
            may_retry = False
            self.health.retries += 1
            await asyncio.sleep(_RETRY_DELAY_S)

    async def watch(self) -> None:
        """Keep `health.is_up` up to date. Cancelling this closes the server's connections."""
        async with contextlib.AsyncExitStack() as stack:
            sessions = stack.enter_context(contextlib.closing(_ProbeSessions()))
            if self._endpoint:
                stack.push_async_callback(self._endpoint.aclose)
            while True:
                is_suspect = await wait_up_to(self._has_failed, CHECK_EVERY_S)
                # An idle worker looks the most inviting to newcomers, so it must notice by itself
                # that its server has gone.
                is_suspect = is_suspect or not self.health.is_up or not await self._is_reachable()
                if is_suspect:
                    self._has_failed.clear()
                    await self._run_probe(sessions.new())
                    await asyncio.sleep(_RETRY_DELAY_S)

    async def _is_reachable(self) -> bool:
        return self._endpoint is None or await self._endpoint.is_reachable()

    async def _run_probe(self, session: Session) -> None:
        try:
            # A plug-in that refuses the probe on purpose is working.
            with contextlib.suppress(FleetError):
                async with contextlib.aclosing(self._within_deadline(self._probe(session))) as run:
                    await anext(run, None)
        except Exception as error:
            if self.health.is_up:
                self._warn("%s: other workers are preferred until it works again", error)
            self.health.is_up = False
        else:
            if not self.health.is_up:
                log.info("%s works again", self._subject)
            self.health.is_up = True
        finally:
            await session.stop_work()

    async def _within_deadline(
        self, pieces: AsyncGenerator[Piece, None]
    ) -> AsyncGenerator[Piece, None]:
        """Only the waits for the stage count, and not the time that a slow caller takes."""
        # A job's work waits for as long as callers keep this worker's own models busy.
        timeout_s = None if in_background.get() and not self._endpoint else self._timeout_s
        async with contextlib.aclosing(pieces):
            while True:
                try:
                    async with asyncio.timeout(timeout_s) as deadline:
                        piece = await anext(pieces)
                except StopAsyncIteration:
                    return
                except TimeoutError:
                    if not deadline.expired():
                        raise
                    raise timeout_error(self._timeout_s) from None
                # An empty text is how a model that is still reasoning renews the deadline.
                if not isinstance(piece, Text) or piece.text:
                    yield piece

    def _warn(self, message: str, error: Exception) -> None:
        if isinstance(error, ServerError):
            cause, detail = error.cause, error.detail.decode()
        else:
            cause, detail = f"raised {type(error).__name__}", str(error)[:200]
        log.warning(message, f"{self._subject} {cause}", extra={"detail": detail})


class _ProbeSessions:
    """Makes the sessions that probes run in. No caller is behind them, so output is discarded."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS_PER_SESSION, "probe")

    def new(self) -> Session:
        return Session(PROBE_SESSION_ID, self, self._threads)

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def post(self, event: Output) -> None:
        pass

    async def wait_for_room(self) -> None:
        pass

    def defer_later_events(self) -> None:
        pass

    def prepare_for_event(self, size_bytes: int) -> None:
        pass
