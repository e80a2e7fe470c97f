"""OpenAI's browser SDK in real Chromium, on a page whose origin is not the gateway's."""

import asyncio
import contextlib
import functools
import re
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from duplexfleet_bench.quality.corpus import RATE_HZ
from tests.e2e.clients.calls import AGENTS_JS, DOCUMENTED_ADDRESS, DRIVERS
from tests.e2e.docs.pages import block
from tests.support.audio_files import encoded
from tests.support.browser import visiting
from tests.support.waiting import eventually

SNIPPET = "webrtc", "@openai/agents-realtime"


class BrowserCall:
    """A call that the page holds. See drivers/agents_page.html."""

    def __init__(self, page, folder, call_id):
        self.page, self._folder, self.id = page, folder, call_id

    async def say(self, recording):
        (self._folder / "speech.wav").write_bytes(encoded(recording.samples, RATE_HZ, "wav-16-bit"))
        await self.page.evaluate("say('speech.wav')")

    async def received(self):
        """The text of every event that has come on the data channel."""
        return await self.page.evaluate("received")

    async def said(self):
        """The model's messages, as the SDK's own history has them."""
        history = await self.page.evaluate("session.history")
        replies = [item["content"] for item in history if item.get("role") == "assistant"]
        return ["".join(part["transcript"] or "" for part in parts) for parts in replies]

    async def until(self, condition):
        async def holds():
            await asyncio.sleep(0.1)
            assert self.page.errors == []
            return await condition()

        return await eventually(holds)


@contextlib.asynccontextmanager
async def browser_call(gateway, secret, folder, query=""):
    address = gateway.url.removeprefix("ws://")
    snippet = block(*SNIPPET).text
    assert re.findall(r"://([^/\s\"']+)", snippet) == [DOCUMENTED_ADDRESS]
    snippet = snippet.replace(DOCUMENTED_ADDRESS, address).replace("/calls", f"/calls{query}")
    (folder / "snippet.mjs").write_text(snippet)
    (folder / "secret").write_text(secret)
    shutil.copy(DRIVERS / "agents_page.html", folder / "index.html")
    sdk = AGENTS_JS.environment / "node_modules" / "@openai" / "agents-realtime"
    (folder / "bundle").symlink_to(sdk / "dist" / "bundle")
    with _serving(folder) as url:
        origins = url, f"http://{address}/"
        async with visiting(url, origins, "--autoplay-policy=no-user-gesture-required") as page:
            yield BrowserCall(page, folder, await page.evaluate("connect()"))


class _Files(SimpleHTTPRequestHandler):
    extensions_map = {".mjs": "text/javascript"}  # noqa: RUF012

    def end_headers(self):
        self.send_header("Cache-Control", "no-store")  # Each utterance replaces the same file.
        super().end_headers()


@contextlib.contextmanager
def _serving(folder):
    handler = functools.partial(_Files, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
            thread.join()
