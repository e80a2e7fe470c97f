"""Choosing only the tokens that keep to a JSON schema."""

import json
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from duplexfleet_workers.models.common.text.decoder import Chooser

_JSON_STYLE = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "lenient": True,  # Skip the keywords that cannot be enforced.
}


class SchemaConstraints:
    """Constrains generation to a JSON schema, by masking the tokens that would break it."""

    def __init__(self, tokenizer: Any, logit_count: int) -> None:
        definition = tokenizer.backend_tokenizer.to_str()
        size = max(logit_count, len(tokenizer))
        self._tokenizer = LLTokenizer(definition, size, tokenizer.eos_token_id)

    def chooser_for(self, schema: dict[str, Any], choose: Chooser | None) -> Chooser:
        """Return a chooser that writes a space and one value of `schema`, and then stops.

        If the schema cannot be compiled, the chooser writes any JSON object instead.
        """
        matcher = self._matcher(schema)
        if matcher.is_error():
            matcher = self._matcher({"type": "object"})

        def choose_valid(logits: Tensor) -> int | None:
            if matcher.is_stopped():
                return None
            bias = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(logits)]
            logits = logits.masked_fill(torch.from_numpy(bias == 0).to(logits.device), -torch.inf)
            token = choose(logits) if choose else int(logits.argmax())
            if token is None or not matcher.consume_token(token):
                raise ValueError(f"the schema cannot be followed: {matcher.get_error()}")
            return token

        return choose_valid

    def _matcher(self, schema: dict[str, Any]) -> LLMatcher:
        # The standard `json`, because a client's schema may have integers of over 64 bits.
        value = json.dumps(schema | {"x-guidance": _JSON_STYLE})
        grammar = LLMatcher.grammar_from_lark(f'start: " " value\nvalue: %json {value}')
        return LLMatcher(self._tokenizer, grammar, log_level=0)
