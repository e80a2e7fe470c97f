"""The small routes about a gateway itself: its probes, its metrics, and whom it takes one for."""

from typing import Annotated, Literal, NotRequired, TypedDict

from fastapi import APIRouter, Request
from fastapi.responses import Response

from duplexfleet.plane.fleet import Fleet, RedisUnavailableError
from duplexfleet.process.monitor import CONTENT_TYPE
from duplexfleet_gateway.routes.http import JsonResponse
from duplexfleet_gateway.routes.openapi import documented, meaning
from duplexfleet_gateway.routes.shared_answer import SharedAnswer
from duplexfleet_gateway.session.gateway import Gateway


class Health(TypedDict):
    status: Literal["ok"]


class Readiness(TypedDict):
    status: Annotated[
        str, meaning("`ready`, `draining`, `redis_unavailable`, `redis_refused` or `redis_full`.")
    ]
    active_sessions: NotRequired[Annotated[int, meaning("In the whole fleet.")]]
    message: NotRequired[Annotated[str, meaning("What is wrong with Redis.")]]


class Identity(TypedDict):
    role: Literal["none", "client", "operator"]
    tenant: Annotated[str, meaning("Empty unless the credential is a tenant's.")]


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(tags=["gateway"])

    def is_crowded() -> bool:
        return gateway.pacer.has_backlog

    readiness = SharedAnswer(lambda: _read_readiness(gateway.fleet), is_crowded)
    exposition = SharedAnswer(lambda: gateway.metrics.exposition(gateway.fleet), is_crowded)

    @router.get("/health")
    @documented("Whether the process is alive", Health, access="anyone")
    async def health() -> JsonResponse:
        return JsonResponse(Health(status="ok"))

    @router.get("/ready")
    @documented(
        "Whether the gateway can take a new call",
        Readiness,
        access="anyone",
        parameters={"allow_full": Annotated[str, meaning("If given, `redis_full` gets 200.")]},
        statuses=(200, 503),
    )
    async def ready(request: Request) -> JsonResponse:
        """It is ready even if the fleet is full or has no worker."""
        # While Redis is full, a load balancer must still bring resumes, and deletions of jobs.
        passing = ("ready", "redis_full") if "allow_full" in request.query_params else ("ready",)
        body = await readiness.get()
        if gateway.is_draining and body["status"] in passing:
            body = body | {"status": "draining"}
        return JsonResponse(body, status_code=200 if body["status"] in passing else 503)

    @router.get("/metrics")
    @documented("Metrics, for Prometheus", {"text/plain": str}, access="anyone")
    async def metrics() -> Response:
        return Response(await exposition.get(), media_type=CONTENT_TYPE)

    @router.get("/v1/caller")
    @documented("Whose credential this is", Identity, access="optional")
    async def caller(request: Request) -> JsonResponse:
        """A browser cannot see why a WebSocket was refused, so a page asks here first."""
        identity = Identity(role="none", tenant="")
        if known := await gateway.authenticator.caller_of(request):
            identity["role"] = "operator" if known.is_operator else "client"
            identity["tenant"] = known.tenant
        return JsonResponse(identity, headers={"Cache-Control": "no-store"})

    return router


async def _read_readiness(plane: Fleet) -> Readiness:
    if (redis := await plane.redis_condition()).status != "ok":
        return {"status": redis.status, "message": redis.message}
    try:
        sessions = sum((await plane.workers.sessions_by_model()).values())
        # Scripts wait for 0 to know that every slot is free, so the last sessions count until their
        # workers have let go of them.
        sessions = sessions or sum(totals.taken_slots for totals in await plane.workers.totals())
    except RedisUnavailableError as error:
        return {"status": error.code, "message": error.message}
    return {"status": "ready", "active_sessions": sessions}
