"""A caller on the line to a stock client, which runs a snippet of the manual in its environment."""

import asyncio
import base64
import contextlib
import json
import os
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from duplexfleet.process.tasks import running
from tests.e2e.deploy.tools import with_tools_on_path
from tests.e2e.docs.pages import block
from tests.support.realtime import utterance
from tests.support.waiting import eventually

ENVIRONMENTS = Path(sys.prefix) / "clients"  # `make stock-clients` installs them.
DRIVERS = Path(__file__).with_name("drivers")
DOCUMENTED_ADDRESS = "127.0.0.1:8090"
CHUNK_S, CHUNK_BYTES = 0.1, 4800
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
}


@dataclass(frozen=True)
class Client:
    name: str
    driver: str
    snippet_words: str  # They are in its block of the manual, and in no other.
    page: str = "moving-from-openai"

    @property
    def environment(self):
        folder = ENVIRONMENTS / self.name
        assert (folder / ".installed").exists(), f"{self.name} is missing: run `make stock-clients`"
        return folder

    def command(self, address, folder):
        """Write the snippet into `folder`, aimed at `address`, and return the line that runs it."""
        text = block(self.page, self.snippet_words).text
        assert set(re.findall(r"://([^/\s\"']+)", text)) == {DOCUMENTED_ADDRESS}
        driver = DRIVERS / self.driver
        snippet = folder / f"snippet{driver.suffix}"
        snippet.write_text(text.replace(DOCUMENTED_ADDRESS, address))
        if driver.suffix == ".py":
            return self.environment / "bin" / "python", driver, snippet
        (folder / "node_modules").symlink_to(self.environment / "node_modules")
        return "node", driver, snippet


LIVEKIT = Client("livekit", "livekit_driver.py", "from livekit")
PIPECAT = Client("pipecat", "pipecat_driver.py", "from pipecat")
AGENTS = Client("agents", "agents_driver.py", "from agents")
AGENTS_JS = Client("agents-js", "agents_driver.mjs", "@openai/agents-realtime")
LIVEKIT_LIVE, PIPECAT_LIVE = (replace(client, page="live") for client in (LIVEKIT, PIPECAT))


class Call:
    """Owns the microphone, which never stops, and what the driver has reported. See line.py."""

    def __init__(self, process):
        self._process = process
        self._unspoken = bytearray()
        self._reports = []
        self._has_started = asyncio.Event()
        self._is_hanging_up = False

    def say(self, text):
        """Begin a new exchange. Only the reports that follow count from here on."""
        assert self.reported("error") == []
        self._reports.clear()
        self._unspoken += utterance(text, after_s=0)

    async def hang_up(self):
        """End the microphone's audio, at which a driver ends its call as its client's users do."""
        self._is_hanging_up = True
        await self.until_reported("ended")

    def reported(self, kind):
        return [report["value"] for report in self._reports if report["kind"] == kind]

    async def until(self, condition):
        def holds():
            assert (self.reported("error"), self._process.returncode) == ([], None)
            return condition()

        await eventually(holds)

    async def until_reported(self, kind, words=""):
        await self.until(lambda: any(words in (text or "") for text in self.reported(kind)))

    async def until_played(self, seconds):
        await self.until(lambda: sum(self.reported("played")) >= seconds)

    async def read_reports(self):
        async for line in self._process.stdout:
            self._reports.append(report := json.loads(line))
            self._has_started.set()
            if report["kind"] != "played":
                print(report)

    async def run_microphone(self):
        await self._has_started.wait()
        clock = asyncio.get_running_loop().time
        due_at = clock()
        while not self._is_hanging_up:
            chunk, self._unspoken[:CHUNK_BYTES] = self._unspoken[:CHUNK_BYTES], b""
            self._process.stdin.write(base64.b64encode(chunk.ljust(CHUNK_BYTES, b"\0")) + b"\n")
            await self._process.stdin.drain()
            due_at += CHUNK_S
            await asyncio.sleep(due_at - clock())
        self._process.stdin.close()


@contextlib.asynccontextmanager
async def call_with(client, address, folder):
    """The client gets none of this process's variables, so no key and no proxy."""
    environment = {"PATH": with_tools_on_path()["PATH"], "HOME": os.fspath(folder)} | NO_TELEMETRY
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    command = client.command(address, folder)
    process = await asyncio.create_subprocess_exec(*command, cwd=folder, env=environment, **pipes)
    call = Call(process)
    try:
        async with running(call.read_reports(), call.run_microphone()):
            yield call
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
