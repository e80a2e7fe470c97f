"""Running the parts one after another, each with the whole device to itself."""

import contextlib
import gc
import logging
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from duplexfleet_workers.models.common.devices import pick_device
from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.gpu_bench import (
    attention,
    helios,
    lockstep,
    omni,
    pictures,
    text,
    whisper,
)
from duplexfleet_workers.models.gpu_bench.harness import CannotRunError

log = logging.getLogger(__name__)

Report = dict[str, object]

PARTS: dict[str, Callable[[torch.device, SelfChecks], Report]] = {
    "attention": attention.measure,
    "lockstep": partial(lockstep.measure, kv_format="exact", calls=32, target_ms=35),
    "lockstep_int8": partial(lockstep.measure, kv_format="int8", calls=64, target_ms=60),
    "text": text.measure,
    "whisper": whisper.measure,
    "smolvlm": pictures.measure_smolvlm,
    "mage": pictures.measure_mage,
    "omni": omni.measure,
    "helios": helios.measure,  # It is last, because compiling may take the longest.
}

_REPEAT_ALARM_S = 5.0  # Python drops an exception that is raised inside a finalizer.


class _OutOfTime(BaseException):
    """It is no `Exception`, so that a self-check cannot take it for a failure of its own."""


def measure(device_name: str, parts: Sequence[str], deadline: float) -> tuple[Report, bool]:
    """Return the report, and whether every part that can run here did, and passed its checks.

    At `deadline`, a time of `time.monotonic`, the running part is stopped and no other begins. That
    takes a signal, so call this on the main thread.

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
        checks, started_at = SelfChecks(), time.monotonic()
        figures = _measure_part(name, device, checks, deadline)
        is_valid &= not (checks.failed or "error" in figures)
        figures |= {"checks_passed": checks.passed, "checks_failed": checks.failed}
        report[name] = figures | {"took_s": round(time.monotonic() - started_at, 1)}
        log.info("%s: %s", name, report[name])
        gc.collect()
        with contextlib.suppress(RuntimeError):  # A part that broke the device has said so.
            torch.cuda.empty_cache()
    return report, is_valid


def _measure_part(name: str, device: torch.device, checks: SelfChecks, deadline: float) -> Report:
    """An exception does not outlive this, since its traceback holds the part's weights."""
    try:
        with _interrupted_at(deadline):
            return PARTS[name](device, checks)
    except CannotRunError as error:
        return {"skipped": str(error)}
    except _OutOfTime:
        return {"error": f"the time was up: raise --budget, or run --parts {name} by itself"}
    except Exception as error:  # The other parts are still worth having.
        log.exception("%s failed", name)
        return {"error": f"{type(error).__name__}: {error}"}


@contextlib.contextmanager
def _interrupted_at(deadline: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _OutOfTime

    if (left_s := deadline - time.monotonic()) <= 0:
        raise _OutOfTime
    earlier_handler, earlier_timer = (
        signal.getsignal(signal.SIGALRM),
        signal.getitimer(signal.ITIMER_REAL),
    )
    try:
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, left_s, _REPEAT_ALARM_S)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *earlier_timer)
        signal.signal(signal.SIGALRM, earlier_handler)
