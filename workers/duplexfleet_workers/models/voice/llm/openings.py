"""The keys and values of the prompts with which calls begin."""

from collections.abc import Sequence

from torch import Tensor

from duplexfleet_workers.models.common.text.decoder import PromptCache


class OpeningCache:
    """Keeps the most recently used openings, up to `max_tokens` in all. Use it on the event loop.

    An opening is a prompt with instructions and tools, and no conversation yet. Most of a worker's
    calls have the same one, which would otherwise be read for each. Only an opening that is equal
    throughout is found, so its speed tells a caller nothing of a part of another's instructions.
    """

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._by_tokens: dict[tuple[int, ...], Tensor] = {}  # The least recently used is first.

    def find(self, tokens: Sequence[int]) -> PromptCache | None:
        """Give a session only the decoder's `copy_of` the result, since it may write to that."""
        key = tuple(tokens)
        if (keys_and_values := self._by_tokens.pop(key, None)) is None:
            return None
        self._by_tokens[key] = keys_and_values
        return PromptCache(key, keys_and_values)

    def add(self, opening: PromptCache) -> None:
        if opening.keys_and_values is not None:
            self._by_tokens[tuple(opening.tokens)] = opening.keys_and_values
        while sum(map(len, self._by_tokens)) > self._max_tokens:
            del self._by_tokens[next(iter(self._by_tokens))]
