import json
import re
import subprocess

import pytest
import redis as redis_py

from tests.support.processes import ROOT, Fleet, Redis, free_port, run

MANUAL = (ROOT / "docs" / "operations.md").read_text()
PASSWORD = "p@ss"


class GuardedFleet(Fleet):
    """Its Redis takes a password over TLS, and has the manual's user, who may only read."""

    def __init__(self, redis, folder, tls_address):
        super().__init__(redis, folder)
        self.redis_url = f"rediss://:p%40ss@{tls_address}"
        self.onlooker = ["--redis-url", f"rediss://onlooker:PASSWORD@{tls_address}"]
        self.onlooker += ["--redis-prefix", self.prefix]
        rule = re.search(r"ACL SETUSER .*", MANUAL)[0]
        redis.client.execute_command(*rule.replace("duplexfleet", self.prefix).split())

    def look(self, *args, **options):
        return run(*args, *self.onlooker, **options)

    def report(self, *args):
        result = self.look(*args, "--json")
        assert result.returncode == 0, result.stderr
        if args[0] in ("tail", "top"):
            return list(map(json.loads, result.stdout.splitlines()))
        return json.loads(result.stdout)


@pytest.fixture(scope="module")
def guarded_fleet(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("guarded"), free_port()
    key, certificate = folder / "key.pem", folder / "cert.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    more = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *more], check=True, capture_output=True)
    tls = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key]
    with Redis(folder, *tls, "--tls-auth-clients", "no", "--requirepass", PASSWORD) as server:
        server.client = redis_py.Redis("127.0.0.1", server.port, password=PASSWORD)
        with GuardedFleet(server, folder, f"127.0.0.1:{port}?ssl_ca_certs={certificate}") as fleet:
            yield fleet
