"""Which NVIDIA driver a build of torch needs. `doctor` asks too, so this does not import torch."""

_OLDEST_DRIVERS = {"12": 525, "13": 580}  # By the major version of CUDA.


def oldest_driver_for(cuda_version: str | None) -> int | None:
    return _OLDEST_DRIVERS.get(str(cuda_version).partition(".")[0])
