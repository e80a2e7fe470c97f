"""Linear layers that multiply in 8 bits.

A transformer's rows hold a few huge values, and the values that share a scale with one would round
to zero. So both kinds of layer here first rotate the channels, which spreads each huge value over
its neighbours. They differ in how many channels share a scale.

Both take `rows` as [batch, row, channel], and return a result for each of the layers that share
that input. Each row is rounded alone, so no caller's result depends on the rest of a batch.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from duplexfleet_workers.models.common.onnx.graph import RUNTIME_DOMAIN, GraphWriter

_LEVELS, _ZERO_LEVEL = 127, 128
_MIN_SCALE = 1e-12
_BLOCK_CHANNELS = 64
_ROTATED_CHANNELS = 32  # Rotating more channels together costs more than it gains in accuracy.
_INT8_ARITHMETIC = 4  # A value of MatMulNBits' `accuracy_level`.


class Linear(Protocol):
    @property
    def weight(self) -> Tensor: ...

    @property
    def bias(self) -> Tensor | None: ...


Linears = Callable[[GraphWriter, str, Sequence[Linear]], list[str]]


def blockwise_linears(graph: GraphWriter, rows: str, layers: Sequence[Linear]) -> list[str]:
    """Give each block of channels a scale of its own.

    This is the more accurate way, and for a single row it is about as fast as the other.
    """
    rotated, weights = _rotate(graph, rows, layers)

    def apply(layer: Linear, weight: Tensor) -> str:
        out_channels, in_channels = weight.shape
        padded = torch.nn.functional.pad(weight, (0, -in_channels % _BLOCK_CHANNELS))
        blocks = padded.reshape(out_channels, -1, _BLOCK_CHANNELS)
        scales = blocks.abs().amax(-1).clamp_min(_MIN_SCALE) / _LEVELS
        levels = (blocks / scales[..., None]).round_().add_(_ZERO_LEVEL).to(torch.uint8)
        return graph.node(
            "MatMulNBits",
            rotated,
            graph.constant(levels),
            graph.constant(scales),
            *([] if layer.bias is None else ["", "", graph.constant(layer.bias)]),
            domain=RUNTIME_DOMAIN,
            K=in_channels,
            N=out_channels,
            bits=8,
            block_size=_BLOCK_CHANNELS,
            accuracy_level=_INT8_ARITHMETIC,
        )

    return list(map(apply, layers, weights))


def rowwise_linears(graph: GraphWriter, rows: str, layers: Sequence[Linear]) -> list[str]:
    """Give a whole row one scale.

    The multiplying is then twice as fast, so this is the faster way for many rows.
    """
    rotated, weights = _rotate(graph, rows, layers)
    # A row of zeros divides to NaN. Its levels are then arbitrary, and its scale makes them zero.
    row_scales = graph.node("ReduceMax", graph.node("Abs", rotated), graph.integers(-1))
    step = graph.constant(np.array(1 / _LEVELS, np.float32))
    zero = graph.constant(np.array(_ZERO_LEVEL, np.uint8))
    row_levels = graph.node("QuantizeLinear", graph.node("Div", rotated, row_scales), step, zero)

    def apply(layer: Linear, weight: Tensor) -> str:
        levels, scales = quantise_in_pairs(weight)
        product = graph.node(
            "MatMulIntegerToFloat",
            row_levels,
            graph.constant(levels.T),
            row_scales,
            graph.constant(scales / _LEVELS),
            zero,
            domain=RUNTIME_DOMAIN,
        )
        if layer.bias is None:
            return product
        return graph.node("Add", product, graph.constant(layer.bias))

    return list(map(apply, layers, weights))


def quantise_in_pairs(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the int8 levels of `weight`, and a scale for each output channel.

    An x86 CPU without VNNI adds the products of each two neighbouring weights in 16 bits, with
    inputs of up to 255. So two neighbours of the same sign share the 128 levels that cannot
    overflow, which loses less than giving every weight seven bits.
    """
    pairs = torch.nn.functional.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2))
    largest = torch.maximum(weight.abs().amax(1), pairs.sum(2).abs().amax(1))
    scales = largest.clamp_min(_MIN_SCALE) / _LEVELS
    return (weight / scales[:, None]).round_().to(torch.int8), scales


def _rotate(graph: GraphWriter, rows: str, layers: Sequence[Linear]) -> tuple[str, list[Tensor]]:
    """Rotate the rows and each layer's weight alike, which leaves their products the same."""
    rotation = _hadamard_matrix(math.gcd(layers[0].weight.shape[1], _ROTATED_CHANNELS))
    groups = graph.node("Reshape", rows, graph.integers(0, 0, -1, len(rotation)))
    groups = graph.node("MatMul", groups, graph.constant(rotation))
    weights = (layer.weight.float().unflatten(1, (-1, len(rotation))) for layer in layers)
    rotated_weights = [(weight @ rotation).flatten(1) for weight in weights]
    return graph.node("Reshape", groups, graph.integers(0, 0, -1)), rotated_weights


def _hadamard_matrix(size: int) -> Tensor:
    """An orthogonal matrix whose entries are all of one magnitude. `size` is a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)
