"""Running the parts one after another, each with the whole device to itself."""

import gc
import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch

from duplexfleet_workers.models.common.devices import pick_device
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.gpu_bench import attention, lockstep, text, whisper

log = logging.getLogger(__name__)

Report = dict[str, object]

PARTS: dict[str, Callable[[torch.device, SelfChecks], Report]] = {
    "attention": attention.measure,
    "lockstep": partial(lockstep.measure, kv_format="exact", calls=32, target_ms=35),
    "lockstep_int8": partial(lockstep.measure, kv_format="int8", calls=64, target_ms=60),
    "text": text.measure,
    "whisper": whisper.measure,
}


def measure(device_name: str, parts: Sequence[str]) -> tuple[Report, bool]:
    """Return the report, and whether every part ran and passed its checks.

    Any device but CUDA gets tiny models, which shows only that the benchmark works. Raises
    `ValueError` for an unknown device or part.
    """
    if unknown := set(parts) - PARTS.keys():
        raise ValueError(f"there is no part {min(unknown)!r}; the parts are {', '.join(PARTS)}")
    try:
        device = pick_device(device_name)
    except RuntimeError as error:
        raise ValueError(f"{device_name} is not a device") from error
    on_gpu, is_valid = device.type == "cuda", True
    report: Report = {
        "device": torch.cuda.get_device_name(device) if on_gpu else device.type,
        "sizes": "full" if on_gpu else "tiny, because this is no GPU",
        "torch": torch.__version__,
    }
    for name in parts:
        log.info("measuring %s", name)
        checks = SelfChecks()
        try:
            figures = PARTS[name](device, checks)
        except Exception as error:  # The other parts are still worth having.
            log.exception("%s failed", name)
            figures, is_valid = {"error": f"{type(error).__name__}: {error}"}, False
        report[name] = figures | {"checks_passed": checks.passed, "checks_failed": checks.failed}
        log.info("%s: %s", name, report[name])
        is_valid &= not checks.failed
        gc.collect()
        torch.cuda.empty_cache()
    return report, is_valid
