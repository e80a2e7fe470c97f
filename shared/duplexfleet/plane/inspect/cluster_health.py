"""What each primary of a Redis Cluster says of itself and of the cluster."""

import contextlib
from dataclasses import dataclass, field

from redis.crc import REDIS_CLUSTER_HASH_SLOTS

from duplexfleet.plane.inspect.redis_health import RedisHealth, read_redis_health
from duplexfleet.plane.redis.condition import RedisCondition, primaries_of, read_condition
from duplexfleet.plane.redis.connection import PipelinedConnection, RedisUnavailableError
from duplexfleet.plane.redis.keys import CONTROL


@dataclass(frozen=True)
class PrimaryHealth:
    address: str
    has_shared_keys: bool
    health: RedisHealth
    condition: RedisCondition


@dataclass
class ClusterHealth:
    primaries: list[PrimaryHealth] = field(default_factory=list)  # Those that answered.
    silent_addresses: list[str] = field(default_factory=list)
    unserved_slots: int = 0  # The most that any primary knows of.


async def read_cluster_health(connection: PipelinedConnection) -> ClusterHealth | None:
    """It writes nothing. Without a cluster it returns None."""
    if not connection.server.cluster:
        return None
    cluster = ClusterHealth()
    # They are asked one at a time, or their round trips would include waiting for each other.
    for (host, port), shard in primaries_of(connection).items():
        address = f"{host}:{port}"
        try:
            health = await read_redis_health(shard)
        except RedisUnavailableError:
            cluster.silent_addresses.append(address)
            continue
        condition = await read_condition(shard, is_dry_run=True)
        cluster.primaries.append(PrimaryHealth(address, shard.tag == CONTROL, health, condition))
        with contextlib.suppress(RedisUnavailableError):  # An ACL may forbid it.
            served_slots = int((await shard.info("CLUSTER", "INFO"))["cluster_slots_ok"])
            unserved_slots = REDIS_CLUSTER_HASH_SLOTS - served_slots
            cluster.unserved_slots = max(cluster.unserved_slots, unserved_slots)
    return cluster
