"""Llama's and Qwen's decoder layer in fewer kernels than transformers takes.

In a decode step on a GPU most kernels have almost nothing to do, so their number counts for about
as much as reading the weights does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm

from duplexfleet_workers.models.common.self_checks import SelfChecks
from duplexfleet_workers.models.common.text.attention import Packing

_FUSABLE_LAYERS = {f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")}


def fuse_layers(body: Any, checks: SelfChecks, compare: Callable[[], None]) -> None:
    """Replace the layers of `body`, unless they are of another sort or `compare` then raises."""
    plain_layers = body.layers
    if any(type(layer).__name__ not in _FUSABLE_LAYERS for layer in plain_layers):
        return

    def replace_and_compare() -> None:
        body.layers = nn.ModuleList(map(FusedLayer, plain_layers))
        compare()

    if not checks.passes("fused layers", replace_and_compare):
        body.layers = plain_layers


class FusedLayer(nn.Module):
    """Shares its weights with the `plain` layer, which still works.

    Projections of the same input are one product, each norm is one kernel, and queries and keys
    are normed and rotated together.
    """

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self._plain: Any = plain
        # Some versions of transformers read this to choose a layer's mask.
        self.attention_type = "full_attention"
        attention, mlp = plain.self_attn, plain.mlp
        self._qkv = _merged(attention.q_proj, attention.k_proj, attention.v_proj)
        self._gate_up = _merged(mlp.gate_proj, mlp.up_proj)
        self._heads: int = attention.q_proj.out_features // attention.head_dim
        self._kv_heads: int = attention.k_proj.out_features // attention.head_dim
        self._head_norm_weights: Tensor | None = None  # [query head and key head, channel]
        if hasattr(attention, "q_norm"):
            self._head_norm_weights = torch.cat(
                [
                    attention.q_norm.weight.detach().expand(self._heads, -1),
                    attention.k_norm.weight.detach().expand(self._kv_heads, -1),
                ]
            )

    def forward(
        self,
        hidden: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        packing: Packing,
        **_: Any,
    ) -> Tensor:
        plain, attention = self._plain, self._plain.self_attn
        projected = linear(_normed(hidden, plain.input_layernorm), *self._qkv)
        by_head = projected.unflatten(-1, (-1, attention.head_dim))  # [1, token, head, channel]
        queries_keys, values = by_head[:, :, : -self._kv_heads], by_head[:, :, -self._kv_heads :]
        if self._head_norm_weights is not None:
            # The values are normed too, for nothing. Leaving them out would take a copy.
            normed = rms_norm(by_head, by_head.shape[-1:], eps=attention.q_norm.variance_epsilon)
            queries_keys = normed[:, :, : -self._kv_heads] * self._head_norm_weights
        rotated = _rotated(queries_keys, *position_embeddings).transpose(1, 2)
        queries, keys = rotated[:, : self._heads], rotated[:, self._heads :]
        attended = packing.attend(
            attention.layer_idx, queries, keys, values.transpose(1, 2), attention.scaling
        )
        hidden = hidden + attention.o_proj(attended.flatten(1))
        normed = _normed(hidden, plain.post_attention_layernorm)
        gate, up = linear(normed, *self._gate_up).chunk(2, dim=-1)
        output: Tensor = hidden + plain.mlp.down_proj(plain.mlp.act_fn(gate) * up)
        return output


def _merged(*parts: nn.Linear) -> tuple[Tensor, Tensor | None]:
    """Return one weight and bias for all the parts, whose own weights become views of that one."""
    weight = torch.cat([part.weight.detach() for part in parts])
    for part, view in zip(parts, weight.split([p.out_features for p in parts]), strict=True):
        part.weight.data = view
    biases = [part.bias.detach() for part in parts if part.bias is not None]
    return weight, torch.cat(biases) if biases else None


def _normed(hidden: Tensor, norm: Any) -> Tensor:
    return rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)


def _rotated(by_head: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    """Apply rotary position embeddings, in which a channel's partner is half a head away."""
    half, sines = by_head.shape[-1] // 2, sines[:, :, None]
    rotated = by_head * cosines[:, :, None]
    rotated[..., :half].addcmul_(by_head[..., half:], sines[..., :half], value=-1)
    rotated[..., half:].addcmul_(by_head[..., :half], sines[..., half:])
    return rotated
