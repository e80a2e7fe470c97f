"""How fast decode attention reads one layer's cache, with the kernel and without."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from duplexfleet_workers.models.common.attention.cache import LayerCache, quantize
from duplexfleet_workers.models.common.attention.choice import choose_attention
from duplexfleet_workers.models.common.attention.plain import attend_plain
from duplexfleet_workers.models.common.devices import pick_dtype
from duplexfleet_workers.models.common.self_checks import SelfChecks

_HEADS, _CHANNELS = 32, 128  # Those of the 7B lockstep models.
_CALLS_PER_SAMPLE, _SAMPLES = 10, 5


def measure(device: torch.device, checks: SelfChecks) -> dict[str, object]:
    dtype, figures = pick_dtype("auto", device), dict[str, object]()
    rows, positions = (32, 3000) if device.type == "cuda" else (2, 32)
    query = torch.randn(rows, _HEADS, _CHANNELS, device=device, dtype=dtype)
    lengths = torch.full((rows,), positions, device=device)
    keys, values = torch.randn(2, rows, _HEADS, positions, _CHANNELS, device=device, dtype=dtype)
    (int8_keys, key_scales), (int8_values, value_scales) = quantize(keys), quantize(values)
    for name, cache in {
        "exact": LayerCache(keys, values),
        "int8": LayerCache(int8_keys, int8_values, key_scales, value_scales),
    }.items():
        chosen = choose_attention(checks, device, dtype, _HEADS, _HEADS, _CHANNELS, name == "int8")
        size_gb = sum(tensor.nbytes for tensor in cache if tensor is not None) / 1e9
        paths = {"plain": attend_plain} | ({} if chosen is attend_plain else {"kernel": chosen})
        for path, attend in paths.items():
            call_s = _time_s(partial(attend, query, cache, lengths))
            figures[f"{name}_{path}_gb_per_s"] = round(size_gb / call_s, 1)
    return figures


def _time_s(attend: Callable[[], torch.Tensor]) -> float:
    samples_s = []
    for _ in range(_SAMPLES):
        started_at = time.perf_counter()
        outputs = [attend() for _ in range(_CALLS_PER_SAMPLE)]
        outputs[-1].cpu()  # This waits for the device.
        samples_s.append((time.perf_counter() - started_at) / _CALLS_PER_SAMPLE)
    return statistics.median(samples_s)
