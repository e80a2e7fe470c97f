"""Control's CPU for each kind of call, and the share of a core that a fleet's calls add up to."""

import asyncio
import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from pydantic import Field

from duplexfleet.errors import Code
from duplexfleet.plane.admission import scripts as admission
from duplexfleet.plane.channel.lease import GATEWAY_SIDE
from duplexfleet.plane.channel.link import Link
from duplexfleet.plane.channel.renewal import CLUSTER_CAPACITY_EVERY_S
from duplexfleet.plane.failover.crashes import MAX_WATCHERS, poll_interval_s
from duplexfleet.plane.fleet import Fleet
from duplexfleet.plane.redis.connection import open_connection
from duplexfleet.process.settings import PlaneSettings, Settings
from duplexfleet_bench.cluster import PrivateCluster
from duplexfleet_bench.control.fleet import (
    CALLS_PER_GATEWAY,
    CALLS_PER_WORKER,
    GATEWAY,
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
    clients: int = Field(default=16, ge=1, le=64, description="processes that call at once")


class _Meter:
    """Notes the CPU of control's whole process, for each kind of call.

    Each client has its own connections and makes one call at a time, as a process does. Several
    work at once, because a primary near its limit serves several each time that it wakes.
    """

    def __init__(self, clients: Sequence[SimulatedFleet]) -> None:
        self.fleet = clients[0]
        self._clients = clients
        self._cpu_s_by_kind = defaultdict[str, float](float)
        self._calls = Counter[str]()

    @property
    def cost_us(self) -> dict[str, float]:
        return {kind: s * 1e6 / self._calls[kind] for kind, s in self._cpu_s_by_kind.items()}

    async def each(
        self,
        kind: str,
        call: Callable[[SimulatedFleet, T], Awaitable[R]],
        arguments: Iterable[T],
        is_alone: bool = False,
    ) -> list[R]:
        remaining = iter(arguments)

        async def work(client: SimulatedFleet) -> list[R]:
            return [await call(client, argument) for argument in remaining]

        before_s = await self._cpu_s()
        by_client = await asyncio.gather(*map(work, [self.fleet] if is_alone else self._clients))
        self._cpu_s_by_kind[kind] += await self._cpu_s() - before_s
        self._calls[kind] += sum(map(len, by_client))
        return [result for results in by_client for result in results]

    async def repeat(
        self, kind: str, call: Callable[[SimulatedFleet], Awaitable[R]], times: int
    ) -> list[R]:
        return await self.each(kind, lambda client, _: call(client), range(times))

    async def _cpu_s(self) -> float:
        lines = (await self.fleet.connection.command("INFO", "cpu")).decode().splitlines()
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
    async with contextlib.AsyncExitStack() as stack:
        connections = [
            await stack.enter_async_context(open_connection(plane)) for _ in range(settings.clients)
        ]
        operator = Fleet(connections[0], connections[0])
        _, key = await operator.credentials.create_key("tenant", max_sessions=10 * callers)
        fleet = SimulatedFleet(connections[0], callers, key)
        await fleet.fill()
        meter = _Meter([fleet.through(connection) for connection in connections])
        await _measure_watch(meter, plane, settings.samples)
        for step in (_measure_routine, _measure_full_pool, _measure_calls, _measure_renewals):
            await step(meter, settings.samples)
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
    """The pool has room, so nobody is refused."""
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


async def _measure_watch(meter: _Meter, plane: PlaneSettings, samples: int) -> None:
    async with contextlib.AsyncExitStack() as stack:
        # Watchers keep their places only while they are subscribed, so these are real links.
        links = [Link(plane, GATEWAY_SIDE) for _ in range(MAX_WATCHERS)]
        for link in links:
            await stack.enter_async_context(link.connected())
            await link.should_advertise.wait()  # It is set once the link has subscribed.
        watchers = [link.owner.process_id for link in links] * _rounds_for(samples)
        have_places = await meter.each("watch", SimulatedFleet.watch, watchers, is_alone=True)
        has_place = await meter.each("ask_to_watch", SimulatedFleet.watch, ["other"] * samples)
        _expect("only the first to be watchers", all(have_places) and not any(has_place))


async def _measure_routine(meter: _Meter, samples: int) -> None:
    """What processes do regularly, whether or not they have calls."""
    workers = list(itertools.islice(itertools.cycle(meter.fleet.workers), samples))
    await meter.each("advertise", SimulatedFleet.advertise, workers)
    await meter.each("usage", SimulatedFleet.report_usage, workers)
    await meter.repeat("announce_limit", SimulatedFleet.announce_limit, samples)
    await meter.repeat("ready", SimulatedFleet.read_readiness, samples)
    rounds = range(_rounds_for(samples))
    await meter.each("totals", lambda client, _: client.renew_totals(), rounds, is_alone=True)
    await meter.repeat("scrape", SimulatedFleet.read_metrics, samples)


async def _measure_full_pool(meter: _Meter, samples: int) -> None:
    fleet = meter.fleet
    await fleet.advertise_all(slots=fleet.callers // len(fleet.workers))
    session_ids = [fleet.new_session_id() for _ in range(samples)]
    refusals = await meter.each("refuse", SimulatedFleet.admit, session_ids)
    _expect("refusals", set(refusals) == {Code.AT_CAPACITY})
    await fleet.advertise_all()


async def _measure_calls(meter: _Meter, samples: int) -> None:
    # A batch is no larger than the pool, so that offers are about as spread as in a real fleet.
    batch = min(samples, len(meter.fleet.workers))
    for _ in range(samples // batch):
        calls = await meter.repeat("admit", SimulatedFleet.open_call, batch)
        await meter.each("start", SimulatedFleet.start, calls)
        await meter.each("close", SimulatedFleet.close, calls)


async def _measure_renewals(meter: _Meter, samples: int) -> None:
    """New workers are the emptiest, so they get the calls that are opened here."""
    fleet, rounds = meter.fleet, _rounds_for(samples)
    workers = await fleet.add_workers(int(CALLS_PER_GATEWAY / CALLS_PER_WORKER))
    calls = [await fleet.open_call() for _ in range(CALLS_PER_GATEWAY)]
    for call in calls:
        await fleet.start(call)
    calls_of = {worker: [call for call in calls if call.worker == worker] for worker in workers}
    await meter.each(
        "worker_renewal", lambda client, w: client.renew(w, calls_of[w]), workers * rounds
    )
    await meter.repeat("gateway_renewal", lambda client: client.renew(GATEWAY, calls), rounds)
    for call in calls:
        await fleet.close(call)


def _rounds_for(samples: int) -> int:
    return max(samples // _SAMPLES_PER_ROUND, 1)


def _expect(what: str, is_so: bool) -> None:
    if not is_so:
        raise RunError(f"expected {what}")
