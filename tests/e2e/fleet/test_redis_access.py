"""Redis with an ACL, with a certificate for another name, and as a replica."""

import asyncio
import json
import re

import pytest

from tests.e2e.fleet.test_redis_deployments import assert_serves, start_up_error
from tests.e2e.recovery.test_crashes import polled_twice
from tests.support.counting import counting
from tests.support.in_process import InProcessFleet, run_in_process
from tests.support.jobs import COLOURS, RED, SAYS_RED, Jobs
from tests.support.processes import ROOT, Fleet, Redis, free_port
from tests.support.redis_setups import tls_options, with_replica
from tests.support.waiting import eventually


def with_documented_acl(fleet, *changes):
    (command,) = re.findall(r"^ACL SETUSER .*", (ROOT / "docs/redis.md").read_text(), re.MULTILINE)
    fleet.redis.client.execute_command(*command.split(), *changes)
    fleet.prefix = "duplexfleet"
    fleet.redis_url = fleet.redis.url.replace("//", "//duplexfleet:PASSWORD@")


def failed_checks(redis_url):
    findings = json.loads(run_in_process("doctor", "--json", "--redis-url", redis_url).stdout)
    return " ".join(f["found"] for f in findings if f["status"] == "fail")


async def test_the_documented_acl_is_enough_for_calls_moves_jobs_and_commands(tmp_path):
    with Redis(tmp_path) as redis, InProcessFleet(redis, tmp_path) as fleet:
        with_documented_acl(fleet)
        workers, gateway = fleet.workers(2, "echo", in_process=False), fleet.gateway("--record")
        fleet.worker(*COLOURS)
        fleet.runner()
        async with counting(gateway) as counter:
            await polled_twice(fleet)
            fleet.holder(workers).popen.kill()
            await counter.goes_on()
        with Jobs(gateway) as jobs:
            assert SAYS_RED in str(
                await asyncio.to_thread(jobs.result, jobs.submit(RED, question="what?"))
            )
        for command in ("sessions --all", "workers", "limits --max-sessions 9", "keys create t"):
            assert fleet.command(*command.split()).returncode == 0, command
        (key,) = json.loads(fleet.command("keys", "list", "--json").stdout)
        assert json.loads(fleet.command("keys", "revoke", key["id"], "--json").stdout)["saved"]
        assert failed_checks(fleet.redis_url) == ""
        assert {entry["object"] for entry in redis.client.acl_log()} <= {"config|get"}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("resetchannels", "PUBLISH on duplexfleet:v1:doorbell:"),
        ("-subscribe", "SUBSCRIBE"),
        ("-info", "'info'"),
        ("-xadd", "XADD"),
        ("resetkeys", "duplexfleet:v1:"),
        ("-@scripting", "'evalsha'"),
    ],
)
def test_start_up_and_doctor_name_what_an_acl_lacks(disposable_fleet, change, named):
    with_documented_acl(disposable_fleet, change)
    started = disposable_fleet.command("gateway", "--port", 0)
    assert (started.returncode, named in started.stderr.splitlines()[-1]) == (1, True)
    assert re.search(f"{named}|[Nn]o permissions", failed_checks(disposable_fleet.redis_url))


async def test_an_acl_that_changes_later_shows_in_the_probe_and_the_metrics(disposable_fleet):
    fleet = disposable_fleet
    with_documented_acl(fleet)
    gateway = fleet.gateway(in_process=True)
    fleet.redis.client.execute_command("ACL", "SETUSER", "duplexfleet", "resetchannels")
    await eventually(lambda: gateway.get("/ready").status_code == 503)
    assert gateway.get("/ready").json()["status"] == "redis_refused"
    await eventually(lambda: "duplexfleet_redis_writable 0.0" in gateway.get("/metrics").text)
    assert "duplexfleet_redis_up 1.0" in gateway.get("/metrics").text


async def test_a_certificate_for_another_name_is_refused_unless_the_url_allows_it(tmp_path):
    port = free_port()
    tls, certificate = tls_options(tmp_path, port, name="DNS:another.invalid")
    with Redis(tmp_path, *tls) as redis, Fleet(redis, tmp_path) as fleet:
        url = f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}"
        assert "is for another name" in start_up_error(url)
        fleet.redis_url = f"{url}&ssl_check_hostname=false"
        fleet.worker("echo", in_process=True)
        fleet.redis_url = f"rediss://127.0.0.1:{port}?ssl_cert_reqs=none"
        await assert_serves(fleet.gateway(in_process=True))


def test_a_replica_can_be_inspected_but_serves_no_fleet(tmp_path):
    with with_replica(tmp_path) as (_, replica):
        assert "is a replica" in start_up_error(replica.url)
        assert "is a replica" in failed_checks(replica.url)
        assert run_in_process("workers", "--redis-url", replica.url).returncode == 0
