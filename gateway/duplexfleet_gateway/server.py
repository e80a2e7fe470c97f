"""The gateway process: its socket, its HTTP server, and the order in which it stops."""

import asyncio
import logging

from duplexfleet.limits import MIB, PING_S
from duplexfleet.process import Shutdown, allow_many_sockets, keep_freed_memory, settle_heap
from duplexfleet.serving import HttpServer, address_of, listen
from duplexfleet.tasks import first_of, running
from duplexfleet_gateway.app import create_app
from duplexfleet_gateway.gateway import Gateway
from duplexfleet_gateway.jobs.desk import Desk
from duplexfleet_gateway.settings import GatewaySettings
from duplexfleet_gateway.websocket import BoundedWebSocket

log = logging.getLogger(__name__)


async def run_gateway(settings: GatewaySettings, shutdown: Shutdown) -> None:
    allow_many_sockets()
    keep_freed_memory()
    gateway = Gateway(settings)
    app = create_app(gateway)
    desk: Desk = app.state.desk
    server = HttpServer(
        app,
        ws=BoundedWebSocket,
        ws_per_message_deflate=False,  # It would double the cost of a frame, and media is dense.
        # Up to here an oversize message gets an `error`; beyond, the socket closes with 1009.
        ws_max_size=max(2 * (settings.max_message_bytes or 0), 32 * MIB),
        ws_ping_interval=PING_S,
        ws_ping_timeout=None,  # While we hold back a client's input we cannot see its pongs.
    )
    with listen(settings.host, settings.port) as listener:
        async with (
            gateway.link.connected(),
            desk.connected(),
            running(gateway.gate.watch_for_keys()),
            asyncio.TaskGroup() as tasks,
        ):
            settle_heap()
            shutdown.listen()
            log.info("listening on ws://%s", address_of(listener))
            tasks.create_task(server.serve([listener]))
            await shutdown.requested.wait()
            if not shutdown.urgent.is_set():
                await first_of(_drain(gateway, desk), shutdown.urgent.wait())
            await gateway.end_sessions()
            desk.end_transfers()
            server.should_exit = True


async def _drain(gateway: Gateway, desk: Desk) -> None:
    if gateway.connections:
        log.info("draining %d sessions", gateway.connections)
    await asyncio.gather(gateway.drain(), desk.drain())
