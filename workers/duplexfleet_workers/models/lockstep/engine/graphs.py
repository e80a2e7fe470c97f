"""CUDA graphs of a tick, one for each of a few batch sizes and filled lengths."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import torch

_ROW_STEP = 8
_SLOT_STEP = 512


class Extent(NamedTuple):
    """Everything that decides the shapes in a tick."""

    rows: int
    reach: int  # The slots that attention reads.


class Buckets:
    def __init__(self, rows: int, context: int) -> None:
        self._rows = _up_to(rows, 1, 2, 4, *range(_ROW_STEP, rows, _ROW_STEP))
        self._reaches = _up_to(context, _SLOT_STEP // 2, *range(_SLOT_STEP, context, _SLOT_STEP))

    def largest_first(self) -> list[Extent]:
        return [Extent(rows, reach) for rows in self._rows[::-1] for reach in self._reaches[::-1]]

    def covering(self, needed: Extent) -> Extent:
        return Extent(
            self._rows[bisect_left(self._rows, needed.rows)],
            self._reaches[bisect_left(self._reaches, needed.reach)],
        )


class Graphs:
    """`run` must keep its results in buffers of its own, and change nothing while this captures."""

    def __init__(self, run: Callable[[Extent], None], buckets: Buckets, device: torch.device):
        self._buckets, self._device = buckets, device
        self._graphs: dict[Extent, torch.cuda.CUDAGraph] = {}
        # A capture begun in inference mode would break later ones in the process that are not.
        with torch.cuda.device(device), torch.inference_mode(False):
            # They never run at once, so the smaller ones can reuse the memory of the largest.
            pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            for extent in buckets.largest_first():
                with torch.cuda.stream(stream):
                    run(extent)  # Libraries choose kernels and allocate on first use.
                graph = self._graphs[extent] = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    run(extent)
            for graph in self._graphs.values():
                graph.replay()  # The first launch uploads it.
            torch.cuda.synchronize()

    def run(self, needed: Extent) -> None:
        with torch.cuda.device(self._device):
            self._graphs[self._buckets.covering(needed)].replay()


def _up_to(limit: int, *sizes: int) -> list[int]:
    return [*(size for size in sizes if size < limit), limit]
