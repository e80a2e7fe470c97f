"""What the operations return. The fields are those of `--json`, and of the gateway's routes."""

from datetime import datetime

from msgspec import Struct

from duplexfleet.plane.fleet import SessionInfo
from duplexfleet.recording.timeline import TimelineRow


class WorkerInfo(Struct, frozen=True, kw_only=True):
    """A live worker."""

    id: str
    kind: str
    model: str
    aliases: tuple[str, ...]
    state: str  # "ready", "full", "overloaded", "not accepting", or which stages are "down".
    accepting: bool
    sessions: int
    slots: int
    description: str
    pid: int
    host: str
    voices: tuple[str, ...]
    step_ms: float | None
    lag_ms: int
    is_overloaded: bool
    down_stages: tuple[str, ...]
    failed_self_checks: tuple[str, ...] = ()


class TimelinePage(Struct, frozen=True):
    """Events that were read together, and their session as it was then."""

    session: SessionInfo
    rows: list[TimelineRow]


class Limits(Struct, frozen=True):
    """The limits that are set for the whole fleet. Where one is null, the gateways' flag holds."""

    max_sessions: int | None
    max_waiting: int | None
    models: dict[str, int]  # By a model's id, or by a kind for each of its models.


class KeyInfo(Struct, frozen=True, kw_only=True):
    """An API key, without its secret. A limit that is null is no limit."""

    id: str
    tenant: str
    max_sessions: int | None
    connect_rate: int | None  # Sessions a minute.
    models: tuple[str, ...] | None
    record: bool
    created: datetime
    revoked: datetime | None


class NewKey(KeyInfo, frozen=True, kw_only=True):
    """An API key with its secret, which cannot be had again."""

    key: str


class RevokedKey(KeyInfo, frozen=True, kw_only=True):
    """An API key that is refused from now on."""

    saved: bool  # Whether the revocation will outlast a crash or a failover of Redis.
    not_saved_because: str | None
    sessions: int  # Those that it had open.


class TenantUsage(Struct, frozen=True, kw_only=True):
    """A tenant's running totals."""

    tenant: str
    sessions: int
    session_seconds: float
    input_audio_seconds: float
    output_audio_seconds: float
    input_tokens: int
    output_tokens: int


class Copy(Struct, frozen=True, kw_only=True):
    """What one copy has changed in the target fleet."""

    added_keys: int
    revoked_keys: int  # Those that were valid there.
    changed_limits: int
    kept_limits: list[str]  # The names of those that the target has set differently by itself.
    tenants_with_new_usage: int
    not_saved_because: str | None  # Why a crash of the target could undo those revocations.


class Export(Struct, frozen=True, kw_only=True):
    """A recording that has been written to a file."""

    id: str
    file: str
    size_bytes: int
    events: int
    members: list[str]
    flaws: list[str]  # Sentences about what the recording lacks.
