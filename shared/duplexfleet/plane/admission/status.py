"""What a worker tells the fleet of itself."""

import os
import socket
from dataclasses import dataclass

import msgspec


class WorkerDetails(msgspec.Struct, frozen=True):
    """What people want to know of a worker, and admission does not. It is a stored format."""

    description: str = ""
    pid: int = msgspec.field(default_factory=os.getpid)
    host: str = msgspec.field(default_factory=socket.gethostname)
    voices: tuple[str, ...] = ()
    step_ms: float | None = None  # The mean time of its latest steps, if it has just taken any.
    lag_ms: int = 0  # How far behind its live sessions are.
    is_overloaded: bool = False  # It takes no new caller unless it is empty.
    # Its model's stages that have stopped working. It then gets sessions only as a last resort.
    down_stages: tuple[str, ...] = ()
    failed_self_checks: tuple[str, ...] = ()  # Kernels and graphs that a slower path has replaced.


@dataclass(frozen=True)
class WorkerStatus:
    kind: str
    model: str
    slots: int
    accepting: bool  # False while it drains.
    details: WorkerDetails
    aliases: tuple[str, ...] = ()
    # An overloaded worker lowers `slots` to keep new callers away. A session that would otherwise
    # be lost may still have any of these. Listings leave it at 0.
    recovery_slots: int = 0


@dataclass(frozen=True)
class WorkerTotals:
    """The live workers that have the same names, voices and slots, and all accept or all drain."""

    status: WorkerStatus  # That of any one of them.
    workers: int
    taken_slots: int
    empty_slots: int

    @property
    def slots(self) -> int:
        return self.status.slots * self.workers


@dataclass(frozen=True)
class LiveWorker:
    id: str
    status: WorkerStatus
    sessions: int  # The slots that are taken.
