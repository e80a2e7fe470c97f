"""Faults that happen at one moment. Each returns once its cause is over, and leaves dead processes
as they are."""

import asyncio
import signal

from duplexfleet.client import connect
from duplexfleet.errors import Code, FleetError
from duplexfleet.process.tasks import running
from duplexfleet_bench.chaos import model
from duplexfleet_bench.chaos.sentinel_setup import SentinelSetup
from duplexfleet_bench.chaos.snapshot import FleetSnapshot
from duplexfleet_bench.waiting import RunError, deadline, until
from duplexfleet_ops.launch.child import Child

_OUTAGE_LEASES = 1.2, 2.0
_LONGEST_OUTAGE_S = 25.0  # Sessions outlast one of 30 s, and a lease may be up to 20 s.
_RESTART_POLL_S = 0.1
# The second death comes before the first is noticed, during the moves, or just after them.
_SECOND_DEATH_WITHIN_S = 0.8


async def worker_killed(snapshot: FleetSnapshot) -> None:
    await _end(snapshot.busy_worker()[1], signal.SIGKILL)


async def two_workers_killed(snapshot: FleetSnapshot) -> None:
    """Both are echo's, which alone has a third worker for the calls to go to."""
    first_id, first = snapshot.busy_worker("echo")
    listed = await snapshot.fleet.plane.workers.live()
    others = sorted({w.id for w in listed if w.status.kind == "echo"} - {first_id})
    first.send(signal.SIGKILL)
    await asyncio.sleep(snapshot.rng.uniform(0, _SECOND_DEATH_WITHIN_S))
    await _end(snapshot.workers[snapshot.rng.choice(others)], signal.SIGKILL)


async def worker_frozen(snapshot: FleetSnapshot) -> None:
    worker_id, worker = snapshot.busy_worker()
    worker.send(signal.SIGSTOP)
    try:
        await snapshot.replaced(worker_id)
        # The worker handles this signal as soon as it continues. It cannot have learnt from Redis
        # by then that it was replaced, so only the fence stops its writes.
        worker.send(model.WRITE_STALE_OUTPUT)
    finally:
        worker.send(signal.SIGCONT)


async def worker_stuck(snapshot: FleetSnapshot) -> None:
    worker_id, worker = snapshot.busy_worker()
    worker.send(model.BLOCK_STEP)
    await snapshot.replaced(worker_id)
    worker.send(model.WRITE_STALE_OUTPUT)


async def worker_sigterm(snapshot: FleetSnapshot) -> None:
    await _end(snapshot.busy_worker()[1], signal.SIGTERM)


async def worker_drain_request(snapshot: FleetSnapshot) -> None:
    worker_id, worker = snapshot.busy_worker()

    async def has_exited() -> bool:
        # The request is repeated, since it may be lost.
        await snapshot.fleet.plane.workers.ask_to_drain(worker_id)
        return worker.status is not None

    await until("the worker to exit", has_exited)


async def gateway_killed(snapshot: FleetSnapshot) -> None:
    for call in snapshot.calls_on(snapshot.gateway_port):
        call.is_doomed = call.is_stock
    await _end(snapshot.fleet.gateways[snapshot.gateway_port], signal.SIGKILL)


async def clients_dropped(snapshot: FleetSnapshot) -> None:
    """Half of the sockets are lost, of the stock calls and of the others alike."""
    for is_stock in (True, False):
        calls = [call for call in snapshot.callers.live if call.is_stock == is_stock]
        for call in snapshot.rng.sample(calls, (len(calls) + 1) // 2):
            call.drop_socket()


async def redis_cut(snapshot: FleetSnapshot) -> None:
    snapshot.touch()
    await snapshot.fleet.redis.cut_connections()


async def redis_restarted(snapshot: FleetSnapshot) -> None:
    snapshot.touch()
    async with snapshot.fleet.redis.down():
        pass


async def redis_outage(snapshot: FleetSnapshot) -> None:
    snapshot.touch()
    outage_s = snapshot.fleet.lease_ttl_s * snapshot.rng.uniform(*_OUTAGE_LEASES)
    async with snapshot.fleet.redis.down():
        await asyncio.sleep(min(outage_s, _LONGEST_OUTAGE_S))


async def redis_failover(snapshot: FleetSnapshot) -> None:
    snapshot.touch()
    await snapshot.fleet.redis.fail_over()


async def redis_planned_failover(snapshot: FleetSnapshot) -> None:
    snapshot.touch()
    await snapshot.fleet.redis.switch_over()


async def redis_address_moved(snapshot: FleetSnapshot) -> None:
    snapshot.touch()
    assert isinstance(snapshot.fleet.redis, SentinelSetup)
    await snapshot.fleet.redis.move_addresses()


async def poison_session(snapshot: FleetSnapshot) -> None:
    # The poison session kills as many workers as echo has, so they are restarted meanwhile.
    async def supervise() -> None:
        while True:
            snapshot.fleet.restart_exited()
            await asyncio.sleep(_RESTART_POLL_S)

    async with running(supervise()):
        await expect_failure(snapshot.fleet.urls, model.POISON, Code.SESSION_CRASHED)


async def model_error(snapshot: FleetSnapshot) -> None:
    snapshot.touch()
    await expect_failure(snapshot.fleet.urls, model.FAIL, Code.MODEL_ERROR)


async def expect_failure(urls: list[str], text: str, expected: Code) -> None:
    """Send `text` in an extra session beside the calls, and check the error that it gets."""
    try:
        async with deadline(expected), connect(urls, model="echo") as session:
            await session.send_text(text)
            outcome = await session.reply()
    except FleetError as error:
        outcome = error.code
    if outcome != expected:
        raise RunError(f"the extra session got {outcome}, not {expected}")


async def _end(child: Child, signal_number: int) -> None:
    child.send(signal_number)
    async with deadline(f"the {child.label} to exit"):
        await child.exited()
