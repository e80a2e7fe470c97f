"""A primary, its replica and a Sentinel, on loopback and saving nothing."""

import asyncio
import contextlib
import os
import secrets
import signal
import socket
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from duplexfleet.plane.redis.connection import Argument, PipelinedConnection, as_fields
from duplexfleet.plane.redis.keys import Keys
from duplexfleet.plane.redis.server import RedisServer
from duplexfleet.process.tasks import running
from duplexfleet_bench.harness import HOST
from duplexfleet_bench.waiting import until
from duplexfleet_ops.launch.child import Child

DOWN_AFTER_S = 1.0  # Of silence, before Sentinel gives up on the primary.
_SERVICE = "chaos"


class SentinelSetup:
    """The three Redis processes of a chaos run, and the faults that can be done to them.

    A process finds the primary through Sentinel, at `url`, or at an address from `add_address`. An
    address is a symbolic link to the primary's unix socket. Like a name in DNS, it can move while
    the connections that were made through it stay open.

    Sentinel needs TCP, which any local user can reach, so all three have a password. The caller
    kills `children` at the end.
    """

    def __init__(self, server: str, folder: Path, ports: list[int]) -> None:
        self._primary, self._replica, self._sentinel = ports
        self._server = server
        self._folder = folder
        self._password = secret = secrets.token_hex(16)
        self._children: dict[int, Child] = {}
        self._addresses: list[str] = []
        self._needs_new_replica = True
        address = f"{HOST}:{self._sentinel}"
        self.url = f"redis+sentinel://:{secret}@{address}/{_SERVICE}?sentinel_password={secret}"

    @property
    def children(self) -> list[Child]:
        return list(self._children.values())

    def add_address(self, name: str) -> str:
        """Return a URL that leads to the primary without Sentinel."""
        self._addresses.append(name)
        self._point(name, self._socket_path(self._primary))
        return f"unix://:{self._password}@{self._folder / name}?client_name={name}"

    async def start(self) -> None:
        await self.start_primary()
        await self._start(self._sentinel, [], "--sentinel")
        await self.restore()

    async def start_primary(self) -> None:
        await self._start_node(self._primary)

    async def restore(self) -> None:
        """Return when there is a replica that Sentinel could promote."""
        if not self._needs_new_replica:
            return
        if former := self._children.get(self._replica):
            former.send(signal.SIGKILL)
            await former.exited()
        await self._start_node(self._replica, f"replicaof {HOST} {self._primary}")
        await until("the replica to be in step", self._is_replicating)
        await self._monitor_again()
        await until("Sentinel to find the replica", self._can_fail_over)
        self._needs_new_replica = False

    async def cut_connections(self) -> None:
        """Close all but Sentinel's. A full Redis 8.8 would not let it subscribe again, and it
        would then start a failover that the addresses know nothing of."""
        await self._cut(self._primary, lambda name: not name.startswith("sentinel-"))

    async def kill_both(self) -> None:
        """Kill the replica too, or the outage would become a failover, and no data would be
        lost."""
        self._needs_new_replica = True
        for port in (self._replica, self._primary):
            self._children[port].send(signal.SIGKILL)
        for port in (self._replica, self._primary):
            await self._children[port].exited()

    async def fail_over(self) -> None:
        self._children[self._primary].send(signal.SIGKILL)
        await self._follow_sentinel()

    async def switch_over(self) -> None:
        """A planned switch. The old primary lives on, and takes writes until `restore`."""
        await self._ask(self._sentinel, "SENTINEL", "FAILOVER", _SERVICE)
        await self._follow_sentinel()
        # A proxy that follows Sentinel closes its connections to the old primary. Nothing else
        # could tell the processes behind it.
        await self._cut(self._replica, lambda name: name in self._addresses)

    async def move_addresses(self) -> None:
        """Fail over as a managed service does: promote the replica, move the addresses to it, and
        make the old primary its replica. No connection is closed."""
        await self._ask(self._replica, "REPLICAOF", "NO", "ONE")
        self._swap_roles()
        self._point_addresses()
        await self._ask(self._replica, "REPLICAOF", HOST, self._primary)
        await self._monitor_again()

    @contextlib.asynccontextmanager
    async def unreachable_at(self, address: str) -> AsyncIterator[None]:
        """Close the connections that were made through `address`, and leave new ones unanswered."""
        silent = self._folder / "silent.sock"
        silent.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(silent))
            listener.listen()
            self._point(address, silent)
            try:
                await self._cut(self._primary, lambda name: name == address)
                yield
            finally:
                self._point_addresses()

    async def used_bytes(self) -> int:
        """The primary's memory, as far as it counts towards `maxmemory`."""
        lines = (await self._ask(self._primary, "INFO", "memory")).decode().splitlines()
        info = dict(line.split(":", 1) for line in lines if ":" in line)
        return int(info["used_memory"]) - int(info["mem_not_counted_for_evict"])

    @contextlib.asynccontextmanager
    async def limited_to(self, max_bytes: int) -> AsyncIterator[None]:
        await self._ask(self._primary, "CONFIG", "SET", "maxmemory", max_bytes)
        yield
        await self._ask(self._primary, "CONFIG", "SET", "maxmemory", 0)

    async def _follow_sentinel(self) -> None:
        self._swap_roles()
        await until("Sentinel to promote the replica", self._has_switched)
        self._point_addresses()

    def _swap_roles(self) -> None:
        self._primary, self._replica = self._replica, self._primary
        self._needs_new_replica = True

    def _socket_path(self, port: int) -> Path:
        return self._folder / f"{port}.sock"

    def _point_addresses(self) -> None:
        for address in self._addresses:
            self._point(address, self._socket_path(self._primary))

    def _point(self, address: str, target: Path) -> None:
        """The link is replaced in one step, so that no process finds it missing."""
        link = self._folder / "next-address"
        link.symlink_to(target)
        link.replace(self._folder / address)

    async def _cut(self, port: int, is_chosen: Callable[[str], bool]) -> None:
        """Close the clients' connections whose names are chosen, all in one pipeline.

        A replica's, which has the flag "S", stays open.
        """
        async with self._connect(port) as connection:
            lines = (await connection.command("CLIENT", "LIST")).decode().splitlines()
            clients = [dict(field.split("=", 1) for field in line.split()) for line in lines]
            ids = [c["id"] for c in clients if "S" not in c["flags"] and is_chosen(c["name"])]
            await asyncio.gather(*(connection.command("CLIENT", "KILL", "ID", i) for i in ids))

    async def _monitor_again(self) -> None:
        """Make Sentinel forget the service and monitor it again.

        Otherwise it would look for new replicas only every 10 s, and would pause after a failover
        that it had tried in vain. The commands go in one pipeline, so no client finds the service
        missing.
        """
        options: list[Argument] = ["auth-pass", self._password, "failover-timeout", 5000]
        options += "down-after-milliseconds", round(DOWN_AFTER_S * 1000)
        async with self._connect(self._sentinel) as connection:
            is_known = bool(await connection.command("SENTINEL", "MASTERS"))
            commands: list[list[Argument]] = [["REMOVE", _SERVICE]] if is_known else []
            commands += ["MONITOR", _SERVICE, HOST, self._primary, 1], ["SET", _SERVICE, *options]
            await asyncio.gather(*(connection.command("SENTINEL", *words) for words in commands))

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
        # A replica saves its first sync to this file, which a restart must not load.
        (self._folder / dump).unlink(missing_ok=True)
        common = ['save ""', f"dbfilename {dump}", "repl-diskless-sync-delay 0"]
        common.append(f'unixsocket "{self._socket_path(port)}"')
        await self._start(port, [*common, f"masterauth {self._password}", *lines])

    async def _start(self, port: int, lines: list[str], *flags: str) -> None:
        config = self._folder / f"{port}.conf"
        basics = [f"bind {HOST}", f"port {port}", f"requirepass {self._password}"]
        config.write_text("\n".join([*basics, *lines, ""]))
        files = ["--dir", str(self._folder), "--logfile", f"{port}.log"]
        command = [self._server, str(config), *flags, *files]
        self._children[port] = Child("redis", command, os.environ)

        async def answers() -> bool:
            try:  # Probe with plain TCP, since `_ask` would log each refused connection.
                (await asyncio.open_connection(HOST, port))[1].close()
            except OSError:
                return False
            return bool(await self._ask(port, "PING"))

        await until("Redis to start", answers)

    async def _ask(self, port: int, *command: Argument) -> Any:
        async with self._connect(port) as connection:
            return await connection.command(*command)

    def _connect(self, port: int) -> contextlib.AbstractAsyncContextManager[PipelinedConnection]:
        return connection_to(f"redis://:{self._password}@{HOST}:{port}", "")


@contextlib.asynccontextmanager
async def connection_to(url: str, prefix: str) -> AsyncIterator[PipelinedConnection]:
    """Unlike `open_connection`, this accepts a Sentinel, and a server that is not up."""
    server = RedisServer(url)
    connection = PipelinedConnection(server, Keys(prefix))
    async with contextlib.aclosing(server), server.following_primaries(), running(connection.run()):
        yield connection
