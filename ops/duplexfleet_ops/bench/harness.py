"""What the benchmarks share: a fleet to measure, percentiles, and a description of the machine."""

import contextlib
import os
import platform
from collections.abc import AsyncIterator
from pathlib import Path

import numpy as np

from duplexfleet_gateway.settings import GatewaySettings
from duplexfleet_ops.kinds import Kind
from duplexfleet_ops.launch.fleet import FleetPlan, LocalFleet
from duplexfleet_workers.runtime.settings import WorkerSettings

Report = dict[str, object]


@contextlib.asynccontextmanager
async def fleet_of(kind: Kind, slots: int) -> AsyncIterator[LocalFleet]:
    """A private Redis, one gateway and one worker, each a process of its own."""
    fleet = LocalFleet(FleetPlan(GatewaySettings(port=0), WorkerSettings(slots=slots), [kind]))
    async with fleet.started():
        yield fleet


def machine() -> str:
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        name = (
            Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
        )
    return f"{name}, {os.cpu_count()} cores, Python {platform.python_version()}"


def percentiles_ms(values_s: list[float]) -> dict[str, float]:
    if not values_s:
        return {}
    p50, p99, most = (round(float(v) * 1000, 2) for v in np.percentile(values_s, (50, 99, 100)))
    return {"p50": p50, "p99": p99, "max": most}
