"""Faults that last a while. Each is a context: it has begun when the block starts, so that another
fault can come during it, and the block is left only when it is over."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager

import psutil

from duplexfleet.client.sockets import Socket, open_socket
from duplexfleet.errors import Code
from duplexfleet.limits import KIB, MIB
from duplexfleet.process.settings import PlaneSettings
from duplexfleet.process.tasks import cancel_and_wait
from duplexfleet_bench.chaos import model
from duplexfleet_bench.chaos.audio_calls import EchoCall, echo_input
from duplexfleet_bench.chaos.fleet import GATEWAY_ADDRESS
from duplexfleet_bench.chaos.records import is_kept
from duplexfleet_bench.chaos.snapshot import FleetSnapshot
from duplexfleet_bench.chaos.sudden_faults import expect_failure
from duplexfleet_bench.crowd.generator import Crowd, run_in_child
from duplexfleet_bench.harness import HOST
from duplexfleet_bench.redis_node import RedisNode
from duplexfleet_bench.waiting import RunError, deadline, until

log = logging.getLogger(__name__)

# A crowd grows with the run, up to these sizes at the default number of calls.
_CONNECTS_PER_CALL, _MAX_CONNECTS = 20, 1000
_SCRAPERS_PER_CALL, _MAX_SCRAPERS = 6, 300
_SCRAPING_S = 1.0
_CROWD_ARRIVED_SOCKETS = 20

_STALL_S = 2.5, 8.0  # At the default lease. With a shorter one, it is shorter in proportion.
_FULL_S = 1.0, 2.0
_SERVED_IN_DRAIN_S = 0.5, 1.0  # For stock calls, after the others have left.
_EXIT_TIMEOUT_S = 20.0

_STALLED_CLIENT = "stalled-client"
_FREE_BYTES = 12 * MIB  # What Redis has left when that client begins.
_UPLOAD_FRAME_BYTES = 128 * KIB
_BLOCKED_S = 0.3


@contextlib.asynccontextmanager
async def gateway_drain(snapshot: FleetSnapshot) -> AsyncIterator[None]:
    """The gateway must go on serving its stock calls, and exit once they have hung up."""
    port, callers = snapshot.gateway_port, snapshot.callers
    gateway = snapshot.fleet.gateways[port]
    gateway.send(signal.SIGTERM)
    yield

    def only_stock_calls_remain() -> bool:
        callers.check()
        return all(call.is_stock for call in snapshot.calls_on(port))

    await until("the calls that can resume to leave", only_stock_calls_remain)
    if stock_calls := snapshot.calls_on(port):
        await asyncio.sleep(snapshot.rng.uniform(*_SERVED_IN_DRAIN_S))
        await callers.caught_up(stock_calls)
        await callers.hang_up(stock_calls)
    async with deadline("the empty gateway to exit", _EXIT_TIMEOUT_S):
        await gateway.exited()


def gateway_stall(snapshot: FleetSnapshot) -> AbstractAsyncContextManager[None]:
    gateway = snapshot.fleet.gateways[snapshot.gateway_port]

    @contextlib.asynccontextmanager
    async def stopped() -> AsyncIterator[None]:
        gateway.send(signal.SIGSTOP)
        try:
            yield
        finally:
            gateway.send(signal.SIGCONT)

    snapshot.touch(snapshot.calls_on(snapshot.gateway_port))
    return _for_a_stall(snapshot, stopped())


def gateway_cut_off(snapshot: FleetSnapshot) -> AbstractAsyncContextManager[None]:
    """It is always the first gateway, the one that has an address of its own for Redis."""
    snapshot.touch(snapshot.calls_on(next(iter(snapshot.fleet.gateways))))
    return _for_a_stall(snapshot, snapshot.fleet.redis.unreachable_at(GATEWAY_ADDRESS))


@contextlib.asynccontextmanager
async def _for_a_stall(
    snapshot: FleetSnapshot, cause: AbstractAsyncContextManager[None]
) -> AsyncIterator[None]:
    """The stall ends on time even if the block still runs, since that may be waiting for it."""
    scale = min(snapshot.fleet.lease_ttl_s / PlaneSettings().lease_ttl_s, 1)
    stall_s = scale * snapshot.rng.uniform(*_STALL_S)
    async with contextlib.AsyncExitStack() as stall:
        await stall.enter_async_context(cause)

        async def end_on_time() -> None:
            await asyncio.sleep(stall_s)
            await stall.aclose()

        ending = asyncio.create_task(end_on_time())
        try:
            yield
            await ending
        finally:
            await cancel_and_wait([ending])


@contextlib.asynccontextmanager
async def redis_over_limit(snapshot: FleetSnapshot) -> AsyncIterator[None]:
    """`maxmemory` is lowered below what is in use. Newcomers are refused, and calls go on."""
    snapshot.touch()
    used_bytes = await _used_bytes(snapshot)
    async with _limited_to({node: size // 2 for node, size in used_bytes.items()}):
        await expect_failure(snapshot.fleet.urls, model.FAIL, Code.REDIS_UNAVAILABLE)
        yield
        await _stay_full(snapshot)


@contextlib.asynccontextmanager
async def redis_filled(snapshot: FleetSnapshot) -> AsyncIterator[None]:
    """A client sends all it can to echo and reads nothing, under a small `maxmemory`.

    It must not take Redis to that limit, and its session must go when it does. It uses the gateway
    that no other fault hits.
    """
    fleet = snapshot.fleet
    port = next(port for port in fleet.gateways if port != snapshot.gateway_port)
    snapshot.touch()
    query = {"model": "echo", "session_id": _STALLED_CLIENT}
    socket = await open_socket(f"ws://{HOST}:{port}", EchoCall.route, None, **query)
    try:
        async with deadline("the stalled client to be admitted"):
            await socket.recv()
        socket.transport.pause_reading()
        used_bytes = await _used_bytes(snapshot)
        # Backlogs stop at 95% of the limit.
        max_bytes = {node: size + size // 10 + _FREE_BYTES for node, size in used_bytes.items()}
        least_bytes = {node: size + _FREE_BYTES // 4 for node, size in used_bytes.items()}
        async with _limited_to(max_bytes):
            await _upload_until_blocked(socket, least_bytes)
            if await _has_any_reached(max_bytes):
                raise RunError("one stalled client has filled Redis")
            yield
            await _stay_full(snapshot)
            socket.transport.abort()

            async def is_freed() -> bool:
                return not await is_kept(fleet.connection, _STALLED_CLIENT)

            await until("the stalled client's session to go", is_freed)
    finally:
        socket.transport.abort()


async def _used_bytes(snapshot: FleetSnapshot) -> dict[RedisNode, int]:
    return {node: await node.used_bytes() for node in await snapshot.fleet.redis.primaries()}


async def _has_any_reached(sizes_bytes: Mapping[RedisNode, int]) -> bool:
    return any([await node.used_bytes() >= size for node, size in sizes_bytes.items()])


@contextlib.asynccontextmanager
async def _limited_to(max_bytes: Mapping[RedisNode, int]) -> AsyncIterator[None]:
    for node, size in max_bytes.items():
        await node.ask("CONFIG", "SET", "maxmemory", size)
    yield
    for node in max_bytes:
        await node.ask("CONFIG", "SET", "maxmemory", 0)


async def _upload_until_blocked(socket: Socket, least_bytes: Mapping[RedisNode, int]) -> None:
    """A busy gateway blocks the upload too, so go on until a primary uses its `least_bytes`."""
    frame = echo_input(bytes(_UPLOAD_FRAME_BYTES))

    async def is_blocked() -> bool:
        with contextlib.suppress(TimeoutError):
            while True:
                async with asyncio.timeout(_BLOCKED_S):
                    await socket.send(frame)
                await asyncio.sleep(0)  # `send` need not yield, and the calls share this loop.
        return await _has_any_reached(least_bytes)

    await until("the stalled client's backlog to stop growing", is_blocked)


async def _stay_full(snapshot: FleetSnapshot) -> None:
    """The calls have to catch up while Redis is still short of memory."""
    await asyncio.sleep(snapshot.rng.uniform(*_FULL_S))
    await snapshot.callers.caught_up()


@contextlib.asynccontextmanager
async def crowd(snapshot: FleetSnapshot) -> AsyncIterator[None]:
    """Connects and then scrapers come to either gateway. Those admitted take echo's free slots."""
    port = snapshot.rng.choice(list(snapshot.fleet.gateways))
    gateway = psutil.Process(snapshot.fleet.gateways[port].pid)
    arrived_descriptors = gateway.num_fds() + _CROWD_ARRIVED_SOCKETS
    snapshot.touch()
    calls = len(snapshot.callers.current)
    size = Crowd(
        connects=min(_CONNECTS_PER_CALL * calls, _MAX_CONNECTS),
        scrapers=min(_SCRAPERS_PER_CALL * calls, _MAX_SCRAPERS),
        seconds=_SCRAPING_S,
    )
    generating = asyncio.create_task(run_in_child(f"ws://{HOST}:{port}", size))
    try:
        await until(
            "the crowd to arrive",
            lambda: generating.done() or gateway.num_fds() > arrived_descriptors,
        )
        yield
        log.info("the crowd got %s", await generating)
    finally:
        await cancel_and_wait([generating])
