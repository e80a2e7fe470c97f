"""Choosing a device, a precision and the kernels for attention."""

import contextlib
import functools
import logging
from collections.abc import Iterator

import torch

from duplexfleet_workers.models.common.drivers import oldest_driver_for

log = logging.getLogger(__name__)


def pick_device(name: str) -> torch.device:
    """Raises `ValueError` for a device that this machine does not have, or cannot use."""
    if name == "auto":
        return _best_device()
    device = torch.device(name)
    if device.type == "cuda" and (fault := _gpu_fault()):
        raise ValueError(fault)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"PyTorch {torch.__version__} sees {torch.cuda.device_count()} GPUs")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise ValueError(f"PyTorch {torch.__version__} sees no Apple GPU")
    return device


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        name = "bfloat16" if device.type == "cuda" else "float32"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


@contextlib.contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """For attention whose shapes vary. It holds for the whole process, so do not `yield` in it.

    On recent GPUs torch tries cuDNN first, which builds a plan for each shape that it has not seen.
    That takes far longer than the attention itself, and the other kernels need no plan.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def _best_device() -> torch.device:
    if fault := _gpu_fault():
        _warn_once(f"using the CPU, because {fault}")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _gpu_fault() -> str | None:
    """Say why CUDA does not start, if this machine has a GPU and it does not.

    torch counts the GPUs through the driver's management library, which works with any driver.
    """
    if torch.cuda.is_available() or not torch.cuda.device_count():
        return None
    cause = "no cause given"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = " ".join(str(error).split()).partition(". ")[0]
    fault = f"PyTorch {torch.__version__} cannot use this machine's GPU ({cause})"
    if driver := oldest_driver_for(torch.version.cuda):
        fault += (
            f"; it is built for CUDA {torch.version.cuda}, which needs NVIDIA driver {driver} or "
            "later, so for an older driver install a torch that is built for an older CUDA"
        )
    return fault


@functools.cache
def _warn_once(message: str) -> None:
    """Each stage of a model picks its device, and all would say the same."""
    log.warning("%s", message)
