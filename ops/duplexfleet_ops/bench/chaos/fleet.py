"""The fleet that takes the faults: two gateways and three workers, on Redis with Sentinel."""

import asyncio
import contextlib
import signal
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from duplexfleet.plane.pipe import Pipe
from duplexfleet.plane.registry import live_workers
from duplexfleet.settings import PlaneSettings
from duplexfleet_gateway.settings import GatewaySettings
from duplexfleet_ops.bench.chaos.model import ChaosEcho
from duplexfleet_ops.bench.chaos.redis_trio import RedisTrio, pipe_to
from duplexfleet_ops.bench.harness import HOST, free_ports
from duplexfleet_ops.bench.waiting import RunError, until
from duplexfleet_ops.launch.child import Child
from duplexfleet_ops.launch.private_redis import find_redis_server
from duplexfleet_workers.runtime.settings import WorkerSettings

GATEWAYS, WORKERS = 2, 3
STEP_TIMEOUT_S = 1.0
_RETENTION_S = 0.5


class ChaosFleet:
    def __init__(self, redis: RedisTrio, pipe: Pipe, lease_ttl_s: float, slots: int) -> None:
        self.redis = redis
        self.pipe = pipe
        self.lease_ttl_s = lease_ttl_s
        self.gateways: dict[int, Child] = {}  # By port.
        self.workers: list[Child] = []
        self._slots = slots

    @property
    def urls(self) -> list[str]:
        return [f"ws://{HOST}:{port}" for port in self.gateways]

    @property
    def servers(self) -> list[Child]:
        return [*self.gateways.values(), *self.workers]

    async def start(self, gateway_ports: list[int]) -> None:
        await self.redis.start()
        shared = PlaneSettings(
            redis_url=self.redis.url, lease_ttl_s=self.lease_ttl_s, retention_s=_RETENTION_S
        ).as_environment()
        for port in gateway_ports:
            own = GatewaySettings(host=HOST, port=port).as_environment()
            self.gateways[port] = Child.of_duplexfleet("gateway", ["gateway"], shared | own)
        own = WorkerSettings(slots=self._slots, step_timeout_s=STEP_TIMEOUT_S).as_environment()
        args = ["worker", "echo", "--adapter", f"{ChaosEcho.__module__}:{ChaosEcho.__name__}"]
        for _ in range(WORKERS):
            self.workers.append(Child.of_duplexfleet("worker", args, shared | own))
        await self.restore()

    async def restore(self) -> None:
        """Return when the fleet is at full strength."""
        await self.redis.restore()
        await until("every gateway and worker to be ready", self._is_ready)

    def restart_the_dead(self) -> None:
        for child in self.servers:
            if child.status not in (None, 0, -signal.SIGKILL):  # No fault ends a process so.
                raise RunError(f"a {child.label} exited with status {child.status}")
            if child.status is not None:
                child.start()

    async def ready_workers(self) -> dict[str, Child]:
        """By id. One that is still letting go of sessions offers fewer slots, and is not ready."""
        by_pid = {child.pid: child for child in self.workers if child.status is None}
        return {
            worker.id: by_pid[advert.details.pid]
            for worker in await live_workers(self.pipe)
            if (advert := worker.advert).details.pid in by_pid
            and advert.accepting
            and advert.slots == self._slots
        }

    async def _is_ready(self) -> bool:
        self.restart_the_dead()
        if len(await self.ready_workers()) < WORKERS:
            return False
        return all([await _answers_ready(port) for port in self.gateways])


@contextlib.asynccontextmanager
async def chaos_fleet(lease_ttl_s: float, slots: int) -> AsyncIterator[ChaosFleet]:
    """Enters at full strength. However it is left, no child remains."""
    server = await asyncio.to_thread(find_redis_server)
    ports = free_ports(GATEWAYS + 3)
    with tempfile.TemporaryDirectory(prefix="duplexfleet-") as folder:
        redis = RedisTrio(server, Path(folder), ports[GATEWAYS:])
        async with pipe_to(redis.url, PlaneSettings().redis_prefix) as pipe:
            fleet = ChaosFleet(redis, pipe, lease_ttl_s, slots)
            try:
                await fleet.start(ports[:GATEWAYS])
                yield fleet
            finally:
                children = [*fleet.servers, *redis.children]
                for child in children:  # No other signal ends one that is frozen.
                    child.send(signal.SIGKILL)
                await asyncio.gather(*(child.exited() for child in children))


async def _answers_ready(port: int) -> bool:
    try:
        reader, writer = await asyncio.open_connection(HOST, port)
        with contextlib.closing(writer):
            writer.write(b"GET /ready HTTP/1.0\r\n\r\n")
            return b" 200 " in await reader.readline()
    except OSError:
        return False
