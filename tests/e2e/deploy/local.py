"""Containers as local processes. Only addresses, ports, paths and large models are replaced."""

import contextlib
import dataclasses
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil

from duplexfleet_ops.launch.private_redis import find_redis_server
from tests.e2e.deploy.containers import HOST_ADDRESS
from tests.support.processes import DUPLEXFLEET, Process, free_port
from tests.support.waiting import PATIENCE_S, until

_HTTP = httpx.Client(timeout=PATIENCE_S, trust_env=False, headers={"Connection": "close"})


class LocalContainer:
    """One container's command and probes. Its volumes are folders under `folder`."""

    def __init__(self, container, folder, own_port, redis_port):
        self.container = container
        self._folder = folder
        self.port = own_port
        (port,) = container.ports.values()
        self._replacements = {
            "0.0.0.0": "127.0.0.1",
            "redis://redis:6379": f"redis://127.0.0.1:{redis_port}",
            HOST_ADDRESS: "127.0.0.1",
            str(port): str(self.port),
            **{str(media_port): "0" for _, media_port, _ in container.public_ports},
            **{path: f"{folder}{path}" for path in [*container.folders, *container.files]},
        }
        for path in container.folders:
            Path(self._localize(path)).mkdir(parents=True)
        for path, text in container.files.items():
            Path(self._localize(path)).parent.mkdir(parents=True, exist_ok=True)
            Path(self._localize(path)).write_text(self._localize(text))

    def start(self):
        command = self.container.command
        if command[0] == "redis-server":
            command = [*command, "--bind", "127.0.0.1"]
        else:
            assert self.container.environment["DUPLEXFLEET_REDIS_URL"] in self._replacements
        self.process = Process(self._inside(command), self._folder)
        return self.process

    def execute(self, *command, **environment):
        """Runs a command in the container's environment, as `kubectl exec` would."""
        line = self._inside(command, **environment)
        return subprocess.run(line, capture_output=True, text=True, timeout=PATIENCE_S)

    def request(self, method, path, **options):
        url = f"http://127.0.0.1:{self.port}{path}"
        return _HTTP.request(method, url, **options)

    def passes(self, probe):
        match self.container.probes[probe]:
            case {"exec": {"command": command}}:
                return self.execute(*command).returncode == 0
            case {"httpGet": {"path": path, "port": name}} if name in self.container.ports:
                return self.request("GET", path).is_success
            case {"tcpSocket": {"port": name}} if name in self.container.ports:
                return self._listens()
            case other:
                raise NotImplementedError(other)

    def wait_until_ready(self):
        until(self._listens)
        until(lambda: self._is_running() and all(map(self.passes, self.container.probes)))
        sockets = psutil.Process(self.process.pid).net_connections()
        others = {s.laddr for s in sockets if s.status == "LISTEN"} - {("127.0.0.1", self.port)}
        assert [other.ip for other in others] == ["127.0.0.1"] * bool(self.container.public_ports)

    def _is_running(self):
        assert not self.process.has_exited, self.process.log
        return True

    def _listens(self):
        with socket.socket() as probe:
            return self._is_running() and probe.connect_ex(("127.0.0.1", self.port)) == 0

    def _inside(self, command, **environment):
        """The command line that runs this with the container's environment, and no other."""
        server = Path(find_redis_server())
        programs = {
            "duplexfleet": DUPLEXFLEET,
            "python": sys.executable,
            "redis-server": server,
            "redis-cli": server.with_name(server.name.replace("server", "cli")),
        }
        variables = {k: self._localize(v) for k, v in self.container.environment.items()}
        assignments = [f"{name}={value}" for name, value in (variables | environment).items()]
        return ["env", "-i", *assignments, programs[command[0]], *map(self._localize, command[1:])]

    def _localize(self, text):
        names = "|".join(map(re.escape, sorted(self._replacements, key=len, reverse=True)))
        return re.sub(rf"(?<![\w/])(?:{names})\b", lambda m: self._replacements[m[0]], text)


def without_weights(container):
    needs_none = "preview" in [*container.command, container.environment.get("DUPLEXFLEET_MODEL")]
    if container.command[1] != "worker" or needs_none:
        return container
    stand_in = {"DUPLEXFLEET_ADAPTER": "tests.e2e.deploy.stand_in:StandIn"}
    return dataclasses.replace(container, environment=container.environment | stand_in)


@contextlib.contextmanager
def running(containers, folder):
    """Starts Redis and then the others, and waits until all of their probes pass."""
    ports = {}
    while len(set(ports.values())) < len(containers):
        ports = {name: free_port() for name in containers}
    fleet = {
        name: LocalContainer(container, folder / name, ports[name], ports["redis"])
        for name, container in containers.items()
    }
    with contextlib.ExitStack() as stack:
        for stage in (["redis"], fleet.keys() - {"redis"}):
            for name in stage:
                stack.enter_context(fleet[name].start())
            for name in stage:
                fleet[name].wait_until_ready()
        yield fleet
        for local in fleet.values():
            assert "Traceback" not in local.process.log, local.process.log
