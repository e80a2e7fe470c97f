"""Which primary of a Redis Cluster serves which of the fleet's keys."""

import asyncio
import functools
import itertools
import math
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import RedisError

from duplexfleet.plane.redis.keys import CONTROL, PARTITIONS
from duplexfleet.process.tasks import raise_if_cancelling, wait_up_to

Address = tuple[str, int]

_REFRESH_EVERY_S = 2.0
_MIN_REFRESH_GAP_S = 0.1
_AVOID_FAILED_S = 3.0  # For this long after a node has failed, new sessions go to the others.
_AVOID_FULL_S = 10.0  # And for this long after it has had no memory for one.
# In a cluster with more nodes than this, each process asks one of its own choice for the map. The
# thousands of processes of such a fleet would otherwise all ask the first node in their URL.
_MAX_NODES_TO_ASK_SEED = 16
# A gateway's frames share commands only within a partition, and it holds connections to each
# primary that it uses. So in a large cluster it keeps to a few, which are its own random choice.
_PRIMARIES_PER_GATEWAY = 8


@functools.cache
def slot_of(tag: str) -> int:
    return key_slot(tag.encode())


class SlotMap:
    """The primary of each hash slot, as the cluster last told it. The cluster decides all of it.

    `ask` returns one node's reply to CLUSTER SLOTS. While `run` runs, the map is read again every
    few seconds, and at once after a failure. If no node answers, it stays as it was.
    """

    def __init__(
        self,
        seeds: Iterable[Address],
        ask: Callable[[Address], Awaitable[Any]],
        on_change: Callable[[], None],
    ) -> None:
        self._seeds = list(seeds)
        self._ask, self._on_change = ask, on_change
        self._nodes = deque(self._seeds)  # The first is the one to ask.
        self._owners: list[Address | None] = [None] * REDIS_CLUSTER_HASH_SLOTS
        self._first_partitions: dict[Address, str] = {}
        self._avoided_until: dict[Address, float] = {}
        self._is_stale = asyncio.Event()
        self._has_changed = asyncio.Event()
        self._salt = random.getrandbits(32)
        self._sessions = itertools.count(self._salt)

    @property
    def primaries(self) -> dict[Address, str]:
        """Each primary that serves a partition, with the first of its partitions."""
        return self._first_partitions

    def owner(self, tag: str) -> Address:
        """For a slot without a primary this is any node, which will refuse the command."""
        return self._owners[slot_of(tag)] or self._nodes[0]

    def choose_partition(self) -> str:
        """The partition for a new session. The primaries take turns.

        Every gateway takes the same partition of a primary, so that a worker's frames for that
        primary share a command too.
        """
        now, primaries = time.monotonic(), self._first_partitions
        healthy = [a for a in primaries if self._avoided_until.get(a, -math.inf) < now]
        ranked = sorted(healthy or primaries, key=lambda address: hash((self._salt, address)))
        if not (used := ranked[:_PRIMARIES_PER_GATEWAY]):
            return PARTITIONS[0]
        return primaries[used[next(self._sessions) % len(used)]]

    def on_failure(self, address: Address) -> None:
        self._avoided_until[address] = time.monotonic() + _AVOID_FAILED_S
        self._is_stale.set()

    def on_full(self, tag: str) -> None:
        self._avoided_until[self.owner(tag)] = time.monotonic() + _AVOID_FULL_S

    def follow_redirection(self, refusal: str, refused_by: Address) -> bool:
        """Return whether `refusal` names a slot's new primary, which the map then has."""
        kind, *words = refusal.split()
        if kind != "MOVED":
            return False
        host, _, port = words[1].rpartition(":")
        owners = list(self._owners)
        owners[int(words[0])] = host or refused_by[0], int(port)
        self._use(owners)
        self._is_stale.set()
        return True

    async def wait_for_move(self, tag: str, address: Address) -> None:
        while self.owner(tag) == address:
            await self._has_changed.wait()

    async def refresh(self) -> bool:
        """Return whether any node answered."""
        for address in list(self._nodes):
            try:
                ranges = await self._ask(address)
            except (RedisError, OSError):
                self._nodes.rotate(-1)
                continue
            self._read(ranges, address)
            return True
        return False

    async def run(self) -> None:
        while True:
            has_failed = await wait_up_to(self._is_stale, _REFRESH_EVERY_S)
            self._is_stale.clear()
            known = self._owners
            if await self.refresh() and has_failed and self._owners is known:
                # This node may be cut off from the others, and so not know of a failover.
                self._nodes.rotate(-1)
            raise_if_cancelling()
            await asyncio.sleep(_MIN_REFRESH_GAP_S)

    def _read(self, ranges: list[Any], asked: Address) -> None:
        owners: list[Address | None] = [None] * REDIS_CLUSTER_HASH_SLOTS
        known = set(self._seeds)
        for first, last, *nodes in ranges:
            # A node that gives no host is on the host that was asked.
            addresses = [(host.decode() if host else asked[0], port) for host, port, *_ in nodes]
            owners[first : last + 1] = addresses[:1] * (last + 1 - first)
            known.update(addresses)
        kept = [address for address in self._nodes if address in known]
        self._nodes = deque([*kept, *known.difference(kept)])
        if len(known) > _MAX_NODES_TO_ASK_SEED and (len(known) > len(kept) or not self.primaries):
            self._nodes.rotate(random.randrange(len(known)))
        self._avoided_until = {a: at for a, at in self._avoided_until.items() if a in known}
        self._use(owners)

    def _use(self, owners: list[Address | None]) -> None:
        if owners == self._owners:
            return
        self._owners = owners
        # No session is put in control's hash slot, so a primary that has only that gets no frames.
        tags = (tag for tag in reversed(PARTITIONS) if slot_of(tag) != slot_of(CONTROL))
        by_partition = ((owners[slot_of(tag)], tag) for tag in tags)
        self._first_partitions = {owner: tag for owner, tag in by_partition if owner}
        self._has_changed.set()
        self._has_changed = asyncio.Event()
        self._on_change()
