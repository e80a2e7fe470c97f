"""The operations, as a script or a command calls them."""

import asyncio
import contextlib
import io
import os
import zipfile
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from pathlib import Path
from time import monotonic

from msgspec import UNSET, UnsetType, structs

from duplexfleet.admin.backend import Backend
from duplexfleet.admin.errors import AmbiguousError, NotFoundError, WaitTimeoutError
from duplexfleet.admin.redis_backend import RedisBackend
from duplexfleet.admin.requests import KeyRequest, LimitsChange, SessionFilter, checked, tenant_name
from duplexfleet.admin.results import (
    Copy,
    Export,
    KeyInfo,
    Limits,
    NewKey,
    RevokedKey,
    TenantUsage,
    TimelinePage,
    WorkerInfo,
)
from duplexfleet.errors import SetupError, counted, excerpt
from duplexfleet.plane.fleet import Pool, SessionInfo, key_id_in
from duplexfleet.process.files import write_whole
from duplexfleet.process.threads import in_thread
from duplexfleet.recording.contents import Recording
from duplexfleet.recording.timeline import TimelineRow
from duplexfleet.recording.writing import write_recording
from duplexfleet.timing.turn import Turn

_POLL_S = 0.1


class FleetAdmin:
    """Reads and changes a running fleet. Get one from `connect`, which owns its connection.

    Reading writes nothing and takes no lease, so no call can tell. Any number of tasks may share
    one. Every method may raise `UnreachableError`, after which it can be called again, or
    `UnauthorizedError`.

    A `session` is a `SessionInfo`, or anything that the method `session` takes.
    """

    def __init__(self, backend: Backend) -> None:
        self._open_backend: Backend | None = backend

    @property
    def _backend(self) -> Backend:
        if self._open_backend is None:  # Otherwise a command would wait for Redis for ever.
            raise RuntimeError("this FleetAdmin is closed: use it within its `async with` block")
        return self._open_backend

    def close(self) -> None:
        self._open_backend = None

    async def sessions(
        self,
        *,
        all: bool = False,  # noqa: A002  # It is named after the command's flag.
        tenant: str | None = None,
        model: str | None = None,
        worker: str | None = None,
    ) -> list[SessionInfo]:
        """The open sessions, oldest first. `all` adds those that have closed lately."""
        wanted = SessionFilter(all=all, tenant=tenant, model=model, worker=worker)
        return await self._backend.sessions(wanted)

    async def session(self, session: SessionInfo | str) -> SessionInfo:
        """Read one session by its id, four or more characters of that, its name or TENANT/NAME.

        A name that several sessions have had means the open one. Raises `NotFoundError` or
        `AmbiguousError` unless exactly one fits.
        """
        return await self._backend.find_session(session if isinstance(session, str) else session.id)

    async def events(
        self, session: SessionInfo | str, *, follow: bool = False
    ) -> AsyncGenerator[TimelineRow]:
        """Yield the events that Redis has, in both directions; with `follow`, until it closes."""
        async with contextlib.aclosing(self.timeline(session, follow=follow)) as pages:
            async for page in pages:
                for row in page.rows:
                    yield row

    async def timeline(
        self, session: SessionInfo | str, *, follow: bool = False
    ) -> AsyncGenerator[TimelinePage]:
        """Like `events`, for `tail`: there is at least one page, and any page may have no rows."""
        reading = self._backend.timeline(await self._id_of(session), follow)
        async with contextlib.aclosing(reading) as pages:
            async for page in pages:
                yield page

    async def turns(self, session: SessionInfo | str) -> list[Turn]:
        """Each turn's waterfall, oldest first. A listed session that has expired has none."""
        return await self._backend.turns(await self._id_of(session))

    async def export(
        self, session: SessionInfo | str, file: str | os.PathLike[str] | None = None
    ) -> Export:
        """Write the session's recording, by default to a new file ID.zip.

        Raises `NotFoundError` if it has none, and `SetupError` if the file cannot be written.
        """
        recording = await self._backend.recording(await self._id_of(session))
        return await in_thread(_write, recording, None if file is None else Path(file))

    async def kick(self, session: SessionInfo | str, *, wait_s: float = 30) -> SessionInfo:
        """End a session, and return it as it has ended. If it is not open: `NotFoundError`."""
        latest = await self.session(session)
        await self._backend.ask_to_end(latest.id)
        give_up_at = monotonic() + wait_s
        try:
            while (latest := await self.session(latest)).is_open:
                if monotonic() > give_up_at:
                    message = f"{latest.id} was told to end, and is still {latest.state}"
                    raise WaitTimeoutError(message)
                await asyncio.sleep(_POLL_S)
        except NotFoundError:  # With a short --retention, its record goes as it closes.
            return structs.replace(latest, state="closed")
        return latest

    async def workers(self) -> list[WorkerInfo]:
        """The live workers, by kind and model."""
        return await self._backend.workers()

    async def pools(self) -> list[Pool]:
        """The slots, the sessions and the waiting callers of each kind of worker."""
        return await self._backend.pools()

    async def drain(self, worker: WorkerInfo | str | int, *, wait_s: float = 60) -> WorkerInfo:
        """Move a worker's calls to others, and stop it. Give its id, or a pid that no other has.

        This returns once it has no sessions, with the worker as it was before.
        """
        name = worker.id if isinstance(worker, WorkerInfo) else str(worker)
        before = _worker_named(name, await self.workers())
        await drain_until(self._backend, before.id, lambda now: not now.sessions, wait_s)
        return before

    async def limits(self) -> Limits:
        return await self._backend.limits()

    async def set_limits(
        self,
        *,
        max_sessions: int | UnsetType | None = UNSET,
        max_waiting: int | UnsetType | None = UNSET,
        models: Mapping[str, int | None] | None = None,
    ) -> Limits:
        """Change the limits that are given, and return all. `None` takes a limit away."""
        fields = {"max_sessions": max_sessions, "max_waiting": max_waiting, "models": models or {}}
        given = {name: value for name, value in fields.items() if value is not UNSET}
        return await self._backend.change_limits(checked(given, LimitsChange))

    async def keys(self, *, tenant: str | None = None) -> list[KeyInfo]:
        """The API keys, by tenant and age, with those that are revoked."""
        name = tenant and tenant_name(tenant)
        return [key for key in await self._backend.keys() if name in (None, key.tenant)]

    async def create_key(
        self,
        tenant: str,
        *,
        max_sessions: int | None = None,
        connect_rate: int | None = None,
        models: Sequence[str] | None = None,
        record: bool = False,
    ) -> NewKey:
        """After a fleet's first key, every client needs a key or the operator's token."""
        fields = {
            "tenant": tenant,
            "max_sessions": max_sessions,
            "connect_rate": connect_rate,
            "models": models,
            "record": record,
        }
        return await self._backend.create_key(checked(fields, KeyRequest))

    async def revoke_key(self, key: KeyInfo | str, *, kick: bool = False) -> RevokedKey:
        """Give the key or its id. Its open sessions go on, unless `kick` is set.

        This waits up to a minute for Redis to save the revocation.
        """
        typed = key.strip() if isinstance(key, str) else key.id
        return await self._backend.revoke_key(key_id_in(typed) or typed, kick)

    async def usage(self) -> list[TenantUsage]:
        return await self._backend.usage()

    async def copy_to(self, target: "FleetAdmin") -> Copy:
        """Copy the API keys, the limits and the usage to another fleet. It is safe to repeat.

        Raises `SetupError` if both are one fleet, or if either was reached through a gateway.
        """
        ours, theirs = self._backend, target._backend
        if not (isinstance(ours, RedisBackend) and isinstance(theirs, RedisBackend)):
            raise SetupError("a copy cannot go through a gateway: connect to both fleets' Redis")
        return await ours.copy_to(theirs)

    async def _id_of(self, session: SessionInfo | str) -> str:
        return (await self.session(session) if isinstance(session, str) else session).id


async def drain_until(
    backend: Backend, worker_id: str, is_done: Callable[[WorkerInfo], bool], wait_s: float
) -> None:
    """Drain a worker until it has gone, or has stopped accepting sessions and `is_done`."""
    await backend.ask_to_drain(worker_id)
    give_up_at = monotonic() + wait_s
    while True:
        now = next((worker for worker in await backend.workers() if worker.id == worker_id), None)
        if now is None or (not now.accepting and is_done(now)):
            return
        if monotonic() > give_up_at:
            sessions = counted(now.sessions, "session")
            raise WaitTimeoutError(f"{now.id} was asked to drain, and has {sessions}")
        if now.accepting:  # The request may have been lost.
            await backend.ask_to_drain(worker_id)
        await asyncio.sleep(_POLL_S)


def _worker_named(name: str, workers: list[WorkerInfo]) -> WorkerInfo:
    matches = [worker for worker in workers if name in (worker.id, str(worker.pid))]
    if len(matches) == 1:
        return matches[0]
    listed = ", ".join(f"{w.id} ({w.model}, pid {w.pid} on {w.host})" for w in matches or workers)
    if matches:
        raise AmbiguousError(f"several workers have the pid {name}; there are: {listed}")
    raise NotFoundError(f"no live worker is {excerpt(name)}; there are: {listed or 'none'}")


def _write(recording: Recording, file: Path | None) -> Export:
    if file is None:
        file = Path(f"{recording.manifest.id}.zip")
        if file.exists():  # An earlier export may be the fuller one.
            raise SetupError(f"{file} exists: to replace it, name it with -o")
    write_whole(file, data := write_recording(recording))
    return Export(
        id=recording.manifest.id,
        file=str(file),
        size_bytes=len(data),
        events=len(recording.timed_events),
        members=zipfile.ZipFile(io.BytesIO(data)).namelist(),
        flaws=recording.flaws,
    )
