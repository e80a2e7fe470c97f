"""A language model on transformers' own layers: the exact path, and the only one on a GPU."""

from typing import Any

from torch import Tensor, nn

from duplexfleet_workers.models.common.devices import without_cudnn_attention
from duplexfleet_workers.models.common.text.attention import (
    ATTENTION_NAME,
    Packing,
    TokenPacking,
)
from duplexfleet_workers.models.common.text.kv_cache import BatchKVCache
from duplexfleet_workers.models.common.text.network import TextNetwork


class TorchNetwork(TextNetwork):
    """It takes over `body` and `head`, and replaces the attention in `body`."""

    def __init__(self, body: Any, head: nn.Module) -> None:
        super().__init__(body, body.get_input_embeddings().weight.dtype)
        body.config._attn_implementation = ATTENTION_NAME
        self.body = body
        self.head = head

    def forward(
        self,
        cache: BatchKVCache,
        embeddings: Tensor,
        decode_positions: list[int],
        prefill_positions: range,
        ends_prompt: bool,
    ) -> Tensor | None:
        packing = TokenPacking.build(cache, decode_positions, prefill_positions)
        hidden = self.hidden_states(embeddings, packing)
        last_tokens = [*range(len(decode_positions)), *([len(hidden) - 1] if ends_prompt else [])]
        logits: Tensor | None = self.head(hidden[last_tokens]) if last_tokens else None
        return logits

    def hidden_states(self, embeddings: Tensor, packing: Packing) -> Tensor:
        """Run every layer over `embeddings`. Both they and the result are [token, width]."""
        with without_cudnn_attention():
            hidden: Tensor = self.body(
                inputs_embeds=embeddings[None],
                position_ids=packing.positions[None],
                use_cache=False,
                packing=packing,
            ).last_hidden_state[0]
        return hidden
