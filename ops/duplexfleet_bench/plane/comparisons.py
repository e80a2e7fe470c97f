"""The fleet by itself, and beside each thing that it is compared with. Measurements alternate."""

import asyncio
import contextlib
import importlib.util
import math
import os
import signal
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
    in_turn,
    machine,
    pids_of,
    spread_of,
)
from duplexfleet_bench.plane import on_cluster
from duplexfleet_bench.plane.measure import (
    MeasuredServer,
    Measurement,
    PlaneBenchSettings,
    cpu_seconds,
    frames_of,
    measure,
    medians_of,
    sessions_on,
)
from duplexfleet_bench.release import release_fleet
from duplexfleet_bench.waiting import until
from duplexfleet_bench.webrtc.fleet import require_extra
from duplexfleet_ops.launch import kinds
from duplexfleet_ops.launch.child import Child

_SETTLE_S = 2.0
_WEBRTC_CALLS = 25
# On a cluster, a session writes to the shared keys only every 15 and every 20 s.
_CLUSTER_MEASUREMENT_S = 30.0


async def run(flags: Mapping[str, object]) -> tuple[Report, bool]:
    settings = PlaneBenchSettings.load(flags)
    if settings.beside == "peer" and not importlib.util.find_spec("vllm_omni"):
        raise SetupError("--beside peer needs vllm-omni: pip install --no-deps vllm-omni==0.30.0")
    if settings.cluster and settings.beside != "nothing":
        raise SetupError("--cluster compares clusters with one another: leave --beside out")
    if "primaries" in flags and not settings.cluster:
        raise SetupError("--primaries needs --cluster")
    if settings.cluster and "seconds" not in settings.model_fields_set:
        settings = settings.model_copy(update={"seconds": _CLUSTER_MEASUREMENT_S})
    compare = on_cluster.run if settings.cluster else _on_one_redis
    if settings.transport == "webrtc":
        if settings.cluster or settings.beside != "nothing":
            raise SetupError("--transport webrtc goes with neither --beside nor --cluster")
        if "sessions" not in settings.model_fields_set:
            settings = settings.model_copy(update={"sessions": _WEBRTC_CALLS})
        require_extra()
        from duplexfleet_bench.webrtc.plane import run as compare
    allow_many_sockets()
    report, is_valid = await compare(settings)
    unused = set() if settings.cluster else {"cluster", "primaries"}
    unused |= set() if settings.beside == "release" else {"release"}
    return {"machine": machine(), **settings.model_dump(exclude=unused), **report}, is_valid


async def _on_one_redis(settings: PlaneBenchSettings) -> tuple[Report, bool]:
    compare = {
        "nothing": _alone,
        "peer": _peer,
        "release": _release,
        "flood": _flood,
        "idle": _idle,
    }[settings.beside]
    echo = kinds.resolve("echo", {"adapter": None})
    # A release's `up` starts a job runner, whose polling costs its Redis a little.
    runs_jobs = settings.beside == "release"
    async with fleet_of(echo, 2 * settings.sessions, runs_jobs) as fleet:
        pids = {label: pid for label, pid in pids_of(fleet).items() if label != "jobs"}
        return await compare(MeasuredServer(fleet.url, pids), settings)


async def _alone(fleet: MeasuredServer, settings: PlaneBenchSettings) -> tuple[Report, bool]:
    ours = [await measure(fleet, settings) for _ in range(settings.rounds)]
    frames, is_valid = frames_of(ours)
    p50, p99 = ([m.round_trip_ms.get(name, math.inf) for m in ours] for name in ("p50", "p99"))
    return frames | medians_of(ours) | {
        "p50_ms": spread_of(p50),
        "p99_ms": spread_of(p99),
    }, is_valid


async def _peer(fleet: MeasuredServer, settings: PlaneBenchSettings) -> tuple[Report, bool]:
    async with _peer_server("compress") as usual, _peer_server("plain") as plain:
        servers = {"fleet": fleet, "peer": usual, "peer_without_compression": plain}
        runs: dict[str, list[Measurement]] = {name: [] for name in servers}
        for _ in range(settings.rounds):
            for name, server in servers.items():
                runs[name].append(await measure(server, settings))
    report, is_valid = frames_of([m for measurements in runs.values() for m in measurements])
    report |= {name: medians_of(measurements) for name, measurements in runs.items()}
    ours = runs.pop("fleet")
    for name, theirs in runs.items():
        report[f"cpu_over_{name}"] = {
            part: spread_of(
                a.cpu_us_of(labels) / (b.cpu_us_per_frame["peer"] or 1)
                for a, b in zip(ours, theirs, strict=True)
            )
            for part, labels in {"gateway": ["gateway"], "all": list(fleet.pids)}.items()
        }
    return report, is_valid


async def _release(fleet: MeasuredServer, settings: PlaneBenchSettings) -> tuple[Report, bool]:
    echo = kinds.resolve("echo", {"adapter": None})
    async with release_fleet(settings.release, echo, 2 * settings.sessions) as release:
        servers = {"fleet": fleet, "baseline": MeasuredServer(release.url, release.pids())}
        runs: dict[str, list[Measurement]] = {name: [] for name in servers}
        for turn in range(settings.rounds):
            for name, server in in_turn(servers, turn):
                runs[name].append(await measure(server, settings))
    report, is_valid = frames_of(runs["fleet"] + runs["baseline"])
    report |= {name: medians_of(measurements) for name, measurements in runs.items()}
    parts = {label: [label] for label in fleet.pids} | {"all": list(fleet.pids)}
    report["cpu_over_release"] = {
        part: spread_of(
            ours.cpu_us_of(labels) / (theirs.cpu_us_of(labels) or 1)
            for ours, theirs in zip(runs["fleet"], runs["baseline"], strict=True)
        )
        for part, labels in parts.items()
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
    report = {"alone": medians_of(calm), "flooded": medians_of(flooded), "p99_growth_ms": growth}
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
