"""The fleet's sessions, as an operator sees them."""

import re
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Mapping
from typing import Literal

import msgspec
from msgspec import Struct

from duplexfleet.metering import UsageTotals
from duplexfleet.plane.admission import scripts
from duplexfleet.plane.redis.connection import PipelinedConnection, as_fields
from duplexfleet.plane.redis.keys import SessionField
from duplexfleet.recording.takeovers import Takeover

# A session is held while it has no gateway, and moving while it has no worker. It is lost if it has
# neither and was never closed. docs/architecture.md draws the states.
SessionPhase = Literal["open", "held", "moving", "closing", "closed", "lost"]

_PAGE_SESSIONS = 64  # A gateway reads each page without a pause, while its calls wait.
_ID = re.compile(r"[0-9a-f]{32}")
_MIN_PREFIX_CHARS = 4


# A listing makes thousands of these, and none is in a cycle. If the garbage collector counted them,
# listings would bring on its full passes, each of which stops a gateway with 2,000 calls for 0.5 s.
class SessionInfo(Struct, frozen=True, gc=False):
    """What an operator may know of a session. It has no digest of a secret."""

    id: str
    name: str  # The session_id that its client saw.
    tenant: str
    key: str
    model: str
    kind: str
    is_job: bool
    state: SessionPhase
    worker: str
    gateway: str
    opened_at_ms: int
    closed_at_ms: int | None
    duration_ms: int
    error: str | None
    moves: int
    # The next four count stream entries. A side reports what it has read about once a second.
    inputs: int
    outputs: int
    unread_inputs: int
    unread_outputs: int
    used: UsageTotals
    recording: Literal["on", "cut_short"] | None
    # Its client's wire protocol. A job, a replay and a gateway of an earlier release name none.
    protocol: str = ""
    takeovers: tuple[Takeover, ...] = ()  # Its latest moves and resumes, the oldest first.

    @property
    def is_open(self) -> bool:
        return self.state in ("open", "held", "moving")

    @property
    def is_closed(self) -> bool:
        """Whether both sides have stopped writing for good."""
        return self.state in ("closed", "lost")

    @property
    def full_name(self) -> str:
        return f"{self.tenant}/{self.name}" if self.tenant else self.name


class SessionDirectory:
    """Finds and lists sessions. Only `kick` writes, and no command keeps Redis busy for long."""

    def __init__(self, connection: PipelinedConnection) -> None:
        self._connection = connection

    async def read(self, session_id: str) -> SessionInfo | None:
        if not _ID.fullmatch(session_id):
            return None
        return next(iter(await self.read_many([session_id])), None)

    async def read_many(self, ids: list[str]) -> list[SessionInfo]:
        """Those that Redis has, in the order of `ids`."""
        by_tag = defaultdict(list)
        for session_id in ids:
            by_tag[self._connection.partition(session_id).tag].append(session_id)
        found = {s.id: s for some in by_tag.values() for s in await self._read_partition(some)}
        return [found[session_id] for session_id in ids if session_id in found]

    async def _read_partition(self, ids: list[str]) -> list[SessionInfo]:
        partition = self._connection.partition(ids[0])
        # The clock is read before the sessions. The other way round, a lease that was renewed in
        # between could look lapsed.
        seconds, microseconds = await partition.command("TIME")
        now_ms = int(seconds) * 1000 + int(microseconds) // 1000
        replies = await partition.commands(("HGETALL", partition.keys("session", i)) for i in ids)
        return [
            _info(session_id, as_fields(reply), now_ms)
            for session_id, reply in zip(ids, replies, strict=True)
            if reply
        ]

    async def all(self, index: Literal["sessions", "recordings"] = "sessions") -> list[SessionInfo]:
        """The oldest first, with the closed ones whose records have not yet expired."""
        found = {s.id: s async for ids in self._scan(index) for s in await self.read_many(ids)}
        return sorted(found.values(), key=lambda session: (session.opened_at_ms, session.id))

    async def matching(self, typed: str) -> list[SessionInfo]:
        """The sessions that may be meant by an id, the start of one, a name or TENANT/NAME."""
        if session := await self.read(typed.lower()):
            return [session]
        return _matching(typed, await self.all())

    async def ids_of_key(self, key_id: str) -> list[str]:
        """The open sessions of one API key, without its jobs and its callers in line."""
        keys = self._connection.keys
        sets = keys("key_reservations", key_id), keys("fleet_reservations")
        return [member.decode() for member in await self._connection.command("ZINTER", 2, *sets)]

    async def kick(self, session_id: str) -> bool:
        """Return whether the session was open. Both its sides end it within a heartbeat."""
        return await scripts.kick(self._connection, session_id)

    async def _scan(self, index: str) -> AsyncIterator[list[str]]:
        """Scores change all the time, so paging by rank would miss sessions. A scan misses none."""
        cursor = b"0"
        while True:
            cursor, scored = await self._connection.command(
                "ZSCAN", self._connection.keys(index), cursor, "COUNT", _PAGE_SESSIONS
            )
            yield [member.decode() for member in scored[::2]]
            if cursor == b"0":
                return


def _matching(typed: str, sessions: Collection[SessionInfo]) -> list[SessionInfo]:
    """A name that is in use means its open sessions, and not the ones that had it before."""
    is_in_use = any(s.is_open and typed in (s.name, s.full_name) for s in sessions)

    def fits(session: SessionInfo) -> bool:
        if typed in (session.name, session.full_name):
            return session.is_open or not is_in_use
        return len(typed) >= _MIN_PREFIX_CHARS and session.id.startswith(typed.lower())

    return list(filter(fits, sessions))


def _info(session: str, fields: Mapping[str, str], now_ms: int) -> SessionInfo:
    """Any field may be missing: after Redis has lost its data, each side restores only its own."""

    def number(name: str) -> int:
        return int(fields.get(name, 0))

    state = _state(number("gateway_until"), number("worker_until"), fields, now_ms)
    last_seen_ms = min(now_ms, max(number("gateway_until"), number("worker_until")))
    opened_at_ms, closed_at_ms = number("opened_at"), number("closed_at")
    unread_inputs = max(number("gateway_wrote") - number("worker_read"), 0)
    unread_outputs = max(number("worker_wrote") - number("gateway_read"), 0)
    used = {name: number(f"used_{name}") for name in UsageTotals.__struct_fields__}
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
        error=fields.get("error") or fields.get(SessionField.TERMINATION),
        moves=number("moves"),
        inputs=number("gateway_wrote"),
        outputs=number("worker_wrote"),
        # A side does not report its last reads as it leaves, so the counts would be stale.
        unread_inputs=0 if closed_at_ms else unread_inputs,
        unread_outputs=0 if closed_at_ms else unread_outputs,
        used=UsageTotals(**used),
        recording=recording,
        protocol=fields.get("protocol", ""),
        takeovers=msgspec.json.decode(
            fields.get(SessionField.TAKEOVERS, "[]"), type=tuple[Takeover, ...]
        ),
    )


def _state(
    gateway_until_ms: int, worker_until_ms: int, fields: Mapping[str, str], now_ms: int
) -> SessionPhase:
    has_gateway, has_worker = gateway_until_ms > now_ms, worker_until_ms > now_ms
    is_held = gateway_until_ms > 0 and gateway_until_ms + int(fields.get("hold_ms", 0)) > now_ms
    if "closed_at" in fields:
        return "closing" if has_gateway or has_worker else "closed"
    if has_gateway:
        return "open" if has_worker else "moving"
    return "held" if is_held or has_worker else "lost"
