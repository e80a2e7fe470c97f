"""A job outlives its runner, its worker and an outage, on any deployment of Redis."""

import contextlib
import signal
import socket
import types

import httpx

from tests.support.in_process import InProcessFleet
from tests.support.jobs import COLOURS, RED, SAYS_RED, Jobs
from tests.support.processes import DUPLEXFLEET, QUICK, Fleet, Process, Redis, free_port, run
from tests.support.redis_setups import tls_options, with_sentinel
from tests.support.waiting import eventually, until
from tests.support.wire import dial


def test_a_job_outlives_its_runners_and_its_worker(fleet, redis, tmp_path):
    workers = fleet.workers(2, *COLOURS, *QUICK)
    with Jobs(fleet.gateway(in_process=True)) as jobs, Fleet(redis, tmp_path) as neighbours:
        neighbour, stopped = neighbours.runner(in_process=True), fleet.runner()
        job_id = jobs.blocked_until(tmp_path / "go")

        stopped.signal(signal.SIGTERM)
        assert stopped.wait() == 0
        jobs.until(job_id, status="queued", retries=0)

        frozen = fleet.runner()
        jobs.until(job_id, status="running")
        frozen.signal(signal.SIGSTOP)
        killed = fleet.runner(*QUICK)
        jobs.until(job_id, status="running", retries=1)
        killed.signal(signal.SIGKILL)
        frozen.signal(signal.SIGCONT)
        frozen.wait_for_line(f"{job_id}: lost")
        jobs.until(job_id, status="running", retries=2)

        name = f"{job_id}.4"
        holder = until(lambda: fleet.sessions().get(name))["worker"]
        next(worker for worker in workers if worker.id == holder).signal(signal.SIGKILL)
        until(lambda: fleet.sessions()[name]["worker"] != holder)
        (tmp_path / "go").touch()
        assert jobs.result(job_id)["text"] == SAYS_RED
        assert jobs.status(job_id)["retries"] == 2
        assert job_id not in neighbour.log


def test_a_runner_outlives_an_outage_of_redis_with_tls_and_a_password(tmp_path):
    port = free_port()
    options, certificate = tls_options(tmp_path, port)
    options += "--requirepass", "p@ss", "--save", "3600 1"
    with Redis(tmp_path, *options) as redis, InProcessFleet(redis, tmp_path) as fleet:
        fleet.redis_url = f"rediss://127.0.0.1:{port}/3?ssl_ca_certs={certificate}"
        password = "--redis-password", "p@ss"
        fleet.worker(*COLOURS, *password, wait=False)
        process = fleet.runner(*password, "--job-concurrency", 1, "--metrics-port", 0)
        ready = process.wait_for_line(r"metrics on (\S+)")[1] + "/ready"
        with Jobs(fleet.gateway(*password)) as jobs:
            running, queued = jobs.blocked_until(tmp_path / "go"), jobs.submit(RED, "a.png")
            redis.signal(signal.SIGTERM)  # Redis saves its data as it stops.
            redis.wait()
            assert jobs.offer(RED, "a.png").json()["error"]["code"] == "redis_unavailable"
            until(lambda: httpx.get(ready, trust_env=False, verify=False).status_code == 503)
            (tmp_path / "go").touch()
            with Redis(tmp_path, *options):
                until(lambda: jobs.get("jobs").is_success)
                assert [jobs.result(job)["text"] for job in (running, queued)] == [SAYS_RED] * 2
                assert jobs.status(running)["retries"] == 0


def test_a_runner_follows_sentinel_to_a_new_primary(tmp_path):
    with (
        with_sentinel(tmp_path) as (primary, _, sentinel),
        InProcessFleet(primary, tmp_path) as fleet,
    ):
        fleet.redis_url = f"redis+sentinel://127.0.0.1:{sentinel.port}/fleet"
        fleet.runner()
        with Jobs(fleet.gateway()) as jobs:
            assert jobs.failure(jobs.submit(b"noise"))["code"] == "invalid_media"
            sentinel.wait_for_line(r"\+slave")
            primary.signal(signal.SIGKILL)
            sentinel.wait_for_line(r"\+switch-master")
            until(lambda: jobs.get("jobs").is_success)
            assert jobs.failure(jobs.submit(b"noise"))["code"] == "invalid_media"


def test_up_runs_jobs_and_expires_them_and_gives_each_child_a_metrics_port(tmp_path):
    port = until(free_pair)
    flags = "--port", 0, "--metrics-port", port, "--job-retention", 1
    with Process([DUPLEXFLEET, "up", *COLOURS, *flags], tmp_path) as up:
        url = up.wait_for_line(r"Ready: connect to (ws://[^/]+)/")[1]
        with Jobs(types.SimpleNamespace(url=url)) as jobs:
            job_id = jobs.submit(RED, "a.png")
            up.wait_for_line(f"job {job_id}: completed")
            until(lambda: jobs.get(f"jobs/{job_id}").status_code == 404)
            assert jobs.get(f"jobs/{job_id}/result").status_code == 404
            assert jobs.listed() == []
        up.wait_for_line(rf"vision .*metrics on \S+:{port}\n")
        up.wait_for_line(rf"jobs .*metrics on \S+:{port + 1}\n")
        up.signal(signal.SIGINT)
        assert up.wait() == 0
    assert "Traceback" not in up.log


def free_pair():
    """A port that is free, as is the next."""
    port = free_port() - 1
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return port


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    (line,) = run("jobs", "--recordings-dir", tmp_path / "file").stderr.splitlines()
    assert "check --recordings-dir" in line


async def test_a_recording_makes_room_only_once_it_is_in_the_folder(in_process_fleet, tmp_path):
    fleet = in_process_fleet
    fleet.worker("echo", wait=False)
    gateway, folder = fleet.gateway("--record", "--max-recordings", 1), tmp_path / "recordings"
    process, client = fleet.runner("--recordings-dir", folder), fleet.redis.client
    await eventually(gateway.models)

    async def call(name):
        async with dial(gateway, model="echo", session_id=name) as wire:
            session = client.get(*fleet.keys(f"name:{name}")).decode()
            # As if another runner had begun to write it.
            client.set(mark := fleet.key("exported", session), "writing")
            await wire.finish()
        await eventually(lambda: not fleet.sessions())
        record = fleet.key("session", session)
        await eventually(lambda: client.hget(record, "gateway_until") == b"0")
        return session, mark

    def recorded():
        return [each.decode() for each in client.zrange(*fleet.keys("recordings"), 0, -1)]

    first, mark = await call("first")
    await call("second")
    assert recorded() == [first]
    client.delete(mark)
    process.wait_for_line("1 sessions were not recorded")
    process.wait_for_line(f"{first}: its recording is written")
    third, _ = await call("third")
    assert recorded() == [third]
