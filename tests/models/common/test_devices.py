"""A GPU that torch cannot use is named, and is not mistaken for no GPU."""

import pytest
import torch

from duplexfleet.errors import SetupError
from duplexfleet_workers.models.common import devices, hub
from duplexfleet_workers.sdk.settings import TorchSettings

ADVICE = "too old (found version 12040)); it is built for CUDA 13.0, which needs NVIDIA driver 580"


def pretend(monkeypatch, gpus):
    """With an old driver, torch still counts the GPUs, and fails only when CUDA is started."""

    def refuse():
        raise RuntimeError("The NVIDIA driver is too old (found version 12040). Please update it.")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    devices._warn_once.cache_clear()


@pytest.mark.parametrize("gpus", [0, 1])
def test_auto_takes_the_cpu_and_says_once_if_the_driver_is_why(monkeypatch, caplog, gpus):
    pretend(monkeypatch, gpus)
    assert [hub.placement(TorchSettings())[0].type for _ in range(2)] == ["cpu", "cpu"]
    assert [ADVICE in message for message in caplog.messages] == [True] * gpus


def test_cuda_is_refused_with_the_driver_that_it_needs(monkeypatch):
    pretend(monkeypatch, gpus=1)
    with pytest.raises(SetupError) as raised:
        hub.placement(TorchSettings(device="cuda"))
    assert ADVICE in str(raised.value)
