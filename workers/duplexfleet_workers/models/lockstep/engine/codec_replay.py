"""Rebuilding the codec's state after a crash, from each call's last audio and codes."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from duplexfleet_workers.models.lockstep.engine.mimi.codec import FRAME_SAMPLES, Mimi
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


def replay_chunk(
    codec: Mimi, device: torch.device, replays: Mapping[int, CodecReplay]
) -> list[int]:
    """Advance all of these rows together, and return those that are done.

    That costs the codec no more than the highest of them alone.
    """
    for _ in range(_FRAMES_PER_CHUNK):
        if audio := {r: e.input_frames.popleft() for r, e in replays.items() if e.input_frames}:
            codec.encode(*batch_of(audio, device))
        if codes := {r: e.output_codes.popleft() for r, e in replays.items() if e.output_codes}:
            codec.decode(*batch_of(codes, device))
    return [row for row, replay in replays.items() if replay.is_done]


def batch_of(
    by_row: Mapping[int, NDArray[Any]], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a batch of every row up to the highest of these, and which of them are active."""
    rows, filler = range(max(by_row) + 1), next(iter(by_row.values()))
    batch = torch.from_numpy(np.stack([by_row.get(row, filler) for row in rows]))
    return batch.to(device), torch.tensor([row in by_row for row in rows], device=device)
