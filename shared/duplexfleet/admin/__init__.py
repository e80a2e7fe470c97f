"""The operator's Python interface to a running fleet. docs/admin.md is its manual."""

from duplexfleet.admin.connecting import connect
from duplexfleet.admin.errors import (
    AmbiguousError,
    NotFoundError,
    UnauthorizedError,
    UnreachableError,
    WaitTimeoutError,
)
from duplexfleet.admin.fleet import FleetAdmin
from duplexfleet.admin.results import (
    Copy,
    Export,
    KeyInfo,
    Limits,
    NewKey,
    RevokedKey,
    TenantUsage,
    WorkerInfo,
)
from duplexfleet.metering import UsageTotals
from duplexfleet.plane.fleet import Pool, SessionInfo
from duplexfleet.recording.takeovers import Takeover
from duplexfleet.recording.timeline import Sound, TimelineRow
from duplexfleet.timing.turn import Turn

__all__ = [
    "AmbiguousError",
    "Copy",
    "Export",
    "FleetAdmin",
    "KeyInfo",
    "Limits",
    "NewKey",
    "NotFoundError",
    "Pool",
    "RevokedKey",
    "SessionInfo",
    "Sound",
    "Takeover",
    "TenantUsage",
    "TimelineRow",
    "Turn",
    "UnauthorizedError",
    "UnreachableError",
    "UsageTotals",
    "WaitTimeoutError",
    "WorkerInfo",
    "connect",
]
