"""Admission: one script decides, so the limits are exact across any number of gateways."""

import hashlib
import re
import secrets
import time
from typing import Any

import msgspec
from msgspec import structs

from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet.plane import scripts
from duplexfleet.plane.leases import Lease, Record
from duplexfleet.plane.link import Link
from duplexfleet.plane.pipe import RedisUnavailableError

_BUILT_IN_NAMES = frozenset({"echo", "lockstep", "transcribe", "video", "vision", "voice"})

_SESSION_ID = re.compile(r"[\w.-]{1,128}")
_TOKEN = re.compile(r"([0-9a-f]{32})\.[0-9a-f]{32}")
_REFUSALS = {
    Code.AT_CAPACITY: "the fleet is at capacity for {model}; try again shortly",
    Code.DUPLICATE_SESSION: "a session with this session_id is already open",
    Code.INVALID_RESUME_TOKEN: "the resume token is not one that this route has given out",
    Code.INVALID_SESSION_RESUME: "a later resume_attempt has been here already",
    Code.MODEL_NOT_FOUND: "no model or kind is named {model}; see /v1/models",
    Code.NO_WORKER: "no live worker serves {model}; start one, or wait until it has warmed up",
    Code.SESSION_RESUME_EXPIRED: "the session is closed, or no longer held; open a new one",
}
# What a Redis that has just come back would say, before the fleet has told it everything again.
_NOT_YET_KNOWN = Code.MODEL_NOT_FOUND, Code.NO_WORKER, Code.SESSION_RESUME_EXPIRED


class ResumeToken:
    """The secret with which a client takes its session to another connection, on the same route."""

    def __init__(self, route: str, text: str | None = None) -> None:
        self.text = f"{secrets.token_hex(16)}.{secrets.token_hex(16)}" if text is None else text
        if not (match := _TOKEN.fullmatch(self.text)):
            raise FleetError(Code.INVALID_RESUME_TOKEN, _REFUSALS[Code.INVALID_RESUME_TOKEN])
        self.session = match[1]
        self.digest = hashlib.sha256(f"{route} {self.text}".encode()).hexdigest()


async def admit(
    link: Link[Any, Any],
    session_id: str,
    model: str,
    max_sessions: int,
    token: ResumeToken | None = None,
    hold_s: float = 0,
) -> Lease:
    """Reserve a slot on the least loaded worker that serves `model`, an id, a kind or an alias.

    A `max_sessions` of 0 means no limit beyond the workers' slots. A lease that is never
    attached lapses by itself.
    """
    if not _SESSION_ID.fullmatch(session_id):
        message = "session_id must be 1 to 128 letters, digits, '-', '_' or '.'"
        raise FleetError(Code.INVALID_SESSION_ID, message, "session_id")
    if max_sessions and link.is_settling:  # Other gateways' sessions may not count again yet.
        raise RedisUnavailableError
    # Keys use an id of our own, so a caller can reuse its id while the old streams linger.
    session = token.session if token else secrets.token_hex(16)
    resuming = (round(hold_s * 1000), token.digest) if token else (0, "")
    record = Record(session_id, time.time_ns() // 1_000_000, max_sessions, *resuming)
    verdict, *granted = await link.control.script(
        scripts.ADMIT, session, model, link.process_id, link.lease_ms, *record.fields()
    )
    if verdict != b"admitted":
        raise _refusal(link, verdict, model)
    fence, model_id = granted
    return Lease(session, fence, record=structs.replace(record, model=model_id.decode()))


async def readmit(link: Link[Any, Any], token: ResumeToken, attempt: int = 0) -> Lease:
    """Take the gateway's side of a session that is held, or that another connection still has."""
    call = secrets.token_hex(8)
    verdict, *granted = await link.control.script(
        scripts.RESUME, link.process_id, token.session, token.digest, call, attempt, link.lease_ms
    )
    if verdict != b"resumed":
        raise _refusal(link, verdict, "this session")
    words = [word.decode() for word in granted[0]]
    fields = dict(zip(words[::2], words[1::2], strict=True))
    record = msgspec.convert(fields, Record, strict=False)
    return Lease(token.session, int(fields["gateway_fence"]), is_inherited=True, record=record)


def _refusal(link: Link[Any, Any], verdict: bytes, model: str) -> FleetError:
    code = Code(verdict.decode())
    if code is Code.REDIS_UNAVAILABLE or (link.is_settling and code in _NOT_YET_KNOWN):
        return RedisUnavailableError()
    if code is Code.MODEL_NOT_FOUND and model in _BUILT_IN_NAMES:
        code = Code.NO_WORKER
    return FleetError(code, _REFUSALS[code].format(model=excerpt(model)))
