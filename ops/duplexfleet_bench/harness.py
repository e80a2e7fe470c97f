"""What the benchmarks share: a fleet to measure, percentiles, and a description of the machine."""

import contextlib
import math
import os
import platform
import socket
import statistics
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from duplexfleet_gateway.settings import GatewaySettings
from duplexfleet_ops.launch.fleet import FleetPlan, LocalFleet
from duplexfleet_ops.launch.kinds import Kind
from duplexfleet_workers.jobs.settings import RunnerSettings
from duplexfleet_workers.runtime.settings import WorkerSettings

Report = dict[str, object]
Side = TypeVar("Side")

HOST = "127.0.0.1"


def overloadable_worker(slots: int) -> WorkerSettings:
    """A benchmark may overload its worker on purpose, and its callers must still be admitted."""
    return WorkerSettings(slots=slots, max_lag_s=3600)


@contextlib.asynccontextmanager
async def fleet_of(
    kind: Kind, slots: int, runs_jobs: bool = False, redis_url: str | None = None
) -> AsyncIterator[LocalFleet]:
    """A gateway, a worker and perhaps a job runner, each a process of its own.

    Without `redis_url` there is a private Redis too.
    """
    gateway = GatewaySettings(port=0, redis_url=redis_url) if redis_url else GatewaySettings(port=0)
    worker = overloadable_worker(slots)
    runner = RunnerSettings() if runs_jobs else None
    fleet = LocalFleet(
        FleetPlan(gateway, worker, [kind], private_redis=not redis_url, runner=runner)
    )
    async with fleet.started():
        yield fleet


def pids_of(fleet: LocalFleet) -> dict[str, int]:
    return {
        "worker" if child in fleet.workers else child.label: child.pid for child in fleet.children
    }


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as probes:
        sockets = [probes.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in sockets]


def machine() -> str:
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        name = (
            Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
        )
    return f"{name}, {os.cpu_count()} cores, Python {platform.python_version()}"


def in_turn(sides: Mapping[str, Side], turn: int) -> list[tuple[str, Side]]:
    """The sides, with their names. Which goes first alternates, so a drift affects them alike."""
    return list(sides.items())[:: -1 if turn % 2 else 1]


def spread_of(values: Iterable[float]) -> dict[str, float]:
    ordered = sorted(values)
    figures = {"median": statistics.median(ordered), "min": ordered[0], "max": ordered[-1]}
    return {name: round(value, 2) for name, value in figures.items()}


def perplexity_ratio(losses: ArrayLike, baseline_losses: ArrayLike) -> dict[str, float]:
    """The ratio with its 95% interval, from each passage's mean negative log-likelihood.

    Both sides score the same passages, so the spread is that of their differences. One passage
    has no spread, and so gives no interval.
    """
    excess = np.subtract(losses, baseline_losses)
    bounds = {"mean": (mean := excess.mean())}
    if len(excess) > 1:
        margin = 1.96 * excess.std(ddof=1) / math.sqrt(len(excess))
        bounds |= {"low": mean - margin, "high": mean + margin}
    return {name: round(math.exp(value), 4) for name, value in bounds.items()}


def percentiles_ms(values_s: list[float]) -> dict[str, float]:
    if not values_s:
        return {}
    p50, p99, most = (round(float(v) * 1000, 2) for v in np.percentile(values_s, (50, 99, 100)))
    return {"p50": p50, "p99": p99, "max": most}
