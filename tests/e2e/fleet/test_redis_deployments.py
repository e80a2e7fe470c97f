"""Redis with TLS and a password, and the deployments and URLs that are refused."""

import pytest

from tests.support.in_process import run_in_process
from tests.support.processes import Fleet, Redis, free_port, run
from tests.support.redis_setups import tls_options
from tests.support.wire import dial, spoken


async def assert_serves(gateway):
    async with dial(gateway, model="echo") as wire:
        await wire.say("hello")
        assert spoken(await wire.finish()) == "hello"


def start_up_error(redis_url, run=run):
    """The one line with which a gateway refuses to start on this Redis."""
    result = run("gateway", "--port", 0, "--redis-url", redis_url)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


async def test_tls_with_a_password_and_a_database(tmp_path):
    port = free_port()
    tls, certificate = tls_options(tmp_path, port)
    with (
        Redis(tmp_path, *tls, "--requirepass", "p@ss") as redis,
        Fleet(redis, tmp_path) as fleet,
    ):
        fleet.redis_url = f"rediss://:p%40ss@127.0.0.1:{port}/3?ssl_ca_certs={certificate}"
        fleet.worker("echo", in_process=True)
        with_password, fleet.redis_url = fleet.redis_url, fleet.redis_url.replace(":p%40ss@", "")
        await assert_serves(fleet.gateway("--redis-password", "p@ss\n", in_process=True))
        line = start_up_error(with_password.replace("p%40ss", "wr0ng"))
        assert "refused the credentials" in line
        assert "wr0ng" not in line


def test_a_cluster_without_slots_and_a_server_that_is_no_cluster_are_refused(tmp_path, redis):
    with Redis(tmp_path, "--cluster-enabled", "yes", "--cluster-port", free_port()) as node:
        assert "has no slots" in start_up_error(node.url, run_in_process)
    line = start_up_error(redis.url.replace("redis:", "redis+cluster:"), run_in_process)
    assert "is no cluster" in line


async def test_a_cluster_is_found_from_a_plain_url_of_a_replica_and_past_a_dead_seed(
    cluster, tmp_path
):
    with Fleet(cluster, tmp_path) as fleet:
        fleet.redis_url = cluster.nodes[-1].url
        fleet.worker("echo", in_process=True)
        fleet.redis_url = cluster.url.replace("//", f"//127.0.0.1:{free_port()},")
        await assert_serves(fleet.gateway(in_process=True))


@pytest.mark.parametrize(
    "url",
    ["localhost:6379", "redis://h:port", "redis+sentinel://h:1", "redis+cluster://h:1,", ""],
)
def test_a_malformed_url_is_named(url):
    assert "--redis-url is not valid" in start_up_error(url, run_in_process)
