"""What each container runs, read from the Dockerfile, the manifests and the compose file."""

import functools
import json
import re
import shlex
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from tests.e2e.deploy import manifests, tools
from tests.support.processes import ROOT

TOKEN = "the-operator"
PASSWORD = "p@ss/w:rd#for-tests"  # In a URL, these characters would need escaping.
SECRET = {"auth-token": TOKEN, "redis-password": PASSWORD}
DOTENV = {"DUPLEXFLEET_AUTH_TOKEN": TOKEN, "DUPLEXFLEET_REDIS_PASSWORD": PASSWORD}
DEPLOYMENTS = [*manifests.OVERLAYS, "compose"]
HOST_ADDRESS = "203.0.113.7"  # That of a node, or of Compose's machine.
WEBRTC_DOTENV = DOTENV | {
    "COMPOSE_FILE": "compose.yaml:compose.webrtc.yaml",
    "DUPLEXFLEET_WEBRTC_ADDRESS": HOST_ADDRESS,
}


@dataclass
class Image:
    entrypoint: list[str] = field(default_factory=list)
    cmd: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    user: str = "root"
    steps: list[str] = field(default_factory=list)


@dataclass
class Container:
    command: list[str]
    environment: dict[str, str]
    ports: dict[str, int]  # The one that is probed.
    public_ports: set[tuple[int, int, str]]  # The host's port, the container's, and the protocol.
    probes: dict[str, dict]  # As Kubernetes writes them.
    folders: list[str]
    files: dict[str, str]
    grace_s: float  # From SIGTERM to SIGKILL.


def image(target):
    lines = re.sub(r"(?m)^#.*\n|\\\n", "", (ROOT / "Dockerfile").read_text()).splitlines()
    stages, stage = {}, []
    for word, _, rest in (line.partition(" ") for line in lines if line):
        if word == "FROM":
            parent, _, name = rest.split()
            stage = stages[name] = [*stages.get(parent, ())]
        else:
            stage.append((word, rest))
    built = Image()
    for word, rest in stages[target]:
        match word:
            case "ENTRYPOINT":
                built.entrypoint = json.loads(rest)
            case "CMD":
                built.cmd = json.loads(rest)
            case "ENV":
                built.environment |= dict(pair.split("=", 1) for pair in shlex.split(rest))
            case "USER":
                built.user = rest
            case "RUN":
                built.steps.append(rest)
    return built


@functools.cache
def containers(deployment, with_webrtc=False):
    if deployment == "compose":
        config = compose_config(**WEBRTC_DOTENV if with_webrtc else DOTENV)
        assert config.returncode == 0, config.stderr
        services = yaml.safe_load(config.stdout)["services"]
        return {name: _from_service(service) for name, service in services.items()}
    rendered = (
        manifests.render_edited(deployment, *manifests.WITH_WEBRTC)
        if with_webrtc
        else manifests.render(deployment)
    )
    return {
        name.removeprefix("worker-"): _from_pod(pod["spec"], rendered)
        for name, pod in rendered.pods.items()
    }


def compose_config(**environment):
    """Runs `compose config` with these variables in place of the user's own .env."""
    with tempfile.NamedTemporaryFile() as empty:
        environment = {"COMPOSE_FILE": "compose.yaml"} | environment
        return tools.run("compose", "--env-file", empty.name, "config", cwd=ROOT, **environment)


def _from_pod(pod, rendered):
    (spec,) = pod["containers"]
    ours = re.search(r"/duplexfleet-([\w-]+):", spec["image"])
    base = image(ours[1]) if ours else Image()

    environment = dict(base.environment)
    for source in spec.get("envFrom", ()):
        environment |= rendered.named("ConfigMap", source["configMapRef"]["name"])["data"]
    for variable in spec["env"]:
        match variable:
            case {"value": value}:
                pass
            case {"valueFrom": {"secretKeyRef": {"optional": True}}}:
                continue
            case {"valueFrom": {"secretKeyRef": {"name": "duplexfleet", "key": key}}}:
                value = SECRET[key]
            case {"valueFrom": {"resourceFieldRef": {"resource": "requests.cpu"}}}:
                value = spec["resources"]["requests"]["cpu"]
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}}:
                value = HOST_ADDRESS
            case _:
                raise NotImplementedError(variable)
        environment[variable["name"]] = value

    words = [*spec["command"]] if "command" in spec else [*base.entrypoint]
    words += spec.get("args", [] if "command" in spec else base.cmd)
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    files = {
        f"{mount['mountPath']}/{name}": text
        for mount in spec["volumeMounts"]
        if (source := volumes.get(mount["name"], {}).get("configMap"))
        for name, text in rendered.named("ConfigMap", source["name"])["data"].items()
    }
    pre_stop_s = spec["lifecycle"]["preStop"]["sleep"]["seconds"] if "lifecycle" in spec else 0
    return Container(
        command=[re.sub(r"\$\((\w+)\)", lambda m: environment[m[1]], word) for word in words],
        environment=environment,
        ports={p["name"]: p["containerPort"] for p in spec["ports"] if "hostPort" not in p},
        public_ports={
            (p["hostPort"], p["containerPort"], p["protocol"].lower())
            for p in spec["ports"]
            if "hostPort" in p
        },
        probes={key.removesuffix("Probe"): spec[key] for key in spec if key.endswith("Probe")},
        folders=[mount["mountPath"] for mount in spec["volumeMounts"]],
        files=files,
        grace_s=pod["terminationGracePeriodSeconds"] - pre_stop_s,
    )


def _from_service(service):
    base = image(service["build"]["target"]) if "build" in service else Image()
    environment = base.environment | service["environment"]
    form, *check = service["healthcheck"]["test"]
    assert form == "CMD"
    # Compose 1 writes a mount as "source:target:mode".
    mounts = [
        mount.split(":")[:2] if isinstance(mount, str) else (mount["source"], mount["target"])
        for mount in service.get("volumes", ())
    ]
    files = {to: Path(source).read_text() for source, to in mounts if source.startswith("/")}
    port = environment.get("DUPLEXFLEET_PORT") or environment.get("DUPLEXFLEET_METRICS_PORT")
    grace = re.findall(r"(\d+)([hms])", service["stop_grace_period"])
    return Container(
        command=base.entrypoint + (service.get("command") or base.cmd),
        environment=environment,
        ports={"http": int(port)} if port else {"redis": 6379},
        public_ports=set(filter(None, map(_public_port, service.get("ports", ())))),
        probes={"readiness": {"exec": {"command": check}}},
        folders=[to for _, to in mounts if to not in files] + service.get("tmpfs", []),
        files=files,
        grace_s=sum(int(count) * {"h": 3600, "m": 60, "s": 1}[unit] for count, unit in grace),
    )


def _public_port(port):
    """None for one that is published on a single address, such as loopback."""
    if isinstance(port, str):  # Compose 1 writes "address:published:target/protocol".
        *address, published, target, protocol = re.split("[:/]", port)
    else:
        address = port.get("host_ip")
        published, target, protocol = port["published"], port["target"], port["protocol"]
    return None if address else (int(published), int(target), protocol)
