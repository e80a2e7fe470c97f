"""What the HTTP routes share: bounded bodies, and errors in the form that OpenAI's SDKs read."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Literal, TypedDict

from fastapi import Request
from fastapi.responses import Response
from msgspec import Meta
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from duplexfleet import json
from duplexfleet.errors import SERVER_FAULTS, Code, FleetError
from duplexfleet_gateway.dialects.openai_style import described

BODY_TIMEOUT_S = 30.0
_STATUSES: dict[str, int] = {
    Code.UNAUTHORIZED: 401,
    Code.FORBIDDEN: 403,
    Code.MODEL_NOT_ALLOWED: 403,
    Code.NOT_FOUND: 404,
    Code.MODEL_NOT_FOUND: 404,
    Code.CALL_NOT_FOUND: 404,
    Code.JOB_NOT_FOUND: 404,
    Code.RECORDING_NOT_FOUND: 404,
    Code.METHOD_NOT_ALLOWED: 405,
    Code.AMBIGUOUS: 409,
    Code.JOB_NOT_COMPLETED: 409,
    Code.MESSAGE_TOO_LARGE: 413,
    Code.RATE_LIMITED: 429,
    Code.TOO_MANY_SESSIONS: 429,
    Code.JOB_STORAGE_FULL: 429,
}


class ErrorDetails(TypedDict):
    type: Literal["invalid_request_error", "server_error"]
    code: Annotated[str, Meta(description="A stable code. A model may have codes of its own.")]
    message: str
    param: Annotated[str | None, Meta(description="The field that is at fault.")]


class ErrorBody(TypedDict):
    error: ErrorDetails


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return json.encode(content)


class BodyMeter:
    """The `InputControl` of a request. Its body is read only on demand, so it needs no pausing."""

    def __init__(self) -> None:
        self.on_input: Callable[[int], None] | None = None

    def watch_input(self, on_input: Callable[[int], None] | None) -> None:
        self.on_input = on_input

    def pause_input(self) -> None:
        pass

    def resume_input(self) -> None:
        pass

    def expect_close(self) -> None:
        pass


def status_of(code: str) -> int:
    return _STATUSES.get(code, 503 if code in SERVER_FAULTS else 400)


def error_response(error: FleetError) -> JsonResponse:
    status = status_of(error.code)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return JsonResponse({"error": described(error)}, status, headers)


async def read_body(request: Request, max_bytes: int) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    message = f"the body is over the limit of {max_bytes} bytes"
                    raise FleetError(Code.MESSAGE_TOO_LARGE, message)
    except (TimeoutError, ClientDisconnect):
        message = f"the body did not arrive whole within {BODY_TIMEOUT_S:g} s"
        raise FleetError(Code.CONNECTION_LOST, message) from None
    return bytes(body)


async def wait_for_disconnect(receive: Receive) -> None:
    """Return when the client has left. Any of its body that is still unread is discarded."""
    while (await receive())["type"] != "http.disconnect":
        pass
