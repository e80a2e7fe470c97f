"""The HTTP application: it joins the routers, and gives their errors one form."""

from fastapi import APIRouter, FastAPI, Request
from starlette.exceptions import HTTPException

from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet.media.decoders.pool import DecoderPool
from duplexfleet_gateway.routes import (
    call_control,
    calls,
    client_secrets,
    fleet,
    live,
    models,
    openapi,
    playground,
    sockets,
    status,
)
from duplexfleet_gateway.routes.audio.routes import routes as audio_routes
from duplexfleet_gateway.routes.cors import CrossOriginAccess
from duplexfleet_gateway.routes.http import JsonResponse, error_response
from duplexfleet_gateway.routes.jobs.routes import routes as job_routes
from duplexfleet_gateway.routes.jobs.service import JobService
from duplexfleet_gateway.routes.twilio.routes import routes as twilio_routes
from duplexfleet_gateway.session.gateway import Gateway
from duplexfleet_gateway.transports.webrtc.server import MediaServer


def create_app(
    gateway: Gateway, jobs: JobService, decoders: DecoderPool, media: MediaServer | None = None
) -> FastAPI:
    """Whoever serves the app keeps `gateway.link` and `jobs` connected, and closes `decoders`."""
    app = FastAPI(title="duplexfleet", openapi_url=None)
    for router in routers_of(gateway, jobs, decoders, media):
        app.include_router(router)
    app.add_middleware(CrossOriginAccess, origins=gateway.settings.allowed_origins)

    @app.exception_handler(HTTPException)
    async def not_served(request: Request, error: HTTPException) -> JsonResponse:
        path, code = excerpt(request.scope["path"]), Code.NOT_FOUND
        if error.status_code == 405:
            code = Code.METHOD_NOT_ALLOWED
        message = f"this gateway does not serve {excerpt(request.method)} {path}"
        response = error_response(FleetError(code, message))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(FleetError)
    async def refused(_: Request, error: FleetError) -> JsonResponse:
        return error_response(error)

    return app


def routers_of(
    gateway: Gateway, jobs: JobService, decoders: DecoderPool, media: MediaServer | None = None
) -> list[APIRouter]:
    routers = [
        sockets.routes(gateway),
        client_secrets.routes(gateway),
        calls.routes(gateway, media),
        call_control.routes(gateway),
        live.routes(gateway, media),
        audio_routes(gateway, decoders),
        twilio_routes(gateway),
        models.routes(gateway),
        job_routes(gateway.authenticator, jobs),
        status.routes(gateway),
    ]
    if not gateway.settings.no_playground:
        routers += [playground.routes(), fleet.routes(gateway)]
    return [*routers, openapi.routes(routers)]
