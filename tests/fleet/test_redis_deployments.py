import subprocess

import pytest

from tests.support.processes import Fleet, Redis, free_port, run
from tests.support.wire import dial, spoken


async def assert_serves(gateway):
    async with dial(gateway, model="echo") as wire:
        await wire.say("hello")
        assert spoken(await wire.finish()) == "hello"


def complaint(redis_url):
    result = run("gateway", "--port", 0, "--redis-url", redis_url)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


async def test_tls_with_a_password_and_a_database(tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "cert.pem", free_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    files = ["-keyout", key, "-out", certificate]
    command = [*request.split(), "subjectAltName=IP:127.0.0.1", *files]
    subprocess.run(command, check=True, capture_output=True)  # noqa: ASYNC221
    tls = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key]
    with (
        Redis(tmp_path, *tls, "--tls-auth-clients", "no", "--requirepass", "p@ss") as redis,
        Fleet(redis, tmp_path) as fleet,
    ):
        fleet.redis_url = f"rediss://:p%40ss@127.0.0.1:{port}/3?ssl_ca_certs={certificate}"
        fleet.worker("echo")
        with_password, fleet.redis_url = fleet.redis_url, fleet.redis_url.replace(":p%40ss@", "")
        await assert_serves(fleet.gateway("--redis-password", "p@ss\n"))
        line = complaint(with_password.replace("p%40ss", "wr0ng"))
        assert "refused the credentials" in line
        assert "wr0ng" not in line


def test_a_cluster_is_refused(tmp_path):
    with Redis(tmp_path, "--cluster-enabled", "yes", "--cluster-port", free_port()) as redis:
        assert "is a Cluster" in complaint(redis.url)


@pytest.mark.parametrize("url", ["localhost:6379", "redis://h:port", "redis+sentinel://h:1", ""])
def test_a_malformed_url_is_named(url):
    assert "--redis-url is not valid" in complaint(url)
