"""What `doctor` concludes from what it has read."""

import pytest

from duplexfleet.plane.fleet import LiveWorker, Pool
from duplexfleet.plane.inspect.redis_health import RedisHealth
from duplexfleet.plane.worker import WorkerDetails, WorkerStatus
from duplexfleet_ops.doctor.machine import TorchBuild, check_devices
from duplexfleet_ops.doctor.redis import check_redis
from duplexfleet_ops.doctor.workers import check_workers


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
    healthy = {
        "redis_version": "7.2.0",
        "maxmemory_policy": "noeviction",
        "maxmemory": "1000000000",
    }
    config = {"client-output-buffer-limit": "normal 0 0 0 pubsub 33554432 8388608 60", "save": ""}
    findings = check_redis(
        RedisHealth(healthy | info, config, trip_ms, ahead_ms), has_lasting_data=False
    )
    assert {f.check: f.status for f in findings if f.status != "ok"} == complaints


@pytest.mark.parametrize(
    ("accepting", "pool", "status", "words"),
    [
        ([True], {"slots": 2, "free_slots": 1, "empty_slots": 1}, "ok", "1 of 2 slots free"),
        ([True], {"slots": 2, "waiting_callers": 3}, "warn", "full"),
        (
            [True],
            {"slots": 2, "free_slots": 1, "empty_slots": 1, "waiting_callers": 3},
            "warn",
            "3 callers",
        ),
        ([True, False], {"slots": 2, "free_slots": 2, "empty_slots": 2}, "warn", "draining: w1"),
        ([False], {}, "fail", "w0"),
        ([], {"waiting_callers": 1}, "fail", "0 live"),
        ([], {"waiting_jobs": 1}, "warn", "1 job"),
        ([True], {"slots": 2, "empty_slots": 2}, "ok", "0 of 2 slots free, and 2 beyond"),
    ],
)
def test_what_is_wrong_with_a_pool(accepting, pool, status, words):
    adverts = [
        WorkerStatus("voice", "m", 2, is_accepting, WorkerDetails()) for is_accepting in accepting
    ]
    workers = [LiveWorker(f"w{number}", advert, 0) for number, advert in enumerate(adverts)]
    *_, finding = check_workers([Pool("voice", workers=len(workers), **pool)], workers, {})
    assert finding.status == status
    assert words in finding.found


@pytest.mark.parametrize(
    ("gpus", "torch", "visible", "status"),
    [
        ([], TorchBuild("2.13.0", None), None, "ok"),
        (["L4"], None, None, "ok"),
        (["L4"], TorchBuild("2.13.0", "13.0"), "0", "ok"),
        (["L4"], TorchBuild("2.13.0", "13.0"), "", "warn"),
        (["L4 (9 of 9 free, driver 580.1)"], TorchBuild("2.13.0", "13.0"), None, "ok"),
        (["L4 (9 of 9 free, driver 570.1)"], TorchBuild("2.13.0", "13.0"), None, "warn"),
        (["L4"], TorchBuild("2.13.0+cpu", None), None, "warn"),
    ],
)
def test_a_gpu_that_torch_cannot_use(gpus, torch, visible, status):
    assert check_devices(gpus, torch, visible).status == status
