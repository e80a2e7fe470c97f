"""Admission: one script decides, so the limits are exact across any number of gateways."""

import asyncio
import contextlib
import hashlib
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet.plane import scripts
from duplexfleet.plane.leases import Lease, Record
from duplexfleet.plane.link import Link
from duplexfleet.plane.pipe import RedisUnavailableError
from duplexfleet.plane.tenants import OPERATOR, Caller

_FIRST_FENCE = 1
_POLL_S_PER_PLACE = 0.05  # The head of the line asks often; its tail need only keep its place.

_SESSION_ID = re.compile(r"[\w.-]{1,128}")
_TOKEN = re.compile(r"([0-9a-f]{32})\.[0-9a-f]{32}")
_REFUSALS = {
    Code.AT_CAPACITY: "the fleet is at capacity for {model}; try again shortly",
    Code.DUPLICATE_SESSION: "a session with this session_id is already open",
    Code.INVALID_RESUME_TOKEN: "the resume token is not one that this route has given out",
    Code.INVALID_SESSION_RESUME: "a later resume_attempt has been here already",
    Code.MODEL_NOT_ALLOWED: "this API key may not use {model}",
    Code.MODEL_NOT_FOUND: "no model or kind is named {model}; see /v1/models",
    Code.NO_WORKER: "no live worker serves {model}; start one, or wait until it has warmed up",
    Code.RATE_LIMITED: "this API key has used up its connections for the minute",
    Code.SESSION_RESUME_EXPIRED: "the session is closed, or no longer held; open a new one",
    Code.TOO_MANY_SESSIONS: "this API key has as many sessions as it may; close one first",
    Code.UNAUTHORIZED: "the API key has been revoked",
}
# What a Redis that has just come back would say, before the fleet has told it everything again.
_NOT_YET_KNOWN = Code.MODEL_NOT_FOUND, Code.NO_WORKER, Code.SESSION_RESUME_EXPIRED


def session_in(token: str) -> str:
    """The session that a resume token is for; empty if it is no token."""
    return match[1] if (match := _TOKEN.fullmatch(token)) else ""


class ResumeToken:
    """The secret with which a client takes its session to another connection. It is good only on
    the same route, and for the same tenant."""

    def __init__(self, route: str, tenant: str, text: str | None = None) -> None:
        self.text = f"{secrets.token_hex(16)}.{secrets.token_hex(16)}" if text is None else text
        self.session = session_in(self.text)
        if not self.session:
            raise FleetError(Code.INVALID_RESUME_TOKEN, _REFUSALS[Code.INVALID_RESUME_TOKEN])
        self.digest = hashlib.sha256(f"{route} {self.text}{tenant}".encode()).hexdigest()


@dataclass(frozen=True)
class RecordingTerms:
    keep_s: float
    max_bytes: int
    max_recordings: int


@dataclass(frozen=True)
class Request:
    """A wish for a session. A limit that an operator sets at run time replaces the one here."""

    session_id: str
    model: str  # An id, a kind or an alias.
    caller: Caller = OPERATOR
    max_sessions: int = 0  # In the fleet. 0 is no limit beyond the workers' slots.
    max_waiting: int = 0  # In the fleet. 0 is no waiting line.
    max_wait_s: float = 10.0
    is_job: bool = False  # It always waits, behind every caller, and gives its slot up to one.
    token: ResumeToken | None = None
    hold_s: float = 0
    recording: RecordingTerms | None = None


@dataclass(frozen=True)
class _Place:
    refusal: FleetError  # If it gives up.
    position: int  # 0 outside the waiting line.
    arrival_us: str
    line: str


async def admit(
    link: Link[Any, Any], request: Request, on_wait: Callable[[int], None] = lambda position: None
) -> Lease:
    """Reserve a slot on the least loaded worker that serves the model, waiting in line if allowed.

    A lease that is never attached lapses by itself.
    """
    if not _SESSION_ID.fullmatch(request.session_id):
        message = "session_id must be 1 to 128 letters, digits, '-', '_' or '.'"
        raise FleetError(Code.INVALID_SESSION_ID, message, "session_id")
    # Keys use an id of our own, so a caller can reuse its id while the old streams linger.
    session = request.token.session if request.token else secrets.token_hex(16)
    outcome = await _ask(link, request, session)
    give_up_at = time.monotonic() + request.max_wait_s
    try:
        while isinstance(outcome, _Place):
            on_wait(outcome.position)
            pause_s = _POLL_S_PER_PLACE * max(outcome.position, 1)
            await asyncio.sleep(link.beat_s / 2 if request.is_job else min(pause_s, link.beat_s))
            with contextlib.suppress(RedisUnavailableError):
                outcome = await _ask(link, request, session, outcome)
            if isinstance(outcome, _Place) and time.monotonic() >= give_up_at:
                raise outcome.refusal
        return outcome
    finally:
        if isinstance(outcome, _Place):
            await _give_up(link, request, session, outcome)


async def readmit(link: Link[Any, Any], token: ResumeToken, attempt: int = 0) -> Lease:
    """Take the gateway's side of a session that is held, or that another connection still has."""
    call = secrets.token_hex(8)
    verdict, *granted = await link.control.script(
        scripts.RESUME, link.process_id, token.session, token.digest, call, attempt, link.lease_ms
    )
    if verdict != b"resumed":
        raise _refusal(link, verdict, "this session")
    fence, fields = granted
    return Lease(token.session, fence, is_inherited=True, record=Record.of(fields))


async def _ask(
    link: Link[Any, Any], request: Request, session: str, place: _Place | None = None
) -> Lease | _Place:
    terms = {
        "arrival_us": place.arrival_us if place else "",
        "line": place.line if place else "",
        "is_settling": link.is_settling,
        "max_waiting": request.max_waiting,
        "max_recordings": request.recording.max_recordings if request.recording else 0,
    }
    asker = session, request.model, link.process_id, link.lease_ms
    reply = await link.control.script(
        scripts.ADMIT, *asker, msgspec.json.encode(terms), *_record_of(request).fields()
    )
    match reply:
        case [b"admitted", fields]:
            return Lease(session, _FIRST_FENCE, record=Record.of(fields))
        case [b"waiting", verdict, position, arrival, line]:
            refusal = _refusal(link, verdict, request.model)
            return _Place(refusal, position, arrival.decode(), line.decode())
    raise _refusal(link, reply[0], request.model)


async def _give_up(link: Link[Any, Any], request: Request, session: str, place: _Place) -> None:
    key_id = request.caller.key.id if request.caller.key else ""
    holder = link.side.name, link.process_id, session, _FIRST_FENCE
    with contextlib.suppress(RedisUnavailableError):  # Then it all lapses by itself.
        await link.control.script(scripts.GIVE_UP, session, place.line, key_id)
        await link.control.script(scripts.LEAVE, *holder, 1, 0)  # Its last try may have won.


def _record_of(request: Request) -> Record:
    caller, token, recording = request.caller, request.token, request.recording
    return Record(
        name=request.session_id,
        opened_at=time.time_ns() // 1_000_000,
        max_sessions=request.max_sessions,
        hold_ms=round(request.hold_s * 1000) if token else 0,
        token_digest=token.digest if token else "",
        tenant=caller.tenant,
        key=caller.key.id if caller.key else "",
        secret_digest=caller.secret_digest,
        is_job=int(request.is_job),
        recording_ms=round(recording.keep_s * 1000) if recording else 0,
        recording_bytes=recording.max_bytes if recording else 0,
    )


def _refusal(link: Link[Any, Any], verdict: bytes, model: str) -> FleetError:
    code = Code(verdict.decode())
    if code is Code.REDIS_UNAVAILABLE or (link.is_settling and code in _NOT_YET_KNOWN):
        return RedisUnavailableError()
    return FleetError(code, _REFUSALS[code].format(model=excerpt(model)))
