"""SmolVLM2's picture encoder on ONNX Runtime, with 8-bit weights: the default on a CPU."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from duplexfleet_workers.models.common.onnx.cache import open_converted
from duplexfleet_workers.models.common.onnx.graph import RUNTIME_DOMAIN, GraphWriter
from duplexfleet_workers.models.common.onnx.linear import rowwise_linears
from duplexfleet_workers.models.vision.smolvlm_network import HALF_PIXEL_RANGE, Pixels

_GRAPH_NAME = "smolvlm-encoder-v2"  # Raise it whenever a checkpoint's graph would change.
_PIXELS, _EMBEDDING = "pixels", "embedding"


def can_convert_encoder(vision_config: Any) -> bool:
    return bool(vision_config.hidden_act == "gelu_pytorch_tanh")


class OnnxFrameEncoder:
    """It converts the encoder of `model`, which is from the folder `checkpoint`, unless cached.

    Each frame is a run of its own, so its embedding does not depend on the frames beside it.
    """

    def __init__(self, model: Any, checkpoint: str) -> None:
        convert = functools.partial(_write_graph, model=model.model)
        self._session = open_converted(checkpoint, _GRAPH_NAME, convert)

    def __call__(self, frames: Sequence[Pixels]) -> list[Tensor]:
        return [torch.tensor(self._session.run(None, {_PIXELS: frame})[0]) for frame in frames]


def _write_graph(graph: GraphWriter, model: Any) -> None:
    encoder = model.vision_model
    hidden = _embed_patches(graph, encoder.embeddings)
    for layer in encoder.encoder.layers:
        normed = graph.layer_norm(hidden, layer.layer_norm1)
        hidden = graph.node("Add", hidden, _attention(graph, normed, layer.self_attn))
        normed = graph.layer_norm(hidden, layer.layer_norm2)
        hidden = graph.node("Add", hidden, _feed_forward(graph, normed, layer.mlp))
    normed = graph.layer_norm(hidden, encoder.post_layernorm)
    side, connector = encoder.embeddings.num_patches_per_side, model.connector
    tokens = _squares_as_rows(graph, normed, side, connector.scale_factor)
    projection = graph.constant(connector.modality_projection.proj.weight.T)
    graph.node("MatMul", tokens, projection, outputs=[graph.output(_EMBEDDING)])


def _embed_patches(graph: GraphWriter, embeddings: Any) -> str:
    size_px, side = embeddings.image_size, embeddings.num_patches_per_side
    pixels = graph.input(_PIXELS, np.uint8, [size_px, size_px, 3])
    values = graph.node("CastLike", pixels, half_range := _scalar(graph, HALF_PIXEL_RANGE))
    values = graph.node("Sub", graph.node("Div", values, half_range), _scalar(graph, 1))
    # Pixels beyond the last whole patch are left out, as the convolution leaves them out.
    used_px = side * embeddings.patch_size
    values = graph.node("Slice", values, graph.integers(0, 0), graph.integers(used_px, used_px))
    patches = _squares_as_rows(graph, values, used_px, embeddings.patch_size)
    weight = embeddings.patch_embedding.weight.permute(2, 3, 1, 0).flatten(0, 2)
    # On zeros, the module gives just what it adds to each patch: its bias and its position.
    offsets = embeddings(torch.zeros(1, 3, size_px, size_px), torch.ones(1, side, side).bool())
    product = graph.node("MatMul", patches, graph.constant(weight))
    return graph.node("Add", product, graph.constant(offsets))


def _squares_as_rows(graph: GraphWriter, grid: str, side: int, square_side: int) -> str:
    """Cut a grid of `side` by `side` vectors into squares, and join each square's into one row."""
    count = side // square_side
    split = graph.node("Reshape", grid, graph.integers(count, square_side, count, -1))
    squares = graph.node("Transpose", split, perm=[0, 2, 1, 3])
    return graph.node("Reshape", squares, graph.integers(count * count, -1))


def _attention(graph: GraphWriter, rows: str, attention: Any) -> str:
    projected = rowwise_linears(graph, rows, [attention.q_proj, attention.k_proj, attention.v_proj])
    attended = graph.node(
        "MultiHeadAttention", *projected, domain=RUNTIME_DOMAIN, num_heads=attention.num_heads
    )
    return rowwise_linears(graph, attended, [attention.out_proj])[0]


def _feed_forward(graph: GraphWriter, rows: str, mlp: Any) -> str:
    (widened,) = rowwise_linears(graph, rows, [mlp.fc1])
    activated = graph.node("FastGelu", widened, domain=RUNTIME_DOMAIN)
    return rowwise_linears(graph, activated, [mlp.fc2])[0]


def _scalar(graph: GraphWriter, value: float) -> str:
    return graph.constant(np.array(value, np.float32))
