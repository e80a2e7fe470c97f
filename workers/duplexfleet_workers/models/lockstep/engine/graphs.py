"""The few batch shapes for which a tick has a CUDA graph."""

from bisect import bisect_left
from typing import NamedTuple

_ROW_STEP = 8
_KV_LENGTH_STEP = 512


class BatchShape(NamedTuple):
    """Everything that decides the shapes in a tick."""

    rows: int
    kv_length: int  # How many positions of the KV cache the plain attention reads.


class GraphBuckets:
    """The batch shapes that get a graph. A tick is rounded up to the smallest that covers it.

    The attention kernel reads each row's length on the device, so it needs no buckets `by_length`.
    """

    def __init__(self, rows: int, context: int, by_length: bool = True) -> None:
        self._rows = _up_to(rows, 1, 2, 4, *range(_ROW_STEP, rows, _ROW_STEP))
        lengths = _KV_LENGTH_STEP // 2, *range(_KV_LENGTH_STEP, context, _KV_LENGTH_STEP)
        self._kv_lengths = _up_to(context, *lengths) if by_length else [context]

    def largest_first(self) -> list[BatchShape]:
        return [
            BatchShape(rows, kv_length)
            for rows in self._rows[::-1]
            for kv_length in self._kv_lengths[::-1]
        ]

    def covering(self, needed: BatchShape) -> BatchShape:
        return BatchShape(
            self._rows[bisect_left(self._rows, needed.rows)],
            self._kv_lengths[bisect_left(self._kv_lengths, needed.kv_length)],
        )


def _up_to(limit: int, *sizes: int) -> list[int]:
    return [*(size for size in sizes if size < limit), limit]
