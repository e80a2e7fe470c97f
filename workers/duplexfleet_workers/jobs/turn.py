"""One go at a job: its upload, its sessions, and how far it has come."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from typing import Any, NamedTuple, Self

from duplexfleet import logs
from duplexfleet.errors import Code, FleetError
from duplexfleet.events import AnySetup, Dropped, Error, Input, Opened, Output
from duplexfleet.plane.admission import Request
from duplexfleet.plane.calls import Call, open_call
from duplexfleet.plane.jobs.formats import Job, Result
from duplexfleet.plane.jobs.store import JobStore
from duplexfleet.plane.link import Link
from duplexfleet.plane.tenants import OPERATOR, Caller, find_key
from duplexfleet.tasks import running
from duplexfleet_workers.jobs.threads import Decoding, Pools

log = logging.getLogger(__name__)

_MAX_WAIT_S = 60.0  # For a model that has no worker. Then the next job in its queue has a go.
_MAX_SILENCE_S = 300.0


class Product(NamedTuple):
    file: bytes
    result: Result

    @classmethod
    def of(cls, file: bytes, content_type: str, **facts: Any) -> Self:
        return cls(file, Result(content_type, len(file), **facts))

    @classmethod
    def of_text(cls, text: str, **facts: Any) -> Self:
        return cls.of(f"{text}\n".encode(), "text/plain; charset=utf-8", text=text, **facts)


class Turn:
    def __init__(
        self,
        job: Job,
        store: JobStore,
        link: Link[Input, Output],
        pools: Pools,
        max_result_bytes: int,
    ) -> None:
        self.job = job
        self.store = store
        self.session_name = f"{job.id}.{job.turn}"
        self.progress: float | None = None  # From 0 to 1, once the job has had a slot.
        self.model: str | None = None  # The id of the one that served it.
        self.decoding = Decoding(pools)
        self._link = link
        self._max_result_bytes = max_result_bytes

    async def caller(self) -> Caller:
        if not self.job.key:
            return OPERATOR
        if (key := await find_key(self._link.control, self.job.key)) is None:
            raise FleetError(Code.UNAUTHORIZED, "the API key has been revoked")
        return Caller(key)

    async def upload(self) -> bytes:
        slices = [data async for data in self.store.slices(self.job.id, "upload")]
        return await asyncio.to_thread(b"".join, slices)

    def check_size(self, result_bytes: int) -> None:
        if result_bytes > self._max_result_bytes:
            message = f"the result is over the limit of {self._max_result_bytes} bytes"
            raise FleetError(Code.LIMIT_EXCEEDED, message)

    @contextlib.asynccontextmanager
    async def session(
        self, setup: AnySetup | None, inputs: Iterable[Input]
    ) -> AsyncIterator[AsyncIterator[Output]]:
        """Wait for a slot, and give what the model makes of `inputs`. Any error is raised."""
        async with contextlib.AsyncExitStack() as stack:
            call = await self._admitted(stack, setup)
            self.progress = self.progress or 0.0
            with logs.about(call.session, self.job.tenant):
                log.info("job %s: session %s opened", self.job.id, call.session)
                outputs = self._outputs(call)
                async with running(_send(call, inputs)), contextlib.aclosing(outputs):
                    yield outputs

    async def _admitted(self, stack: contextlib.AsyncExitStack, setup: AnySetup | None) -> Call:
        """A full pool is waited out until the job's deadline: to give up would lose its work."""
        who = self.session_name, self.job.model, await self.caller()
        request = Request(*who, max_wait_s=_MAX_WAIT_S, is_job=True)
        while True:
            try:
                return await stack.enter_async_context(open_call(self._link, request, setup))
            except FleetError as error:
                if error.code != Code.AT_CAPACITY:
                    raise

    async def _outputs(self, call: Call) -> AsyncGenerator[Output, None]:
        while True:
            try:
                async with asyncio.timeout(_MAX_SILENCE_S):
                    event = await anext(call, None)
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
                case Opened():
                    self.model = event.model
            yield event


def unanswered() -> FleetError:
    return FleetError(Code.MODEL_ERROR, "the model ended the session without a whole response")


async def _send(call: Call, inputs: Iterable[Input]) -> None:
    for event in inputs:
        await call.send(event)
        await asyncio.sleep(0)  # Megabytes may have room at once.
