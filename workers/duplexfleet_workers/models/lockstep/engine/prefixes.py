"""The keys and values of recent prompts, so that a repeated one costs a copy."""

from typing import NamedTuple

from torch import Tensor

from duplexfleet_workers.models.lockstep.engine.datatypes import SystemPrompt


class Prefix(NamedTuple):
    cached: list[Tensor]  # As from `RingKVCache.prefix_views`.
    hidden: Tensor  # [1, width] Each call samples its own first tokens from this.

    @property
    def positions(self) -> int:
        return self.cached[0].shape[3]


class PrefixCache:
    """Holds prompts up to a total of `max_positions`, and evicts the least recently used."""

    def __init__(self, max_positions: int) -> None:
        self._max_positions = max_positions
        self._prefixes: dict[SystemPrompt, Prefix] = {}  # The least recently used comes first.

    def __contains__(self, prompt: SystemPrompt) -> bool:
        return prompt in self._prefixes

    def get(self, prompt: SystemPrompt) -> Prefix | None:
        if prefix := self._prefixes.pop(prompt, None):
            self._prefixes[prompt] = prefix
        return prefix

    def add_copy(self, prompt: SystemPrompt, prefix: Prefix) -> None:
        """Evict first and copy afterwards, so that the bound holds even during the copy."""
        self._prefixes.pop(prompt, None)
        room = self._max_positions - prefix.positions
        while sum(kept.positions for kept in self._prefixes.values()) > room:
            del self._prefixes[next(iter(self._prefixes))]
        self._prefixes[prompt] = Prefix([each.clone() for each in prefix.cached], prefix.hidden)
