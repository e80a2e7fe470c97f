"""Taking jobs in, and showing each to those who may see it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Mapping

from fastapi import Request
from python_multipart.multipart import parse_options_header
from starlette.requests import ClientDisconnect

from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet.plane.jobs.formats import Export, Job
from duplexfleet.plane.jobs.store import SLICE_BYTES, Draft, JobLostError, JobStore, Terms
from duplexfleet.plane.keys import Keys
from duplexfleet.plane.pipe import Pipe
from duplexfleet.plane.recordings import recorded_sessions
from duplexfleet.plane.server import RedisServer
from duplexfleet.plane.tenants import Caller
from duplexfleet.tasks import running, wait_up_to
from duplexfleet_gateway.http import BODY_TIMEOUT_S, read_body
from duplexfleet_gateway.jobs.forms import MAX_TEXT_BYTES, Form, too_large
from duplexfleet_gateway.jobs.parsing import Upload, fields_in, spec_in
from duplexfleet_gateway.settings import GatewaySettings

log = logging.getLogger(__name__)


class Desk:
    def __init__(self, settings: GatewaySettings) -> None:
        # A connection of its own, so that no session's entry waits behind a file.
        self._server = RedisServer(settings.redis_address)
        self.store = JobStore(Pipe(self._server, Keys(settings.redis_prefix)))
        self._settings = settings
        self._terms = Terms(
            settings.max_job_bytes,
            settings.max_tenant_job_bytes,
            round(settings.job_timeout_s * 1000),
            round(settings.job_retention_s * 1000),
        )
        self._transfers: set[asyncio.Timeout] = set()
        self._is_idle = asyncio.Event()
        self._is_idle.set()

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        try:
            async with running(self.store.pipe.run()):
                yield
        finally:
            await self._server.close()

    async def take_in(self, request: Request, caller: Caller) -> Job:
        async with self.transferring(), self.store.draft(caller, self._terms) as draft:
            fields, upload = await self._receive(request, draft)
            spec = spec_in(fields, upload)
            if isinstance(spec, Export):
                job = await draft.submit(Export(await self._recorded(spec.session, caller)), "")
            else:
                kind = await self.store.kind_for(spec, caller)
                job = await draft.submit(spec, kind, is_guess=not any(fields.values()))
        log.info("job %s: queued, to %s", job.id, job.type)
        return job

    async def find(self, job_id: str, caller: Caller) -> Job:
        job = await self.store.find(job_id)
        if job is None or not _may_see(caller, job.tenant):
            raise JobLostError
        return job

    @contextlib.asynccontextmanager
    async def transferring(self) -> AsyncIterator[None]:
        """A drain waits for the block, and `end_transfers` makes it raise a `FleetError`."""
        cutoff = asyncio.timeout(None)
        try:
            async with cutoff:
                self._transfers.add(cutoff)
                self._is_idle.clear()
                yield
        except TimeoutError:
            if not cutoff.expired():
                raise
            raise FleetError(Code.SHUTTING_DOWN, "the gateway is shutting down") from None
        finally:
            self._transfers.discard(cutoff)
            if not self._transfers:
                self._is_idle.set()

    def end_transfers(self) -> None:
        for cutoff in self._transfers:
            cutoff.reschedule(0)

    async def drain(self) -> None:
        """Wait for the uploads and downloads that are under way."""
        await wait_up_to(self._is_idle, self._settings.drain_timeout_s)

    async def _receive(
        self, request: Request, draft: Draft
    ) -> tuple[Mapping[str, object], Upload | None]:
        content_type, options = parse_options_header(request.headers.get("content-type"))
        if content_type != b"multipart/form-data":
            return fields_in(await read_body(request, MAX_TEXT_BYTES), content_type), None
        max_bytes = self._settings.max_upload_bytes
        if int(request.headers.get("content-length", 0)) > max_bytes + MAX_TEXT_BYTES:
            raise too_large(max_bytes)
        form = Form(options.get(b"boundary", b""), max_bytes)
        try:
            await _store_file(request, form, draft)
        except (TimeoutError, ClientDisconnect, JobLostError):
            message = f"the upload broke off, or brought too little for {BODY_TIMEOUT_S:g} s"
            raise FleetError(Code.CONNECTION_LOST, message) from None
        # A browser sends a blank file input as a part with no name and no bytes.
        if not form.file_bytes and not form.file_name:
            return form.fields(), None
        return form.fields(), Upload(form.file_bytes or 0, form.file_name, form.file_type)

    async def _recorded(self, wanted: str, caller: Caller) -> str:
        """The id of the newest session with this id or name. A name is its tenant's own."""
        matches = [
            session
            for session in await recorded_sessions(self.store.pipe)
            if (session.id == wanted and _may_see(caller, session.tenant))
            or (session.name, session.tenant) == (wanted, caller.tenant)
        ]
        if not matches:
            message = f"there is no recording of a session {excerpt(wanted)}"
            raise FleetError(Code.RECORDING_NOT_FOUND, message, "session")
        return max(matches, key=lambda session: session.opened_at_ms).id


def _may_see(caller: Caller, tenant: str) -> bool:
    return caller.key is None or caller.tenant == tenant


async def _store_file(request: Request, form: Form, draft: Draft) -> None:
    """The socket is read no faster than Redis takes the slices, and each has its own deadline."""
    loop, unstored, number = asyncio.get_running_loop(), bytearray(), 0
    async with asyncio.timeout(BODY_TIMEOUT_S) as deadline:
        async for chunk in request.stream():
            unstored += form.feed(chunk)
            while len(unstored) >= SLICE_BYTES:
                await draft.put("upload", number, bytes(unstored[:SLICE_BYTES]))
                del unstored[:SLICE_BYTES]
                number += 1
                deadline.reschedule(loop.time() + BODY_TIMEOUT_S)
    if unstored:
        await draft.put("upload", number, bytes(unstored))
