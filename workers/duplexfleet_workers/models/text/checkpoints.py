"""Choosing a device, and reading what the decoder needs from a transformers checkpoint."""

from typing import Any

import torch

from duplexfleet_workers.models.text.decoder import Decoder


def pick_device(name: str) -> torch.device:
    """Raises `ValueError` for a device that this machine does not have."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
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


def decoder_for(model: Any, body: Any) -> Decoder:
    """A decoder that stops where `model.generate` would. `body` is its language model."""
    stop = model.generation_config.eos_token_id
    stop_tokens = [stop] if isinstance(stop, int) else stop or []
    # On a CPU a slice of 128 tokens takes as long as about five steps without one.
    slice_tokens = 128 if model.device.type == "cpu" else 2048
    return Decoder(body, model.lm_head, stop_tokens, slice_tokens)
