"""The language stage on any server that speaks OpenAI's chat-completions API."""

import asyncio
import contextlib
import logging
import math
import string
from collections.abc import AsyncGenerator
from typing import Any

import httpx
from msgspec import Raw, json

from duplexfleet.conversation import Item, Message, Setup, Tool, ToolCall
from duplexfleet.errors import Code, FleetError
from duplexfleet.limits import KIB
from duplexfleet.tasks import see_through
from duplexfleet_workers.models.voice.replies.prompt import Prompt, chat_messages, text_of
from duplexfleet_workers.models.voice.replies.remote_server import Server, broken, refusal, silence
from duplexfleet_workers.models.voice.replies.remote_stream import ReplyParser, ServerError
from duplexfleet_workers.models.voice.replies.seam import Meter, Piece, ReplyModel
from duplexfleet_workers.models.voice.settings import VoiceSettings
from duplexfleet_workers.runtime.session import Session

log = logging.getLogger(__name__)

WARM_UP_TEXT = "Are you ready?"

_IDLE_CONNECTIONS = 32
_IDLE_S = 30.0
_TAIL_S = 1.0  # How long to wait for what is merely useful: the usage, or an error's body.
_MAX_ERROR_BYTES = 4 * KIB

# What a chat template adds.
_PROMPT_TOKENS = 32
_MESSAGE_TOKENS = 6
_TOOL_USE_TOKENS = 128
_CALL_TOKENS = 24
_SYMBOLS = (string.digits + string.punctuation).encode()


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
        body = _request_body(self.id, prompt, self._server.context_tokens)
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


def _request_body(model_id: str, prompt: Prompt, context_tokens: int) -> dict[str, Any]:
    setup = prompt.setup
    tools = [_declaration(tool) for tool in prompt.tools]
    room_tokens = context_tokens - _PROMPT_TOKENS - _estimate_tokens(setup.instructions.encode())
    if tools:
        room_tokens -= _TOOL_USE_TOKENS + _estimate_tokens(json.encode(tools))
    # A generous limit on the answer must not crowd out the question.
    answer_tokens = min(prompt.max_new_tokens, context_tokens // 2)
    items = prompt.fitted(_item_tokens, room_tokens - answer_tokens)
    body = {
        "model": model_id,
        "messages": chat_messages(setup.instructions, items),
        "temperature": setup.temperature,
        "max_tokens": min(prompt.max_new_tokens, room_tokens - sum(map(_item_tokens, items))),
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if tools:
        # llama.cpp takes no function's name as the choice. A required tool is the only one sent.
        choice = "required" if setup.required_tool else setup.tool_choice
        body |= {"tools": tools, "tool_choice": choice}
        body["parallel_tool_calls"] = setup.parallel_tool_calls
    return body


def _declaration(tool: Tool) -> dict[str, Any]:
    parameters = Raw(tool.parameters_json)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _item_tokens(item: Item) -> int:
    framing_tokens = _MESSAGE_TOKENS if isinstance(item, Message) else _CALL_TOKENS
    return framing_tokens + _estimate_tokens(text_of(item).encode())


def _estimate_tokens(text: bytes) -> int:
    """The server's tokenizer is unknown, so this errs high: English has four bytes to a token,
    but many tokenizers spend a whole one on each digit or mark."""
    letter_bytes = len(text.translate(None, _SYMBOLS))
    return math.ceil(letter_bytes / 3) + len(text) - letter_bytes
