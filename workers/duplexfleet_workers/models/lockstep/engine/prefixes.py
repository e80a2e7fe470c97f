"""The keys and values of recent prompts, so that a repeated one costs a copy."""

from typing import NamedTuple

from torch import Tensor

from duplexfleet_workers.models.lockstep.engine.calls import Priming

CACHED_CONTEXTS = 2  # It may take as much memory as this many rows.


class Prefix(NamedTuple):
    keys_and_values: Tensor  # [layer, key or value, head, position, channel]
    hidden: Tensor  # [1, width] Each call samples its own first tokens from this.

    @property
    def positions(self) -> int:
        return self.keys_and_values.shape[3]


class PrefixCache:
    def __init__(self, max_positions: int) -> None:
        self._max_positions = max_positions
        self._prefixes: dict[Priming, Prefix] = {}  # The least recently used comes first.

    def __contains__(self, priming: Priming) -> bool:
        return priming in self._prefixes

    def get(self, priming: Priming) -> Prefix | None:
        if prefix := self._prefixes.pop(priming, None):
            self._prefixes[priming] = prefix
        return prefix

    def add_copy(self, priming: Priming, prefix: Prefix) -> None:
        """Room is made first, so the bound holds even during the copy."""
        self._prefixes.pop(priming, None)
        room = self._max_positions - prefix.positions
        while sum(kept.positions for kept in self._prefixes.values()) > room:
            del self._prefixes[next(iter(self._prefixes))]
        self._prefixes[priming] = Prefix(prefix.keys_and_values.clone(), prefix.hidden)
