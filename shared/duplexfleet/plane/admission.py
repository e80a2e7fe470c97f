"""Admission: one script decides, so the limits are exact across any number of gateways."""

import re
import secrets
from typing import Any

from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet.plane import scripts
from duplexfleet.plane.channel import Lease
from duplexfleet.plane.link import Link

_BUILT_IN_NAMES = frozenset({"echo", "lockstep", "transcribe", "video", "vision", "voice"})

_SESSION_ID = re.compile(r"[\w.-]{1,128}")
_REFUSALS = {
    Code.AT_CAPACITY: "the fleet is at capacity for {model}; try again shortly",
    Code.DUPLICATE_SESSION: "a session with this session_id is already open",
    Code.MODEL_NOT_FOUND: "no model or kind is named {model}; see /v1/models",
    Code.NO_WORKER: "no live worker serves {model}; start one, or wait until it has warmed up",
}


async def admit(link: Link[Any, Any], session_id: str, model: str, max_sessions: int) -> Lease:
    """Reserve a slot on the least loaded worker that serves `model`, an id, a kind or an alias.

    A `max_sessions` of 0 means no limit beyond the workers' slots. A lease that is never
    attached lapses by itself.
    """
    if not _SESSION_ID.fullmatch(session_id):
        message = "session_id must be 1 to 128 letters, digits, '-', '_' or '.'"
        raise FleetError(Code.INVALID_SESSION_ID, message, "session_id")
    # Keys use an id of our own, so a caller can reuse its id while the old streams linger.
    session = secrets.token_hex(16)
    verdict, *fence = await link.control.script(
        scripts.ADMIT, session, session_id, model, link.process_id, link.lease_ms, max_sessions
    )
    if verdict == b"admitted":
        return Lease(session, *fence)
    code = Code(verdict.decode())
    if code is Code.MODEL_NOT_FOUND and model in _BUILT_IN_NAMES:
        code = Code.NO_WORKER
    raise FleetError(code, _REFUSALS[code].format(model=excerpt(model)))
