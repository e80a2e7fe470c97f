"""What a Redis says of itself. A hosted one may forbid CONFIG, so most of it is from INFO."""

import statistics
import time
from dataclasses import dataclass

from redis.exceptions import ResponseError

from duplexfleet.plane.pipe import Pipe, RedisUnavailableError, as_fields

_PINGS = 15
_CONFIG = "client-output-buffer-limit", "save"


@dataclass(frozen=True)
class Vitals:
    info: dict[str, str]
    config: dict[str, str]  # Empty where CONFIG is forbidden.
    round_trip_ms: float  # The median.
    clock_ahead_ms: float  # Of Redis's, against this machine's; good to half a round trip.


async def read_vitals(pipe: Pipe) -> Vitals:
    lines = (await pipe.command("INFO")).decode().splitlines()
    info = dict(line.split(":", 1) for line in lines if ":" in line)
    pings = [await _ping(pipe) for _ in range(_PINGS)]
    round_trip_ms = statistics.median(trip_ms for trip_ms, _ in pings)
    _, clock_ahead_ms = min(pings)
    return Vitals(info, await _config(pipe), round_trip_ms, clock_ahead_ms)


def refusal_in(error: RedisUnavailableError) -> str | None:
    """Redis's own words, if it answered with an error rather than not at all."""
    return str(error.__cause__) if isinstance(error.__cause__, ResponseError) else None


async def _ping(pipe: Pipe) -> tuple[float, float]:
    sent_at, started_at = time.time(), time.monotonic()
    seconds, microseconds = await pipe.command("TIME")
    trip_s = time.monotonic() - started_at
    ahead_s = int(seconds) + int(microseconds) / 1e6 - (sent_at + trip_s / 2)
    return trip_s * 1000, ahead_s * 1000


async def _config(pipe: Pipe) -> dict[str, str]:
    try:
        return as_fields(await pipe.command("CONFIG", "GET", *_CONFIG))
    except RedisUnavailableError as error:
        if refusal_in(error) is None:
            raise
        return {}
