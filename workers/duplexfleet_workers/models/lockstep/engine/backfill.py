"""Giving a call that has gone on after a crash the older part of its context back."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from duplexfleet_workers.models.lockstep.engine.datatypes import CallSnapshot, SystemPrompt
from duplexfleet_workers.models.lockstep.engine.network import MoshiNetwork, RowState
from duplexfleet_workers.models.lockstep.engine.prefill import Prefill
from duplexfleet_workers.models.lockstep.engine.prefixes import PrefixCache

# After a crash the caller hears nothing until its row is ready, so only this much is read first.
RECENT_FRAMES = 375
_FIRST_MARGIN_FRAMES = 32


class Backfill:
    """Rebuilds one running call's whole context in the cache's spare row, and then copies it over.

    The spare row is one, so only one backfill may be advanced until it is done or dropped. It owns
    the call's latest tokens, to which each tick must add its own.
    """

    def __init__(
        self,
        network: MoshiNetwork,
        prefixes: PrefixCache,
        row: int,
        prompt: SystemPrompt,
        state: RowState,
        tokens: NDArray[np.int16],
    ) -> None:
        self.tokens = deque(tokens, maxlen=network.config.context + 1)
        self._network, self._prefixes = network, prefixes
        self._row, self._prompt, self._state = row, prompt, state
        self._prefill: Prefill | None = None
        # A prefill cannot wrap around the ring, so it leaves room for the ticks that run meanwhile.
        self._margin_frames = _FIRST_MARGIN_FRAMES

    def advance(self) -> bool:
        """Do one chunk, and tell whether nothing is left to do."""
        state, context = self._state, self._network.config.context
        if state.position + self._margin_frames >= context:
            return True  # The call has filled its context again by itself.
        prefill = self._prefill = self._prefill or self._begin()
        if not prefill.advance():
            return False
        new_frames = state.frames - prefill.state.frames
        if prefill.state.position + new_frames > context:
            self._prefill, self._margin_frames = None, 2 * self._margin_frames
            return False
        prefill.catch_up(np.array(self.tokens)[len(self.tokens) - new_frames :])
        cache = self._network.kv_cache
        rebuilt, own = (cache.prefix_views(row, context) for row in (cache.spare_row, self._row))
        for source, target in zip(rebuilt, own, strict=True):
            target.copy_(source)
        state.position = prefill.state.position
        return True

    def _begin(self) -> Prefill:
        network, state = self._network, self._state
        cache, context = network.kv_cache, network.config.context
        for view in cache.prefix_views(cache.spare_row, context):
            view.zero_()
        kept_frames = context - state.prompt_positions - self._margin_frames
        snapshot = CallSnapshot(np.array(self.tokens)[-kept_frames:], state.frames)
        return Prefill(
            network, self._prefixes, cache.spare_row, self._prompt, state.sampling, snapshot
        )
