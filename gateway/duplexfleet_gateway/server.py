"""The gateway process: its socket, its HTTP server, and the order in which it stops."""

import asyncio
import contextlib
import functools
import logging

from duplexfleet.limits import PING_S
from duplexfleet.media.decoders.pool import DecoderPool
from duplexfleet.process.http_protocol import HttpConnections
from duplexfleet.process.lifecycle import (
    Shutdown,
    allow_many_sockets,
    freeze_heap,
    keep_freed_memory,
)
from duplexfleet.process.serving import HttpServer, address_of, listen
from duplexfleet.process.tasks import first_of, running
from duplexfleet.tracing.tracer import tracing
from duplexfleet_gateway.app import create_app
from duplexfleet_gateway.routes.jobs.service import JobService
from duplexfleet_gateway.session.gateway import Gateway
from duplexfleet_gateway.settings import GatewaySettings
from duplexfleet_gateway.transports.read_batcher import ReadBatcher
from duplexfleet_gateway.transports.uvicorn_protocol import BoundedWebSocket
from duplexfleet_gateway.transports.webrtc.server import media_server_if_installed

log = logging.getLogger(__name__)

_MAX_HTTP_CONNECTIONS = 4096
# Resumes and probes each have a queue of their own, so neither waits behind new callers.
_REQUEST_KINDS = b"resume_token=", b"websocket", b"/health", b"/ready"


async def run_gateway(settings: GatewaySettings, shutdown: Shutdown) -> None:
    allow_many_sockets()
    keep_freed_memory()
    async with tracing(settings, "gateway") as tracer:
        await _serve(Gateway(settings, tracer), shutdown)


async def _serve(gateway: Gateway, shutdown: Shutdown) -> None:
    settings = gateway.settings
    jobs = JobService(settings)
    decoders = DecoderPool(settings)
    media = media_server_if_installed(settings, gateway.metrics)
    connections = HttpConnections(
        _MAX_HTTP_CONNECTIONS, _REQUEST_KINDS, gateway.metrics.dropped, pacer=gateway.pacer
    )
    batcher = ReadBatcher(lambda: len(gateway.sessions))
    server = HttpServer(
        create_app(gateway, jobs, decoders, media),
        connections,
        ws=functools.partial(BoundedWebSocket, gateway.pacer, batcher, refused={}),
        ws_per_message_deflate=False,  # It would double the cost of a frame, and media is dense.
        ws_max_size=settings.max_frame_bytes,
        ws_ping_interval=PING_S,
        ws_ping_timeout=None,  # While flow control stops our reading, we cannot see pongs.
    )
    with listen(settings.host, settings.port) as listener, contextlib.closing(decoders):
        async with (
            gateway.link.connected(),
            jobs.connected(),
            media.listening() if media else contextlib.nullcontext(),
            running(
                gateway.authenticator.watch_for_keys(),
                gateway.operator_fleet.run(),
                gateway.tasks.run(),
                gateway.fleet.limits.announce_flag(settings.max_sessions),
            ),
            asyncio.TaskGroup() as tasks,
        ):
            freeze_heap()
            shutdown.listen()
            log.info("listening on ws://%s", address_of(listener))
            tasks.create_task(server.serve([listener]))
            await shutdown.requested.wait()
            if not shutdown.urgent.is_set():
                await first_of(_drain(gateway, jobs), shutdown.urgent.wait())
            await gateway.close_connections()
            jobs.end_transfers()
            server.should_exit = True


async def _drain(gateway: Gateway, jobs: JobService) -> None:
    if gateway.sessions:
        log.info("draining %d sessions", len(gateway.sessions))
    await asyncio.gather(gateway.drain(), jobs.drain())
