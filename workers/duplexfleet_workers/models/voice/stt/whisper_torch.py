"""Whisper in PyTorch: on a GPU, and on a CPU in the precision that `--dtype` names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import gelu, scaled_dot_product_attention
from transformers import WhisperForConditionalGeneration

from duplexfleet_workers.models.common.devices import without_cudnn_attention
from duplexfleet_workers.models.common.weights import load_whole
from duplexfleet_workers.models.voice.stt.whisper_network import TokenSpan, WhisperNetwork


class TorchWhisper(WhisperNetwork):
    """Calls transformers' layers directly.

    transformers' own model takes only 30 s windows, and only one cache for a whole batch.
    """

    def __init__(self, folder: str, device: torch.device, dtype: torch.dtype) -> None:
        model = load_whole(WhisperForConditionalGeneration, folder, dtype=dtype).to(device)
        super().__init__(folder, model)
        self._encoder: Any = model.model.encoder
        self.decoder: Any = model.model.decoder
        self.head = model.proj_out

    def embed(self, features: Sequence[NDArray[np.float32]]) -> Tensor:
        encoder = self._encoder
        batch = torch.from_numpy(np.stack(features)).to(encoder.conv1.weight)
        hidden = gelu(encoder.conv2(gelu(encoder.conv1(batch)))).mT.contiguous()
        embedded: Tensor = hidden + encoder.embed_positions.weight[: hidden.shape[1]]
        return embedded

    def encode(self, layer: int, hidden: Tensor) -> Tensor:
        with without_cudnn_attention():
            encoded: Tensor = self._encoder.layers[layer](hidden, None)
        if layer == self.encoder_layers - 1:
            encoded = self._encoder.layer_norm(encoded)
        return encoded

    def cross_attention_caches(self, encoded: Tensor) -> list[list[Tensor]]:
        caches: list[list[Tensor]] = [[] for _ in encoded]
        for layer in self.decoder.layers:
            keys = self._split_heads(layer.encoder_attn.k_proj(encoded))
            values = self._split_heads(layer.encoder_attn.v_proj(encoded))
            for cache, *pair in zip(caches, keys.split(1), values.split(1), strict=True):
                cache.append(torch.stack(pair))
        return caches

    def decode(self, spans: Sequence[TokenSpan]) -> Tensor:
        """The spans are packed into one sequence, so the weights are read once for all of them."""
        decoder, lengths = self.decoder, [len(span.tokens) for span in spans]
        placed = [pair for span in spans for pair in enumerate(span.tokens, span.start)]
        positions, tokens = torch.tensor(placed, device=self.device).T
        hidden = (decoder.embed_tokens(tokens) + decoder.embed_positions.weight[positions])[None]
        masks = [self._causal_mask(span) for span in spans]
        for index, layer in enumerate(decoder.layers):
            attention, normed = layer.self_attn, layer.self_attn_layer_norm(hidden)
            new_keys_values = self._split_heads(
                torch.stack([attention.k_proj(normed), attention.v_proj(normed)])
            )
            self_caches = []
            for span, part in zip(spans, new_keys_values.split(lengths, -2), strict=True):
                self_caches.append(span.cache[index][..., : span.start + len(span.tokens), :])
                self_caches[-1][..., span.start :, :] = part
            hidden = hidden + self._attend(attention, normed, lengths, self_caches, masks)
            normed = layer.encoder_attn_layer_norm(hidden)
            cross_caches = [span.cross_cache[index] for span in spans]
            hidden += self._attend(
                layer.encoder_attn, normed, lengths, cross_caches, [None] * len(spans)
            )
            hidden += layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))
        last = hidden[0, (np.cumsum(lengths) - 1).tolist()]
        scores: Tensor = self.head(decoder.layer_norm(last))
        return scores.float()

    def _attend(
        self,
        attention: Any,
        hidden: Tensor,
        lengths: list[int],
        sources: Sequence[Tensor],
        masks: Sequence[Tensor | None],
    ) -> Tensor:
        queries = self._split_heads(attention.q_proj(hidden)).split(lengths, -2)
        with without_cudnn_attention():
            attended = [
                scaled_dot_product_attention(query, source[0], source[1], mask)
                for query, source, mask in zip(queries, sources, masks, strict=True)
            ]
        merged: Tensor = attention.out_proj(torch.cat(attended, -2).transpose(1, 2).flatten(2))
        return merged

    def _causal_mask(self, span: TokenSpan) -> Tensor | None:
        if len(span.tokens) == 1:
            return None
        key_positions = torch.arange(span.start + len(span.tokens), device=self.device)
        return key_positions <= key_positions[span.start :, None]

    def _split_heads(self, hidden: Tensor) -> Tensor:
        """From [..., position, width] to [..., head, position, channel]."""
        split: Tensor = hidden.unflatten(-1, (self._heads, -1)).transpose(-3, -2)
        return split
