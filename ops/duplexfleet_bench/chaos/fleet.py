"""The fleet that takes the faults: two gateways and each kind's workers, and their Redis."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from duplexfleet.plane.fleet import Fleet
from duplexfleet.plane.redis.connection import PipelinedConnection, open_connection
from duplexfleet.process.settings import PlaneSettings, RedisSettings
from duplexfleet_bench.chaos.model import ChaosEcho, ChaosLockstep, ChaosVideo
from duplexfleet_bench.chaos.redis_setup import RedisSetup
from duplexfleet_bench.harness import HOST, free_ports
from duplexfleet_bench.redis_node import redis_folder
from duplexfleet_bench.waiting import RunError, until
from duplexfleet_gateway.settings import GatewaySettings
from duplexfleet_ops.launch.child import Child
from duplexfleet_ops.launch.private_redis import find_redis_server
from duplexfleet_workers.runtime.settings import WorkerSettings
from duplexfleet_workers.sdk.model import Model

GATEWAYS = 2
STEP_TIMEOUT_S = 1.0
GATEWAY_ADDRESS = (
    "gateway"  # The first gateway reaches Redis through it, and no other process does.
)
_RETENTION_S = 0.5
# For the limits that must not be reached. A drained gateway is to exit only because it is empty.
# And a worker that counted as overloaded after a fault would keep the next round waiting.
_HOUR_S = 3600.0
_TINY_LOCKSTEP = "--model", "random-tiny", "--device", "cpu", "--max-tick", str(_HOUR_S)


@dataclass(frozen=True)
class WorkerPool:
    count: int
    model_type: type[Model]
    flags: tuple[str, ...] = ()


POOLS = {
    "echo": WorkerPool(3, ChaosEcho),
    "lockstep": WorkerPool(2, ChaosLockstep, _TINY_LOCKSTEP),
    "video": WorkerPool(2, ChaosVideo, ("--model", "preview")),
}


class ChaosFleet:
    """The gateway and worker processes of a chaos run, which `chaos_fleet` starts and kills.

    The first gateway and the first worker of each kind reach Redis through an address, and the
    others at its URL. `restore` restarts whatever a fault has ended. A process that exits in any
    other way than cleanly or by SIGKILL is a `RunError`.
    """

    def __init__(
        self,
        redis: RedisSetup,
        connection: PipelinedConnection,
        lease_ttl_s: float,
        slots: Mapping[str, int],
    ) -> None:
        self.redis = redis
        self.connection = connection
        self.plane = Fleet(connection, connection)
        self.lease_ttl_s = lease_ttl_s
        self.gateways: dict[int, Child] = {}  # By port.
        self.workers: list[Child] = []
        self._slots = slots  # Of one worker, by kind. A kind that is not here has no workers.

    @property
    def urls(self) -> list[str]:
        return [f"ws://{HOST}:{port}" for port in self.gateways]

    @property
    def servers(self) -> list[Child]:
        return [*self.gateways.values(), *self.workers]

    async def start(self, gateway_ports: list[int]) -> None:
        gateway_url = await self.redis.add_address(GATEWAY_ADDRESS)
        workers_url = await self.redis.add_address("workers")
        for number, port in enumerate(gateway_ports):
            gateway = GatewaySettings(host=HOST, port=port, drain_timeout_s=_HOUR_S)
            url = self.redis.url if number else gateway_url
            self.gateways[port] = self._start(["gateway"], url, gateway)
        for kind, slots in self._slots.items():
            pool = POOLS[kind]
            worker = WorkerSettings(slots=slots, step_timeout_s=STEP_TIMEOUT_S, max_lag_s=_HOUR_S)
            adapter = f"{pool.model_type.__module__}:{pool.model_type.__name__}"
            args = ["worker", kind, "--adapter", adapter, *pool.flags]
            for number in range(pool.count):
                self.workers.append(
                    self._start(args, self.redis.url if number else workers_url, worker)
                )
        await self.restore()

    def _start(self, args: list[str], redis_url: str, own: PlaneSettings) -> Child:
        shared = PlaneSettings(
            redis_url=redis_url, lease_ttl_s=self.lease_ttl_s, retention_s=_RETENTION_S
        )
        # The models are so small that more threads would only take cores from the other processes.
        environment = shared.as_environment() | own.as_environment() | {"OMP_NUM_THREADS": "1"}
        return Child.of_duplexfleet(args[0], args, environment)

    async def restore(self) -> None:
        """Return when the fleet is at full strength."""
        await self.redis.restore()
        await until("every gateway and worker to be ready", self._is_ready)

    def restart_exited(self) -> None:
        for child in self.servers:
            if child.status not in (None, 0, -signal.SIGKILL):  # No fault causes such a status.
                raise RunError(f"a {child.label} exited with status {child.status}")
            if child.status is not None:
                child.start()

    async def listed_workers(self) -> dict[str, Child]:
        """The running workers that Redis lists, by id."""
        by_pid = {child.pid: child for child in self.workers if child.status is None}
        return {
            worker.id: by_pid[worker.status.details.pid]
            for worker in await self.plane.workers.live()
            if worker.status.details.pid in by_pid
        }

    async def _is_ready(self) -> bool:
        self.restart_exited()
        # A worker that is still closing sessions offers fewer slots.
        ready_pids = {
            status.details.pid
            for worker in await self.plane.workers.live()
            if (status := worker.status).accepting and status.slots == self._slots[status.kind]
        }
        if any(child.pid not in ready_pids for child in self.workers):
            return False
        return all([await _answers_ready(port) for port in self.gateways])


@contextlib.asynccontextmanager
async def chaos_fleet(
    setup_type: Callable[[str, Path], RedisSetup], lease_ttl_s: float, slots: Mapping[str, int]
) -> AsyncIterator[ChaosFleet]:
    """Enter at full strength. However the block is left, no child remains."""
    server = await asyncio.to_thread(find_redis_server)
    with redis_folder() as folder:
        async with contextlib.aclosing(setup_type(server, folder)) as redis:
            await redis.start()
            async with open_connection(RedisSettings(redis_url=redis.url)) as connection:
                fleet = ChaosFleet(redis, connection, lease_ttl_s, slots)
                try:
                    await fleet.start(free_ports(GATEWAYS))
                    yield fleet
                finally:
                    for child in fleet.servers:  # Only SIGKILL ends a frozen process.
                        child.send(signal.SIGKILL)
                    await asyncio.gather(*(child.exited() for child in fleet.servers))


async def _answers_ready(port: int) -> bool:
    try:
        reader, writer = await asyncio.open_connection(HOST, port)
        with contextlib.closing(writer):
            writer.write(b"GET /ready HTTP/1.0\r\n\r\n")
            return b" 200 " in await reader.readline()
    except OSError:
        return False
