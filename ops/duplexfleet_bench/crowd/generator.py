"""A crowd at one gateway: a burst of connects, and then scrapers. It runs as a process of its own.

    python -m duplexfleet_bench.crowd.generator ws://127.0.0.1:8090 --connects 3000 --scrapers 1000

It stops by itself, and prints one JSON object that counts what the crowd got. It writes its
requests as plain bytes, since a client library would be slower than the gateway that it loads.
"""

import argparse
import asyncio
import contextlib
import itertools
import re
import struct
import subprocess
import sys
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

import uvloop

from duplexfleet import json
from duplexfleet.limits import KIB, MIB
from duplexfleet.process.lifecycle import allow_many_sockets

SCRAPED_PATHS = "/metrics", "/ready", "/v1/models", "/health"

_ANSWER_TIMEOUT_S = 60.0
_RETRY_PAUSE_S = 0.1
_CALL_ROUTE = "/v1/mage-vl/duplex?model=echo"
_CLIENT_FIRST_ROUTE = "/v1/audio/duplex"
_UPGRADE = (
    "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
)
_CLOSE_FRAME = struct.pack(">BBIH", 0x88, 0x82, 0, 1000)
_STALLED_FRAME_MIB = 30
_OUTCOME = re.compile(rb'"type":"session\.(created|waiting)"|"code":"(\w+)"')
_CONTENT_LENGTH = re.compile(rb"(?i)content-length: (\d+)")
_FAILURES = OSError, EOFError


@dataclass(frozen=True)
class Crowd:
    connects: int = 0  # Callers of the echo model, who all stay until the last has its answer.
    scrapers: int = 0  # Connections that each ask for one of `SCRAPED_PATHS` again and again.
    seconds: float = 5.0  # For how long the scrapers ask.
    silent: int = 0  # WebSockets that never speak. They stay to the end, as do the stalled ones.
    stalled: int = 0  # WebSockets that stop 1 MiB before the end of a first frame of 30 MiB.


async def run_in_child(url: str, crowd: Crowd) -> dict[str, Any]:
    """Return the child's counts. If this is cancelled, the child is killed."""
    flags = (f"--{name}={value}" for name, value in asdict(crowd).items())
    command = sys.executable, "-m", __spec__.name, url, *flags
    child = subprocess.Popen(command, stdout=subprocess.PIPE)  # noqa: ASYNC220
    try:
        output, _ = await asyncio.to_thread(child.communicate)
    finally:
        child.kill()  # The thread then reaps it.
    if child.returncode:
        raise ChildProcessError(f"the crowd's generator exited with {child.returncode}")
    counts: dict[str, Any] = json.decode(output)
    return counts


class _Generator:
    """Owns the crowd's sockets. One that fails is counted, and nothing is raised."""

    def __init__(self, url: str) -> None:
        self._address = urlsplit(url)
        self._held: list[asyncio.StreamWriter] = []
        self._scrapes: Counter[str] = Counter()

    async def run(self, crowd: Crowd) -> dict[str, object]:
        stalls = [_STALLED_FRAME_MIB - 1] * crowd.stalled
        await asyncio.gather(*map(self._stay_unadmitted, [0] * crowd.silent + stalls))
        unadmitted, self._held = self._held, []
        started_at = monotonic()
        connects = Counter(await asyncio.gather(*(self._call() for _ in range(crowd.connects))))
        connects_s = monotonic() - started_at
        for writer in self._held:
            if not writer.is_closing():
                writer.write(_CLOSE_FRAME)
        paths = itertools.islice(itertools.cycle(SCRAPED_PATHS), crowd.scrapers)
        stop_at = monotonic() + crowd.seconds
        await asyncio.gather(*(self._scrape(path, stop_at) for path in paths))
        for writer in self._held + unadmitted:
            writer.close()
        return {"connects": connects, "connects_s": round(connects_s, 1), "scrapes": self._scrapes}

    @contextlib.asynccontextmanager
    async def _upgrading(
        self, route: str
    ) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
        async with asyncio.timeout(_ANSWER_TIMEOUT_S):
            reader, writer = await self._connect()
            self._held.append(writer)
            writer.write(self._request(route, _UPGRADE))
            yield reader, writer

    async def _call(self) -> str:
        """Return "admitted", "waiting", an error's code, an HTTP status, or how it failed."""
        try:
            async with self._upgrading(_CALL_ROUTE) as (reader, writer):
                if (status := _status_in(await reader.readuntil(b"\r\n\r\n"))) != "101":
                    return status
                received = b""
                while not (outcome := _OUTCOME.search(received)):
                    if not (data := await reader.read(KIB)):
                        raise EOFError
                    received += data
                if outcome[2]:
                    writer.write(_CLOSE_FRAME)
                    writer.close()
                return (
                    "admitted" if outcome[1] == b"created" else (outcome[1] or outcome[2]).decode()
                )
        except _FAILURES as error:
            return _name_of(error)

    async def _stay_unadmitted(self, sent_mib: int) -> None:
        with contextlib.suppress(*_FAILURES):
            async with self._upgrading(_CLIENT_FIRST_ROUTE) as (reader, writer):
                await reader.readuntil(b"\r\n\r\n")
                if sent_mib:
                    writer.write(struct.pack(">BBQI", 0x82, 0xFF, _STALLED_FRAME_MIB * MIB, 0))
                for _ in range(sent_mib):
                    if not writer.is_closing():
                        writer.write(bytes(MIB))
                        await writer.drain()

    async def _scrape(self, path: str, stop_at: float) -> None:
        while monotonic() < stop_at:
            try:
                async with asyncio.timeout(stop_at - monotonic() + _ANSWER_TIMEOUT_S):
                    await self._scrape_on_one_connection(self._request(path), stop_at)
            except _FAILURES as error:
                self._scrapes[_name_of(error)] += 1
                await asyncio.sleep(_RETRY_PAUSE_S)

    async def _scrape_on_one_connection(self, request: bytes, stop_at: float) -> None:
        reader, writer = await self._connect()
        with contextlib.closing(writer):
            while not writer.is_closing():
                writer.write(request)
                head = await reader.readuntil(b"\r\n\r\n")
                if length := _CONTENT_LENGTH.search(head):
                    await reader.readexactly(int(length[1]))
                else:
                    await reader.readuntil(b"0\r\n\r\n")
                self._scrapes[_status_in(head)] += 1
                if monotonic() >= stop_at or b"connection: close" in head:
                    return

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        return await asyncio.open_connection(self._address.hostname, self._address.port)

    def _request(self, target: str, headers: str = "") -> bytes:
        return f"GET {target} HTTP/1.1\r\nHost: {self._address.netloc}\r\n{headers}\r\n".encode()


def _status_in(head: bytes) -> str:
    return head.split(b" ", 2)[1].decode()


def _name_of(failure: Exception) -> str:
    return "unanswered" if isinstance(failure, TimeoutError) else "disconnected"


def main() -> None:
    parser = argparse.ArgumentParser(description="Send a crowd to a gateway that is open to all.")
    parser.add_argument("url")
    for name, default in asdict(Crowd()).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    flags = vars(parser.parse_args())
    allow_many_sockets()
    print(json.encode_text(uvloop.run(_Generator(flags.pop("url")).run(Crowd(**flags)))))


if __name__ == "__main__":
    main()
