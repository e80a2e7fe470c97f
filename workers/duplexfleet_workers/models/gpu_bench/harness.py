"""What the parts share: building random weights, timing a call, and declining to run."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from duplexfleet_workers.models.common.slots import free_gpu_bytes

_GB = 1e9


class CannotRunError(Exception):
    """This machine lacks what a part needs. The report gives the reason, and it is no failure."""


def random_model(build: Callable[[], Any], device: torch.device, spare_gb: float = 0) -> Any:
    """Call `build` so that its weights are made on the device, and never in the host's memory.

    Raises `CannotRunError`, before it takes any memory, if a GPU lacks room for them and
    `spare_gb` more.
    """
    if device.type == "cuda":
        with torch.device("meta"):
            needed_gb = sum(weight.nbytes for weight in build().parameters()) / _GB + spare_gb
        if needed_gb > (free_gb := free_gpu_bytes(device) / _GB):
            raise CannotRunError(f"it needs {needed_gb:.0f} GB more, and {free_gb:.0f} GB are free")
    torch.manual_seed(0)
    with device:
        return build().requires_grad_(False).eval()


def median_ms(call: Callable[[], object], rounds: int) -> float:
    """`call` must end with a read from the device. A first call, which warms up, is not counted."""
    times_s = []
    for _ in range(1 + rounds):
        started_at = time.perf_counter()
        call()
        times_s.append(time.perf_counter() - started_at)
    return round(1000 * statistics.median(times_s[1:]), 2)
