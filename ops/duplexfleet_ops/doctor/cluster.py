"""Checks of a Redis Cluster: of its slots and failovers, and of each primary as a server."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from duplexfleet.errors import counted
from duplexfleet.plane.fleet import ClusterHealth, PrimaryHealth, RedisCondition, RedisHealth
from duplexfleet_ops.doctor.findings import Finding
from duplexfleet_ops.doctor.redis import check_access, check_redis

_MAX_NAMED = 3
# The primaries may take half a node timeout more to agree that one has failed. Then its replicas
# hold an election, and the fleet's processes read the new slot map.
_TIMEOUTS_TO_AGREE, _ELECTION_S = 1.5, 2


def check_cluster(cluster: ClusterHealth) -> Iterator[Finding]:
    if silent := cluster.silent_addresses:
        fix = (
            "start it, or wait for its replica to take over. This machine must reach every node "
            "at the address that the node announces, with the same user and password"
        )
        yield Finding("cluster", "fail", f"no answer from the primary at {_listed(silent)}", fix)
    else:
        yield Finding("cluster", "ok", f"every primary answers, {len(cluster.primaries)} in all")
    if cluster.unserved_slots:
        found = f"{counted(cluster.unserved_slots, 'hash slot')} without a working primary"
        fix = "bring their primary back, or run `redis-cli --cluster fix`"
        yield Finding("slots", "warn", found, fix)
    elif cluster.primaries:
        yield Finding("slots", "ok", "every hash slot has a primary")


def check_primaries(
    primaries: Sequence[PrimaryHealth], has_lasting_data: bool, outage_timeout_s: float
) -> Iterator[Finding]:
    """Primaries that need the same fix share a finding. A check is `ok` only if it is on all."""
    checks: dict[str, dict[str, Finding]] = defaultdict(dict)
    for primary in sorted(primaries, key=lambda p: -p.condition.memory_ratio):
        for finding in _check_primary(primary, has_lasting_data, outage_timeout_s):
            checks[finding.check][primary.address] = finding
    for by_address in checks.values():
        complaints = {a: finding for a, finding in by_address.items() if finding.status != "ok"}
        alike: dict[object, dict[str, Finding]] = defaultdict(dict)
        for address, finding in (complaints or by_address).items():
            alike[finding.status, finding.fix][address] = finding
        for group in alike.values():
            yield _merged(group, is_everywhere=len(group) == len(primaries))


def _check_primary(
    primary: PrimaryHealth, has_lasting_data: bool, outage_timeout_s: float
) -> Iterator[Finding]:
    health = primary.health
    for finding in check_redis(health, has_lasting_data and primary.has_shared_keys):
        # The others have only calls, so their disks matter only when they fail.
        if primary.has_shared_keys or (finding.check, finding.status) != ("persistence", "ok"):
            yield finding
    yield _access(primary.condition)
    yield _replicas(health)
    yield _coverage(health)
    yield _node_timeout(health, outage_timeout_s)


def _merged(by_address: dict[str, Finding], is_everywhere: bool) -> Finding:
    first, *others = by_address.values()
    if any(other.found != first.found for other in others):
        found = _listed([f"{each.found} (on {a})" for a, each in by_address.items()], "; ")
    else:
        where = "every primary" if is_everywhere else _listed(list(by_address))
        found = f"{first.found} (on {where})"
    return Finding(first.check, first.status, found, first.fix)


def _listed(words: Sequence[str], separator: str = ", ") -> str:
    more = [f"and {len(words) - _MAX_NAMED} more"] * (len(words) > _MAX_NAMED)
    return separator.join([*words[:_MAX_NAMED], *more])


def _access(condition: RedisCondition) -> Finding:
    if condition.status == "redis_unavailable":
        fix = "if a slot is moving, run doctor again; otherwise see the node's CLUSTER INFO"
        return Finding("access", "fail", "it answers, but does not serve its own slots", fix)
    return check_access(condition)


def _replicas(health: RedisHealth) -> Finding:
    if replicas := int(health.info.get("connected_slaves", 0)):
        return Finding("replicas", "ok", f"{replicas} connected")
    fix = "give each primary a replica on another machine"
    return Finding("replicas", "warn", "none, so no node can take over from it", fix)


def _coverage(health: RedisHealth) -> Finding:
    fix = "CONFIG SET cluster-require-full-coverage no, on every node, and the same in redis.conf"
    match health.config.get("cluster-require-full-coverage"):
        case None:
            return Finding("full coverage", "unknown", "CONFIG is not allowed", fix)
        case "no":
            return Finding("full coverage", "ok", "not required")
    return Finding("full coverage", "warn", "required, so one dead primary stops all calls", fix)


def _node_timeout(health: RedisHealth, outage_timeout_s: float) -> Finding:
    fix = "lower cluster-node-timeout on every node, or raise the fleet's --outage-timeout"
    if (timeout_ms := health.config.get("cluster-node-timeout")) is None:
        fix = "see that the provider's failovers are shorter than the fleet's --outage-timeout"
        return Finding("node timeout", "unknown", "CONFIG is not allowed", fix)
    failover_s = int(timeout_ms) / 1000 * _TIMEOUTS_TO_AGREE + _ELECTION_S
    found = f"a failover may take {failover_s:g} s, and calls outlast {outage_timeout_s:g} s"
    if failover_s > outage_timeout_s:
        return Finding("node timeout", "warn", found, fix)
    return Finding("node timeout", "ok", found)
