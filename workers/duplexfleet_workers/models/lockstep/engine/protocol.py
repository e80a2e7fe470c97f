"""What the scheduler and the adapters need of an engine."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from duplexfleet_workers.models.lockstep.engine.datatypes import (
    CallSnapshot,
    OutputFrame,
    Sampling,
    SystemPrompt,
)


class LockstepEngine(Protocol):
    """Advances many calls together, a frame at a time. `Engine` describes each method."""

    rows: int
    history_frames: int  # How many frames' tokens a `CallSnapshot` can make use of.
    max_prompt_positions: int
    codec_state_bytes: int  # About the most that `codec_state` returns.
    is_personaplex: bool

    @property
    def has_prefill(self) -> bool: ...

    @property
    def next_prefill_row(self) -> int: ...

    def prompt_positions(self, prompt: SystemPrompt) -> int: ...

    def warm_up(self) -> None: ...

    def start(
        self,
        row: int,
        prompt: SystemPrompt,
        sampling: Sampling,
        snapshot: CallSnapshot | None = None,
    ) -> None: ...

    def prefill(self) -> list[int]: ...

    def tick(self, frames: Mapping[int, NDArray[np.float32]]) -> dict[int, OutputFrame]: ...

    def stop(self, row: int) -> None: ...

    def codec_state(self, row: int) -> bytes: ...
