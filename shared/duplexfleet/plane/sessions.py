"""Looking at the fleet's sessions. Nothing here writes, and no command keeps Redis for long."""

import asyncio
import re
from collections.abc import AsyncIterator, Collection, Mapping
from typing import Literal

from msgspec import Struct

from duplexfleet.errors import SetupError, excerpt
from duplexfleet.metering import Used
from duplexfleet.plane.pipe import Pipe, as_fields

# held: it has no gateway just now. moving: it has no worker. lost: it has neither, for good.
State = Literal["open", "held", "moving", "closing", "closed", "lost"]

_PAGE_SESSIONS = 256
_ID = re.compile(r"[0-9a-f]{32}")
_MIN_PREFIX_CHARS = 4
_MAX_CANDIDATES_SHOWN = 8


class SessionInfo(Struct, frozen=True):
    """What an operator may know of a session. It holds no digest of a secret."""

    id: str
    name: str  # The session_id that its client saw.
    tenant: str
    key: str
    model: str
    kind: str
    is_job: bool
    state: State
    worker: str
    gateway: str
    opened_at_ms: int
    closed_at_ms: int | None
    duration_ms: int
    error: str | None
    moves: int
    inputs: int  # These four count stream entries. A reader reports about once a second.
    outputs: int
    unread_inputs: int
    unread_outputs: int
    used: Used
    recording: Literal["on", "cut_short"] | None

    @property
    def is_open(self) -> bool:
        return self.state in ("open", "held", "moving")

    @property
    def is_closed(self) -> bool:
        """Neither side will write any more."""
        return self.state in ("closed", "lost")

    @property
    def full_name(self) -> str:
        return f"{self.tenant}/{self.name}" if self.tenant else self.name


async def redis_now_ms(pipe: Pipe) -> int:
    seconds, microseconds = await pipe.command("TIME")
    return int(seconds) * 1000 + int(microseconds) // 1000


async def read_session(pipe: Pipe, session: str) -> SessionInfo | None:
    return next(iter(await _read(pipe, [session])), None)


async def list_sessions(
    pipe: Pipe, index: Literal["sessions", "recordings"] = "sessions"
) -> list[SessionInfo]:
    """The oldest first, with the closed ones whose records have not yet expired."""
    found = {s.id: s async for ids in _pages(pipe, index) for s in await _read(pipe, ids)}
    return sorted(found.values(), key=lambda session: (session.opened_at_ms, session.id))


async def some_sessions(pipe: Pipe, limit: int) -> list[SessionInfo]:
    """For a view that is read often. In a larger fleet, those that will be kept longest."""
    ids = await pipe.command("ZRANGE", pipe.keys("sessions"), 0, limit - 1, "REV")
    return await _read(pipe, [session.decode() for session in ids])


async def find_session(pipe: Pipe, typed: str) -> SessionInfo:
    """By its id, the start of its id, its name or TENANT/NAME. `SetupError` unless one fits."""
    typed = typed.strip()
    if _ID.fullmatch(typed.lower()) and (session := await read_session(pipe, typed.lower())):
        return session
    candidates = _that_fit(typed, await list_sessions(pipe))
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise SetupError(
            f"no session has the id or name {excerpt(typed)!r}: see `duplexfleet sessions --all`. "
            "A closed one is forgotten after the gateway's --retention, unless it was recorded"
        )
    listed = ", ".join(
        f"{session.id} ({excerpt(session.full_name)}, {session.state})"
        for session in reversed(candidates[-_MAX_CANDIDATES_SHOWN:])
    )
    more = ", ..." * (len(candidates) > _MAX_CANDIDATES_SHOWN)
    raise SetupError(f"{excerpt(typed)!r} fits {len(candidates)} sessions: {listed}{more}")


def _that_fit(typed: str, sessions: Collection[SessionInfo]) -> list[SessionInfo]:
    """A name that is in use means its open session, and not the ones that had it before."""
    in_use = {session.full_name for session in sessions if session.is_open}

    def fits(session: SessionInfo) -> bool:
        if typed in (session.name, session.full_name):
            return session.is_open or session.full_name not in in_use
        return len(typed) >= _MIN_PREFIX_CHARS and session.id.startswith(typed.lower())

    return list(filter(fits, sessions))


async def _pages(pipe: Pipe, index: str) -> AsyncIterator[list[str]]:
    """A scan, since scores change all the time and paging by rank would miss sessions."""
    cursor = b"0"
    while True:
        cursor, scored = await pipe.command(
            "ZSCAN", pipe.keys(index), cursor, "COUNT", _PAGE_SESSIONS
        )
        yield [member.decode() for member in scored[::2]]
        if cursor == b"0":
            return


async def _read(pipe: Pipe, ids: list[str]) -> list[SessionInfo]:
    # The clock is read first, so that no lease looks lapsed for having been read early.
    now_ms = await redis_now_ms(pipe)
    replies = await asyncio.gather(
        *(pipe.command("HGETALL", pipe.keys("session", session)) for session in ids)
    )
    return [
        _info(session, as_fields(reply), now_ms)
        for session, reply in zip(ids, replies, strict=True)
        if reply
    ]


def _info(session: str, fields: Mapping[str, str], now_ms: int) -> SessionInfo:
    """Any field may be missing: after Redis has lost its data, each side restores only its own."""

    def number(name: str) -> int:
        return int(fields.get(name, 0))

    state = _state(number("gateway_until"), number("worker_until"), fields, now_ms)
    last_seen_ms = min(now_ms, max(number("gateway_until"), number("worker_until")))
    opened_at_ms, closed_at_ms = number("opened_at"), number("closed_at")
    unread_inputs = max(number("gateway_wrote") - number("worker_read"), 0)
    unread_outputs = max(number("worker_wrote") - number("gateway_read"), 0)
    used = {name: number(f"used_{name}") for name in Used.__struct_fields__}
    recording: Literal["on", "cut_short"] | None = None
    if max_bytes := number("recording_bytes"):
        recording = "cut_short" if number("recorded_bytes") > max_bytes else "on"
    return SessionInfo(
        id=session,
        name=fields.get("name", ""),
        tenant=fields.get("tenant", ""),
        key=fields.get("key", ""),
        model=fields.get("model", ""),
        kind=fields.get("kind", ""),
        is_job=bool(number("is_job")),
        state=state,
        worker=fields.get("worker", ""),
        gateway=fields.get("gateway", ""),
        opened_at_ms=opened_at_ms,
        closed_at_ms=closed_at_ms or None,
        duration_ms=max((closed_at_ms or last_seen_ms) - opened_at_ms, 0) if opened_at_ms else 0,
        error=fields.get("error") or fields.get("dismissal"),
        moves=number("moves"),
        inputs=number("gateway_wrote"),
        outputs=number("worker_wrote"),
        unread_inputs=0 if closed_at_ms else unread_inputs,  # A reader makes no last report.
        unread_outputs=0 if closed_at_ms else unread_outputs,
        used=Used(**used),
        recording=recording,
    )


def _state(
    gateway_until_ms: int, worker_until_ms: int, fields: Mapping[str, str], now_ms: int
) -> State:
    has_gateway, has_worker = gateway_until_ms > now_ms, worker_until_ms > now_ms
    is_held = gateway_until_ms > 0 and gateway_until_ms + int(fields.get("hold_ms", 0)) > now_ms
    if "closed_at" in fields:
        return "closing" if has_gateway or has_worker else "closed"
    if has_gateway:
        return "open" if has_worker else "moving"
    return "held" if is_held or has_worker else "lost"
