"""The faults. Each returns once its cause is over, and leaves dead processes as they are."""

import asyncio
import random
import signal
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import psutil

from duplexfleet.client import connect
from duplexfleet.errors import Code, FleetError
from duplexfleet.plane.registry import ask_to_drain
from duplexfleet.tasks import running
from duplexfleet_ops.bench.chaos import model
from duplexfleet_ops.bench.chaos.fleet import ChaosFleet
from duplexfleet_ops.bench.chaos.records import Holders, holders_of
from duplexfleet_ops.bench.harness import HOST
from duplexfleet_ops.bench.waiting import RunError, deadline, until
from duplexfleet_ops.launch.child import Child

_OUTAGE_LEASES = 1.2, 2.0
_LONGEST_OUTAGE_S = 25.0  # Sessions outlast one of 30 s, and a lease may be up to 20 s.
_RESTART_POLL_S = 0.1


@dataclass(frozen=True)
class Scene:
    """The fleet just before a fault."""

    fleet: ChaosFleet
    holders: dict[str, Holders]  # By the name of the call.
    workers: dict[str, Child]  # By id.
    seeded: random.Random

    def busy_worker(self) -> tuple[str, Child]:
        worker_id = self.holders[self.seeded.choice(sorted(self.holders))].worker
        return worker_id, self.workers[worker_id]

    def busy_gateway(self) -> Child:
        _, port = self.seeded.choice(self.connections())
        return self.fleet.gateways[port]

    def connections(self) -> list[tuple[int, int]]:
        """The descriptor of each of our calls' sockets, and its gateway's port."""
        return sorted(
            (connection.fd, connection.raddr.port)
            for connection in psutil.Process().net_connections("tcp4")
            if connection.status == psutil.CONN_ESTABLISHED
            and connection.raddr
            and connection.raddr.ip == HOST
            and connection.raddr.port in self.fleet.gateways
        )

    async def replaced(self, worker_id: str) -> None:
        names = [name for name, held in self.holders.items() if held.worker == worker_id]

        async def have_moved() -> bool:
            now = await holders_of(self.fleet.pipe, names)
            return all(name in now and now[name].worker != worker_id for name in names)

        await until("the worker's sessions to move", have_moved)


async def _worker_killed(scene: Scene) -> None:
    await _end(scene.busy_worker()[1], signal.SIGKILL)


async def _worker_frozen(scene: Scene) -> None:
    worker_id, worker = scene.busy_worker()
    worker.send(signal.SIGSTOP)
    try:
        await scene.replaced(worker_id)
        worker.send(model.WAKE)  # It acts on this as it wakes, before it can have asked Redis.
    finally:
        worker.send(signal.SIGCONT)


async def _worker_stuck(scene: Scene) -> None:
    worker_id, worker = scene.busy_worker()
    worker.send(model.STICK)
    await scene.replaced(worker_id)
    worker.send(model.WAKE)


async def _worker_sigterm(scene: Scene) -> None:
    await _end(scene.busy_worker()[1], signal.SIGTERM)


async def _worker_drain_request(scene: Scene) -> None:
    worker_id, worker = scene.busy_worker()

    async def has_exited() -> bool:
        await ask_to_drain(scene.fleet.pipe, worker_id)  # Again and again, since it may be lost.
        return worker.status is not None

    await until("the worker to exit", has_exited)


async def _gateway_killed(scene: Scene) -> None:
    await _end(scene.busy_gateway(), signal.SIGKILL)


async def _gateway_sigterm(scene: Scene) -> None:
    await _end(scene.busy_gateway(), signal.SIGTERM)


async def _clients_dropped(scene: Scene) -> None:
    """Beneath the client library, so that neither end sends a closing frame."""
    connections = scene.connections()
    for descriptor, _ in scene.seeded.sample(connections, (len(connections) + 1) // 2):
        with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)


async def _redis_cut(scene: Scene) -> None:
    await scene.fleet.redis.cut_connections()


async def _redis_restarted(scene: Scene) -> None:
    await scene.fleet.redis.kill_both()
    await scene.fleet.redis.start_primary()


async def _redis_outage(scene: Scene) -> None:
    await scene.fleet.redis.kill_both()
    outage_s = scene.fleet.lease_ttl_s * scene.seeded.uniform(*_OUTAGE_LEASES)
    await asyncio.sleep(min(outage_s, _LONGEST_OUTAGE_S))
    await scene.fleet.redis.start_primary()


async def _redis_failover(scene: Scene) -> None:
    await scene.fleet.redis.fail_over()


async def _poison_session(scene: Scene) -> None:
    async def supervise() -> None:  # It kills as many workers as there are.
        while True:
            scene.fleet.restart_the_dead()
            await asyncio.sleep(_RESTART_POLL_S)

    async with running(supervise()):
        await _provoke(scene.fleet, model.POISON, Code.SESSION_CRASHED)


async def _model_error(scene: Scene) -> None:
    await _provoke(scene.fleet, model.FAIL, Code.MODEL_ERROR)


async def _end(child: Child, signal_number: int) -> None:
    child.send(signal_number)
    async with deadline(f"the {child.label} to exit"):
        await child.exited()


async def _provoke(fleet: ChaosFleet, text: str, expected: Code) -> None:
    """In a session of its own, beside the calls."""
    try:
        async with deadline(expected), connect(fleet.urls, model="echo") as session:
            await session.send_text(text)
            outcome = await session.reply()
    except FleetError as error:
        outcome = error.code
    if outcome != expected:
        raise RunError(f"the extra session got {outcome}, not {expected}")


@dataclass(frozen=True)
class Fault:
    inject: Callable[[Scene], Awaitable[None]]
    touches_all: bool = False  # Else only the calls that it gives a new worker or connection.


FAULTS = {
    "worker_killed": Fault(_worker_killed),
    "worker_frozen": Fault(_worker_frozen),
    "worker_stuck": Fault(_worker_stuck),
    "worker_sigterm": Fault(_worker_sigterm),
    "worker_drain_request": Fault(_worker_drain_request),
    "gateway_killed": Fault(_gateway_killed),
    "gateway_sigterm": Fault(_gateway_sigterm),
    "clients_dropped": Fault(_clients_dropped),
    "redis_cut": Fault(_redis_cut, touches_all=True),
    "redis_restarted": Fault(_redis_restarted, touches_all=True),
    "redis_outage": Fault(_redis_outage, touches_all=True),
    "redis_failover": Fault(_redis_failover, touches_all=True),
    "poison_session": Fault(_poison_session),
    "model_error": Fault(_model_error, touches_all=True),
}
