"""A release from git's history, which runs with this environment's dependencies."""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil
from pydantic import Field

from duplexfleet.errors import SetupError
from duplexfleet.process.settings import Settings
from duplexfleet_bench.harness import HOST, free_ports, overloadable_worker
from duplexfleet_ops.launch.child import Child
from duplexfleet_ops.launch.kinds import Kind

log = logging.getLogger(__name__)

LAST_RELEASE = "8e173e9f3269e0929f6e61cc9d512a2982aa6061"

_REPOSITORY = Path(__file__).parents[2]
_POLL_S = 0.5
_START_TIMEOUT_S = 600
_STOP_TIMEOUT_S = 20


class ReleaseSettings(Settings):
    release: str = Field(
        default=LAST_RELEASE[:7],
        min_length=1,
        description="what to compare with: a git revision, a gateway's ws:// URL, or none",
    )

    def baseline(self) -> str:
        """`release`, or "none" where its default cannot be had, as in an install from a wheel."""
        if "release" not in self.model_fields_set and not (_REPOSITORY / ".git").exists():
            log.warning("git's history is not here, so there is no baseline")
            return "none"
        return self.release


class Release:
    """A copy of `revision` in a folder of `cache`. It is unpacked once, and kept for later runs.

    Python runs it if given `environment`. Raises `SetupError` if this package is not in a git
    repository that has the revision.
    """

    def __init__(self, cache: Path, revision: str = LAST_RELEASE) -> None:
        commit = _git(revision, "rev-parse", "--verify", "--end-of-options", revision)
        self.folder = cache / commit.decode().strip()
        if not self.folder.exists():
            _unpack(revision, self.folder)
        packages = _project(self.folder)["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
        paths = [self.folder, *((self.folder / package).parent for package in packages)]
        # PYTHONPATH is searched before the environment's own installation of the working tree.
        self.environment = {"PYTHONPATH": os.pathsep.join(map(str, paths))}


class ReleaseFleet(NamedTuple):
    url: str
    launcher: Child

    def pids(self) -> dict[str, int]:
        """Of its gateway, its Redis and its worker."""
        pids = {}
        for child in psutil.Process(self.launcher.pid).children():
            words = child.cmdline()
            is_ours = "duplexfleet_ops" in words
            pids[words[words.index("duplexfleet_ops") + 1] if is_ours else "redis"] = child.pid
        return {label: pids[label] for label in ("redis", "gateway", "worker")}


@contextlib.asynccontextmanager
async def release_gateway(release: str, kind: Kind, slots: int) -> AsyncIterator[str]:
    """Run a revision's own `duplexfleet up` with the settings of `kind`, and yield its URL.

    `release` may also be the URL of a gateway that is running already.
    """
    if release.startswith(("ws://", "wss://")):
        yield release
        return
    async with release_fleet(release, kind, slots) as fleet:
        yield fleet.url


@contextlib.asynccontextmanager
async def release_fleet(revision: str, kind: Kind, slots: int) -> AsyncIterator[ReleaseFleet]:
    (port,) = free_ports(1)
    with tempfile.TemporaryDirectory(prefix="duplexfleet-") as folder:
        unpacked = await asyncio.to_thread(Release, Path(folder), revision)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("DUPLEXFLEET_")}
        up = f"-P -m duplexfleet_ops up {kind.name} --host {HOST} --port {port}"
        worker = overloadable_worker(slots).as_environment()
        environment = inherited | worker | kind.settings.as_environment() | unpacked.environment
        child = Child("release", [sys.executable, *up.split()], environment)
        try:
            await _until_serving(f"http://{HOST}:{port}", child)
            yield ReleaseFleet(f"ws://{HOST}:{port}", child)
        finally:
            await child.stop(signal.SIGINT, _STOP_TIMEOUT_S)


async def _until_serving(url: str, child: Child) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_START_TIMEOUT_S), httpx.AsyncClient(trust_env=False) as client:
            while child.status is None:
                with contextlib.suppress(httpx.HTTPError):
                    if (await client.get(f"{url}/v1/models")).raise_for_status().json()["data"]:
                        return
                await asyncio.sleep(_POLL_S)
    raise SetupError("the release did not start: see its log above")


def _git(revision: str, *args: str) -> bytes:
    result = subprocess.run(["git", *args], cwd=_REPOSITORY, capture_output=True)
    if result.returncode:
        raise SetupError(
            f"git cannot read release {revision}. In a shallow clone, run "
            f"`git fetch --unshallow`. git said: {result.stderr.decode().strip()}"
        )
    return result.stdout


def _unpack(revision: str, folder: Path) -> None:
    archive = _git(revision, "archive", folder.name)
    # The folder appears whole or not at all, because several processes may do this at once.
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (staged := Path(scratch, "release")).mkdir()
        subprocess.run(["tar", "-x"], cwd=staged, input=archive, check=True)
        _write_metadata(staged)
        try:
            staged.rename(folder)
        except OSError:
            if not folder.exists():
                raise


def _write_metadata(folder: Path) -> None:
    """A worker finds its model by an entry point, so the release needs its own list of them."""
    project = _project(folder)["project"]
    (metadata := folder / f"{project['name']}-0.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: 0\n")
    lines = []
    for group, entries in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines))


def _project(folder: Path) -> dict[str, Any]:
    return tomllib.loads((folder / "pyproject.toml").read_text())
