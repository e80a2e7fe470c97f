"""A primary, its replica and a Sentinel, on loopback and saving nothing."""

import asyncio
import contextlib
import os
import secrets
import signal
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from duplexfleet.plane.keys import Keys
from duplexfleet.plane.pipe import Argument, Pipe, as_fields
from duplexfleet.plane.server import RedisServer
from duplexfleet.tasks import running
from duplexfleet_ops.bench.harness import HOST
from duplexfleet_ops.bench.waiting import until
from duplexfleet_ops.launch.child import Child

DOWN_AFTER_S = 1.0  # Of silence, before Sentinel gives up on the primary.
_SERVICE = "chaos"


class RedisTrio:
    """Sentinel needs TCP, which any local user can reach, so all three have a password."""

    def __init__(self, server: str, folder: Path, ports: list[int]) -> None:
        self._primary, self._replica, self._sentinel = ports
        self._server = server
        self._folder = folder
        self._password = secret = secrets.token_hex(16)
        self._children: dict[int, Child] = {}
        address = f"{HOST}:{self._sentinel}"
        self.url = f"redis+sentinel://:{secret}@{address}/{_SERVICE}?sentinel_password={secret}"

    @property
    def children(self) -> list[Child]:
        return list(self._children.values())

    async def start(self) -> None:
        await self.start_primary()
        await self._start(self._sentinel, [], "--sentinel")
        await self.restore()

    async def start_primary(self) -> None:
        await self._start_node(self._primary)

    async def restore(self) -> None:
        """Return when there is a replica that Sentinel could promote."""
        replica = self._children.get(self._replica)
        if replica is not None and replica.status is None:
            return
        await self._start_node(self._replica, f"replicaof {HOST} {self._primary}")
        await until("the replica to be in step", self._is_replicating)
        await self._monitor_afresh()
        await until("Sentinel to find the replica", self._can_fail_over)

    async def cut_connections(self) -> None:
        for sort in ("normal", "pubsub"):
            await self._ask(self._primary, "CLIENT", "KILL", "TYPE", sort)

    async def kill_both(self) -> None:
        """With the replica alive, an outage would be a failover and nothing would be forgotten."""
        for port in (self._replica, self._primary):
            self._children[port].send(signal.SIGKILL)
        for port in (self._replica, self._primary):
            await self._children[port].exited()

    async def fail_over(self) -> None:
        self._children[self._primary].send(signal.SIGKILL)
        self._primary, self._replica = self._replica, self._primary
        await until("Sentinel to promote the replica", self._has_switched)

    async def _monitor_afresh(self) -> None:
        """Else Sentinel would look for replicas only every 10 s, and would rest after a failover
        that it had tried in vain. It is one pipeline, so no client sees the gap."""
        options: list[Argument] = ["auth-pass", self._password, "failover-timeout", 5000]
        options += "down-after-milliseconds", round(DOWN_AFTER_S * 1000)
        async with self._pipe(self._sentinel) as pipe:
            is_known = bool(await pipe.command("SENTINEL", "MASTERS"))
            commands: list[list[Argument]] = [["REMOVE", _SERVICE]] if is_known else []
            commands += ["MONITOR", _SERVICE, HOST, self._primary, 1], ["SET", _SERVICE, *options]
            await asyncio.gather(*(pipe.command("SENTINEL", *words) for words in commands))

    async def _is_replicating(self) -> bool:
        return b"master_link_status:up" in await self._ask(self._replica, "INFO", "replication")

    async def _can_fail_over(self) -> bool:
        replicas = map(as_fields, await self._ask(self._sentinel, "SENTINEL", "REPLICAS", _SERVICE))
        return any(r["flags"] == "slave" and r["master-link-status"] == "ok" for r in replicas)

    async def _has_switched(self) -> bool:
        primary = as_fields(await self._ask(self._sentinel, "SENTINEL", "MASTER", _SERVICE))
        return int(primary["port"]) == self._primary

    async def _start_node(self, port: int, *lines: str) -> None:
        dump = f"{port}.rdb"
        (self._folder / dump).unlink(missing_ok=True)  # A replica keeps what it was first sent.
        common = ['save ""', f"dbfilename {dump}", "repl-diskless-sync-delay 0"]
        await self._start(port, [*common, f"masterauth {self._password}", *lines])

    async def _start(self, port: int, lines: list[str], *flags: str) -> None:
        config = self._folder / f"{port}.conf"
        basics = [f"bind {HOST}", f"port {port}", f"requirepass {self._password}"]
        config.write_text("\n".join([*basics, *lines, ""]))
        files = ["--dir", str(self._folder), "--logfile", f"{port}.log"]
        command = [self._server, str(config), *flags, *files]
        self._children[port] = Child("redis", command, os.environ)

        async def answers() -> bool:
            try:  # A pipe would log each refused connection.
                (await asyncio.open_connection(HOST, port))[1].close()
            except OSError:
                return False
            return bool(await self._ask(port, "PING"))

        await until("Redis to start", answers)

    async def _ask(self, port: int, *command: Argument) -> Any:
        async with self._pipe(port) as pipe:
            return await pipe.command(*command)

    def _pipe(self, port: int) -> contextlib.AbstractAsyncContextManager[Pipe]:
        return pipe_to(f"redis://:{self._password}@{HOST}:{port}", "")


@contextlib.asynccontextmanager
async def pipe_to(url: str, prefix: str) -> AsyncIterator[Pipe]:
    """Unlike `open_pipe`, it accepts a Sentinel, and a server that is not up."""
    server = RedisServer(url)
    pipe = Pipe(server, Keys(prefix))
    try:
        async with running(pipe.run()):
            yield pipe
    finally:
        await server.close()
