"""Metrics, and the port on which a worker or a job runner answers scrapes and probes."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import prometheus_client
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from duplexfleet.settings import MonitorSettings
from duplexfleet.tasks import see_through

log = logging.getLogger(__name__)

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_Message = dict[str, Any]


def new_registry() -> CollectorRegistry:
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return registry


class Monitor:
    """It answers on the event loop, so a loop that is blocked fails its probes."""

    def __init__(self) -> None:
        self.registry = new_registry()
        self.is_healthy: Callable[[], bool] = lambda: True
        self.is_ready: Callable[[], bool] = lambda: False

    @contextlib.asynccontextmanager
    async def serving(self, settings: MonitorSettings) -> AsyncIterator[None]:
        if settings.metrics_port is None:
            yield
            return
        from duplexfleet.serving import HttpServer, address_of, listen

        server = HttpServer(self._answer, interface="asgi3", ws="none")
        with listen(settings.metrics_host, settings.metrics_port, "--metrics-") as listener:
            log.info("metrics on http://%s", address_of(listener))
            task = asyncio.create_task(server.serve([listener]))
            try:
                yield
            finally:
                server.should_exit = True
                await see_through(task)

    async def _answer(
        self, scope: _Message, _: object, send: Callable[[_Message], Awaitable[None]]
    ) -> None:
        probes = {"/health": self.is_healthy, "/ready": self.is_ready}
        if scope["path"] == "/metrics":
            status, body = 200, generate_latest(self.registry)
        elif probe := probes.get(scope["path"]):
            status, body = (200, b"ok\n") if probe() else (503, b"unavailable\n")
        else:
            status, body = 404, b"there are /metrics, /health and /ready\n"
        headers = [(b"content-type", CONTENT_TYPE.encode())]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})
