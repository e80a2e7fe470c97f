import json
import os

import pytest

from duplexfleet.plane.registry import Advert, Details, LiveWorker, Pool
from duplexfleet.plane.vitals import Vitals
from duplexfleet_ops.checkup.machine import Torch, check_devices
from duplexfleet_ops.checkup.redis import check_redis
from duplexfleet_ops.checkup.workers import check_workers
from tests.support.processes import Redis, run


def findings_of(result):
    findings = {finding.pop("check"): finding for finding in json.loads(result.stdout)}
    assert all((f["status"] == "ok") == (f["fix"] is None) for f in findings.values())
    assert result.returncode == any(f["status"] == "fail" for f in findings.values())
    return findings


def with_nvidia_smi(folder, script):
    (program := folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def test_each_fix_mends_what_it_is_for(disposable_fleet, tmp_path):
    fleet, client = disposable_fleet, disposable_fleet.redis.client
    client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    client.config_set("client-output-buffer-limit", "pubsub 256kb 0 0")
    fleet.command("limits", "--max-sessions", 0)
    card = with_nvidia_smi(tmp_path, "echo 'NVIDIA L4, 22000 MiB, 23034 MiB, 570.1'")
    before = findings_of(fleet.command("doctor", "--json", **card))
    expected = {"eviction": "fail", "pub/sub buffers": "fail", "workers": "fail"}
    expected |= {"persistence": "warn", "limits": "warn", "memory": "ok", "redis": "ok"}
    assert {check: before[check]["status"] for check in expected} == expected
    assert "NVIDIA L4 (22000 MiB of 23034 MiB free" in before["devices"]["found"]

    mended = "eviction", "pub/sub buffers", "persistence"
    for check in mended:
        *command, value = before[check]["fix"].partition(",")[0].split(" ", 3)
        client.execute_command(*command, value.strip("'"))
    fleet.worker("echo")
    after = findings_of(result := fleet.command("doctor", "--json"))
    assert {after[check]["status"] for check in (*mended, "echo workers")} == {"ok"}
    assert result.returncode == 0


def test_without_redis_it_still_checks_the_machine(tmp_path):
    broken = with_nvidia_smi(tmp_path, "echo 'Driver/library version mismatch'; exit 18")
    result = run("doctor", "--redis-url", f"unix://:s3cret@{tmp_path}/none", **broken)
    assert (result.returncode, result.stderr) == (1, "")
    assert result.stdout.startswith("FAIL     redis         cannot reach Redis")
    assert "Fix: start it" in result.stdout
    assert "nvidia-smi failed: Driver/library version mismatch" in result.stdout
    assert "s3cret" not in result.stdout


def test_a_host_without_config_and_a_user_without_scripts(tmp_path):
    user = ["--user", "default", "on", "nopass", "~*", "+@all", "-@scripting"]
    with Redis(tmp_path, "--rename-command", "CONFIG", "", *user) as redis:
        findings = findings_of(run("doctor", "--json", "--redis-url", redis.url))
    assert findings["pub/sub buffers"]["status"] == "unknown"
    assert "evalsha" in findings["access"]["found"]


@pytest.mark.parametrize(
    ("info", "trip_ms", "ahead_ms", "complaints"),
    [
        ({}, 1, 40, {}),
        ({"role": "slave"}, 1, 0, {"redis": "fail"}),
        ({"used_memory": "850000000"}, 1, 0, {"memory": "warn"}),
        ({"used_memory": "999000000"}, 1, 0, {"memory": "fail"}),
        ({"maxmemory": "0", "maxmemory_policy": "x"}, 1, 0, {"memory": "warn", "eviction": "warn"}),
        ({"client_output_buffer_limit_disconnections": "2"}, 1, 0, {"pub/sub buffers": "warn"}),
        ({"rdb_last_bgsave_status": "err"}, 1, 0, {"persistence": "fail"}),
        ({}, 1, -60, {"clock": "warn"}),
        ({}, 200, -60, {"round trip": "warn"}),  # So slow a trip cannot tell so small a skew.
    ],
)
def test_what_is_wrong_with_a_redis(info, trip_ms, ahead_ms, complaints):
    sound = {"redis_version": "7.2.0", "maxmemory_policy": "noeviction", "maxmemory": "1000000000"}
    config = {"client-output-buffer-limit": "normal 0 0 0 pubsub 33554432 8388608 60", "save": ""}
    findings = check_redis(Vitals(sound | info, config, trip_ms, ahead_ms), has_lasting_data=False)
    assert {f.check: f.status for f in findings if f.status != "ok"} == complaints


@pytest.mark.parametrize(
    ("accepting", "pool", "status", "words"),
    [
        ([True], {"slots": 2, "free_slots": 1}, "ok", "1 of 2 slots free"),
        ([True], {"slots": 2, "waiting_callers": 3}, "warn", "full"),
        ([True], {"slots": 2, "free_slots": 1, "waiting_callers": 3}, "warn", "3 callers"),
        ([True, False], {"slots": 2, "free_slots": 2}, "warn", "draining or overloaded: w1"),
        ([False], {}, "fail", "w0"),
        ([], {"waiting_callers": 1}, "fail", "0 live"),
        ([], {"waiting_jobs": 1}, "warn", "1 jobs"),
    ],
)
def test_what_is_wrong_with_a_pool(accepting, pool, status, words):
    adverts = [Advert("voice", "m", 2, is_accepting, Details()) for is_accepting in accepting]
    workers = [LiveWorker(f"w{number}", advert, 0) for number, advert in enumerate(adverts)]
    *_, finding = check_workers([Pool("voice", workers=len(workers), **pool)], workers, {})
    assert finding.status == status
    assert words in finding.found


@pytest.mark.parametrize(
    ("gpus", "torch", "visible", "status"),
    [
        ([], Torch("2.13.0", None), None, "ok"),
        (["L4"], None, None, "ok"),
        (["L4"], Torch("2.13.0", "13.0"), "0", "ok"),
        (["L4"], Torch("2.13.0", "13.0"), "", "warn"),
        (["L4"], Torch("2.13.0+cpu", None), None, "warn"),
    ],
)
def test_a_gpu_that_torch_cannot_use(gpus, torch, visible, status):
    assert check_devices(gpus, torch, visible).status == status
