"""Control's CPU for each kind of call, and the share of a core that a fleet's calls add up to."""

import asyncio
import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import TypeVar

from pydantic import Field

from duplexfleet.errors import Code
from duplexfleet.plane.admission import scripts as admission
from duplexfleet.plane.channel.lease import GATEWAY_SIDE
from duplexfleet.plane.channel.link import Link
from duplexfleet.plane.channel.renewal import CLUSTER_CAPACITY_EVERY_S
from duplexfleet.plane.failover.crashes import MAX_WATCHERS, poll_interval_s
from duplexfleet.plane.failover.scripts import watch_workers
from duplexfleet.plane.fleet import Fleet
from duplexfleet.plane.redis.connection import PipelinedConnection, open_connection
from duplexfleet.process.settings import PlaneSettings, Settings
from duplexfleet_bench.cluster import PrivateCluster
from duplexfleet_bench.control.fleet import (
    CALLS_PER_GATEWAY,
    CALLS_PER_WORKER,
    GATEWAY,
    LEASE_MS,
    SimulatedFleet,
)
from duplexfleet_bench.harness import Report, machine
from duplexfleet_bench.redis_node import redis_folder
from duplexfleet_bench.waiting import RunError
from duplexfleet_ops.launch.private_redis import find_redis_server

T = TypeVar("T")
R = TypeVar("R")

# How often a process does each of these, by default or in the Kubernetes manifests.
_HEARTBEAT_S, _USAGE_EVERY_S, _ANNOUNCE_EVERY_S = 1, 2, 2
_READY_EVERY_S, _SCRAPE_EVERY_S = 5, 10
_SAMPLES_PER_ROUND = 25  # A call that covers a whole process or fleet is made this much less often.


class ControlBenchSettings(Settings):
    small: int = Field(default=1000, ge=31, le=10**6, description="callers in the small fleet")
    large: int = Field(default=100_000, ge=31, le=10**6, description="callers in the large fleet")
    call_s: float = Field(default=300, ge=1, description="seconds that a call lasts")
    samples: int = Field(default=1000, ge=1, le=5000, description="calls of each kind to measure")


class _Meter:
    """Notes the CPU of control's whole process, in microseconds for each call of a kind."""

    def __init__(self, control: PipelinedConnection) -> None:
        self._control = control
        self._cpu_s_by_kind = defaultdict[str, float](float)
        self._calls = Counter[str]()

    @property
    def cost_us(self) -> dict[str, float]:
        return {kind: s * 1e6 / self._calls[kind] for kind, s in self._cpu_s_by_kind.items()}

    async def each(
        self, kind: str, call: Callable[[T], Awaitable[R]], arguments: Iterable[T]
    ) -> list[R]:
        """The calls go one at a time, so each pays for its own reads, writes and wake-up."""
        before_s = await self._cpu_s()
        results = [await call(argument) for argument in arguments]
        self._cpu_s_by_kind[kind] += await self._cpu_s() - before_s
        self._calls[kind] += len(results)
        return results

    async def repeat(self, kind: str, call: Callable[[], Awaitable[R]], times: int) -> list[R]:
        return await self.each(kind, lambda _: call(), range(times))

    async def _cpu_s(self) -> float:
        lines = (await self._control.command("INFO", "cpu")).decode().splitlines()
        fields = dict(line.split(":") for line in lines if ":" in line)
        return float(fields["used_cpu_user"]) + float(fields["used_cpu_sys"])


async def run(flags: Mapping[str, object]) -> tuple[Report, bool]:
    """A call that has another outcome than is meant to be measured raises `RunError`."""
    settings = ControlBenchSettings.load(flags)
    report: Report = {"machine": machine()}
    for callers in (settings.small, settings.large):
        async with _private_cluster() as plane:
            report[f"{callers}_callers"] = await _measure(plane, callers, settings)
    return report, True


@contextlib.asynccontextmanager
async def _private_cluster() -> AsyncIterator[PlaneSettings]:
    """It has two primaries, each with a replica. Control is on the second."""
    server = await asyncio.to_thread(find_redis_server)
    with redis_folder() as folder:
        async with contextlib.aclosing(PrivateCluster(server, folder)) as cluster:
            await cluster.start(2, has_replicas=True)
            yield PlaneSettings(redis_url=cluster.url())


async def _measure(plane: PlaneSettings, callers: int, settings: ControlBenchSettings) -> Report:
    async with open_connection(plane) as control:
        operator, meter = Fleet(control, control), _Meter(control)
        _, key = await operator.credentials.create_key("tenant", max_sessions=10 * callers)
        fleet = SimulatedFleet(control, callers, key)
        await fleet.fill()
        await _measure_gateways(meter, control, settings.samples)
        await _measure_watch(meter, plane, settings.samples)
        for measure in (_measure_full_pool, _measure_calls, _measure_workers, _measure_renewals):
            await measure(meter, fleet, settings.samples)
        sessions = sum((await operator.workers.sessions_by_model()).values())
        taken_slots = sum(worker.sessions for worker in await operator.workers.live())
        _expect("the fleet to have kept its callers", sessions == taken_slots == callers)
    rates = _rates_per_s(fleet, settings.call_s)
    percents = {kind: cost_us * rates.get(kind, 0) / 1e4 for kind, cost_us in meter.cost_us.items()}
    report: Report = {"fleet": {"workers": len(fleet.workers), "gateways": fleet.gateways}}
    for kind, cost_us in meter.cost_us.items():
        report[kind] = {
            "cpu_us": round(cost_us),
            "per_s": round(rates.get(kind, 0), 1),
            "core_percent": round(percents[kind], 1),
        }
    return report | {"total": {"core_percent": round(sum(percents.values()), 1)}}


def _rates_per_s(fleet: SimulatedFleet, call_s: float) -> dict[str, float]:
    """The pool has room, so nobody is refused and nobody waits."""
    workers, gateways, calls_per_s = len(fleet.workers), fleet.gateways, fleet.callers / call_s
    keeps_totals = workers >= admission.MIN_WORKERS_TO_KEEP_TOTALS
    return {
        "admit": calls_per_s,
        "start": calls_per_s,
        "close": calls_per_s,
        "advertise": workers / _HEARTBEAT_S,
        "usage": workers / _USAGE_EVERY_S,
        "worker_renewal": workers / CLUSTER_CAPACITY_EVERY_S,
        "gateway_renewal": gateways / CLUSTER_CAPACITY_EVERY_S,
        "watch": min(gateways, MAX_WATCHERS) / poll_interval_s(workers),
        "ask_to_watch": max(gateways - MAX_WATCHERS, 0) / _HEARTBEAT_S,
        "announce_limit": gateways / _ANNOUNCE_EVERY_S,
        "ready": gateways / _READY_EVERY_S,
        "scrape": gateways / _SCRAPE_EVERY_S,
        # A smaller fleet works its totals out at every scrape, whose cost then includes that.
        "totals": keeps_totals * 1000 / (workers * admission.TOTALS_KEPT_MS_PER_WORKER),
    }


async def _measure_gateways(meter: _Meter, control: PipelinedConnection, samples: int) -> None:
    """The reads of `/ready` and `/metrics`, and the announcement of `--max-sessions`."""
    view = Fleet(control, control)

    async def ready() -> None:
        await view.redis_condition()
        await view.workers.sessions_by_model()

    async def scrape() -> None:
        await view.redis_condition()
        await view.workers.pools()
        await view.job_backlog()

    async def new_totals() -> None:
        await control.command("DEL", control.keys("worker_summary"))
        await view.workers.totals()

    await meter.repeat("totals", new_totals, _rounds_for(samples))
    await meter.repeat("scrape", scrape, samples)
    await meter.repeat("ready", ready, samples)
    await meter.repeat(
        "announce_limit", lambda: admission.announce_limit(control, 10**9, LEASE_MS), samples
    )


async def _measure_watch(meter: _Meter, plane: PlaneSettings, samples: int) -> None:
    async with contextlib.AsyncExitStack() as stack:
        # Watchers keep their places only while they are subscribed, so these are real links.
        links = [Link(plane, GATEWAY_SIDE) for _ in range(MAX_WATCHERS + 1)]
        for link in links:
            await stack.enter_async_context(link.connected())
            await link.should_advertise.wait()  # It is set once the link has subscribed.

        async def is_watcher(link: Link) -> bool:
            listing = await watch_workers(
                link.control, link.owner.process_id, lease_ms=LEASE_MS, max_watchers=MAX_WATCHERS
            )
            return listing is not None

        *watchers, other = links
        _expect(
            "a watcher's place",
            all(await meter.each("watch", is_watcher, watchers * _rounds_for(samples))),
        )
        _expect(
            "no more watchers",
            not any(await meter.each("ask_to_watch", is_watcher, [other] * samples)),
        )


async def _measure_full_pool(meter: _Meter, fleet: SimulatedFleet, samples: int) -> None:
    """A caller who waits asks again at once, so it mostly finds its line marked as blocked."""
    await fleet.advertise_all(slots=fleet.callers // len(fleet.workers))
    refusals = await meter.repeat("refuse", lambda: fleet.admit(fleet.new_session_id()), samples)
    _expect("refusals", set(refusals) == {Code.AT_CAPACITY})

    session_id = fleet.new_session_id()
    position = await fleet.admit(session_id, max_waiting=1)
    if not isinstance(position, admission.LinePosition):
        raise RunError(f"a caller was not put in line: {position}")
    await meter.repeat("wait", lambda: fleet.admit(session_id, position, max_waiting=1), samples)
    await fleet.stop_waiting(session_id, position)
    await fleet.advertise_all()


async def _measure_calls(meter: _Meter, fleet: SimulatedFleet, samples: int) -> None:
    # A batch is no larger than the pool, so that offers are about as spread as in a real fleet.
    batch = min(samples, len(fleet.workers))
    for _ in range(samples // batch):
        calls = await meter.repeat("admit", fleet.open_call, batch)
        await meter.each("start", fleet.start, calls)
        await meter.each("close", fleet.close, calls)


async def _measure_workers(meter: _Meter, fleet: SimulatedFleet, samples: int) -> None:
    workers = list(itertools.islice(itertools.cycle(fleet.workers), samples))
    await meter.each("advertise", fleet.advertise, workers)
    await meter.each("usage", fleet.report_usage, workers)


async def _measure_renewals(meter: _Meter, fleet: SimulatedFleet, samples: int) -> None:
    """New workers are the emptiest, so they get the calls that are opened here."""
    workers = await fleet.add_workers(int(CALLS_PER_GATEWAY / CALLS_PER_WORKER))
    calls = [await fleet.open_call() for _ in range(CALLS_PER_GATEWAY)]
    for call in calls:
        await fleet.start(call)
    for _ in range(_rounds_for(samples)):
        await meter.each(
            "worker_renewal", lambda w: fleet.renew(w, [c for c in calls if c.worker == w]), workers
        )
        await meter.repeat("gateway_renewal", lambda: fleet.renew(GATEWAY, calls), 1)
    for call in calls:
        await fleet.close(call)


def _rounds_for(samples: int) -> int:
    return max(samples // _SAMPLES_PER_ROUND, 1)


def _expect(what: str, is_so: bool) -> None:
    if not is_so:
        raise RunError(f"expected {what}")
