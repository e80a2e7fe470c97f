"""Choosing the kernel, once it has shown on this device that it equals the plain attention."""

import torch

from duplexfleet_workers.models.common.attention.cache import (
    DecodeAttention,
    LayerCache,
    PrefixQuery,
    quantize,
)
from duplexfleet_workers.models.common.attention.plain import attend_plain
from duplexfleet_workers.models.common.self_checks import SelfChecks

_POSITIONS = 300  # Several tiles, and a part of one more.
_LENGTHS = _POSITIONS, 0, 1, 131
# The kernel splits its rows only when they are few, so it is tried with few and with many.
_ROWS = len(_LENGTHS), 128
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def choose_attention(
    checks: SelfChecks,
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    kv_heads: int,
    channels: int,
    is_int8: bool = False,
) -> DecodeAttention:
    """Return the kernel if the device is CUDA and it passes, and otherwise `attend_plain`."""

    def check() -> None:
        compare_with_plain(_kernel(), device, dtype, heads, kv_heads, channels, is_int8)

    if device.type == "cuda" and checks.passes("attention kernel", check):
        return _kernel()
    return attend_plain


def compare_with_plain(
    attend: DecodeAttention,
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    kv_heads: int,
    channels: int,
    is_int8: bool,
) -> None:
    """Raise `AssertionError` unless they agree on random rows, some ragged and some paused."""
    generator = torch.Generator(device).manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    keys, values = noise(2, len(_LENGTHS), kv_heads, _POSITIONS, channels)
    cache = LayerCache(keys, values)
    if is_int8:
        (keys, key_scales), (values, value_scales) = quantize(keys), quantize(values)
        cache = LayerCache(keys, values, key_scales, value_scales)
    for rows in _ROWS:
        lengths = torch.tensor(_LENGTHS * (rows // len(_LENGTHS)), device=device)
        slots = torch.arange(rows, device=device).flip(0) % 3 if rows > len(keys) else None
        query, prefix_query = noise(2, rows, heads, channels)
        for prefix in (None, PrefixQuery(prefix_query, lengths // 3)):
            actual = attend(query, cache, lengths, slots=slots, prefix=prefix)
            expected = attend_plain(query, cache, lengths, slots=slots, prefix=prefix)
            tolerance = _TOLERANCES[dtype]
            torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def _kernel() -> DecodeAttention:
    # Triton comes with torch's CUDA builds, and with no other.
    from duplexfleet_workers.models.common.attention.kernel import attend_with_kernel

    return attend_with_kernel
