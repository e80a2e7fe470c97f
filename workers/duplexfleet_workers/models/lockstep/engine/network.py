"""The parts of a model on its device, and the state of a row that stays on the host."""

from dataclasses import dataclass

import torch

from duplexfleet_workers.models.lockstep.engine.datatypes import Sampling
from duplexfleet_workers.models.lockstep.engine.depth import DepthTransformer
from duplexfleet_workers.models.lockstep.engine.kv_cache import RingKVCache
from duplexfleet_workers.models.lockstep.engine.layout import MoshiConfig
from duplexfleet_workers.models.lockstep.engine.mimi.codec import Mimi
from duplexfleet_workers.models.lockstep.engine.sampling import Sampler
from duplexfleet_workers.models.lockstep.engine.streams import Tokens
from duplexfleet_workers.models.lockstep.engine.temporal import TemporalTransformer


@dataclass(frozen=True)
class MoshiNetwork:
    config: MoshiConfig
    rows: int
    temporal: TemporalTransformer
    kv_cache: RingKVCache
    depth: DepthTransformer
    sampler: Sampler
    codec: Mimi

    @property
    def device(self) -> torch.device:
        return self.temporal.device

    def synchronize(self) -> None:
        """Wait until the device has finished all the work that is queued on it."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


@dataclass
class RowState:
    """With the row's KV cache and codec state, which are on the device, this is a whole call."""

    sampling: Sampling
    prompt_positions: int
    position: int  # Of the temporal transformer's next input.
    # Frames since the prompt. A call that was rebuilt from only the end of its history has had more
    # frames than its position shows.
    frames: int
    step_tokens: Tokens  # Of the last step.
