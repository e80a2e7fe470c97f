"""What the decoder needs of a language model, whichever engine runs it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from duplexfleet_workers.models.common.text.kv_cache import BatchKVCache


class TextNetwork(ABC):
    """A causal language model's weights. It keeps no state of any sequence.

    `body` is transformers' model without its output layer, and `dtype` is that of the embeddings
    and of the cache. Raises `ValueError` for a model whose attention is not plain.
    """

    def __init__(self, body: Any, dtype: torch.dtype) -> None:
        self.config = body.config
        if getattr(self.config, "sliding_window", None):
            raise ValueError("language models with sliding-window attention are not supported")
        self.context_tokens: int = self.config.max_position_embeddings
        self.vocabulary_size: int = self.config.vocab_size
        self.embedding = body.get_input_embeddings()
        self.device: torch.device = self.embedding.weight.device
        self.dtype = dtype

    def embed(self, tokens: Sequence[int]) -> Tensor:
        ids = torch.tensor(tokens, dtype=torch.long, device=self.device)
        embeddings: Tensor = self.embedding(ids)
        return embeddings.to(self.dtype)

    def new_cache(self) -> BatchKVCache:
        config, like = self.config, self.embed([])
        return BatchKVCache(
            config.num_hidden_layers, config.num_key_value_heads, head_channels(config), like
        )

    @abstractmethod
    def forward(
        self,
        cache: BatchKVCache,
        embeddings: Tensor,
        decode_positions: list[int],
        prefill_positions: range,
        ends_prompt: bool,
    ) -> Tensor | None:
        """Read one step's tokens, [token, width], and write their keys and values to `cache`.

        The tokens are one for each of the cache's first rows, at `decode_positions`, and then a
        slice of the next row's prompt, at `prefill_positions`. Return the logits of those first
        rows, and of the next too if the slice `ends_prompt`; or `None` if that makes no rows.
        """


def head_channels(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)
