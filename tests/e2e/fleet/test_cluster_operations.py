"""The operator's commands and jobs on a cluster, with TLS and the manual's two users."""

import asyncio
import json
import re
import signal

from duplexfleet.plane.redis.keys import CONTROL
from tests.e2e.commands.test_up import ready
from tests.e2e.fleet.test_redis_deployments import assert_serves, start_up_error
from tests.support.cluster import NODE_TIMEOUT_MS, Cluster, ask
from tests.support.counting import counting
from tests.support.in_process import InProcessFleet, run_in_process
from tests.support.jobs import COLOURS, RED, SAYS_RED, TOKEN, Jobs
from tests.support.processes import DUPLEXFLEET, ROOT, Process, free_port
from tests.support.redis_setups import tls_options
from tests.support.waiting import until


class TlsCluster(Cluster):
    """Its nodes announce their TLS ports. The test's own clients use the plain ones."""

    def __init__(self, folder):
        (_, _, *tls), certificate = tls_options(folder, 0)
        tls += "--tls-cluster", "yes", "--tls-ca-cert-file", certificate
        self._tls_ports = []
        super().__init__(folder, *tls, has_replicas=False)
        seeds = ",".join(f"127.0.0.1:{port}" for port in self._tls_ports[:2])
        self.url = f"rediss+cluster://{seeds}?ssl_ca_certs={certificate}"

    def _start_node(self, *options):
        self._tls_ports.append(free_port())
        return super()._start_node(*options, "--tls-port", self._tls_ports[-1])


def add_documented_user(cluster, page):
    """Returns the cluster's URL with the user's name."""
    rule = re.search(r"^ACL SETUSER .*", (ROOT / "docs" / page).read_text(), re.MULTILINE)[0]
    for node in cluster.nodes:
        node.client.execute_command(*rule.split())
    return cluster.url.replace("//", f"//{rule.split()[2]}:PASSWORD@")


def report(url, *command):
    result = run_in_process(*command, "--json", "--redis-url", url)
    assert result.returncode == 0, (command, result.stdout, result.stderr)
    return result.stdout


async def test_every_command_works_with_tls_and_the_documented_users(tmp_path):
    with TlsCluster(tmp_path) as cluster, InProcessFleet(cluster, tmp_path) as fleet:
        url, reader = (add_documented_user(cluster, page) for page in ("redis.md", "operations.md"))
        line = start_up_error(url.replace("PASSWORD", "wr0ng"), run_in_process)
        assert ("refused the credentials" in line, "wr0ng" in line) == (True, False)
        fleet.prefix, fleet.redis_url = "duplexfleet", url.replace(":PASSWORD", "")
        gateway = fleet.gateway("--record", "--redis-password", "PASSWORD")
        fleet.redis_url = url
        workers = fleet.workers(2, "echo")
        fleet.worker(*COLOURS)
        fleet.runner("--recordings-dir", folder := tmp_path / "recordings")
        async with counting(gateway) as counter:
            await asyncio.to_thread(report, url, "drain", fleet.holder(workers).id)
            await counter.goes_on()
        with Jobs(gateway) as jobs:
            assert SAYS_RED in str(jobs.result(jobs.submit(RED, question="what?")))
        (session,) = json.loads(report(reader, "sessions", "--all", "--model", "echo"))
        assert session["moves"] == 1
        for command in ("workers", "top", "usage", "doctor", "limits", "keys list", "tail ID"):
            report(reader, *command.replace("ID", session["id"]).split())
        report(reader, "export", session["id"], "-o", file := tmp_path / "call.zip")
        report(url, "replay", file, "--fast")
        until((folder / f"{session['id']}.zip").exists)

        report(url, "limits", "--max-sessions", 9)
        key = json.loads(report(url, "keys", "create", "acme"))
        assert json.loads(report(url, "keys", "revoke", key["id"]))["saved"]
        report(url, "doctor")
        refused = {(e["username"], e["object"]) for n in cluster.nodes for e in n.client.acl_log()}
        allowed = {"config|get", "client|setinfo", "AUTH"}
        assert {pair for pair in refused if pair[1] not in allowed} == set()
        assert "does not let" in run_in_process("keys", "create", "x", "--redis-url", reader).stderr


def test_jobs_and_a_revocation_outlast_a_move_a_failover_and_the_death_of_control(tmp_path):
    with (
        Cluster(tmp_path, "--save", "3600 1", node_timeout_ms=NODE_TIMEOUT_MS) as cluster,
        InProcessFleet(cluster, tmp_path) as fleet,
    ):
        fleet.worker(*COLOURS)
        fleet.runner()

        def move():
            others = (node for node in cluster.primaries if node is not cluster.owner(CONTROL))
            with cluster.moving(CONTROL, next(others)):
                until(lambda: gateway.get("/ready").status_code == 503)

        def fail_over():
            ask(replica := cluster.replica_of(cluster.owner(CONTROL)), "CLUSTER", "FAILOVER")
            until(lambda: cluster.owner(CONTROL) is replica)
            until(lambda: any(r["state"] == "online" for r in replicas_of(replica)))

        def kill():
            assert json.loads(fleet.command("keys", "revoke", key["id"], "--json").stdout)["saved"]
            replica = cluster.replica_of(primary := cluster.owner(CONTROL))
            primary.signal(signal.SIGKILL)
            primary.wait()
            until(lambda: cluster.owner(CONTROL) is replica)

        key = json.loads(fleet.command("keys", "create", "acme", "--json").stdout)
        with Jobs(gateway := fleet.gateway("--auth-token", TOKEN)) as jobs:
            for fault in (move, fail_over, kill):
                running = jobs.blocked_until(gate := tmp_path / fault.__name__)
                fault()
                until(lambda r=running: jobs.get(f"jobs/{r}").status_code == 200)
                gate.touch()
                jobs.result(running)
                assert SAYS_RED in str(jobs.result(jobs.submit(RED, question="what?")))
        assert json.loads(fleet.command("keys", "list", "--json").stdout)[0]["revoked"]


def replicas_of(primary):
    return [value for name, value in primary.client.info().items() if re.match(r"slave\d", name)]


async def test_up_runs_on_a_cluster_and_is_found_there(cluster, tmp_path):
    same_user = {"DUPLEXFLEET_RUN_DIR": str(tmp_path / "run")}
    flags = InProcessFleet(cluster, tmp_path).flags
    with Process([DUPLEXFLEET, "up", "echo", "--port", 0, *flags], tmp_path, **same_user) as up:
        await assert_serves(ready(up))
        (worker,) = json.loads(run_in_process("workers", "--json", **same_user).stdout)
        assert worker["kind"] == "echo"
