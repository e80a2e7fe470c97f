"""Jobs' records and files. A file is stored in slices, so that no command delays live audio."""

import asyncio
import contextlib
import itertools
import re
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, Literal

import msgspec

from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet.limits import KIB, MIB
from duplexfleet.plane.jobs.formats import VERSION, Failure, Job, Result, Spec
from duplexfleet.plane.pipe import Pipe, RedisUnavailableError
from duplexfleet.plane.scripts import BUILT_IN_KINDS, Script
from duplexfleet.plane.tenants import Caller

SLICE_BYTES = 128 * KIB - 64  # With Redis's header, it still fits one of its allocator's sizes.
MAX_SUMMARY_BYTES = MIB
JOB_ID = re.compile(r"job_[0-9a-f]{32}")

Part = Literal["upload", "result"]


def _script(name: str) -> Script:
    return Script("jobs/storage", "jobs/arq", "jobs/life", f"jobs/{name}")


_CANCEL = _script("cancel")
_CLAIM = _script("claim")
_DRAFT = _script("draft")
_FORGET = _script("forget")
_MODEL = Script("jobs/model")
_PUT = _script("put")
_RECAST = _script("recast")
_RENEW = _script("renew")
_SETTLE = _script("settle")
_SHED = _script("shed")
_SUBMIT = _script("submit")
_SWEEP = _script("sweep")


@dataclass(frozen=True)
class Terms:
    """A job keeps those of the gateway that took it."""

    max_fleet_bytes: int
    max_tenant_bytes: int
    timeout_ms: int
    retention_ms: int


class Verdict(StrEnum):
    COMPLETED = "completed"
    FAILED = "failed"
    RETRIED = "retried"  # It costs a try, and the job fails if that was its last.
    RETURNED = "returned"  # To its old place in the queue.
    DEFERRED = "deferred"  # To the back of the queue.


class JobLostError(FleetError):
    """The job was cancelled, has expired, or has passed to another runner."""

    def __init__(self) -> None:
        super().__init__(Code.JOB_NOT_FOUND, "there is no such job; it may have expired")


class StorageFullError(FleetError):
    """There may be room later."""

    def __init__(self, whose: bytes) -> None:
        message = f"the {whose.decode()}'s storage for jobs is full: delete finished jobs, or wait"
        super().__init__(Code.JOB_STORAGE_FULL, message)


class Hold:
    """The right to write to a job. Every write checks it, so one that has lapsed does no harm."""

    def __init__(self, pipe: Pipe, job_id: str) -> None:
        self.job_id = job_id
        self.token = secrets.token_hex(8)
        self._pipe = pipe

    async def put(
        self, part: Part, field: int | str, data: bytes, following_bytes: int = 0
    ) -> None:
        """The slices of a file are numbered from 0."""
        what = part, field, data, len(data) + following_bytes
        refusal = await self._pipe.script(_PUT, self.job_id, self.token, *what)
        if refusal == b"lost":
            raise JobLostError
        if refusal == b"never":
            message = "the result and the upload together are larger than the storage for jobs"
            raise FleetError(Code.LIMIT_EXCEEDED, message)
        if refusal:
            raise StorageFullError(refusal)


class Draft(Hold):
    """A job that a gateway is still receiving. Nobody else sees it."""

    async def submit(self, spec: Spec, kind: str, *, is_guess: bool = False) -> Job:
        await self.put("upload", "spec", msgspec.json.encode(spec))
        job_type = str(spec.__struct_config__.tag)
        fields = await self._pipe.script(
            _SUBMIT, self.job_id, job_type, spec.model, kind, int(is_guess)
        )
        if (job := Job.of(self.job_id, fields)) is None:
            raise JobLostError
        return job


class Claim(Hold):
    """A runner's hold, for one turn."""

    async def take(self, turn: int, lease_ms: int) -> Job | None:
        fields = await self._pipe.script(_CLAIM, self.job_id, turn, self.token, lease_ms)
        return Job.of(self.job_id, fields)

    async def renew(self, lease_ms: int, progress: float | None) -> None:
        shown = "" if progress is None else f"{progress:.3f}"
        if not await self._pipe.script(_RENEW, self.job_id, self.token, lease_ms, shown):
            raise JobLostError

    async def recast(self, spec: Spec, kind: str) -> None:
        """From its next turn on, the job is this one."""
        what = str(spec.__struct_config__.tag), spec.model, kind, msgspec.json.encode(spec)
        await self._pipe.script(_RECAST, self.job_id, self.token, *what)

    async def put_result(self, result: Result, file: bytes) -> None:
        """It can be repeated. Nobody sees the result until the turn is settled as completed."""
        if len(summary := msgspec.json.encode(result)) > MAX_SUMMARY_BYTES:
            message = f"the result's text is over the limit of {MAX_SUMMARY_BYTES} bytes"
            raise FleetError(Code.LIMIT_EXCEEDED, message)
        try:
            for number, start in enumerate(range(0, len(file), SLICE_BYTES)):
                data = file[start : start + SLICE_BYTES]
                await self.put("result", number, data, len(file) - start - len(data) + len(summary))
            await self.put("result", "summary", summary)
        except StorageFullError:  # Halves of results might wait for each other's room.
            await self._pipe.script(_SHED, self.job_id, self.token)
            raise

    async def settle(self, verdict: Verdict, failure: Failure | None, max_tries: int) -> None:
        ending = verdict.value, msgspec.json.encode(failure), max_tries
        if not await self._pipe.script(_SETTLE, self.job_id, self.token, *ending):
            raise JobLostError


class JobStore:
    """Give it a pipe that carries no session's traffic."""

    def __init__(self, pipe: Pipe) -> None:
        self.pipe = pipe

    @contextlib.asynccontextmanager
    async def draft(self, caller: Caller, terms: Terms) -> AsyncIterator[Draft]:
        # Ids sort by age, so a listing can go on after one that has expired meanwhile.
        draft = Draft(self.pipe, f"job_{time.time_ns() // 1000:014x}{secrets.token_hex(9)}")
        record = asdict(terms) | {"version": VERSION, "holder": draft.token}
        record |= {"tenant": caller.tenant, "key": caller.key.id if caller.key else ""}
        fields: list[Any] = [word for pair in record.items() for word in pair]
        if refusal := await self.pipe.script(_DRAFT, draft.job_id, *fields):
            raise StorageFullError(refusal)
        try:
            yield draft
        except Exception:
            with contextlib.suppress(RedisUnavailableError):  # Then it expires by itself.
                await self.forget(draft.job_id)
            raise

    async def kind_for(self, spec: Spec, caller: Caller) -> str:
        """The kind of the spec's model. Raises if the job could never be admitted to it."""
        allowed = msgspec.json.encode(caller.key.models if caller.key else None)
        name = excerpt(spec.model)
        match await self.pipe.script(_MODEL, spec.model, allowed):
            case [_, 0]:
                raise FleetError(
                    Code.MODEL_NOT_ALLOWED, f"this API key may not use {name}", "model"
                )
            case [bytes(found), _]:
                if (kind := found.decode()) in spec.kinds or kind not in BUILT_IN_KINDS:
                    return kind
                message = f"{name} is a {kind} model, and this job needs {' or '.join(spec.kinds)}"
                raise FleetError(Code.INVALID_EVENT, message, "model")
        message = f"no model or kind is named {name}; see /v1/models"
        raise FleetError(Code.MODEL_NOT_FOUND, message, "model")

    async def find(self, job_id: str) -> Job | None:
        if not JOB_ID.fullmatch(job_id):
            return None
        return Job.of(job_id, await self.pipe.command("HGETALL", self.pipe.keys("job", job_id)))

    async def page(
        self, tenant: str | None, after: str, limit: int
    ) -> tuple[list[Job], str | None]:
        """Newest first, and the `after` of the next page if there is one. `None` is all tenants."""
        index = self.pipe.keys("jobs") if tenant is None else self.pipe.keys("tenant_jobs", tenant)
        bounds = f"({after}" if after else "+", "-", "BYLEX", "REV", "LIMIT", 0, limit + 1
        ids = [member.decode() for member in await self.pipe.command("ZRANGE", index, *bounds)]
        found = await asyncio.gather(*map(self.find, ids[:limit]))
        return [job for job in found if job], ids[limit - 1] if len(ids) > limit else None

    async def spec_of(self, job_id: str) -> Spec:
        spec: Spec = msgspec.json.decode(await self._field(job_id, "upload", "spec"), type=Spec)
        return spec

    async def result_of(self, job_id: str) -> Result:
        return msgspec.json.decode(await self._field(job_id, "result", "summary"), type=Result)

    async def slices(self, job_id: str, part: Part) -> AsyncGenerator[bytes, None]:
        """Raises at the end if the file was removed meanwhile, and so may have been cut short."""
        key, numbers = self.pipe.keys(f"job_{part}", job_id), itertools.count()
        while data := await self.pipe.command("HGET", key, next(numbers)):
            yield data
        if not await self.pipe.command("EXISTS", key):
            raise JobLostError

    async def cancel(self, job_id: str) -> Job | None:
        return Job.of(job_id, await self.pipe.script(_CANCEL, job_id))

    async def forget(self, job_id: str) -> None:
        """It leaves alone a job that is queued or running."""
        await self.pipe.script(_FORGET, job_id)

    async def sweep(self, max_tries: int) -> dict[str, str]:
        """Returns the new status of each job that was overdue, or had lost its runner."""
        swept = await self.pipe.script(_SWEEP, max_tries)
        return {job_id.decode(): status.decode() for job_id, status in swept}

    async def _field(self, job_id: str, part: Part, field: str) -> bytes:
        key = self.pipe.keys(f"job_{part}", job_id)
        stored: bytes | None = await self.pipe.command("HGET", key, field)
        if stored is None:
            raise JobLostError
        return stored
