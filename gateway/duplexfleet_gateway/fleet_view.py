"""The routes behind the page's Fleet view. They show callers' words, so they are the operator's."""

import asyncio
import re
import time

import msgspec
from fastapi import APIRouter, Depends, Request
from fastapi.responses import Response

from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet.moments import Direction
from duplexfleet.plane import registry, sessions
from duplexfleet.plane.onlooker import Onlooker
from duplexfleet.plane.registry import LiveWorker
from duplexfleet.timeline import Timeline
from duplexfleet_gateway.dialects.fields import whole_number
from duplexfleet_gateway.gateway import Gateway

_MAX_SESSIONS = 200
_MAX_ENTRIES = 64  # Of each direction, in one answer.
_DRAIN_TRIES, _DRAIN_PAUSE_S = 20, 0.2


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(prefix="/v1/fleet", dependencies=[Depends(gateway.gate.require_operator)])
    pipe = gateway.link.reads  # So that leases never queue behind an onlooker.

    @router.get("")
    async def fleet() -> Response:
        workers = sorted(await registry.live_workers(pipe), key=lambda w: (w.advert.kind, w.id))
        listed = await sessions.some_sessions(pipe, _MAX_SESSIONS)
        return _json(
            now_ms=time.time_ns() // 1_000_000,
            pools=await registry.pools(pipe),
            workers=list(map(_described, workers)),
            sessions=sorted(listed, key=lambda s: (not s.is_open, -s.opened_at_ms)),
            first_outputs=list(gateway.metrics.first_outputs),
        )

    @router.get("/sessions/{session_id}/events")
    async def events(session_id: str, request: Request) -> Response:
        is_id = re.fullmatch("[0-9a-f]{32}", session_id)
        if not (session := is_id and await sessions.read_session(pipe, session_id)):
            raise FleetError(Code.NOT_FOUND, f"no session has the id {excerpt(session_id)}")
        onlooker = Onlooker(pipe, session.id)
        onlooker.skip_to("in", max(_cursor(request, "in"), session.inputs - _MAX_ENTRIES))
        onlooker.skip_to("out", max(_cursor(request, "out"), session.outputs - _MAX_ENTRIES))
        live = msgspec.structs.replace(session, recording=None)
        moments = [moment async for some in onlooker.news(live) for moment in some]
        lines = map(Timeline(session.opened_at_ms).add, moments)
        return _json(events=await asyncio.to_thread(list, lines))

    @router.post("/workers/{worker_id}/drain")
    async def drain(worker_id: str) -> Response:
        for attempt in range(_DRAIN_TRIES):  # The request is a notice, and may be lost.
            worker = next((w for w in await registry.live_workers(pipe) if w.id == worker_id), None)
            if worker is None and not attempt:
                raise FleetError(Code.NOT_FOUND, f"no live worker has the id {excerpt(worker_id)}")
            if worker is None or not worker.advert.accepting:
                return _json(id=worker_id, is_accepting=False)
            await registry.ask_to_drain(pipe, worker_id)
            await asyncio.sleep(_DRAIN_PAUSE_S)
        raise FleetError(Code.WORKER_LOST, "the worker has not answered; it may yet drain")

    return router


def _described(worker: LiveWorker) -> dict[str, object]:
    advert = worker.advert
    return {
        "id": worker.id,
        "kind": advert.kind,
        "model": advert.model,
        "host": advert.details.host,
        "slots": advert.slots,
        "sessions": worker.sessions,
        "is_accepting": advert.accepting,
        "step_ms": advert.details.step_ms,
    }


def _cursor(request: Request, direction: Direction) -> int:
    name = f"after_{direction}"
    return whole_number(request.query_params.get(name, "0"), name)


def _json(**body: object) -> Response:
    headers = {"Cache-Control": "no-store"}
    return Response(msgspec.json.encode(body), 200, headers, "application/json")
