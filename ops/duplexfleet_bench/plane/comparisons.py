"""The fleet by itself, and beside each thing that it is compared with. Measurements alternate."""

import asyncio
import contextlib
import dataclasses
import importlib.util
import math
import os
import signal
import statistics
import sys
from collections.abc import AsyncIterator, Mapping

import psutil

from duplexfleet.errors import SetupError
from duplexfleet.limits import KIB
from duplexfleet.process.lifecycle import allow_many_sockets
from duplexfleet_bench.callers import ScheduledCaller
from duplexfleet_bench.harness import (
    HOST,
    Report,
    fleet_of,
    free_ports,
    machine,
    pids_of,
    spread_of,
)
from duplexfleet_bench.plane.measure import (
    MeasuredServer,
    Measurement,
    PlaneBenchSettings,
    cpu_seconds,
    frames_of,
    measure,
    sessions_on,
)
from duplexfleet_bench.waiting import until
from duplexfleet_ops.launch import kinds
from duplexfleet_ops.launch.child import Child

_SETTLE_S = 2.0


async def run(flags: Mapping[str, object]) -> tuple[Report, bool]:
    settings = PlaneBenchSettings.load(flags)
    if settings.beside == "peer" and not importlib.util.find_spec("vllm_omni"):
        raise SetupError("--beside peer needs vllm-omni: pip install --no-deps vllm-omni==0.30.0")
    allow_many_sockets()
    compare = {"nothing": _alone, "peer": _peer, "flood": _flood, "idle": _idle}[settings.beside]
    async with fleet_of(kinds.resolve("echo", {"adapter": None}), 2 * settings.sessions) as fleet:
        report, is_valid = await compare(MeasuredServer(fleet.url, pids_of(fleet)), settings)
    return {"machine": machine(), **settings.model_dump(), **report}, is_valid


async def _alone(fleet: MeasuredServer, settings: PlaneBenchSettings) -> tuple[Report, bool]:
    ours = [await measure(fleet, settings) for _ in range(settings.rounds)]
    frames, is_valid = frames_of(ours)
    p50, p99 = ([m.round_trip_ms.get(name, math.inf) for m in ours] for name in ("p50", "p99"))
    return frames | _medians(ours) | {"p50_ms": spread_of(p50), "p99_ms": spread_of(p99)}, is_valid


async def _peer(fleet: MeasuredServer, settings: PlaneBenchSettings) -> tuple[Report, bool]:
    async with _peer_server("compress") as usual, _peer_server("plain") as plain:
        servers = {"fleet": fleet, "peer": usual, "peer_without_compression": plain}
        runs: dict[str, list[Measurement]] = {name: [] for name in servers}
        for _ in range(settings.rounds):
            for name, server in servers.items():
                runs[name].append(await measure(server, settings))
    report, is_valid = frames_of([m for measurements in runs.values() for m in measurements])
    report |= {name: _medians(measurements) for name, measurements in runs.items()}
    ours = runs.pop("fleet")
    for name, theirs in runs.items():
        report[f"cpu_over_{name}"] = {
            part: spread_of(
                sum(a.cpu_us_per_frame[label] for label in labels)
                / (b.cpu_us_per_frame["peer"] or 1)
                for a, b in zip(ours, theirs, strict=True)
            )
            for part, labels in {"gateway": ["gateway"], "all": list(fleet.pids)}.items()
        }
    return report, is_valid


async def _flood(fleet: MeasuredServer, settings: PlaneBenchSettings) -> tuple[Report, bool]:
    calm, flooded, has_lasted = [], [], True
    for _ in range(settings.rounds):
        calm.append(await measure(fleet, settings))
        async with _helper("flood", fleet.url) as flood:
            await asyncio.sleep(_SETTLE_S)
            flooded.append(await measure(fleet, settings))
            has_lasted &= flood.status is None
    frames, is_valid = frames_of(calm + flooded)
    growth = spread_of(
        b.round_trip_ms.get("p99", math.inf) - a.round_trip_ms.get("p99", math.inf)
        for a, b in zip(calm, flooded, strict=True)
    )
    report = {"alone": _medians(calm), "flooded": _medians(flooded), "p99_growth_ms": growth}
    return frames | report, is_valid and has_lasted


async def _idle(fleet: MeasuredServer, settings: PlaneBenchSettings) -> tuple[Report, bool]:
    """Memory is counted from that of the fleet with one session. There is only one round."""
    processes = {label: psutil.Process(pid) for label, pid in fleet.pids.items()}
    report: Report = {}
    callers: list[ScheduledCaller] = []
    base_bytes: dict[str, int] = {}
    async with contextlib.AsyncExitStack() as open_sessions:
        for count in sorted({1, max(settings.sessions // 10, 1), settings.sessions}):
            more = sessions_on(fleet, count - len(callers), settings)
            callers += await open_sessions.enter_async_context(more)
            cpu_s = await cpu_seconds(fleet.pids, _SETTLE_S, settings.seconds if count > 1 else 0)
            used_bytes = {label: process.memory_info().rss for label, process in processes.items()}
            base_bytes = base_bytes or used_bytes
            if count > 1:
                report[f"{count}_sessions"] = {
                    "kib_each": {
                        label: round((size - base_bytes[label]) / KIB / (count - 1), 1)
                        for label, size in used_bytes.items()
                    },
                    "cpu_us_a_second_each": {
                        label: round(1e6 * s / settings.seconds / count)
                        for label, s in cpu_s.items()
                    },
                    "redis_sockets": len(processes["redis"].net_connections("all")),
                }
        return report, all(caller.is_open for caller in callers)


@contextlib.asynccontextmanager
async def _helper(module: str, *args: str) -> AsyncIterator[Child]:
    command = [sys.executable, "-P", "-m", f"{__package__}.{module}", *args]
    child = Child(module, command, os.environ)
    try:
        yield child
    finally:
        await child.stop(signal.SIGKILL, 0)


@contextlib.asynccontextmanager
async def _peer_server(compression: str) -> AsyncIterator[MeasuredServer]:
    (port,) = free_ports(1)
    async with _helper("peer", str(port), compression) as peer:
        await until(
            "vLLM-Omni's server",
            lambda: peer.status is not None or bool(psutil.Process(peer.pid).net_connections()),
        )
        if peer.status is not None:
            raise SetupError("vLLM-Omni's server did not start; 0.30.0 is known to")
        yield MeasuredServer(f"ws://{HOST}:{port}", {"peer": peer.pid})


def _medians(measurements: list[Measurement]) -> Report:
    rounds = [dataclasses.asdict(measurement) for measurement in measurements]
    return {
        figure: {
            name: statistics.median(r[figure].get(name, math.inf) for r in rounds) for name in parts
        }
        for figure, parts in rounds[0].items()
        if figure != "frames"
    }
