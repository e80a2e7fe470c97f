"""What a Redis says of itself. A hosted one may forbid CONFIG, so most of it is from INFO."""

import statistics
import time
from dataclasses import dataclass

from duplexfleet.plane.redis.connection import PipelinedConnection, RedisUnavailableError, as_fields

_PINGS = 15
_CONFIG = (
    "client-output-buffer-limit",
    "save",
    "cluster-require-full-coverage",
    "cluster-node-timeout",
)


@dataclass(frozen=True)
class RedisHealth:
    info: dict[str, str]
    config: dict[str, str]  # Empty where CONFIG is forbidden.
    round_trip_ms: float  # The median.
    clock_ahead_ms: float  # Redis's clock less ours, to within half a round trip.


async def read_redis_health(connection: PipelinedConnection) -> RedisHealth:
    info = await connection.info()
    pings = [await _ping(connection) for _ in range(_PINGS)]
    round_trip_ms = statistics.median(trip_ms for trip_ms, _ in pings)
    _, clock_ahead_ms = min(pings)
    return RedisHealth(info, await _config(connection), round_trip_ms, clock_ahead_ms)


async def _ping(connection: PipelinedConnection) -> tuple[float, float]:
    sent_at, started_at = time.time(), time.monotonic()
    seconds, microseconds = await connection.command("TIME")
    trip_s = time.monotonic() - started_at
    ahead_s = int(seconds) + int(microseconds) / 1e6 - (sent_at + trip_s / 2)
    return trip_s * 1000, ahead_s * 1000


async def _config(connection: PipelinedConnection) -> dict[str, str]:
    try:
        return as_fields(await connection.command("CONFIG", "GET", *_CONFIG))
    except RedisUnavailableError as error:
        if error.refusal is None:
            raise
        return {}
