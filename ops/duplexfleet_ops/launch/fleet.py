"""A whole fleet on this machine: started in order, kept running, and stopped in order."""

import asyncio
import contextlib
import copy
import logging
import os
import signal
import socket
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from duplexfleet.admin.local_fleets import announced
from duplexfleet.errors import SetupError
from duplexfleet.plane.fleet import (
    Fleet,
    LiveWorker,
    RedisUnavailableError,
    connect,
)
from duplexfleet.process.cores import available_cores
from duplexfleet.process.serving import address_of, listen
from duplexfleet.process.settings import Settings
from duplexfleet.process.tasks import first_of
from duplexfleet_gateway.settings import GatewaySettings
from duplexfleet_ops.launch.child import Child
from duplexfleet_ops.launch.kinds import Kind
from duplexfleet_ops.launch.private_redis import find_redis_server, start_private_redis
from duplexfleet_workers.jobs.settings import RunnerSettings
from duplexfleet_workers.runtime.settings import WorkerSettings

log = logging.getLogger(__name__)

_POLL_S = 0.1
_WATCH_S = 0.5
_RESTART_PAUSE_S = 2.0
_STOP_TIMEOUT_S = 5.0
_MAX_PORT = 65_535


class LaunchSettings(Settings):
    workers: int = Field(default=1, ge=1, le=64, description="worker processes of each kind")


@dataclass(frozen=True)
class FleetPlan:
    gateway: GatewaySettings
    worker: WorkerSettings
    kinds: Sequence[Kind]
    workers_per_kind: int = 1
    private_redis: bool = True
    runner: RunnerSettings | None = None
    is_announced: bool = False  # Whether commands that are given no address find this fleet.

    def metrics_ports(self) -> Iterator[int | None]:
        """A port for each worker and then the runner, counting up from --metrics-port."""
        first = self.worker.metrics_port
        count = len(self.kinds) * self.workers_per_kind + (self.runner is not None)
        if first and first + count - 1 > _MAX_PORT:
            raise SetupError(f"--metrics-port is the first of {count} ports: give a lower one")
        return iter(range(first, first + count) if first else [first] * count)


class LocalFleet:
    """A gateway, workers, and optionally a job runner and a private Redis, as child processes.

    It owns those processes within `started`, and a temporary folder for Redis's socket. A child
    that exits during start-up is a `SetupError`. Afterwards, children that exit are started again
    only while `keep_running` runs.
    """

    plane: Fleet  # The fleet as its Redis shows it. It is set within `started`.

    def __init__(self, plan: FleetPlan) -> None:
        self.url = ""
        self.models: list[str] = []
        self.redis: Child | None = None
        self.gateway: Child | None = None
        self.runner: Child | None = None
        self.workers: list[Child] = []
        self._draining: list[Child] = []
        self._plan = plan
        self._metrics_ports = plan.metrics_ports()

    @property
    def children(self) -> list[Child]:
        return [child for child in (self.redis, self.gateway, self.runner, *self.workers) if child]

    @contextlib.asynccontextmanager
    async def started(self) -> AsyncIterator[None]:
        """Enter once every worker has warmed up. However the block is left, no child remains."""
        gateway = self._plan.gateway
        # Try the port now, so that the user does not learn of it after minutes of downloading.
        with listen(gateway.host, gateway.port) as probe:
            self.url, address = f"ws://{address_of(probe)}", probe.getsockname()[:2]
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="duplexfleet-"))
            try:
                redis_url = gateway.redis_url
                if self._plan.private_redis:
                    server = await asyncio.to_thread(find_redis_server)
                    self.redis, redis_url = start_private_redis(server, Path(folder))
                    log.info("private Redis at %s", redis_url)
                settings = gateway.model_copy(update={"redis_url": redis_url})
                async with connect(settings) as plane:
                    self.plane = plane
                    if self._plan.is_announced:
                        stack.enter_context(announced(self.url, settings))
                    self._start_servers(redis_url, port=address[1])
                    await first_of(self._until_ready(address), self._fail_with_any_child())
                    yield
            finally:
                await self._stop()

    async def keep_running(self) -> None:
        restarts = map(self._restart_on_exit, self.children)
        await asyncio.gather(self._replace_draining_workers(), *restarts)

    async def drain(self) -> None:
        if self.gateway is not None:
            self.gateway.send(signal.SIGTERM)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._plan.gateway.drain_timeout_s + _STOP_TIMEOUT_S):
                    await self.gateway.exited()

    def _start_servers(self, redis_url: str, port: int) -> None:
        plan = self._plan
        gateway = plan.gateway.model_copy(update={"redis_url": redis_url, "port": port})
        self.gateway = Child.of_duplexfleet("gateway", ["gateway"], gateway.as_environment())
        threads = {}
        if plan.workers_per_kind > 1 and "OMP_NUM_THREADS" not in os.environ:
            # By default each worker would start a thread for every core, and the workers'
            # spinning threads would starve one another.
            threads["OMP_NUM_THREADS"] = str(max(int(available_cores() / plan.workers_per_kind), 1))

        def environment_of(settings: Settings) -> dict[str, str]:
            own = {"redis_url": redis_url, "metrics_port": next(self._metrics_ports)}
            return settings.model_copy(update=own).as_environment()

        for kind in plan.kinds:
            for _ in range(plan.workers_per_kind):
                settings = environment_of(plan.worker) | threads | kind.settings.as_environment()
                self.workers.append(
                    Child.of_duplexfleet(kind.name, ["worker", kind.name], settings)
                )
        if plan.runner is not None:
            self.runner = Child.of_duplexfleet("jobs", ["jobs"], environment_of(plan.runner))

    async def _until_ready(self, address: tuple[str, int]) -> None:
        while True:
            with contextlib.suppress(RedisUnavailableError, OSError):
                if len(ours := await self._live_workers()) == len(self.workers):
                    _, writer = await asyncio.open_connection(*address)
                    writer.close()
                    self.models = sorted({worker.status.model for worker in ours.values()})
                    return
            await asyncio.sleep(_POLL_S)

    async def _live_workers(self) -> dict[Child, LiveWorker]:
        by_pid, host = {child.pid: child for child in self.workers}, socket.gethostname()
        return {
            by_pid[worker.status.details.pid]: worker
            for worker in await self.plane.workers.live()
            if worker.status.details.pid in by_pid and worker.status.details.host == host
        }

    async def _replace_draining_workers(self) -> None:
        """Start a new worker for each that is draining, so that its calls have somewhere to go.

        This is off with a fixed --metrics-port, which the old and the new worker could not share.
        """
        while not self._plan.worker.metrics_port:
            await asyncio.sleep(_WATCH_S)
            self._draining = [child for child in self._draining if child.status is None]
            with contextlib.suppress(RedisUnavailableError):
                for child, worker in (await self._live_workers()).items():
                    if worker.sessions and not worker.status.accepting and child.status is None:
                        log.info("%s is draining; starting another", child.label)
                        # The copy keeps the old process, and `child` goes on with a new one.
                        self._draining.append(copy.copy(child))
                        child.start()

    async def _fail_with_any_child(self) -> None:
        await first_of(*(child.exited() for child in self.children))
        failed = next(child for child in self.children if child.status is not None)
        raise SetupError(f"{failed.label} exited with status {failed.status} while starting")

    async def _restart_on_exit(self, child: Child) -> None:
        while True:
            await child.exited()
            log.warning("%s exited with status %s; starting it again", child.label, child.status)
            await child.stop(signal.SIGKILL, 0)  # Ends any processes that the child had started.
            await asyncio.sleep(_RESTART_PAUSE_S)
            child.start()

    async def _stop(self) -> None:
        # The gateway stops first, so that callers get `shutting_down` and not a lost worker. Redis
        # stops last, because the others need it to close their sessions.
        for group in (self.gateway, self.runner), self.workers + self._draining:
            await asyncio.gather(
                *(child.stop(signal.SIGINT, _STOP_TIMEOUT_S) for child in group if child)
            )
        if self.redis is not None:
            await self.redis.stop(signal.SIGTERM, _STOP_TIMEOUT_S)
