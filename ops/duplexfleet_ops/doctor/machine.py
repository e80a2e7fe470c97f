"""What this machine could run a worker on. torch's files are read: an import takes seconds."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from duplexfleet.errors import excerpt
from duplexfleet_ops.doctor.findings import Finding
from duplexfleet_workers.models.common.drivers import oldest_driver_for

_GIB = 2**30
_QUERY = "--query-gpu=name,memory.free,memory.total,driver_version", "--format=csv,noheader"
_QUERY_TIMEOUT_S = 15


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None  # The CUDA version that torch was built for.


def check_machine() -> Iterator[Finding]:
    memory = psutil.virtual_memory()
    free = f"{memory.available / _GIB:.1f} of {memory.total / _GIB:.1f} GiB of memory free"
    yield Finding("this machine", "ok", f"{os.cpu_count()} CPUs, {free}")
    try:
        gpus = _gpus()
    except (OSError, subprocess.SubprocessError) as error:
        said = getattr(error, "stdout", None) or error
        fix = "install or reload the NVIDIA driver; in a container, pass the GPU in"
        yield Finding(
            "devices", "warn", f"nvidia-smi failed: {excerpt(str(said).strip(), 200)}", fix
        )
    else:
        yield check_devices(gpus, _torch(), os.environ.get("CUDA_VISIBLE_DEVICES"))


def check_devices(gpus: list[str], torch: TorchBuild | None, visible: str | None) -> Finding:
    found = "; ".join(gpus) or "no NVIDIA GPU"
    if torch is None:
        found += "; torch is not installed, which only a model's worker needs"
        return Finding("devices", "ok", found)
    found += f"; torch {torch.version}" + (f" for CUDA {torch.cuda}" if torch.cuda else "")
    if gpus and not torch.cuda:
        fix = "install a CUDA build of torch; until then workers use the CPU"
        return Finding("devices", "warn", f"{found} has no CUDA", fix)
    driver, needed = re.search(r"driver (\d+)", found), oldest_driver_for(torch.cuda)
    if driver and needed and int(driver[1]) < needed:
        fix = "update it, or install a torch for an older CUDA; until then workers use the CPU"
        return Finding("devices", "warn", f"{found} needs driver {needed} or later", fix)
    if gpus and visible in ("", "-1"):
        fix = "unset CUDA_VISIBLE_DEVICES; until then workers use the CPU"
        return Finding("devices", "warn", f"{found}, but CUDA_VISIBLE_DEVICES hides them", fix)
    return Finding("devices", "ok", found)


def _gpus() -> list[str]:
    if (program := shutil.which("nvidia-smi")) is None:
        return []
    answer = subprocess.run(
        [program, *_QUERY], capture_output=True, text=True, check=True, timeout=_QUERY_TIMEOUT_S
    )
    rows = (line.rsplit(", ", 3) for line in answer.stdout.splitlines())
    return ["{} ({} of {} free, driver {})".format(*row) for row in rows if len(row) == 4]


def _torch() -> TorchBuild | None:
    if (spec := importlib.util.find_spec("torch")) is None or spec.origin is None:
        return None
    build = Path(spec.origin).with_name("version.py").read_text()
    cuda = re.search(r"^cuda\b.*= ['\"](.+)['\"]", build, re.MULTILINE)
    return TorchBuild(importlib.metadata.version("torch"), cuda[1] if cuda else None)
