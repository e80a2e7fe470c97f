"""A conversation in text, with the fleet or with a chat-completions server. Both stream."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import httpx

from duplexfleet import json
from duplexfleet.client.voice import voice_call
from duplexfleet.errors import SetupError

MAX_REPLY_TOKENS = 64

Ask = Callable[[str], Awaitable[int]]  # From a question to the count of its reply's tokens.
Side = Callable[[], contextlib.AbstractAsyncContextManager[Ask]]  # Opens one conversation.


@contextlib.asynccontextmanager
async def fleet_chat(url: str) -> AsyncIterator[Ask]:
    async with voice_call(url, "voice") as call:
        await call.configure(output_modalities=["text"], max_output_tokens=MAX_REPLY_TOKENS)

        async def ask(question: str) -> int:
            content = [{"type": "input_text", "text": question}]
            item = {"type": "message", "role": "user", "content": content}
            await call.send("conversation.item.create", item=item)
            await call.send("response.create")
            response = (await call.until("response.done")).response
            if response.usage is None or response.status == "failed":
                raise SetupError(f"a response was {response.status}")
            return response.usage.output_tokens

        yield ask


@contextlib.asynccontextmanager
async def peer_chat(url: str, instructions: str) -> AsyncIterator[Ask]:
    messages = [{"role": "system", "content": instructions}]
    request = {
        "messages": messages,
        "max_tokens": MAX_REPLY_TOKENS,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    # The round has a deadline, so no single read needs one.
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as client:

        async def ask(question: str) -> int:
            messages.append({"role": "user", "content": question})
            async with client.stream("POST", "/v1/chat/completions", json=request) as response:
                if not response.is_success:
                    raise SetupError(f"the peer answered {(await response.aread())!r}")
                chunks = [
                    json.decode(line.removeprefix("data: "))
                    async for line in response.aiter_lines()
                    if line.startswith("data: {")
                ]
            deltas = (choice["delta"] for chunk in chunks for choice in chunk["choices"])
            text = "".join(delta.get("content") or "" for delta in deltas)
            messages.append({"role": "assistant", "content": text})
            return int(chunks[-1]["usage"]["completion_tokens"])

        yield ask
