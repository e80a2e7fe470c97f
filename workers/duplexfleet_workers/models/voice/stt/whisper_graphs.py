"""Writing Whisper's ONNX graphs from the layers of transformers' model. Each takes one phrase.

The encoder has a graph for each layer, so that other work can run between its layers.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from duplexfleet_workers.models.common.onnx.graph import RUNTIME_DOMAIN, GraphWriter
from duplexfleet_workers.models.common.onnx.linear import (
    Linears,
    blockwise_linears,
    rowwise_linears,
)

VERSION = "whisper-v3"  # Change it with any graph here, because converted graphs are cached.


def write_embedder(encoder: Any, graph: GraphWriter) -> None:
    """From the spectrogram to the first layer's input."""
    hidden = graph.input("input", np.float32, [1, encoder.num_mel_bins, "frames"])
    for conv in (encoder.conv1, encoder.conv2):
        weights = graph.constant(conv.weight), graph.constant(conv.bias)
        hidden = graph.node("Conv", hidden, *weights, pads=conv.padding * 2, strides=conv.stride)
        hidden = graph.node("Gelu", hidden)
    table = graph.constant(encoder.embed_positions.weight)
    positions = graph.node("Slice", table, graph.integers(0), graph.node("Shape", hidden, start=2))
    by_position = graph.node("Transpose", hidden, perm=[0, 2, 1])
    graph.node("Add", by_position, positions, outputs=[graph.output("output")])


def write_encoder_layer(encoder: Any, index: int, graph: GraphWriter) -> None:
    layer, linears = encoder.layers[index], rowwise_linears
    hidden, attention = _hidden_input(graph, layer), layer.self_attn
    normed = graph.layer_norm(hidden, layer.self_attn_layer_norm)
    projected = linears(graph, normed, [attention.q_proj, attention.k_proj, attention.v_proj])
    hidden = _add_attention(graph, linears, attention, hidden, projected)
    hidden = _add_feed_forward(graph, linears, layer, hidden)
    if index == len(encoder.layers) - 1:
        hidden = graph.layer_norm(hidden, encoder.layer_norm)
    graph.node("Identity", hidden, outputs=[graph.output("output")])


def write_cross_projector(decoder: Any, graph: GraphWriter) -> None:
    """From the encoder's output to each layer's [key or value, 1, head, position, channel]."""
    encoded = _hidden_input(graph, decoder.layers[0])
    attentions = [layer.encoder_attn for layer in decoder.layers]
    projections = [each for a in attentions for each in (a.k_proj, a.v_proj)]
    projected = rowwise_linears(graph, encoded, projections)
    for index, attention in enumerate(attentions):
        pair = projected[2 * index : 2 * index + 2]
        shape = graph.integers(2, 1, -1, attention.num_heads, attention.head_dim)
        by_head = graph.node("Reshape", graph.node("Concat", *pair, axis=0), shape)
        output = graph.output(f"cache{index}")
        graph.node("Transpose", by_head, perm=[0, 1, 3, 2, 4], outputs=[output])


def write_decoder(decoder: Any, head: Any, graph: GraphWriter) -> None:
    """Its inputs are embedded tokens, and then for each layer the keys and values of the earlier
    tokens and of the audio. Its outputs are the scores after the last token, and then for each
    layer the keys and values of all the tokens.
    """
    hidden, scores = _hidden_input(graph, decoder.layers[0]), graph.output("scores")
    linears = blockwise_linears
    for layer in decoder.layers:
        attention = layer.self_attn
        past, audio = (_cache_inputs(graph, attention, length) for length in ("past", "audio"))
        normed = graph.layer_norm(hidden, layer.self_attn_layer_norm)
        projected = linears(graph, normed, [attention.q_proj, attention.k_proj, attention.v_proj])
        # The three inputs that are left out are two biases and a mask for padding.
        inputs, present = [*projected, "", "", "", *past], list(map(graph.output, graph.names(2)))
        hidden = _add_attention(graph, linears, attention, hidden, inputs, present)
        normed = graph.layer_norm(hidden, layer.encoder_attn_layer_norm)
        queries = linears(graph, normed, [layer.encoder_attn.q_proj])
        hidden = _add_attention(graph, linears, layer.encoder_attn, hidden, [*queries, *audio])
        hidden = _add_feed_forward(graph, linears, layer, hidden)
    last = graph.node("Gather", hidden, graph.integers(-1), axis=1)
    normed = graph.layer_norm(last, decoder.layer_norm)
    graph.node("Identity", *linears(graph, normed, [head]), outputs=[scores])


def _hidden_input(graph: GraphWriter, layer: Any) -> str:
    return graph.input("input", np.float32, [1, "positions", layer.embed_dim])


def _cache_inputs(graph: GraphWriter, attention: Any, length: str) -> list[str]:
    shape = [1, attention.num_heads, length, attention.head_dim]
    return [graph.input(name, np.float32, shape) for name in graph.names(2)]


def _add_attention(
    graph: GraphWriter,
    linears: Linears,
    attention: Any,
    hidden: str,
    inputs: Sequence[str],
    cache_outputs: Sequence[str] = (),
) -> str:
    """An attention that extends a cache is causal."""
    attended = graph.node(
        "MultiHeadAttention",
        *inputs,
        outputs=[*graph.names(1), *cache_outputs],
        domain=RUNTIME_DOMAIN,
        num_heads=attention.num_heads,
        unidirectional=int(bool(cache_outputs)),
    )
    return graph.node("Add", hidden, *linears(graph, attended, [attention.out_proj]))


def _add_feed_forward(graph: GraphWriter, linears: Linears, layer: Any, hidden: str) -> str:
    wide = linears(graph, graph.layer_norm(hidden, layer.final_layer_norm), [layer.fc1])
    narrow = linears(graph, graph.node("Gelu", *wide), [layer.fc2])
    return graph.node("Add", hidden, *narrow)
