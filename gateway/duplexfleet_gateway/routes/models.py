"""`/v1/models`: the models whose workers accept sessions, in the form that OpenAI's SDKs read."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated, Literal, TypedDict

from fastapi import APIRouter

from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet.plane.fleet import Fleet, RedisUnavailableError, WorkerTotals
from duplexfleet_gateway.routes.audio.parsing import model_named
from duplexfleet_gateway.routes.http import JsonResponse, error_response
from duplexfleet_gateway.routes.openapi import documented, meaning
from duplexfleet_gateway.routes.shared_answer import SharedAnswer
from duplexfleet_gateway.session.gateway import Gateway


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: Annotated[int, meaning("Always 0.")]
    owned_by: str
    kind: Annotated[str, meaning("Such as `voice`. It decides the routes that serve the model.")]
    description: str
    voices: tuple[str, ...]
    workers: int
    slots: int
    active_sessions: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(tags=["models"])
    model_list = SharedAnswer(
        lambda: _list_models(gateway.fleet), lambda: gateway.pacer.has_backlog
    )

    @router.get("/v1/models")
    @router.get("/v1/models/", include_in_schema=False)
    @documented(
        "List the models whose workers accept sessions",
        ModelList,
        access="anyone",
        errors=[Code.REDIS_UNAVAILABLE],
    )
    async def listing() -> JsonResponse:
        if isinstance(listed := await model_list.get(), FleetError):
            return error_response(listed)
        return JsonResponse(ModelList(object="list", data=listed))

    @router.get("/v1/models/{name:path}")
    @documented(
        "Describe one model",
        Model,
        access="anyone",
        errors=[Code.MODEL_NOT_FOUND, Code.REDIS_UNAVAILABLE],
    )
    async def model(name: str) -> JsonResponse:
        """A kind, or one of OpenAI's names, gives a model that a session under it could get."""
        if isinstance(listed := await model_list.get(), FleetError):
            return error_response(listed)
        for field, wanted in (("id", name), ("id", model_named(name)), ("kind", model_named(name))):
            if found := next((entry for entry in listed if entry.get(field) == wanted), None):
                return JsonResponse(found)
        message = f"no live worker serves a model named {excerpt(name)}; see /v1/models"
        raise FleetError(Code.MODEL_NOT_FOUND, message, "model")

    return router


async def _list_models(plane: Fleet) -> list[Model] | FleetError:
    try:
        workers, sessions = await plane.workers.totals(), await plane.workers.sessions_by_model()
    except RedisUnavailableError as error:
        return error
    pools, aliases = defaultdict(list), defaultdict(list)
    for totals in workers:
        if totals.status.accepting:
            pools[totals.status.model].append(totals)
            for alias in totals.status.aliases:
                aliases[alias].append(totals)
    # Aliases come last, since clients take the first model for the server's own.
    entries = *sorted(pools.items()), *sorted(aliases.items())
    return [_describe(model_id, pool, sessions) for model_id, pool in entries]


def _describe(model_id: str, pool: list[WorkerTotals], sessions: Mapping[str, int]) -> Model:
    status = pool[0].status
    publisher, slash, _ = model_id.partition("/")
    return {
        "id": model_id,
        "object": "model",
        "created": 0,  # The SDKs require it, and a worker does not know when its model was made.
        "owned_by": publisher if slash and publisher else "duplexfleet",
        "kind": status.kind,
        "description": status.details.description,
        "voices": status.details.voices,
        "workers": sum(totals.workers for totals in pool),
        "slots": sum(totals.slots for totals in pool),
        "active_sessions": sum(sessions.get(model, 0) for model in {t.status.model for t in pool}),
    }
