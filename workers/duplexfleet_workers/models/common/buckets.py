"""A fixed set of shapes for a computation, each with a CUDA graph that has been checked."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from duplexfleet_workers.models.common.graphs import capture_graphs
from duplexfleet_workers.models.common.self_checks import SelfChecks

Shape = TypeVar("Shape", bound=Hashable)
Capture = Callable[[Any, Any, torch.device], Mapping[Any, Callable[[], None]]]

# Two right ways to compute a deep model's logits differ by a few hundredths in 16 bits.
_HALF_PRECISION_TOLERANCE = 0.15
_FULL_PRECISION_TOLERANCE = 0.002


def doubling_sizes(smallest: int, largest: int) -> list[int]:
    sizes = (smallest << doublings for doublings in range(largest.bit_length()))
    return [*(size for size in sizes if size < largest), largest]


def covering(sizes: Sequence[int], needed: int) -> int:
    return next(size for size in sizes if size >= needed)


def logit_error(logits: Tensor, expected: Tensor) -> float:
    """The worst row's error, as a share of the spread of its expected logits."""
    logits, expected = logits.float().cpu(), expected.float().cpu()
    return float(((logits - expected).std(-1) / expected.std(-1)).max())


def require_same_logits(logits: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    tolerance = _FULL_PRECISION_TOLERANCE if dtype.itemsize > 2 else _HALF_PRECISION_TOLERANCE
    if not (error := logit_error(logits, expected)) <= tolerance:
        raise ValueError(f"its logits differ from the plain path's by {error:.3g} of their spread")


def checked_graphs(
    checks: SelfChecks,
    name: str,
    run: Callable[[Shape], None],
    shapes_largest_first: Sequence[Shape],
    compare: Callable[[Shape, Callable[[], None]], None],
    device: torch.device,
    capture: Capture | None = None,
) -> Mapping[Shape, Callable[[], None]]:
    """For each shape, return a function that does what `run` does.

    They replay graphs if all can be captured, and `compare(shape, replay)` raises for none.
    Otherwise they call `run`, as they do on a CPU unless `capture` stands in for CUDA.
    """
    graphs: dict[Shape, Callable[[], None]] = {}

    def capture_and_compare() -> None:
        # A capture that fails half-way may leave CUDA unusable. The usual cause is a model that
        # reads a value on the host, so that is ruled out first.
        run(shapes_largest_first[-1])
        with _refusing_host_reads(device):
            run(shapes_largest_first[-1])
        graphs.update((capture or capture_graphs)(run, shapes_largest_first, device))
        for shape, replay in graphs.items():
            compare(shape, replay)

    if (capture or device.type == "cuda") and checks.passes(name, capture_and_compare):
        return graphs
    return {shape: partial(run, shape) for shape in shapes_largest_first}


@contextlib.contextmanager
def _refusing_host_reads(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
