"""Ways to choose the next token other than taking the likeliest."""

import json
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from duplexfleet_workers.models.text.decoder import Chooser

_TOP_K = 50  # As in transformers: the long tail is mostly nonsense.
_JSON_STYLE = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "lenient": True,  # Skip the keywords that cannot be enforced.
}


def sampler(temperature: float) -> Chooser | None:
    """`None` at a temperature of 0, where the decoder needs no help."""

    def sample(logits: Tensor) -> int:
        best = logits.float().topk(min(_TOP_K, len(logits)))
        odds = ((best.values - best.values[0]) / max(temperature, 1e-4)).softmax(-1)
        return int(best.indices[torch.multinomial(odds, 1)])

    return sample if temperature else None


class Grammars:
    """Holds generation to a JSON schema."""

    def __init__(self, tokenizer: Any, logit_count: int) -> None:
        definition = tokenizer.backend_tokenizer.to_str()
        size = max(logit_count, len(tokenizer))
        self._tokenizer = LLTokenizer(definition, size, tokenizer.eos_token_id)

    def held_to(self, schema: dict[str, Any], choose: Chooser | None) -> Chooser:
        """It writes a space and one value. For a schema that it cannot follow, any object."""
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
        value = json.dumps(schema | {"x-guidance": _JSON_STYLE})
        grammar = LLMatcher.grammar_from_lark(f'start: " " value\nvalue: %json {value}')
        return LLMatcher(self._tokenizer, grammar, log_level=0)
