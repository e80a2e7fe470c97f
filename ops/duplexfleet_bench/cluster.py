"""A private Redis Cluster on loopback, and what an operator does to one."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import NamedTuple

from duplexfleet.plane.redis.cluster import slot_of
from duplexfleet.plane.redis.keys import CONTROL, LAYOUT
from duplexfleet_bench.harness import HOST, free_ports
from duplexfleet_bench.redis_node import RedisNode
from duplexfleet_bench.waiting import until

CONTROL_SLOT = slot_of(CONTROL)

_SLOTS = 16_384
_KEYS_PER_MIGRATE = 10  # As in `redis-cli --cluster reshard`.
_MIGRATE_TIMEOUT_MS = 60_000
_HEALTHY_FLAGS = {"myself", "master", "slave"}


class _Role(NamedTuple):
    """One line of CLUSTER NODES."""

    is_healthy: bool
    primary_id: str  # It is "-" for a primary.
    slots: list[str]


class ClusterNode(RedisNode):
    """A node that is started again finds its id and its former role in the file that it kept."""

    id = ""  # It is set by `start`.

    def __init__(self, server: str, folder: Path, password: str, config: Sequence[str]) -> None:
        port, self.bus_port = free_ports(2)
        super().__init__(server, folder, port, password)
        self._shared_config = config  # It may have grown by the next `start`.
        self._own_config = [
            "cluster-enabled yes",
            f"cluster-port {self.bus_port}",
            f"cluster-config-file {port}.nodes",
            "cluster-require-full-coverage no",
            # A primary that has given its last slot away would otherwise become a replica.
            "cluster-allow-replica-migration no",
        ]

    async def start(self, *lines: str) -> None:
        await super().start(*self._own_config, *self._shared_config, *lines)
        self.id = (await self.ask("CLUSTER", "MYID")).decode()

    async def roles(self) -> dict[str, _Role]:
        """Of every node that this one knows, by id."""
        rows = map(str.split, (await self.ask("CLUSTER", "NODES")).decode().splitlines())
        return {
            row[0]: _Role(set(row[2].split(",")) <= _HEALTHY_FLAGS, row[3], row[8:]) for row in rows
        }

    async def is_primary(self) -> bool:
        return (await self.info("replication"))["role"] == "master"

    async def is_serving(self) -> bool:
        link = (await self.info("replication")).get("master_link_status", "up")
        return link == "up" and b"cluster_state:ok" in await self.ask("CLUSTER", "INFO")

    async def session_ids(self) -> set[str]:
        """Of its sessions, open or still kept."""
        keys = await self.ask("KEYS", "*:" + LAYOUT["session"].format("*"))
        return {key.decode().partition("}:")[2].split(":")[1] for key in keys}


class PrivateCluster:
    """Owns its nodes' processes, from `start` until `aclose`. They start with `config`.

    It remembers no roles, because a cluster may fail over by itself. Its methods expect every node
    to be running, and a wait that does not end raises `RunError`.
    """

    def __init__(self, server: str, folder: Path) -> None:
        self.nodes: list[ClusterNode] = []
        self.config: list[str] = []
        self.password = secrets.token_hex(16)
        self._server, self._folder = server, folder

    def url(self, user: str = "") -> str:
        addresses = ",".join(f"{HOST}:{node.port}" for node in self.nodes)
        return f"redis+cluster://{user}:{self.password}@{addresses}"

    async def start(self, primaries: int, has_replicas: bool = False) -> None:
        """The first of `nodes` are then the primaries, which share the slots equally."""
        for number in range(primaries):
            first, end = (_SLOTS * n // primaries for n in (number, number + 1))
            node = await self._start_node()
            await node.ask("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            await node.ask("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
        replicas = [await self._start_node() for _ in range(primaries if has_replicas else 0)]
        await self._introduce(self.nodes)
        for primary, replica in zip(self.nodes, replicas, strict=False):
            await replica.ask("CLUSTER", "REPLICATE", primary.id)
        await self.settled()

    async def aclose(self) -> None:
        await asyncio.gather(*(node.kill() for node in self.nodes))

    async def add_primary(self) -> ClusterNode:
        """It has no slots yet."""
        node = await self._start_node()
        await self._introduce([node])
        await self.settled()
        return node

    async def remove(self, node: ClusterNode) -> None:
        """It must have no slots left."""
        self.nodes.remove(node)
        await node.kill()

        async def is_forgotten() -> bool:
            # From Redis 7.2 on, nodes pass this on, and one that has heard refuses the command.
            knowing = [other for other in self.nodes if node.id in await other.roles()]
            for other in knowing:
                await other.ask("CLUSTER", "FORGET", node.id)
            return not knowing

        await until("the cluster to forget a node", is_forgotten)

    async def settled(self) -> None:
        """Return when all nodes agree on roles and slots, and every replica is in step."""

        async def is_settled() -> bool:
            first, *others = [await node.roles() for node in self.nodes]
            return (
                all(roles == first for roles in others)
                and all(role.is_healthy for role in first.values())
                and all([await node.is_serving() for node in self.nodes])
            )

        await until("the cluster's nodes to agree", is_settled)

    async def primaries(self) -> list[ClusterNode]:
        return [node for node in self.nodes if await node.is_primary()]

    async def owner(self, slot: int) -> ClusterNode:
        ranges = await self.nodes[0].ask("CLUSTER", "SLOTS")
        port = next(primary[1] for first, last, primary, *_ in ranges if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)

    async def replica_of(self, primary: ClusterNode) -> ClusterNode:
        roles = await primary.roles()
        return next(node for node in self.nodes if roles[node.id].primary_id == primary.id)

    async def move_slot(self, slot: int, target: ClusterNode) -> None:
        async with self.moving_slot(slot, target):
            pass

    @contextlib.asynccontextmanager
    async def moving_slot(self, slot: int, target: ClusterNode) -> AsyncIterator[None]:
        """Move a slot with the commands of `redis-cli --cluster reshard`. The block runs when half
        of its keys have moved."""
        source = await self.owner(slot)
        await target.ask("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
        await source.ask("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
        count = await source.ask("CLUSTER", "COUNTKEYSINSLOT", slot)
        await self._migrate(slot, source, target, keys_to_leave=count // 2)
        yield
        await self._migrate(slot, source, target, keys_to_leave=0)
        for node in dict.fromkeys([target, source, *await self.primaries()]):
            await node.ask("CLUSTER", "SETSLOT", slot, "NODE", target.id)
        await self.settled()

    async def _migrate(
        self, slot: int, source: ClusterNode, target: ClusterNode, keys_to_leave: int
    ) -> None:
        migrate = "MIGRATE", HOST, target.port, "", 0, _MIGRATE_TIMEOUT_MS, "AUTH", self.password
        async with source.connect() as connection:
            ask = connection.command
            while (excess := await ask("CLUSTER", "COUNTKEYSINSLOT", slot) - keys_to_leave) > 0:
                count = min(excess, _KEYS_PER_MIGRATE)
                if keys := await ask("CLUSTER", "GETKEYSINSLOT", slot, count):
                    await ask(*migrate, "KEYS", *keys)

    async def _start_node(self) -> ClusterNode:
        self.nodes.append(
            node := ClusterNode(self._server, self._folder, self.password, self.config)
        )
        await node.start()
        return node

    async def _introduce(self, newcomers: Sequence[ClusterNode]) -> None:
        """Each pair is introduced, because gossip would take seconds."""
        for node in newcomers:
            for other in self.nodes[: self.nodes.index(node)]:
                await node.ask("CLUSTER", "MEET", HOST, other.port, other.bus_port)

        async def all_have_met() -> bool:
            ids = {node.id for node in self.nodes}
            return all([(await node.roles()).keys() == ids for node in self.nodes])

        await until("the cluster's nodes to meet", all_have_met)
