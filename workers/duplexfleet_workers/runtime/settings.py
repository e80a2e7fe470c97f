"""A worker's own settings. Its model's are in `sdk/settings.py`."""

from pydantic import Field

from duplexfleet.limits import KIB, MIB
from duplexfleet.process.settings import MonitorSettings, PlaneSettings, TracingSettings


class WorkerSettings(TracingSettings, PlaneSettings, MonitorSettings):
    slots: int | None = Field(
        default=None, ge=1, description="sessions that the worker takes; the model has a default"
    )
    step_timeout_s: float | None = Field(
        default=None,
        gt=0,
        description="seconds in one model step after which the worker counts as stuck",
    )
    max_lag_s: float | None = Field(
        default=None,
        gt=0,
        description="seconds behind at which no new caller is taken; the model has a default",
    )
    close_timeout_s: float | None = Field(
        default=None,
        gt=0,
        description="seconds for an ended session's work to stop, before the worker drains",
    )
    max_unread_bytes: int = Field(
        default=64 * MIB,
        ge=512 * KIB,
        description="output that may wait for one client before it pauses",
    )
    max_handover_bytes: int = Field(
        default=64 * MIB,
        ge=1,
        description="state that a drain may put into Redis at once for the sessions that it moves",
    )
