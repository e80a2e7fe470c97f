"""The parts of a model on its device, and what the host knows of a call."""

from dataclasses import dataclass

import torch

from duplexfleet_workers.models.lockstep.engine.calls import Sampling
from duplexfleet_workers.models.lockstep.engine.depth import Depth
from duplexfleet_workers.models.lockstep.engine.layout import MoshiConfig
from duplexfleet_workers.models.lockstep.engine.mimi import Mimi
from duplexfleet_workers.models.lockstep.engine.sampling import Sampler
from duplexfleet_workers.models.lockstep.engine.streams import Tokens
from duplexfleet_workers.models.lockstep.engine.temporal import Rings, Temporal


@dataclass(frozen=True)
class Network:
    config: MoshiConfig
    rows: int
    temporal: Temporal
    rings: Rings
    depth: Depth
    sampler: Sampler
    codec: Mimi

    @property
    def device(self) -> torch.device:
        return self.temporal.device

    def wait(self) -> None:
        """Return once the device has done all that it was given."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


@dataclass
class Call:
    """With the row's ring and its codec state, this is all that there is to a call."""

    sampling: Sampling
    prompt_positions: int
    position: int  # Of the next column.
    frames: int  # Since the prompt. It runs ahead of the position in a call rebuilt after a wrap.
    record: Tokens  # The last step's.
