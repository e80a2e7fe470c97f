"""The ONNX graph of a Llama-like language model, with 8-bit weights.

It is made of ONNX Runtime's fused operators, which a graph traced from transformers would not use.
"""

from typing import Any

import numpy as np
import torch

from duplexfleet_workers.models.common.onnx.graph import RUNTIME_DOMAIN, GraphWriter
from duplexfleet_workers.models.common.onnx.linear import Linears, blockwise_linears
from duplexfleet_workers.models.common.text.network import head_channels

VERSION = 2  # Raise it whenever the same checkpoint would give another graph.

EMBEDDINGS = "embeddings"  # [row, token, width]
LAST_POSITIONS = "last_positions"  # For each row, the position of its last token.
REACH = "reach"  # One more than the greatest of those.
LOGITS = "logits"  # [row, vocabulary], of each row's last token.

_ARCHITECTURES = "llama", "mistral", "qwen2", "qwen3", "smollm3"
# The other kinds of rotary embedding change with a sequence's length, so no table can hold them.
_FIXED_ROPE_TYPES = "default", "linear", "llama3", "yarn"
_HEAD_CHANNELS_MULTIPLE = 16  # GroupQueryAttention rotates no other heads.


def can_convert(config: Any) -> bool:
    return (
        config.model_type in _ARCHITECTURES
        and config.hidden_act == "silu"
        and config.rope_parameters["rope_type"] in _FIXED_ROPE_TYPES
        and head_channels(config) % _HEAD_CHANNELS_MULTIPLE == 0
    )


def cache_names(layer: int) -> list[tuple[str, str]]:
    """A layer's keys and its values, each as the graph's input and as its output.

    When both names are bound to the same memory, attention appends to it in place.
    """
    return [(f"past_{part}{layer}", f"present_{part}{layer}") for part in ("keys", "values")]


def write_graph(graph: GraphWriter, body: Any, head: Any, linears: Linears) -> None:
    hidden = graph.input(EMBEDDINGS, np.float32, ["row", "token", body.config.hidden_size])
    graph.input(LAST_POSITIONS, np.int32, ["row"])
    graph.input(REACH, np.int32, [1])
    rotary_tables = _rotary_tables(graph, body)
    for layer in body.layers:
        normed = _norm(graph, hidden, layer.input_layernorm)
        attended = _attention(graph, normed, layer.self_attn, rotary_tables, linears)
        hidden = graph.node("Add", hidden, attended)
        normed = _norm(graph, hidden, layer.post_attention_layernorm)
        hidden = graph.node("Add", hidden, _feed_forward(graph, normed, layer.mlp, linears))
    last = graph.node("Gather", hidden, graph.integers(-1), axis=1)
    # The output layer reads only each row's last token, so it never has many rows.
    (logits,) = blockwise_linears(graph, _norm(graph, last, body.norm), [head])
    graph.node("Squeeze", logits, graph.integers(1), outputs=[graph.output(LOGITS)])


def _rotary_tables(graph: GraphWriter, body: Any) -> list[str]:
    """The cosines and sines of every position. transformers gives each angle twice."""
    positions = torch.arange(body.config.max_position_embeddings)[None]
    tables = body.rotary_emb(torch.zeros(()), positions)
    return [graph.constant(table[0].chunk(2, dim=-1)[0]) for table in tables]


def _attention(
    graph: GraphWriter, hidden: str, attention: Any, rotary_tables: list[str], linears: Linears
) -> str:
    config, projections = attention.config, [attention.q_proj, attention.k_proj, attention.v_proj]
    if hasattr(attention, "q_norm"):
        queries, keys, values = linears(graph, hidden, projections)
        queries = _norm_each_head(graph, queries, attention.q_norm)
        keys = _norm_each_head(graph, keys, attention.k_norm)
    else:
        # The operator takes all three side by side, in the place of the queries.
        (queries,), keys, values = linears(graph, hidden, [_JoinedLinear(projections)]), "", ""
    shape = ["row", config.num_key_value_heads, "position", head_channels(config)]
    names = cache_names(attention.layer_idx)
    rotates = getattr(attention, "use_rope", True)
    attended = graph.node(
        "GroupQueryAttention",
        queries,
        keys,
        values,
        *(graph.input(past, np.float32, shape) for past, _ in names),
        LAST_POSITIONS,
        REACH,
        *(rotary_tables if rotates else []),
        outputs=[*graph.names(1), *(graph.output(present) for _, present in names)],
        domain=RUNTIME_DOMAIN,
        num_heads=config.num_attention_heads,
        kv_num_heads=config.num_key_value_heads,
        scale=attention.scaling,
        do_rotary=int(rotates),
    )
    return linears(graph, attended, [attention.o_proj])[0]


def _feed_forward(graph: GraphWriter, hidden: str, mlp: Any, linears: Linears) -> str:
    gate, up = linears(graph, hidden, [mlp.gate_proj, mlp.up_proj])
    silu = graph.node("QuickGelu", gate, domain=RUNTIME_DOMAIN, alpha=1.0)
    return linears(graph, graph.node("Mul", silu, up), [mlp.down_proj])[0]


class _JoinedLinear:
    """Linear layers that share an input, as one whose result has theirs side by side."""

    def __init__(self, layers: list[Any]) -> None:
        self.weight = torch.cat([layer.weight for layer in layers])
        self.bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])


def _norm(graph: GraphWriter, hidden: str, norm: Any) -> str:
    weight = graph.constant(norm.weight)
    return graph.node("SimplifiedLayerNormalization", hidden, weight, epsilon=norm.variance_epsilon)


def _norm_each_head(graph: GraphWriter, hidden: str, norm: Any) -> str:
    heads = graph.node("Reshape", hidden, graph.integers(0, 0, -1, len(norm.weight)))
    return graph.node("Reshape", _norm(graph, heads, norm), graph.integers(0, 0, -1))
