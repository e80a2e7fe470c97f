"""A primary, its replica and a Sentinel, on loopback and saving nothing."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import AsyncIterator
from pathlib import Path

from duplexfleet.plane.redis.connection import Argument, as_fields
from duplexfleet_bench.harness import HOST, free_ports
from duplexfleet_bench.redis_node import RedisNode
from duplexfleet_bench.waiting import until

DOWN_AFTER_S = 1.0  # Of silence, before Sentinel gives up on the primary.
_SERVICE = "chaos"


class SentinelSetup:
    """A `RedisSetup` with one primary.

    A process finds the primary through Sentinel, at `url`, or at an address from `add_address`. An
    address is a symbolic link to the primary's unix socket. Like a name in DNS, it can move while
    the connections that were made through it stay open.
    """

    def __init__(self, server: str, folder: Path) -> None:
        self._folder = folder
        self._password = secret = secrets.token_hex(16)
        nodes = (RedisNode(server, folder, port, secret) for port in free_ports(3))
        self._primary, self._replica, self._sentinel = nodes
        self._addresses: list[str] = []
        self._needs_new_replica = True
        address = f"{HOST}:{self._sentinel.port}"
        self.url = f"redis+sentinel://:{secret}@{address}/{_SERVICE}?sentinel_password={secret}"

    async def start(self) -> None:
        await self._primary.start()
        await self._sentinel.start_as_sentinel()
        await self.restore()

    async def aclose(self) -> None:
        await asyncio.gather(self._primary.kill(), self._replica.kill(), self._sentinel.kill())

    async def restore(self) -> None:
        """Return when there is a replica that Sentinel could promote."""
        if not self._needs_new_replica:
            return
        await self._replica.kill()
        await self._replica.start(f"replicaof {HOST} {self._primary.port}")
        await until("the replica to be in step", self._is_replicating)
        await self._monitor_again()
        await until("Sentinel to find the replica", self._can_fail_over)
        self._needs_new_replica = False

    async def add_address(self, name: str) -> str:
        """Return a URL that leads to the primary without Sentinel."""
        self._addresses.append(name)
        self._point(name, self._primary.socket_path)
        return f"unix://:{self._password}@{self._folder / name}?client_name={name}"

    async def primaries(self) -> list[RedisNode]:
        return [self._primary]

    async def cut_connections(self) -> None:
        """Close all but Sentinel's. A full Redis 8.8 would not let it subscribe again, and it
        would then start a failover that the addresses know nothing of."""
        await self._primary.cut(lambda name: not name.startswith("sentinel-"))

    @contextlib.asynccontextmanager
    async def down(self) -> AsyncIterator[None]:
        self._needs_new_replica = True
        await asyncio.gather(self._replica.kill(), self._primary.kill())
        yield
        await self._primary.start()

    async def fail_over(self) -> None:
        await self._primary.kill()
        await self._follow_sentinel()

    async def switch_over(self) -> None:
        """A planned switch. The old primary lives on, and takes writes until `restore`."""
        await self._sentinel.ask("SENTINEL", "FAILOVER", _SERVICE)
        await self._follow_sentinel()
        # A proxy that follows Sentinel closes its connections to the old primary. Nothing else
        # could tell the processes behind it.
        await self._replica.cut(lambda name: name in self._addresses)

    async def move_addresses(self) -> None:
        """Fail over as a managed service does: promote the replica, move the addresses to it, and
        make the old primary its replica. No connection is closed."""
        await self._replica.ask("REPLICAOF", "NO", "ONE")
        self._swap_roles()
        self._point_addresses()
        await self._replica.ask("REPLICAOF", HOST, self._primary.port)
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
                await self._primary.cut(lambda name: name == address)
                yield
            finally:
                self._point_addresses()

    async def _follow_sentinel(self) -> None:
        self._swap_roles()
        await until("Sentinel to promote the replica", self._has_switched)
        self._point_addresses()

    def _swap_roles(self) -> None:
        self._primary, self._replica = self._replica, self._primary
        self._needs_new_replica = True

    def _point_addresses(self) -> None:
        for address in self._addresses:
            self._point(address, self._primary.socket_path)

    def _point(self, address: str, target: Path) -> None:
        """The link is replaced in one step, so that no process finds it missing."""
        link = self._folder / "next-address"
        link.symlink_to(target)
        link.replace(self._folder / address)

    async def _monitor_again(self) -> None:
        """Make Sentinel forget the service and monitor it again.

        Otherwise it would look for new replicas only every 10 s, and would pause after a failover
        that it had tried in vain. The commands go in one pipeline, so no client finds the service
        missing.
        """
        options: list[Argument] = ["auth-pass", self._password, "failover-timeout", 5000]
        options += "down-after-milliseconds", round(DOWN_AFTER_S * 1000)
        async with self._sentinel.connect() as connection:
            is_known = bool(await connection.command("SENTINEL", "MASTERS"))
            commands: list[list[Argument]] = [["REMOVE", _SERVICE]] if is_known else []
            commands += (
                ["MONITOR", _SERVICE, HOST, self._primary.port, 1],
                ["SET", _SERVICE, *options],
            )
            await asyncio.gather(*(connection.command("SENTINEL", *words) for words in commands))

    async def _is_replicating(self) -> bool:
        return b"master_link_status:up" in await self._replica.ask("INFO", "replication")

    async def _can_fail_over(self) -> bool:
        replicas = map(as_fields, await self._sentinel.ask("SENTINEL", "REPLICAS", _SERVICE))
        return any(r["flags"] == "slave" and r["master-link-status"] == "ok" for r in replicas)

    async def _has_switched(self) -> bool:
        primary = as_fields(await self._sentinel.ask("SENTINEL", "MASTER", _SERVICE))
        return int(primary["port"]) == self._primary.port
