"""Checks of a Redis server, from its INFO, its configuration and its response time."""

from collections.abc import Iterator

from duplexfleet.limits import MIB
from duplexfleet.plane.fleet import RedisCondition, RedisHealth
from duplexfleet_ops.doctor.findings import Finding

ACCESS_FIX = "use a primary that can save to disk, and a user with the ACL in docs/redis.md"

_MIN_MAJOR_VERSION = 7
_STALLED_SESSION_BYTES = 80 * MIB
_NEARLY_FULL, _FULL = 0.8, 0.9  # The latter is where admission stops.
_USUAL_HARD_BYTES, _USUAL_SOFT_BYTES = 32 * MIB, 8 * MIB  # Redis's own defaults.
_SLOW_TRIP_MS = 5
_MAX_SKEW_MS = 50


def check_redis(health: RedisHealth, has_lasting_data: bool) -> Iterator[Finding]:
    """Lasting data is what no process could write again: API keys, their usage, and limits."""
    yield _server(health.info)
    yield _eviction(health.info)
    yield _memory(health.info)
    yield _buffers(health)
    yield _persistence(health, has_lasting_data)
    yield _round_trip(health.round_trip_ms)
    yield _clock(health)


def check_access(condition: RedisCondition) -> Finding:
    if condition.is_writable:
        return Finding("access", "ok", "this user may write, publish and subscribe")
    if condition.may_only_read:
        fix = "if the fleet's processes have a user of their own, run doctor as that user"
        return Finding("access", "unknown", "this user may only read", fix)
    return Finding("access", "fail", condition.message, ACCESS_FIX)


def _server(info: dict[str, str]) -> Finding:
    valkey = info.get("valkey_version")
    found = f"Valkey {valkey}" if valkey else f"Redis {info['redis_version']}"
    if info.get("role") == "slave":
        fix = "give --redis-url the primary, or redis+sentinel://HOST:PORT/SERVICE"
        return Finding("redis", "fail", f"{found} is a replica", fix)
    # Connecting has checked only one of a cluster's nodes.
    if int(info["redis_version"].partition(".")[0]) < _MIN_MAJOR_VERSION:
        return Finding("redis", "fail", found, f"upgrade it to {_MIN_MAJOR_VERSION}.0 or later")
    return Finding("redis", "ok", found)


def _eviction(info: dict[str, str]) -> Finding:
    fix = "CONFIG SET maxmemory-policy noeviction, and the same in redis.conf"
    policy, evicted = info.get("maxmemory_policy"), int(info.get("evicted_keys", 0))
    if policy is None:
        return Finding("eviction", "unknown", "INFO does not tell the policy", fix)
    if policy == "noeviction":
        return Finding("eviction", "ok", policy)
    found = f"{policy} drops live sessions' keys when memory is full; {evicted} keys so far"
    return Finding("eviction", "fail" if int(info.get("maxmemory", 0)) else "warn", found, fix)


def _memory(info: dict[str, str]) -> Finding:
    used_bytes, max_bytes = int(info.get("used_memory", 0)), int(info.get("maxmemory", 0))
    sizing = "allow 80 MiB for each client that may stall, and 64 MiB for each recording"
    if not max_bytes:
        found = f"{used_bytes / MIB:.0f} MiB used, and no maxmemory to stop at"
        return Finding("memory", "warn", found, f"set maxmemory below the host's memory; {sizing}")
    found, fix = (
        f"{used_bytes / MIB:.0f} of {max_bytes / MIB:.0f} MiB",
        f"raise maxmemory; {sizing}",
    )
    if used_bytes > _FULL * max_bytes:
        return Finding("memory", "fail", f"{found}: new callers are refused", fix)
    if used_bytes > _NEARLY_FULL * max_bytes or max_bytes - used_bytes < _STALLED_SESSION_BYTES:
        return Finding("memory", "warn", f"{found}: little is left", fix)
    return Finding("memory", "ok", found)


def _buffers(health: RedisHealth) -> Finding:
    fix = "CONFIG SET client-output-buffer-limit 'pubsub 32mb 8mb 60', and the same in redis.conf"
    if cut := int(health.info.get("client_output_buffer_limit_disconnections", 0)):
        cuts = f"; Redis has cut {cut} connections for an overflow"
    else:
        cuts = ""
    words = health.config.get("client-output-buffer-limit", "").split()
    if "pubsub" not in words:
        fix = "see that the provider's pub/sub output limits are 32 MiB hard, 8 MiB soft, or more"
        return Finding("pub/sub buffers", "unknown", f"CONFIG is not allowed{cuts}", fix)
    hard_bytes, soft_bytes = map(int, words[words.index("pubsub") + 1 :][:2])
    hard, soft = (f"{size / MIB:g} MiB" if size else "none" for size in (hard_bytes, soft_bytes))
    found = f"hard limit {hard}, soft limit {soft}{cuts}"
    if 0 < hard_bytes < _USUAL_HARD_BYTES or 0 < soft_bytes < _USUAL_SOFT_BYTES:
        found += "; a busy process would be cut off, and its calls would stutter"
        return Finding("pub/sub buffers", "fail" if 0 < hard_bytes < MIB else "warn", found, fix)
    if cut:
        fix = "look for a gateway or worker that stalled, or raise client-output-buffer-limit"
        return Finding("pub/sub buffers", "warn", found, fix)
    return Finding("pub/sub buffers", "ok", found)


def _persistence(health: RedisHealth, has_lasting_data: bool) -> Finding:
    info, snapshots = health.info, health.config.get("save")
    if "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")):
        found = "the last write to disk failed, so Redis may be refusing writes"
        return Finding("persistence", "fail", found, "free its disk, and see its log")
    if not has_lasting_data:
        return Finding("persistence", "ok", "not needed: there are no API keys or run-time limits")
    if info.get("aof_enabled") == "1":
        return Finding("persistence", "ok", "an append-only file keeps the API keys and limits")
    # Snapshots are enough. An append-only file would lose less, but it would also write every frame
    # of every call to disk.
    if snapshots:
        found = "snapshots: a crash loses the new API keys and limits since the last"
        return Finding("persistence", "ok", found)
    fix = "CONFIG SET save '60 1', and the same in redis.conf, on a disk that lasts"
    if snapshots is None:
        found = "there is no append-only file, and CONFIG may not be asked about snapshots"
        return Finding("persistence", "unknown", found, fix)
    return Finding("persistence", "warn", "none: a restart loses all API keys and limits", fix)


def _round_trip(trip_ms: float) -> Finding:
    found = f"{trip_ms:.2f} ms from this machine"
    if trip_ms > _SLOW_TRIP_MS:
        fix = "run Redis beside the gateways and workers; if it is there, see its CPU and SLOWLOG"
        return Finding("round trip", "warn", f"{found}; an answer takes two of them", fix)
    return Finding("round trip", "ok", found)


def _clock(health: RedisHealth) -> Finding:
    skew_ms = abs(health.clock_ahead_ms)
    side = "ahead of" if health.clock_ahead_ms > 0 else "behind"
    found = f"Redis's is {skew_ms:.0f} ms {side} this machine's"
    if skew_ms > _MAX_SKEW_MS + health.round_trip_ms / 2:
        found += "; leases do not mind, but `tail` compares clocks"
        return Finding("clock", "warn", found, "run NTP or chrony on both")
    return Finding("clock", "ok", found)
