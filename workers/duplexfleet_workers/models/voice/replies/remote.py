"""The language stage on any server that speaks OpenAI's chat-completions API."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator

import httpx
from msgspec import json

from duplexfleet.conversation import Message, Setup, ToolCall
from duplexfleet.errors import Code, FleetError
from duplexfleet.limits import KIB
from duplexfleet.tasks import see_through
from duplexfleet_workers.models.voice.replies.prompt import Prompt
from duplexfleet_workers.models.voice.replies.remote_errors import (
    ServerError,
    broken,
    refusal,
    silence,
)
from duplexfleet_workers.models.voice.replies.remote_request import request_body
from duplexfleet_workers.models.voice.replies.remote_server import Server
from duplexfleet_workers.models.voice.replies.remote_stream import ReplyParser
from duplexfleet_workers.models.voice.replies.seam import Meter, Piece, ReplyModel
from duplexfleet_workers.models.voice.settings import VoiceSettings
from duplexfleet_workers.runtime.session import Session

log = logging.getLogger(__name__)

WARM_UP_TEXT = "Are you ready?"

_IDLE_CONNECTIONS = 32
_IDLE_S = 30.0
_TAIL_S = 1.0  # How long to wait for what is merely useful: the usage, or an error's body.
_MAX_ERROR_BYTES = 4 * KIB


class RemoteModel(ReplyModel):
    calls_tools = True

    def __init__(self, settings: VoiceSettings) -> None:
        """This blocks while it asks the server for its models."""
        self._server = Server(settings)
        self.id = self._server.model_id
        self.description = f"{self.id} on a chat-completions server"
        # The worker's slots bound the connections in use, so no reply waits for one.
        limits = httpx.Limits(
            max_connections=None,
            max_keepalive_connections=_IDLE_CONNECTIONS,
            keepalive_expiry=_IDLE_S,
        )
        # The deadlines are kept here: any byte would renew those of httpx.
        self._client = httpx.AsyncClient(limits=limits, timeout=None, **self._server.client_options)

    async def warm_up(self) -> None:
        """Only an answer proves the key: llama.cpp lists its models to anyone."""
        prompt = Prompt(Setup(), [Message("", "user", WARM_UP_TEXT)], max_new_tokens=1)
        try:
            async for _ in self._answer(prompt, Meter()):
                pass
        except ServerError as error:
            raise self._server.setup_error(error) from None

    async def reply(
        self, session: Session, prompt: Prompt, meter: Meter
    ) -> AsyncGenerator[Piece, None]:
        try:
            async with contextlib.aclosing(self._answer(prompt, meter)) as pieces:
                async for piece in pieces:
                    yield piece
        except ServerError as error:
            message = f"the language server {error.cause}"
            detail = self._server.quote(error.detail)
            log.warning("session %s: %s", session.id, message, extra={"detail": detail})
            raise FleetError(Code.RESPONSE_FAILED, message) from None

    async def _answer(self, prompt: Prompt, meter: Meter) -> AsyncGenerator[Piece, None]:
        body = request_body(self.id, prompt, self._server.context_tokens)
        used_ids = [item.call_id for item in prompt.items if isinstance(item, ToolCall)]
        max_calls = None if prompt.setup.parallel_tool_calls else 1  # Not every server obeys.
        parser = ReplyParser(meter, body["max_tokens"], max_calls, used_ids)
        now, timeout_s = asyncio.get_running_loop().time, self._server.timeout_s
        give_up_at = now() + timeout_s
        response = None
        try:
            async with asyncio.timeout_at(give_up_at):
                response = await self._post(json.encode(body))
            if response.status_code != 200:
                raise refusal(response.status_code, await _start_of(response))
            stream = response.aiter_raw()
            while True:
                async with asyncio.timeout_at(give_up_at):
                    await asyncio.sleep(0)  # A read of buffered bytes does not let others run.
                    data = await anext(stream, None)
                if data is None:
                    break
                before = parser.output_chars, parser.is_finished
                for piece in parser.feed(data):
                    yield piece
                # After the pieces, so that a slow listener is not taken for a silent server.
                if (parser.output_chars, parser.is_finished) != before:
                    give_up_at = now() + (_TAIL_S if parser.is_finished else timeout_s)
            parser.end()
        except TimeoutError:
            if not parser.is_finished:
                raise silence(timeout_s) from None
        except httpx.HTTPError as error:
            if not parser.is_finished:
                raise broken(error) from None
        finally:
            if response is not None:  # An unfinished connection closes, which stops the server.
                await see_through(asyncio.ensure_future(response.aclose()))

    async def _post(self, body: bytes) -> httpx.Response:
        """The server may have dropped any of the idle connections. Each failure discards one."""
        retries = _IDLE_CONNECTIONS
        while True:
            attempt = _Attempt(self._client, self._server.chat_url, body)
            try:
                return await attempt.response()
            except (httpx.NetworkError, httpx.RemoteProtocolError):
                if attempt.is_fresh or not retries:
                    raise
                retries -= 1


class _Attempt:
    """One sending of a request, which is safe to cancel at any moment.

    Cancelled between connecting and its first write, httpcore would keep the connection open in
    its pool for ever. So a cancel waits out those few turns of the loop.
    """

    def __init__(self, client: httpx.AsyncClient, url: httpx.URL, body: bytes) -> None:
        self.is_fresh = False  # Its connection was not an idle one.
        self._client = client
        self._has_just_connected = False
        self._request = client.build_request(
            "POST",
            url,
            content=body,
            headers={"Content-Type": "application/json"},
            extensions={"trace": self._trace},
        )

    async def response(self) -> httpx.Response:
        sending = asyncio.create_task(self._client.send(self._request, stream=True))
        try:
            await asyncio.wait([sending])
        except asyncio.CancelledError:
            await see_through(asyncio.ensure_future(self._abandon(sending)))
            raise
        return sending.result()

    async def _abandon(self, sending: asyncio.Task[httpx.Response]) -> None:
        while self._has_just_connected and not sending.done():
            await asyncio.sleep(0)
        sending.cancel()
        await asyncio.wait([sending])
        if not sending.cancelled() and sending.exception() is None:
            await sending.result().aclose()

    async def _trace(self, event: str, _: object) -> None:
        self.is_fresh |= event == "connection.connect_tcp.started"
        self._has_just_connected = event.endswith(("connect_tcp.complete", "start_tls.complete"))


async def _start_of(response: httpx.Response) -> bytes:
    body = b""
    with contextlib.suppress(TimeoutError, httpx.HTTPError):
        async with asyncio.timeout(_TAIL_S):
            async for data in response.aiter_raw():
                if len(body := body + data) > _MAX_ERROR_BYTES:
                    break
    return body
