"""Admission. One script decides, so the limits are exact across any number of gateways."""

import asyncio
import contextlib
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet.plane.admission import scripts
from duplexfleet.plane.admission.resume_token import INVALID_TOKEN_MESSAGE, ResumeToken
from duplexfleet.plane.admission.scripts import LinePosition, PartitionFullError
from duplexfleet.plane.channel.lease import Lease, SessionRecord
from duplexfleet.plane.channel.link import Link
from duplexfleet.plane.channel.scripts import leave
from duplexfleet.plane.failover.scripts import resume
from duplexfleet.plane.redis.connection import RedisUnavailableError
from duplexfleet.plane.redis.keys import partition_of
from duplexfleet.plane.tenants.credentials import OPERATOR, Caller

# The first callers in line ask often, to take a slot as soon as it is free. Those further back ask
# more rarely, down to the once a heartbeat that keeps their position.
_POLL_S_PER_POSITION = 0.05

_SESSION_NAME = re.compile(r"[\w.-]{1,128}")
_REFUSALS = {
    Code.AT_CAPACITY: "the fleet is at capacity for {model}; try again shortly",
    Code.DUPLICATE_SESSION: "a session with this session_id is already open",
    Code.INVALID_RESUME_TOKEN: INVALID_TOKEN_MESSAGE,
    Code.INVALID_SESSION_RESUME: "a later resume_attempt has been here already",
    Code.MODEL_NOT_ALLOWED: "this API key may not use {model}",
    Code.MODEL_NOT_FOUND: "no model or kind is named {model}; see /v1/models",
    Code.NO_WORKER: "no live worker serves {model}; start one, or wait until it has warmed up",
    Code.RATE_LIMITED: "this API key has used up its connections for the minute",
    Code.SESSION_RESUME_EXPIRED: "the session is closed, or no longer held; open a new one",
    Code.TOO_MANY_SESSIONS: "this API key has as many sessions as it may; close one first",
    Code.UNAUTHORIZED: "the API key has been revoked",
    Code.UNSUPPORTED_MODALITY: (
        "no worker of {model} serves this route: they lack the stage, or are of an earlier release"
    ),
}
# A Redis that has come back empty gives these answers until the fleet has written everything again.
# Just after an outage they are reported as `redis_unavailable`, which clients retry.
_UNTRUSTED_AFTER_OUTAGE = Code.MODEL_NOT_FOUND, Code.NO_WORKER, Code.SESSION_RESUME_EXPIRED


@dataclass(frozen=True)
class RecordingTerms:
    keep_s: float
    max_bytes: int
    max_recordings: int  # In the fleet.


@dataclass(frozen=True)
class SessionRequest:
    """A request for a new session. A limit that is set at run time replaces the one given here."""

    name: str  # The `session_id` that the client sees.
    model: str  # An id, a kind or an alias.
    caller: Caller = OPERATOR
    max_sessions: int = 0  # In the fleet. 0 is no limit beyond the workers' slots.
    max_waiting: int = 0  # In the fleet. With 0, no caller waits in line.
    max_wait_s: float = 10.0
    is_job: bool = False  # A job always waits, behind every caller, and gives its slot up to one.
    token: ResumeToken | None = None  # With a token, the session can be resumed.
    hold_s: float = 0  # How long the session then waits for a client that has lost its connection.
    grace_s: float = 0  # Without a token: how long it outlasts this process's lease.
    recording: RecordingTerms | None = None
    # For a session that only some of a model's workers can serve, such as those of a later release.
    # They advertise this alias, and the session neither starts on any other nor moves to one.
    required_alias: str = ""
    protocol: str = ""  # Its client's, so that `tail` can show events under that protocol's names.


@dataclass(frozen=True)
class _Waiting:
    at: LinePosition
    refusal: FleetError  # What the caller is told if it gives up, as of Redis's last answer.


def new_session_id(link: Link) -> str:
    """On a cluster, the id also places the session: it begins with the session's partition."""
    partition = link.server.cluster.choose_partition() if link.server.cluster else ""
    return partition + secrets.token_hex(16)[len(partition) :]


async def admit(
    link: Link, request: SessionRequest, on_wait: Callable[[int], None] = lambda position: None
) -> Lease:
    """Take a slot on the least loaded worker that serves the model, waiting in line if allowed.

    A refusal is raised as a `FleetError`. A lease that is never attached lapses by itself.
    """
    if not _SESSION_NAME.fullmatch(request.name):
        message = "session_id must be 1 to 128 letters, digits, '-', '_' or '.'"
        raise FleetError(Code.INVALID_SESSION_ID, message, "session_id")
    # Keys use an id of our own, so that a caller can reuse its name while the old streams remain.
    # A resume token is made before admission and contains the id, so the id is taken from it.
    session = request.token.session if request.token else new_session_id(link)
    try:
        outcome = await _try_admission(link, request, session)
    except PartitionFullError:
        assert link.server.cluster is not None
        link.server.cluster.on_full(partition_of(session))
        if request.token:  # Its id cannot change, but the client's next try gets another primary.
            raise
        session = new_session_id(link)
        outcome = await _try_admission(link, request, session)
    give_up_at = time.monotonic() + request.max_wait_s
    try:
        while isinstance(outcome, _Waiting):
            on_wait(position := outcome.at.position)
            pause_s = min(_POLL_S_PER_POSITION * max(position, 1), link.heartbeat_s)
            await asyncio.sleep(link.heartbeat_s / 2 if request.is_job else pause_s)
            with contextlib.suppress(RedisUnavailableError):
                outcome = await _try_admission(link, request, session, outcome.at)
            if isinstance(outcome, _Waiting) and time.monotonic() >= give_up_at:
                raise outcome.refusal
        return outcome
    finally:
        if isinstance(outcome, _Waiting):
            await _stop_waiting(link, request, session, outcome.at.line)


async def readmit(link: Link, token: ResumeToken, attempt: int = 0) -> Lease:
    """Take the gateway's side of a session that is held, or that another connection still has."""
    outcome = await resume(
        link.control,
        link.owner,
        token.session,
        token_digest=token.digest,
        request_id=secrets.token_hex(8),
        attempt=attempt,
        lease_ms=link.lease_ms,
    )
    if isinstance(outcome, Code):
        raise _refusal(link, outcome, "this session", token.session)
    return outcome


async def _try_admission(
    link: Link, request: SessionRequest, session: str, waiting_at: LinePosition | None = None
) -> Lease | _Waiting:
    outcome = await scripts.admit(
        link.admissions,
        link.owner,
        session,
        request.model,
        _record_of(request),
        lease_ms=link.lease_ms,
        max_waiting=request.max_waiting,
        max_recordings=request.recording.max_recordings if request.recording else 0,
        is_after_outage=link.is_after_outage(),
        waiting_at=waiting_at,
    )
    if isinstance(outcome, Code):
        raise _refusal(link, outcome, request.model)
    if isinstance(outcome, LinePosition):
        return _Waiting(outcome, _refusal(link, outcome.refusal, request.model))
    return outcome


async def _stop_waiting(link: Link, request: SessionRequest, session: str, line: str) -> None:
    key_id = request.caller.key.id if request.caller.key else ""
    with contextlib.suppress(RedisUnavailableError):  # Then its entries lapse by themselves.
        await scripts.stop_waiting(link.admissions, session, line, key_id)
        # The last request may have been admitted after we stopped waiting for its reply. That
        # session is closed here, or it would take a slot until its lease lapsed.
        lease = Lease(session, scripts.FIRST_FENCE)
        await leave(link.admissions, link.owner, lease, closes=True, retention_ms=0)


def _record_of(request: SessionRequest) -> SessionRecord:
    caller, token, recording = request.caller, request.token, request.recording
    return SessionRecord(
        name=request.name,
        opened_at=time.time_ns() // 1_000_000,
        max_sessions=request.max_sessions,
        hold_ms=round(request.hold_s * 1000) if token else 0,
        grace_ms=0 if token else round(request.grace_s * 1000),
        token_digest=token.digest if token else "",
        tenant=caller.tenant,
        key=caller.key.id if caller.key else "",
        secret_digest=caller.secret_digest,
        is_job=int(request.is_job),
        recording_ms=round(recording.keep_s * 1000) if recording else 0,
        recording_bytes=recording.max_bytes if recording else 0,
        required_alias=request.required_alias,
        protocol=request.protocol,
    )


def _refusal(link: Link, code: Code, model: str, session_id: str = "") -> FleetError:
    is_untrusted = code in _UNTRUSTED_AFTER_OUTAGE and link.is_after_outage(session_id)
    if code is Code.REDIS_UNAVAILABLE or is_untrusted:
        return RedisUnavailableError()
    return FleetError(code, _REFUSALS[code].format(model=excerpt(model)))
