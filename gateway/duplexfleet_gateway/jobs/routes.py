"""`/v1/jobs`"""

import asyncio
import contextlib
import re
from collections.abc import Mapping

import msgspec
from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Message, Send

from duplexfleet.errors import Code, FleetError
from duplexfleet.plane.jobs.formats import Job, Result
from duplexfleet.plane.jobs.store import JOB_ID, JobLostError
from duplexfleet_gateway.auth import Gate
from duplexfleet_gateway.dialects.fields import Json, invalid
from duplexfleet_gateway.http import BODY_TIMEOUT_S
from duplexfleet_gateway.jobs.desk import Desk

_PAGE, _MAX_PAGE = 20, 100
_SUFFIXES = {"audio/wav": "wav", "video/mp4": "mp4", "application/zip": "zip"}


def routes(gate: Gate, desk: Desk) -> APIRouter:
    router, store = APIRouter(prefix="/v1/jobs"), desk.store

    async def job_for(request: Request, job_id: str) -> Job:
        return await desk.find(job_id, await gate.key_holder(request))

    async def in_full(job: Job | None) -> Json:
        if job is None:
            raise JobLostError
        result = await store.result_of(job.id) if job.status == "completed" else None
        return _described(job) | {"result": msgspec.to_builtins(result)}

    @router.post("")
    async def create(request: Request) -> JSONResponse:
        job = await desk.take_in(request, await gate.key_holder(request))
        return JSONResponse(await in_full(job), 202, {"Location": f"{router.prefix}/{job.id}"})

    @router.get("")
    async def listing(request: Request) -> JSONResponse:
        caller = await gate.key_holder(request)
        tenant = caller.tenant if caller.key else None
        jobs, after = await store.page(tenant, *_page_in(request.query_params))
        page = {"object": "list", "data": list(map(_described, jobs))}
        return JSONResponse(page | {"has_more": after is not None, "after": after})

    @router.get("/{job_id}")
    async def status(request: Request, job_id: str) -> JSONResponse:
        return JSONResponse(await in_full(await job_for(request, job_id)))

    @router.get("/{job_id}/result")
    async def result(request: Request, job_id: str) -> StreamingResponse:
        job = await job_for(request, job_id)
        if job.status != "completed":
            cause = f": {job.failure.message}" if job.failure else ""
            raise FleetError(Code.JOB_NOT_COMPLETED, f"the job's status is {job.status}{cause}")
        return _Download(desk, job.id, await store.result_of(job.id))

    @router.post("/{job_id}/cancel")
    async def cancel(request: Request, job_id: str) -> JSONResponse:
        job = await job_for(request, job_id)
        return JSONResponse(await in_full(await store.cancel(job.id)))

    @router.delete("/{job_id}")
    async def delete(request: Request, job_id: str) -> JSONResponse:
        job = await job_for(request, job_id)
        if job.finished_at is None:
            return JSONResponse(await in_full(await store.cancel(job.id)) | {"deleted": False})
        await store.forget(job.id)
        return JSONResponse(_described(job) | {"result": None, "deleted": True})

    return router


class _Download(StreamingResponse):
    def __init__(self, desk: Desk, job_id: str, result: Result) -> None:
        name = f"{job_id}.{_SUFFIXES.get(result.content_type, 'txt')}"
        headers = {
            "Content-Length": str(result.size_bytes),
            "Content-Disposition": f'attachment; filename="{name}"',
        }
        super().__init__(desk.store.slices(job_id, "result"), 200, headers, result.content_type)
        self._desk = desk

    async def stream_response(self, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                await send(message)

        # It is too late for an error. The connection is cut, and the client sees a short body.
        with contextlib.suppress(FleetError, TimeoutError):
            async with self._desk.transferring():
                await super().stream_response(send_in_time)


def _described(job: Job) -> Json:
    times_ms = {
        "created_at": job.created_at,
        "started_at": job.started_at,
        "finished_at": job.finished_at,
        "expires_at": job.finished_at and job.expires_at,
    }
    return {
        "id": job.id,
        "object": "job",
        "type": job.type,
        "model": job.model or None,
        "tenant": job.tenant or None,
        "status": job.status,
        "progress": job.progress,
        "retries": job.retries,
        **{name: time_ms and time_ms // 1000 for name, time_ms in times_ms.items()},
        "error": msgspec.to_builtins(job.failure),
    }


def _page_in(query: Mapping[str, str]) -> tuple[str, int]:
    after, limit = query.get("after", ""), query.get("limit", str(_PAGE))
    if after and not JOB_ID.fullmatch(after):
        raise invalid("after", "a job's id")
    if not re.fullmatch("[0-9]{1,3}", limit) or not 1 <= int(limit) <= _MAX_PAGE:
        raise invalid("limit", f"a whole number from 1 to {_MAX_PAGE}")
    return after, int(limit)
