"""Steering by prompt: the embedding moves in a straight line to that of the latest prompt."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from duplexfleet.video import VideoSetup
from duplexfleet_workers.models.video.interaction.handler import Advance, Arrival, Boundary, Handler

DEFAULT_TRANSITION_CHUNKS = 3

Rows = NDArray[np.float32]  # Tokens by features. Missing rows count as zeros.


class Embedding(Struct, frozen=True):
    features: int
    data: bytes

    @classmethod
    def of(cls, rows: Rows) -> Self:
        return cls(rows.shape[1], rows.astype("<f4", copy=False).tobytes())

    @property
    def rows(self) -> Rows:
        return np.frombuffer(self.data, "<f4").reshape(-1, self.features)


class Blend(Struct, frozen=True):
    """`source` is the prompt that holds when there is no `target`."""

    source: Embedding
    target: Arrival[Embedding] | None = None
    chunks_done: int = 0

    @property
    def chunks(self) -> int:
        given = self.target.transition_chunks if self.target else None
        return DEFAULT_TRANSITION_CHUNKS if given is None else given

    def rows(self) -> Rows:
        if self.target is None:
            return self.source.rows
        ends = self.source.rows, self.target.command.rows
        longest = max(map(len, ends))
        source, target = (np.pad(end, ((0, longest - len(end)), (0, 0))) for end in ends)
        blended = source + (target - source) * self.chunks_done / self.chunks
        return blended.astype(np.float32, copy=False)


class PromptHandler(Handler[Embedding, Blend]):
    """Its condition is the blended embedding, in the form that `encode` returns."""

    payload_type = str
    command_type = Embedding
    state_type = Blend
    is_lazy = last_wins = uses_model = True

    def __init__(self, encode: Callable[[str], Rows]) -> None:
        self._encode = encode

    def start(self, setup: VideoSetup) -> Blend:
        return Blend(self.prepare(setup.prompt))

    def prepare(self, payload: str) -> Embedding:
        return Embedding.of(self._encode(payload))

    def advance(
        self, state: Blend, arrivals: Sequence[Arrival[Embedding]], boundary: Boundary
    ) -> Advance[Blend]:
        active: list[str] = []
        completed: list[str] = []

        def step(blend: Blend) -> Blend:
            if blend.target is None:
                return blend
            active.append(blend.target.event_id)
            if blend.chunks_done + 1 < blend.chunks:
                return structs.replace(blend, chunks_done=blend.chunks_done + 1)
            completed.append(blend.target.event_id)
            return Blend(blend.target.command)

        state = step(state)  # A transition that is being replaced takes one more step too.
        for latest in arrivals[-1:]:
            state = step(Blend(Embedding.of(state.rows()), latest))
        return Advance(state, state.rows(), [a.event_id for a in arrivals[-1:]], active, completed)
