"""A cluster of three primaries with a replica each, and the faults that can be done to it."""

import asyncio
import contextlib
import logging
import random
import signal
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path

from duplexfleet.plane.redis.cluster import slot_of
from duplexfleet.plane.redis.keys import partition_of
from duplexfleet_bench.cluster import CONTROL_SLOT, ClusterNode, PrivateCluster
from duplexfleet_bench.waiting import until

log = logging.getLogger(__name__)

PRIMARIES = 3
NODE_TIMEOUT_S = 2.0  # Of silence, before the other nodes give up on a primary.


class ClusterSetup:
    """A `RedisSetup` that is a cluster.

    Each sort of fault hits control and the sessions' partitions in turn, control first. The nodes
    tell their own addresses to every client, so an "address" here is a user of its own.
    """

    def __init__(self, server: str, folder: Path, rng: random.Random) -> None:
        self._cluster = PrivateCluster(server, folder)
        self._cluster.config.append(f"cluster-node-timeout {round(NODE_TIMEOUT_S * 1000)}")
        self._rng = rng
        self._turns: Counter[str] = Counter()

    @property
    def url(self) -> str:
        return self._cluster.url()

    async def start(self) -> None:
        await self._cluster.start(PRIMARIES, has_replicas=True)

    async def aclose(self) -> None:
        await self._cluster.aclose()

    async def restore(self) -> None:
        """A primary that has been replaced learns of that as it starts, and becomes a replica."""
        for node in self._cluster.nodes:
            if not node.is_running:
                await node.start()
        await self._cluster.settled()

    async def add_address(self, name: str) -> str:
        rules = "on", f">{self._cluster.password}", "~*", "&*", "+@all"
        self._cluster.config.append(" ".join(["user", name, *rules]))
        for node in self._cluster.nodes:
            await node.ask("ACL", "SETUSER", name, *rules)
        return self._cluster.url(name)

    async def primaries(self) -> list[ClusterNode]:
        return await self._cluster.primaries()

    async def cut_connections(self) -> None:
        await asyncio.gather(*(node.cut(lambda _: True) for node in self._cluster.nodes))

    async def fail_over(self) -> None:
        primary, replica = await self._next_pair("failover")
        await primary.kill()
        await until("the replica to take over", replica.is_primary)

    async def switch_over(self) -> None:
        _, replica = await self._next_pair("planned failover")
        await replica.ask("CLUSTER", "FAILOVER")
        await until("the replica to take over", replica.is_primary)

    @contextlib.asynccontextmanager
    async def down(self) -> AsyncIterator[None]:
        primary, replica = await self._next_pair("loss of data")
        await asyncio.gather(replica.kill(), primary.kill())
        yield
        await primary.start()

    @contextlib.asynccontextmanager
    async def unreachable_at(self, address: str) -> AsyncIterator[None]:
        """Every node refuses that user's password meanwhile."""
        for node in self._cluster.nodes:
            await node.ask("ACL", "SETUSER", address, "off")
            await node.ask("CLIENT", "KILL", "USER", address)
        try:
            yield
        finally:
            for node in self._cluster.nodes:
                await node.ask("ACL", "SETUSER", address, "on")

    @contextlib.asynccontextmanager
    async def frozen(self) -> AsyncIterator[None]:
        """Stop a primary. The block starts when its replica has taken over, and then it wakes."""
        primary, replica = await self._next_pair("freeze")
        primary.child.send(signal.SIGSTOP)
        try:
            await until("the replica to take over", replica.is_primary)
            yield
        finally:
            primary.child.send(signal.SIGCONT)

    async def reshard(self) -> None:
        """Move control's slot and every slot that has a session, each to another primary."""
        for slot in [CONTROL_SLOT, *await self._session_slots()]:
            await self._cluster.move_slot(slot, await self._target_for(slot))

    @contextlib.asynccontextmanager
    async def half_moved(self) -> AsyncIterator[None]:
        """A slot's keys are split between two primaries while the block runs."""
        slot = await self._next_slot("slow move", await self._session_slots())
        async with self._cluster.moving_slot(slot, await self._target_for(slot)):
            yield

    @contextlib.asynccontextmanager
    async def with_another_primary(self) -> AsyncIterator[None]:
        """A new node has control's slot and one with sessions. Then it gives both up, and goes."""
        slots = [CONTROL_SLOT, self._rng.choice(await self._session_slots())]
        added = await self._cluster.add_primary()
        for slot in slots:
            await self._cluster.move_slot(slot, added)
        yield
        for slot in slots:
            await self._cluster.move_slot(slot, await self._target_for(slot))
        await self._cluster.remove(added)

    async def _session_slots(self, but_on: ClusterNode | None = None) -> list[int]:
        ids = [await node.session_ids() for node in await self.primaries() if node is not but_on]
        return sorted({slot_of(partition_of(each)) for on_node in ids for each in on_node})

    async def _target_for(self, slot: int) -> ClusterNode:
        owner = await self._cluster.owner(slot)
        return self._rng.choice([node for node in await self.primaries() if node is not owner])

    async def _next_slot(self, fault: str, session_slots: list[int]) -> int:
        self._turns[fault] += 1
        hits_control = self._turns[fault] % 2 or not session_slots
        log.info("the %s hits %s", fault, "control" if hits_control else "a partition")
        return CONTROL_SLOT if hits_control else self._rng.choice(session_slots)

    async def _next_pair(self, fault: str) -> tuple[ClusterNode, ClusterNode]:
        """A primary and its replica."""
        await self._cluster.settled()
        elsewhere = await self._session_slots(but_on=await self._cluster.owner(CONTROL_SLOT))
        primary = await self._cluster.owner(await self._next_slot(fault, elsewhere))
        return primary, await self._cluster.replica_of(primary)
