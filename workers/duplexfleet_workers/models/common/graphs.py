"""Capturing a step as one CUDA graph for each of a few shapes."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import TypeVar

import torch

Shape = TypeVar("Shape", bound=Hashable)


def capture_graphs(
    run: Callable[[Shape], None], shapes_largest_first: Iterable[Shape], device: torch.device
) -> dict[Shape, Callable[[], None]]:
    """Return, for each shape, a function that does what `run` did, in one launch.

    `run` must read and write only buffers that outlive the graphs, and read no value on the host.
    It is really executed here, so its input must be one that changes nothing of value.
    """
    graphs: dict[Shape, torch.cuda.CUDAGraph] = {}
    # A capture begun in inference mode would break later ones in the process that are not.
    with torch.cuda.device(device), torch.inference_mode(False):
        # Only one graph runs at a time, so the smaller ones can reuse the memory of the largest.
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        for shape in shapes_largest_first:
            with torch.cuda.stream(stream):
                run(shape)  # Libraries choose kernels and allocate on first use.
            graph = graphs[shape] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                run(shape)
        for graph in graphs.values():
            graph.replay()  # A first launch is slow, because it uploads the graph.
        torch.cuda.synchronize()
    return {shape: partial(_replay, graph, device) for shape, graph in graphs.items()}


def _replay(graph: torch.cuda.CUDAGraph, device: torch.device) -> None:
    with torch.cuda.device(device):
        graph.replay()
