"""The operator's steps, done on Redis. The gateway's routes use this too."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from datetime import UTC, datetime

from msgspec import UNSET, structs

from duplexfleet.admin.errors import (
    AmbiguousError,
    NotFoundError,
    UnauthorizedError,
    UnreachableError,
)
from duplexfleet.admin.requests import KeyRequest, LimitsChange, SessionFilter
from duplexfleet.admin.results import (
    Copy,
    KeyInfo,
    Limits,
    NewKey,
    RevokedKey,
    TenantUsage,
    TimelinePage,
    WorkerInfo,
)
from duplexfleet.errors import Code, excerpt
from duplexfleet.metering import UsageTotals
from duplexfleet.plane.fleet import (
    ApiKey,
    Fleet,
    LiveWorker,
    NotSavedError,
    Pool,
    RedisAccessError,
    RedisUnavailableError,
    RedisUnreachableError,
    RuntimeLimits,
    SessionInfo,
    connect,
)
from duplexfleet.process.settings import RedisSettings
from duplexfleet.recording.contents import Recording
from duplexfleet.recording.timeline import TimelineRow
from duplexfleet.timing.turn import Turn

_MAX_CANDIDATES_SHOWN = 8


class RedisBackend:
    """A `Backend` on the plane. It owns no connection, and reading takes no lease."""

    def __init__(self, plane: Fleet) -> None:
        self._plane = plane

    async def sessions(self, wanted: SessionFilter) -> list[SessionInfo]:
        with _admin_errors():
            return wanted.among(await self._plane.sessions.all())

    async def read_sessions(self, session_ids: list[str]) -> list[SessionInfo]:
        """Those that Redis no longer has are left out."""
        with _admin_errors():
            return await self._plane.sessions.read_many(session_ids)

    async def find_session(self, typed: str) -> SessionInfo:
        with _admin_errors():
            candidates = await self._plane.sessions.matching(typed := typed.strip())
        if len(candidates) == 1:
            return candidates[0]
        if not candidates:
            raise _no_such_session(typed)
        listed = ", ".join(
            f"{session.id} ({excerpt(session.full_name)}, {session.state})"
            for session in reversed(candidates[-_MAX_CANDIDATES_SHOWN:])
        )
        more = ", ..." * (len(candidates) > _MAX_CANDIDATES_SHOWN)
        raise AmbiguousError(f"{excerpt(typed)!r} fits {len(candidates)} sessions: {listed}{more}")

    async def read_session(self, session_id: str) -> SessionInfo:
        """Unlike `find_session`, this never lists the fleet's sessions."""
        with _admin_errors():
            if session := await self._plane.sessions.read(session_id):
                return session
        raise _no_such_session(session_id)

    async def timeline(self, session_id: str, follow: bool) -> AsyncGenerator[TimelinePage]:
        reader = self._plane.timeline(await self.read_session(session_id))
        yield TimelinePage(reader.session, [])
        with _admin_errors():
            async for rows in reader.follow() if follow else reader.read_new():
                yield TimelinePage(reader.session, rows)
        yield TimelinePage(reader.session, [])

    async def latest_events(
        self, session: SessionInfo, after_in: int, after_out: int, max_entries: int
    ) -> list[TimelineRow]:
        with _admin_errors():
            return await self._plane.timeline(session).read_latest(after_in, after_out, max_entries)

    async def turns(self, session_id: str) -> list[Turn]:
        with _admin_errors():
            return await self._plane.turns(session_id)

    async def recording(self, session_id: str) -> Recording:
        try:
            with _admin_errors():
                return await self._plane.recordings.load(session_id)
        except LookupError:
            raise NotFoundError(
                f"{excerpt(session_id)} has no recording. To record new sessions, start the "
                "gateway with --record, or make their API key with `keys create --record`. If that "
                "is so already, raise the gateway's --max-recordings",
                Code.RECORDING_NOT_FOUND,
            ) from None

    async def ask_to_end(self, session_id: str) -> None:
        with _admin_errors():
            if not await self._plane.sessions.kick(session_id):
                raise NotFoundError(f"{excerpt(session_id)} has ended already")

    async def workers(self) -> list[WorkerInfo]:
        with _admin_errors():
            workers = map(_worker_info, await self._plane.workers.live())
        return sorted(workers, key=lambda worker: (worker.kind, worker.model, worker.id))

    async def pools(self) -> list[Pool]:
        with _admin_errors():
            return await self._plane.workers.pools()

    async def pools_and_room(self) -> tuple[list[Pool], int | None]:
        with _admin_errors():
            return await self._plane.workers.pools_and_room()

    async def ask_to_drain(self, worker_id: str) -> None:
        with _admin_errors():
            await self._plane.workers.ask_to_drain(worker_id)

    async def limits(self) -> Limits:
        with _admin_errors():
            stored = await self._plane.limits.read()
        return Limits(
            stored.pop(RuntimeLimits.MAX_SESSIONS, None),
            stored.pop(RuntimeLimits.MAX_WAITING, None),
            {name.removeprefix(RuntimeLimits.MODEL_PREFIX): n for name, n in stored.items()},
        )

    async def change_limits(self, change: LimitsChange) -> Limits:
        given = {
            RuntimeLimits.MAX_SESSIONS: change.max_sessions,
            RuntimeLimits.MAX_WAITING: change.max_waiting,
            **{RuntimeLimits.MODEL_PREFIX + name: n for name, n in change.models.items()},
        }
        with _admin_errors():
            await self._plane.limits.change(
                {name: n for name, n in given.items() if n is not UNSET}
            )
        return await self.limits()

    async def keys(self) -> list[KeyInfo]:
        with _admin_errors():
            return list(map(_key_info, await self._plane.credentials.all_keys()))

    async def create_key(self, request: KeyRequest) -> NewKey:
        with _admin_errors():
            text, key = await self._plane.credentials.create_key(
                request.tenant,
                max_sessions=request.max_sessions or 0,
                connects_per_minute=request.connect_rate or 0,
                models=request.models or (),
                is_recorded=request.record,
            )
        return NewKey(**structs.asdict(_key_info(key)), key=text)

    async def revoke_key(self, key_id: str, kick: bool) -> RevokedKey:
        credentials, sessions = self._plane.credentials, self._plane.sessions
        with _admin_errors():
            key = next((key for key in await credentials.all_keys() if key.id == key_id), None)
            if key is None:
                message = f"no key has the id {excerpt(key_id, 12)}: see `duplexfleet keys list`"
                raise NotFoundError(message)
            key = await credentials.revoke_key(key)
            session_ids = await sessions.ids_of_key(key.id)
            for session_id in session_ids if kick else ():
                await sessions.kick(session_id)
        reason = None
        try:
            await credentials.save_revocation(key)
        except (NotSavedError, RedisUnavailableError) as error:
            reason = str(error)  # This is no failure, since the key is refused all the same.
        return RevokedKey(
            **structs.asdict(_key_info(key)),
            saved=reason is None,
            not_saved_because=reason,
            sessions=len(session_ids),
        )

    async def usage(self) -> list[TenantUsage]:
        tenants = dict.fromkeys(key.tenant for key in await self.keys())
        with _admin_errors():
            return [_tenant_usage(name, await self._plane.usage(name)) for name in tenants]

    async def copy_to(self, target: "RedisBackend") -> Copy:
        """This is no step of a `Backend`, because a gateway never hands out keys' digests."""
        with _admin_errors():
            return Copy(**(await self._plane.copy_to(target._plane))._asdict())


@contextlib.asynccontextmanager
async def open_redis(settings: RedisSettings) -> AsyncIterator[RedisBackend]:
    async with contextlib.AsyncExitStack() as stack:
        try:
            plane = await stack.enter_async_context(connect(settings))
        except RedisAccessError as error:
            raise UnauthorizedError(str(error)) from None
        except RedisUnreachableError as error:
            raise UnreachableError(str(error), Code.REDIS_UNAVAILABLE) from None
        yield RedisBackend(plane)


@contextlib.contextmanager
def _admin_errors() -> Iterator[None]:
    try:
        yield
    except RedisUnavailableError as error:
        if error.is_about_access:
            message = f"Redis does not let this user do that: {error.refusal}"
            raise UnauthorizedError(message, Code.FORBIDDEN) from error
        raise UnreachableError(error.message, error.code) from error


def _no_such_session(typed: str) -> NotFoundError:
    return NotFoundError(
        f"no session has the id or name {excerpt(typed)!r}: see `duplexfleet sessions --all`. "
        "A closed one is forgotten after the gateway's --retention, unless it was recorded"
    )


def _worker_info(worker: LiveWorker) -> WorkerInfo:
    status = worker.status
    state = "full" if worker.sessions >= status.slots else "ready"
    if status.details.is_overloaded:
        state = "overloaded"
    if status.details.down_stages:
        state = f"{' and '.join(status.details.down_stages)} down"
    return WorkerInfo(
        id=worker.id,
        kind=status.kind,
        model=status.model,
        aliases=status.aliases,
        state=state if status.accepting else "not accepting",
        accepting=status.accepting,
        sessions=worker.sessions,
        slots=status.slots,
        **structs.asdict(status.details),
    )


def _key_info(key: ApiKey) -> KeyInfo:
    return KeyInfo(
        id=key.id,
        tenant=key.tenant,
        max_sessions=key.max_sessions or None,
        connect_rate=key.connects_per_minute or None,
        models=key.models,
        record=key.is_recorded,
        created=datetime.fromtimestamp(key.created_at // 1000, UTC),
        revoked=datetime.fromtimestamp(key.revoked_at // 1000, UTC) if key.revoked_at else None,
    )


def _tenant_usage(tenant: str, used: UsageTotals) -> TenantUsage:
    return TenantUsage(
        tenant=tenant,
        sessions=int(used.sessions),
        session_seconds=used.session_ms / 1000,
        input_audio_seconds=used.input_audio_ms / 1000,
        output_audio_seconds=used.output_audio_ms / 1000,
        input_tokens=int(used.input_tokens),
        output_tokens=int(used.output_tokens),
    )
