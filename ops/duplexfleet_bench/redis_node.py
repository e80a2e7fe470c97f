"""One Redis process of a benchmark: on loopback, behind a password, and saving nothing."""

import asyncio
import contextlib
import os
import signal
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from duplexfleet.plane.redis.connection import Argument, PipelinedConnection
from duplexfleet.plane.redis.keys import Keys
from duplexfleet.plane.redis.server import RedisServer
from duplexfleet.process.tasks import running
from duplexfleet_bench.harness import HOST
from duplexfleet_bench.waiting import until
from duplexfleet_ops.launch.child import Child

# Sentinel and a cluster's nodes answer nobody while they save their configuration, which on a busy
# disk takes seconds.
_IN_MEMORY = "/dev/shm" if Path("/dev/shm").is_dir() else None


@contextlib.contextmanager
def redis_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="duplexfleet-", dir=_IN_MEMORY) as folder:
        yield Path(folder)


class RedisNode:
    """It keeps its port and its files in `folder` from one `start` to the next, but not its data.

    Any local user can reach a TCP port, which is why there is a password. Whoever starts a node
    must `kill` it. A command that fails raises `RedisUnavailableError`.
    """

    child: Child  # It is set by `start`.

    def __init__(self, server: str, folder: Path, port: int, password: str) -> None:
        self.port = port
        self.socket_path = folder / f"{port}.sock"
        self._server, self._folder, self._password = server, folder, password

    @property
    def is_running(self) -> bool:
        return hasattr(self, "child") and self.child.status is None

    async def start(self, *lines: str) -> None:
        """Return once it answers. `lines` are added to its configuration."""
        dump = f"{self.port}.rdb"
        # A replica saves its first sync to this file, which a restart must not load.
        (self._folder / dump).unlink(missing_ok=True)
        common = ['save ""', f"dbfilename {dump}", "repl-diskless-sync-delay 0"]
        common += f'unixsocket "{self.socket_path}"', f"masterauth {self._password}"
        await self._start([*common, *lines])

    async def start_as_sentinel(self) -> None:
        await self._start([], "--sentinel")

    async def kill(self) -> None:
        """Only SIGKILL ends a frozen process."""
        if self.is_running:
            self.child.send(signal.SIGKILL)
            await self.child.exited()

    async def ask(self, *command: Argument) -> Any:
        async with self.connect() as connection:
            return await connection.command(*command)

    async def info(self, section: str) -> dict[str, str]:
        lines = (await self.ask("INFO", section)).decode().splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)

    async def used_bytes(self) -> int:
        """Its memory, as far as it counts towards `maxmemory`."""
        info = await self.info("memory")
        return int(info["used_memory"]) - int(info["mem_not_counted_for_evict"])

    async def cut(self, is_chosen: Callable[[str], bool]) -> None:
        """Close the clients' connections whose names are chosen, all in one pipeline.

        A replica's, which has the flag "S", stays open.
        """
        async with self.connect() as connection:
            lines = (await connection.command("CLIENT", "LIST")).decode().splitlines()
            clients = [dict(field.split("=", 1) for field in line.split()) for line in lines]
            ids = [c["id"] for c in clients if "S" not in c["flags"] and is_chosen(c["name"])]
            await asyncio.gather(*(connection.command("CLIENT", "KILL", "ID", i) for i in ids))

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[PipelinedConnection]:
        """Unlike `open_connection`, this accepts a Sentinel, and never leads to another node."""
        server = RedisServer(f"redis://:{self._password}@{HOST}:{self.port}")
        connection = PipelinedConnection(server, Keys(""))
        async with contextlib.aclosing(server), running(connection.run()):
            yield connection

    async def _start(self, lines: Sequence[str], *flags: str) -> None:
        config = self._folder / f"{self.port}.conf"
        basics = [f"bind {HOST}", f"port {self.port}", f"requirepass {self._password}"]
        config.write_text("\n".join([*basics, *lines, ""]))
        files = ["--dir", str(self._folder), "--logfile", f"{self.port}.log"]
        self.child = Child("redis", [self._server, str(config), *flags, *files], os.environ)
        await until("Redis to start", self._answers)

    async def _answers(self) -> bool:
        try:  # Probe with plain TCP, since `ask` would log each refused connection.
            (await asyncio.open_connection(HOST, self.port))[1].close()
        except OSError:
            return False
        return bool(await self.ask("PING"))
