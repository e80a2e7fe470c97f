"""What `doctor`, `/ready` and the metrics say of a cluster."""

import signal

import pytest
from redis.crc import key_slot

from duplexfleet.plane.redis.keys import CONTROL
from tests.e2e.operations.test_doctor import findings_of
from tests.support.cluster import Cluster, ask
from tests.support.in_process import InProcessFleet
from tests.support.tenants import scrape
from tests.support.waiting import eventually, until

ABOUT_A_CLUSTER = "cluster", "slots", "replicas", "full coverage", "node timeout"


@pytest.fixture
def fleet(tmp_path):
    with (
        Cluster(tmp_path, "--maxmemory", "1gb", has_replicas=False) as cluster,
        InProcessFleet(cluster, tmp_path) as fleet,
    ):
        yield fleet


def without_control(cluster):
    return [node for node in cluster.nodes if node is not cluster.owner(CONTROL)]


def test_doctor_finds_a_sound_cluster_sound_and_says_each_thing_once(cluster, tmp_path):
    result = InProcessFleet(cluster, tmp_path).command("doctor", "--json", "--outage-timeout", 100)
    findings = findings_of(result)
    assert {findings[check]["status"] for check in (*ABOUT_A_CLUSTER, "access")} == {"ok"}
    assert findings["eviction"]["found"] == "noeviction (on every primary)"
    assert result.stdout.count('"eviction"') == result.stdout.count('"memory"') == 1


def test_doctor_names_the_primary_at_fault(fleet):
    cluster = fleet.redis
    control, (first, second) = cluster.owner(CONTROL), without_control(cluster)
    fleet.command("keys", "create", "acme")
    first.client.config_set("maxmemory-policy", "allkeys-lru")
    first.client.execute_command("ACL", "SETUSER", "default", "-xadd")
    second.client.config_set("cluster-require-full-coverage", "yes")
    ask(control, "CLUSTER", "DELSLOTS", key_slot(b"unused"))
    findings = findings_of(fleet.command("doctor", "--json"))
    for check, status, node in [
        ("eviction", "fail", first),
        ("access", "fail", first),
        ("full coverage", "warn", second),
        ("persistence", "warn", control),
    ]:
        assert findings[check]["status"] == status
        assert findings[check]["found"].endswith(f"(on 127.0.0.1:{node.port})")
    assert {findings[check]["status"] for check in ("slots", "replicas", "node timeout")} == {
        "warn"
    }

    for dead in (first, control):
        dead.signal(signal.SIGKILL)
        until(lambda d=dead: d.has_exited)
        found = findings_of(fleet.command("doctor", "--json"))["cluster"]
        assert (found["status"], f"127.0.0.1:{dead.port}" in found["found"]) == ("fail", True)


async def test_the_metrics_cover_every_primary_and_readiness_only_controls(fleet):
    control, (full, frozen) = fleet.redis.owner(CONTROL), without_control(fleet.redis)
    gateway = fleet.gateway()
    assert (await scrape(gateway.url))["redis_failing_primaries",] == 0
    full.client.config_set("maxmemory", 2 * full.client.info()["used_memory"])
    frozen.signal(signal.SIGSTOP)
    metrics = await scrape(gateway.url)
    assert metrics["redis_memory_ratio",] > 0.3
    assert [metrics[f"redis_{name}",] for name in ("up", "writable", "failing_primaries")] == [
        1
    ] * 3
    assert metrics["fleet_workers", "echo"] == 0
    assert gateway.get("/ready").status_code == 200
    control.signal(signal.SIGKILL)
    await eventually(lambda: gateway.get("/ready").status_code == 503)
