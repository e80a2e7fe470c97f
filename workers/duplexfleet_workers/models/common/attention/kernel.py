"""Decode attention as a Triton kernel, which reads each row only as far as its own length.

Decoding is bound by the bytes that it reads. So one program streams one key head of one row, for
all the heads that share it, and turns 8-bit keys and values into floats only in its registers. When
there are too few rows to occupy the GPU, each is split along its positions, and a second kernel
merges the parts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from duplexfleet_workers.models.common.attention.cache import LayerCache, PrefixQuery

_MIN_DOT_SIZE = 16  # Tensor cores take no smaller tile, so heads and channels are padded to it.
_WANTED_PROGRAMS = 1024  # About eight for each multiprocessor of an A100 or an H100.
_MAX_SPLITS = 16
_TILE_BYTES = 16384  # Of keys. Several tiles of keys and values must fit in shared memory.
_MAX_TILE_POSITIONS = 128
_LOG2_E = 1.4426950408889634


@triton.jit
def _accumulate(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    position_stride: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    highest: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    CHANNELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_POSITIONS: tl.constexpr,
    IS_INT8: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add the positions from `start` until `end` to a running softmax, in base 2.

    For each head, `highest` is the highest score so far. `total` is the sum of the weights, and
    `weighted` that of the weighted values, both relative to that score.
    """
    channels = tl.arange(0, TILE_CHANNELS)
    for first in range(start, end, TILE_POSITIONS):
        positions = first + tl.arange(0, TILE_POSITIONS)
        is_filled = positions < end
        offsets = positions[:, None] * position_stride + channels[None, :]
        mask = is_filled[:, None] & (channels < CHANNELS)[None, :]
        key_tile = tl.load(keys + offsets, mask=mask, other=0).to(query.dtype)
        scores = tl.dot(query, tl.trans(key_tile), input_precision="ieee") * scale
        if IS_INT8:
            scores *= tl.load(key_scales + positions, mask=is_filled, other=0)[None, :]
        scores = tl.where(is_filled[None, :], scores, float("-inf"))

        new_highest = tl.maximum(highest, tl.max(scores, axis=1))
        decay = tl.exp2(highest - new_highest)
        weights = tl.exp2(scores - new_highest[:, None])
        highest, total = new_highest, total * decay + tl.sum(weights, axis=1)
        if IS_INT8:
            weights *= tl.load(value_scales + positions, mask=is_filled, other=0)[None, :]
        value_tile = tl.load(values + offsets, mask=mask, other=0).to(query.dtype)
        weighted = tl.dot(
            weights.to(query.dtype), value_tile, weighted * decay[:, None], input_precision="ieee"
        )
    return highest, total, weighted


@triton.jit
def attend_in_parts(
    queries: tl.tensor,
    prefix_queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    lengths: tl.tensor,
    prefix_lengths: tl.tensor,
    slots: tl.tensor,
    outputs: tl.tensor,
    log_totals: tl.tensor,
    scale: tl.tensor,
    slot_stride: tl.tensor,
    head_stride: tl.tensor,
    position_stride: tl.tensor,
    scales_slot_stride: tl.tensor,
    scales_head_stride: tl.tensor,
    GROUP: tl.constexpr,
    CHANNELS: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_POSITIONS: tl.constexpr,
) -> None:
    """Write one split's attention to `outputs`, as [row, head, split, channel].

    `log_totals`, as [row, head, split], gets the base-2 logarithm of its weights' sum.
    """
    key_head, row, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    # A cache may have more than 2**31 elements, so whatever multiplies a stride has 64 bits.
    slot = (row if slots is None else tl.load(slots + row)).to(tl.int64)
    offset = slot * slot_stride + key_head.to(tl.int64) * head_stride
    is_int8: tl.constexpr = key_scales is not None
    if is_int8:
        scales_offset = slot * scales_slot_stride + key_head.to(tl.int64) * scales_head_stride
        key_scales += scales_offset
        value_scales += scales_offset

    length = tl.load(lengths + row).to(tl.int32)
    split_positions = tl.cdiv(length, SPLITS * TILE_POSITIONS) * TILE_POSITIONS
    start = split * split_positions
    end = tl.minimum(start + split_positions, length)

    members, channels = tl.arange(0, TILE_HEADS), tl.arange(0, TILE_CHANNELS)
    heads = (row * tl.num_programs(0) + key_head) * GROUP + members
    query_offsets = heads[:, None] * CHANNELS + channels[None, :]
    mask = (members < GROUP)[:, None] & (channels < CHANNELS)[None, :]
    highest = tl.full([TILE_HEADS], float("-inf"), tl.float32)
    total = tl.zeros([TILE_HEADS], tl.float32)
    weighted = tl.zeros([TILE_HEADS, TILE_CHANNELS], tl.float32)

    # The first pass, if there are two, is that of the prefix.
    for is_last in tl.static_range(1 if prefix_queries is None else 0, 2):
        if is_last:
            query, pass_end = tl.load(queries + query_offsets, mask=mask, other=0), end
        else:
            query = tl.load(prefix_queries + query_offsets, mask=mask, other=0)
            pass_end = tl.minimum(tl.load(prefix_lengths + row).to(tl.int32), end)
        highest, total, weighted = _accumulate(
            query,
            keys + offset,
            values + offset,
            key_scales,
            value_scales,
            position_stride,
            start,
            pass_end,
            scale,
            highest,
            total,
            weighted,
            CHANNELS,
            TILE_CHANNELS,
            TILE_POSITIONS,
            is_int8,
        )
        start = tl.maximum(start, pass_end)

    # A split that has read nothing has a total of 0. Any other's is at least 1.
    total = tl.maximum(total, 1.0)
    parts = heads * SPLITS + split
    attended = (weighted / total[:, None]).to(outputs.dtype.element_ty)
    tl.store(outputs + parts[:, None] * CHANNELS + channels[None, :], attended, mask=mask)
    if SPLITS > 1:
        tl.store(log_totals + parts, highest + tl.log2(total), mask=members < GROUP)


@triton.jit
def merge_parts(
    parts: tl.tensor,
    log_totals: tl.tensor,
    outputs: tl.tensor,
    CHANNELS: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """Average one head's splits, each by the sum of its weights."""
    head, channels = tl.program_id(0), tl.arange(0, TILE_CHANNELS)
    splits = head * SPLITS + tl.arange(0, SPLITS)
    # A paused row has only empty splits. With this floor they weigh alike, and their zeros remain.
    logs = tl.maximum(tl.load(log_totals + splits), -1e30)
    weights = tl.exp2(logs - tl.max(logs, axis=0))
    offsets = splits[:, None] * CHANNELS + channels[None, :]
    attended = tl.load(parts + offsets, mask=(channels < CHANNELS)[None, :], other=0)
    merged = tl.sum(attended * weights[:, None], axis=0) / tl.sum(weights, axis=0)
    tl.store(
        outputs + head * CHANNELS + channels,
        merged.to(outputs.dtype.element_ty),
        mask=channels < CHANNELS,
    )


def attend_with_kernel(
    query: Tensor,
    cache: LayerCache,
    lengths: Tensor,
    *,
    slots: Tensor | None = None,
    scale: float | None = None,
    reach: int | None = None,
    prefix: PrefixQuery | None = None,
) -> Tensor:
    """A `DecodeAttention`. It has no use for `reach`, and reads nothing of a paused row."""
    rows, heads, channels = query.shape
    keys, values, key_scales, value_scales = cache
    _check_layout(cache)
    key_heads, tile_channels = keys.shape[1], _tile_size(channels)
    tile_positions = min(_TILE_BYTES // (tile_channels * query.itemsize), _MAX_TILE_POSITIONS)
    tile_positions = max(tile_positions, _MIN_DOT_SIZE)
    useful_splits = min(_WANTED_PROGRAMS // (rows * key_heads), keys.shape[2] // tile_positions)
    splits = min(triton.next_power_of_2(max(useful_splits, 1)), _MAX_SPLITS)

    output = parts = query.new_empty(query.shape)
    log_totals = None
    if splits > 1:
        parts = query.new_empty((rows, heads, splits, channels), dtype=torch.float32)
        log_totals = query.new_empty((rows, heads, splits), dtype=torch.float32)
    with torch.cuda.device_of(query):  # Triton launches on the current device.
        attend_in_parts[key_heads, rows, splits](
            query.contiguous(),
            prefix.query.contiguous() if prefix else None,
            keys,
            values,
            key_scales,
            value_scales,
            lengths.contiguous(),
            prefix.lengths.contiguous() if prefix else None,
            None if slots is None else slots.contiguous(),
            parts,
            log_totals,
            (scale or channels**-0.5) * _LOG2_E,
            *keys.stride()[:3],
            *((0, 0) if key_scales is None else key_scales.stride()[:2]),
            GROUP=heads // key_heads,
            CHANNELS=channels,
            SPLITS=splits,
            TILE_HEADS=_tile_size(heads // key_heads),
            TILE_CHANNELS=tile_channels,
            TILE_POSITIONS=tile_positions,
        )
        if splits > 1:
            merge_parts[(rows * heads,)](parts, log_totals, output, channels, splits, tile_channels)
    return output


def _tile_size(size: int) -> int:
    return max(int(triton.next_power_of_2(size)), _MIN_DOT_SIZE)


def _check_layout(cache: LayerCache) -> None:
    """The kernel would read any other layout without an error, and give wrong results."""
    for first, second in (cache[:2], cache[2:]):
        if first is None or second is None:
            continue
        if first.stride() != second.stride() or first.stride(-1) != 1:
            raise ValueError("keys and values must have one layout, whose last stride is 1")
