"""Rebuilding the codec's state after a crash, from each call's last audio and codes."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from duplexfleet_workers.models.lockstep.engine.mimi.codec import FRAME_SAMPLES
from duplexfleet_workers.models.lockstep.engine.network import MoshiNetwork
from duplexfleet_workers.models.lockstep.engine.streams import Tokens

CODEC_REPLAY_FRAMES = 25  # At most this many last frames are run through the codec again.
_FRAMES_PER_CHUNK = 2


class CodecReplay:
    """The frames that one row's encoder and decoder have yet to be given."""

    def __init__(self, input_audio: NDArray[np.float32] | None, output_codes: Tokens) -> None:
        audio = np.nan_to_num(np.empty(0) if input_audio is None else input_audio, True, 0, 0, 0)
        frames = audio.astype(np.float32).reshape(-1, FRAME_SAMPLES)
        self.input_frames = deque(frames[-CODEC_REPLAY_FRAMES:])
        self.output_codes = deque(output_codes[-CODEC_REPLAY_FRAMES:])

    @property
    def is_done(self) -> bool:
        return not (self.input_frames or self.output_codes)


def replay_chunk(network: MoshiNetwork, replays: Mapping[int, CodecReplay]) -> None:
    """Advance all of these rows together, which costs the codec no more than the highest alone."""
    for _ in range(_FRAMES_PER_CHUNK):
        for run, queues in (
            (network.codec.encode, ((row, each.input_frames) for row, each in replays.items())),
            (network.codec.decode, ((row, each.output_codes) for row, each in replays.items())),
        ):
            if batch := _next_batch(queues, network.device):
                run(*batch)
    network.synchronize()


def _next_batch(
    queues: Iterable[tuple[int, deque[Any]]], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Take a frame from each queue that has one. Return the batch, and which rows are active."""
    frames = {row: queue.popleft() for row, queue in queues if queue}
    if not frames:
        return None
    rows, filler = range(max(frames) + 1), next(iter(frames.values()))
    batch = torch.from_numpy(np.stack([frames.get(row, filler) for row in rows]))
    return batch.to(device), torch.tensor([row in frames for row in rows], device=device)
