"""Whether Redis can serve the fleet now. Start-up, `/ready`, the metrics and `doctor` all ask."""

import asyncio
from dataclasses import dataclass
from typing import Literal

from duplexfleet.plane.redis.cluster import Address
from duplexfleet.plane.redis.connection import PipelinedConnection, RedisUnavailableError
from duplexfleet.plane.redis.keys import CONTROL
from duplexfleet.plane.redis.scripts import Script

PROBE = Script("redis", "probe")

_OTHER_PRIMARY_TIMEOUT_S = 1.0


@dataclass(frozen=True)
class RedisCondition:
    # `redis_refused` is a Redis that answers, but not as the fleet needs: it is a replica, cannot
    # save to disk, or has an ACL that forbids something. `redis_full` still serves open sessions.
    status: Literal["ok", "redis_full", "redis_refused", "redis_unavailable"]
    message: str = ""
    memory_ratio: float = 0.0  # Of `maxmemory`. It is 0 if Redis never refuses for lack of memory.
    may_only_read: bool = False  # The user may write nothing at all, as one for inspection.

    @property
    def is_writable(self) -> bool:
        return self.status in ("ok", "redis_full")


async def read_condition(
    connection: PipelinedConnection, is_dry_run: bool = False
) -> RedisCondition:
    """Make a write and a publication, as the scripts do. A failure is returned, not raised.

    With `is_dry_run`, nothing is written: Redis is asked whether it would allow that.
    """
    try:
        reply = await connection.script(PROBE, int(is_dry_run))
    except RedisUnavailableError as error:
        if error.refusal is None:
            return RedisCondition("redis_unavailable", error.message)
        return RedisCondition("redis_refused", f"Redis refuses to run scripts ({error.refusal})")
    refused, may_write, is_full, used_bytes, max_bytes = reply
    if refused:
        message = f"Redis's ACL forbids {b', '.join(refused).decode()}"
        return RedisCondition("redis_refused", message, may_only_read=not may_write)
    ratio = used_bytes / max_bytes if max_bytes else 0.0
    if is_full:
        message = f"Redis has used {ratio:.0%} of its maxmemory, so no new session is admitted"
        return RedisCondition("redis_full", message, ratio)
    return RedisCondition("ok", memory_ratio=ratio)


def primaries_of(connection: PipelinedConnection) -> dict[Address, PipelinedConnection]:
    """A view of one shard of each primary, which is control where it can be."""
    if not (cluster := connection.server.cluster):
        return {}
    tags = cluster.primaries | {cluster.owner(CONTROL): CONTROL}
    return {address: connection.shard(tags[address]) for address in sorted(tags)}


async def read_other_conditions(connection: PipelinedConnection) -> list[RedisCondition]:
    """The condition of each of a cluster's primaries but control's, all within one short wait."""

    async def read_briefly(shard: PipelinedConnection) -> RedisCondition:
        try:
            async with asyncio.timeout(_OTHER_PRIMARY_TIMEOUT_S):
                return await read_condition(shard)
        except TimeoutError:
            return RedisCondition("redis_unavailable", "a primary did not answer in time")

    others = (shard for shard in primaries_of(connection).values() if shard.tag != CONTROL)
    return await asyncio.gather(*map(read_briefly, others))
