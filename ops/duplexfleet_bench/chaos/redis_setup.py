"""What a chaos run needs of its Redis, whether that has a Sentinel or is a cluster."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from duplexfleet_bench.redis_node import RedisNode


class RedisSetup(Protocol):
    """Owns the Redis processes from `start` until `aclose`, and does the faults that both sorts of
    setup have. On a cluster, a fault of "the primary" hits one of them."""

    @property
    def url(self) -> str: ...

    async def start(self) -> None: ...

    async def aclose(self) -> None: ...

    async def restore(self) -> None:
        """Return when every primary has a replica that could take over."""

    async def add_address(self, name: str) -> str:
        """Return another URL, whose users `unreachable_at` can cut off."""

    async def primaries(self) -> Sequence[RedisNode]: ...

    async def cut_connections(self) -> None:
        """Close the fleet's connections, and none between Redis's own processes."""

    async def fail_over(self) -> None:
        """Kill the primary, and return when its replica has taken over."""

    async def switch_over(self) -> None:
        """A planned failover, which the old primary outlives."""

    def down(self) -> AbstractAsyncContextManager[None]:
        """Kill the primary, and start it empty after the block. Its replica is killed too, or the
        outage would become a failover, and no data would be lost."""

    def unreachable_at(self, address: str) -> AbstractAsyncContextManager[None]:
        """Close the connections that were made through `address`, and let no new one work."""
