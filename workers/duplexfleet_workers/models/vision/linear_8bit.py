"""ONNX linear layers for an encoder, whose time goes on multiplying and not on reading weights.

`GraphWriter.linear_8bit` has a scale for each block of channels, which halves the speed of the
integer arithmetic. These layers have one scale for each row, and are as accurate because they
first rotate the channels: that spreads a row's few large values over their neighbours.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from duplexfleet_workers.models.common.onnx.graph import RUNTIME_DOMAIN, GraphWriter

_ROTATED_CHANNELS = 32  # Rotating more channels together costs more than it gains in accuracy.
_LEVELS = 127
_MIN_SCALE = 1e-12


def linears_8bit(graph: GraphWriter, rows: str, layers: Sequence[nn.Linear]) -> list[str]:
    """Apply each of `layers` to `rows`, which is [1, row, channel].

    The rounding of a row depends slightly on the other rows, so they must all be one caller's.
    """
    channels = layers[0].in_features
    rotation = _hadamard_matrix(math.gcd(channels, _ROTATED_CHANNELS))
    groups = graph.node("Reshape", rows, graph.integers(-1, len(rotation)))
    groups = graph.node("MatMul", groups, graph.constant(rotation))
    rotated = graph.node("Reshape", groups, graph.integers(1, -1, channels))
    # DynamicQuantizeMatMul has one scale for its whole input, so each row is brought to -1 to 1.
    row_scales = _largest_magnitudes(graph, rotated)
    scaled = graph.node("Div", rotated, row_scales)

    def apply(layer: nn.Linear) -> str:
        # The rotation is orthogonal, so applying it to the weights too leaves the product the same.
        weight = (layer.weight.reshape(-1, len(rotation)) @ rotation).reshape(-1, channels)
        levels, scales = quantise_weight(weight)
        constants = graph.constant(levels.T), graph.constant(scales)
        product = graph.node("DynamicQuantizeMatMul", scaled, *constants, domain=RUNTIME_DOMAIN)
        return graph.node("Add", graph.node("Mul", product, row_scales), graph.constant(layer.bias))

    return [apply(layer) for layer in layers]


def quantise_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the int8 levels of `weight`, and a scale for each output channel.

    An x86 CPU without VNNI adds the products of each two neighbouring weights in 16 bits, with
    inputs of up to 255. So two neighbours of the same sign share the 128 levels that cannot
    overflow, which loses less than giving every weight seven bits.
    """
    pairs = nn.functional.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2))
    largest = torch.maximum(pairs.abs().amax((1, 2)), pairs.sum(2).abs().amax(1))
    scales = largest.clamp_min(_MIN_SCALE) / _LEVELS
    return (weight / scales[:, None]).round().to(torch.int8), scales


def _largest_magnitudes(graph: GraphWriter, rows: str) -> str:
    # Two reductions are quicker than writing out the absolute values.
    last_axis = graph.integers(-1)
    most, least = (graph.node(name, rows, last_axis) for name in ("ReduceMax", "ReduceMin"))
    floor = graph.constant(np.array(_MIN_SCALE, np.float32))
    return graph.node("Max", most, graph.node("Neg", least), floor)


def _hadamard_matrix(size: int) -> Tensor:
    """An orthogonal matrix whose entries are all of one magnitude. `size` is a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)
