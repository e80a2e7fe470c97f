"""The routes."""

from collections import defaultdict

from fastapi import FastAPI, Request, WebSocket
from fastapi.responses import JSONResponse, Response

from duplexfleet.errors import FleetError
from duplexfleet.monitor import CONTENT_TYPE
from duplexfleet.plane.pipe import RedisUnavailableError
from duplexfleet.plane.registry import LiveWorker, live_workers
from duplexfleet_gateway import client_secrets, fleet_view, playground
from duplexfleet_gateway.dialects.lockstep.moshi import MoshiDialect
from duplexfleet_gateway.dialects.lockstep.omni import OmniDialect, asks_for_duplex
from duplexfleet_gateway.dialects.lockstep.pcm import PcmDialect
from duplexfleet_gateway.dialects.mage_vl.dialect import MageVLDialect
from duplexfleet_gateway.dialects.realtime.dialect import RealtimeDialect
from duplexfleet_gateway.dialects.video.dialect import VideoDialect
from duplexfleet_gateway.gateway import Gateway
from duplexfleet_gateway.http import error_response
from duplexfleet_gateway.jobs.desk import Desk
from duplexfleet_gateway.jobs.routes import routes as job_routes


def create_app(gateway: Gateway) -> FastAPI:
    """Whoever serves it keeps `state.desk` connected, as it does the gateway's link."""
    app = FastAPI(title="duplexfleet", openapi_url=None)
    app.state.desk = desk = Desk(gateway.settings)
    app.include_router(client_secrets.routes(gateway))
    app.include_router(job_routes(gateway.gate, desk))
    if not gateway.settings.no_playground:
        app.include_router(playground.routes())
        app.include_router(fleet_view.routes(gateway))

    @app.exception_handler(FleetError)
    async def refused(_: Request, error: FleetError) -> JSONResponse:
        return error_response(error)

    @app.get("/health")
    async def health() -> JSONResponse:
        return JSONResponse({"status": "ok"})

    @app.get("/ready")
    async def ready() -> JSONResponse:
        try:
            workers = await live_workers(gateway.link.control)
        except RedisUnavailableError as error:
            return JSONResponse({"status": error.code, "message": error.message}, status_code=503)
        body = {
            "status": "draining" if gateway.is_draining else "ready",
            "active_sessions": sum(worker.sessions for worker in workers),
        }
        return JSONResponse(body, status_code=503 if gateway.is_draining else 200)

    @app.get("/metrics")
    async def metrics() -> Response:
        exposition = await gateway.metrics.exposition(gateway.link.control)
        return Response(exposition, media_type=CONTENT_TYPE)

    @app.get("/v1/caller")
    async def whose_credential(request: Request) -> JSONResponse:
        """A browser cannot see why a WebSocket was refused, so a page asks here first."""
        role, tenant = "none", ""
        if caller := await gateway.gate.caller_of(request):
            role = "operator" if gateway.gate.is_operator(caller, request) else "client"
            tenant = caller.tenant
        return JSONResponse({"role": role, "tenant": tenant}, headers={"Cache-Control": "no-store"})

    @app.get("/v1/models")
    async def models() -> JSONResponse:
        pools, aliases = defaultdict(list), defaultdict(list)
        for worker in await live_workers(gateway.link.control):
            if worker.advert.accepting:
                pools[worker.advert.model].append(worker)
                for alias in worker.advert.aliases:
                    aliases[alias].append(worker)
        # Aliases come last, since clients take the first model for the server's own.
        listed = [_describe(*entry) for entry in (*sorted(pools.items()), *sorted(aliases.items()))]
        return JSONResponse({"object": "list", "data": listed})

    @app.websocket("/v1/mage-vl/duplex")
    async def mage_vl_duplex(socket: WebSocket) -> None:
        await gateway.serve(socket, MageVLDialect())

    @app.websocket("/v1/realtime")
    async def realtime(socket: WebSocket) -> None:
        if asks_for_duplex(socket.query_params):
            await gateway.serve(socket, OmniDialect())
        else:
            await gateway.serve(socket, RealtimeDialect(gateway.settings.audio_event_names))

    @app.websocket("/v1/realtime/video")
    async def video(socket: WebSocket) -> None:
        await gateway.serve(socket, VideoDialect(gateway.settings))

    @app.websocket("/api/chat")
    async def chat(socket: WebSocket) -> None:
        await gateway.serve(socket, MoshiDialect())

    @app.websocket("/v1/audio/duplex")
    async def audio_duplex(socket: WebSocket) -> None:
        await gateway.serve(socket, PcmDialect())

    return app


def _describe(model_id: str, pool: list[LiveWorker]) -> dict[str, object]:
    advert = pool[0].advert
    publisher, slash, _ = model_id.partition("/")
    return {
        "id": model_id,
        "object": "model",
        "owned_by": publisher if slash and publisher else "duplexfleet",
        "kind": advert.kind,
        "description": advert.details.description,
        "voices": advert.details.voices,
        "workers": len(pool),
        "slots": sum(worker.advert.slots for worker in pool),
        "active_sessions": sum(worker.sessions for worker in pool),
    }
