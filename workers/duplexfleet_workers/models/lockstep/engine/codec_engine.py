"""An engine with no language model, which returns each caller's own audio through Mimi."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from duplexfleet_workers.models.lockstep.engine.arguments import (
    check_frames,
    check_ready,
    check_row,
)
from duplexfleet_workers.models.lockstep.engine.codec_replay import (
    CODEC_REPLAY_FRAMES,
    CodecReplay,
    batch_of,
    replay_chunk,
)
from duplexfleet_workers.models.lockstep.engine.datatypes import (
    CallSnapshot,
    OutputFrame,
    Sampling,
    SystemPrompt,
)
from duplexfleet_workers.models.lockstep.engine.loading import CODEC_DTYPE
from duplexfleet_workers.models.lockstep.engine.mimi.codec import CODEBOOKS, FRAME_SAMPLES, Mimi
from duplexfleet_workers.models.lockstep.engine.mimi.transformers_layout import read_mimi_folder
from duplexfleet_workers.models.lockstep.engine.streams import PAD_TOKEN

# A small CPU barely runs one call in real time, if at all.
_CPU_ROWS = 1
_GPU_ROWS = 32


class CodecEngine:
    """A `LockstepEngine` that encodes each frame and decodes it again. It owns each row's state.

    It makes no text, and ignores prompts and sampling. A frame's tokens are its eight codes. A row
    has prefill to do only after a crash, when the call's last frames are run again.

    Use it from one thread. Bad arguments raise `ValueError` and change nothing.
    """

    history_frames = CODEC_REPLAY_FRAMES
    max_prompt_positions = 0
    is_personaplex = False

    def __init__(self, codec: Mimi, rows: int, device: torch.device) -> None:
        self.rows = rows
        self.codec_state_bytes = codec.row_bytes
        self._codec, self._device = codec, device
        self._starting: dict[int, CodecReplay] = {}
        self._ready: set[int] = set()

    @property
    def has_prefill(self) -> bool:
        return bool(self._starting)

    @property
    def next_prefill_row(self) -> int:
        return next(iter(self._starting))

    def prompt_positions(self, prompt: SystemPrompt) -> int:
        return 0

    def warm_up(self) -> None:
        """Run the slow first calls on a row that is inactive, which does not change it."""
        active = torch.zeros(1, dtype=torch.bool, device=self._device)
        silence = torch.zeros(1, FRAME_SAMPLES, device=self._device)
        self._codec.decode(self._codec.encode(silence, active), active)

    def start(
        self,
        row: int,
        prompt: SystemPrompt,
        sampling: Sampling,
        snapshot: CallSnapshot | None = None,
    ) -> None:
        check_row(row, self.rows)
        replay = CodecReplay(None, np.empty((0, CODEBOOKS), np.int64))
        if snapshot is not None and snapshot.codec is not None:
            self._codec.restore_bytes(row, snapshot.codec)
        else:
            if snapshot is not None:
                if snapshot.tokens.shape[1:] != (CODEBOOKS,):
                    raise ValueError("the snapshot's tokens do not fit this model")
                replay = CodecReplay(snapshot.recent_audio, snapshot.tokens.astype(np.int64))
            self._codec.reset(row)
        self.stop(row)
        self._starting[row] = replay

    def prefill(self) -> list[int]:
        """Replay a chunk of every row that is starting, and return those that are now ready.

        If that raises, the oldest of them is stopped.
        """
        try:
            done_rows = replay_chunk(self._codec, self._device, self._starting)
        except BaseException:
            self.stop(self.next_prefill_row)
            raise
        for row in done_rows:
            del self._starting[row]
        self._ready.update(done_rows)
        return done_rows

    def tick(self, frames: Mapping[int, NDArray[np.float32]]) -> dict[int, OutputFrame]:
        check_frames(frames, self._ready)
        if not frames:
            return {}
        pcm, active = batch_of(frames, self._device)
        # One NaN sample would stay in the encoder's state, and spoil all of the call's later input.
        codes = self._codec.encode(pcm.nan_to_num(0, 0, 0), active)
        audio = self._codec.decode(codes, active).numpy(force=True)
        tokens = codes.numpy(force=True)
        return {
            row: OutputFrame(audio[row].copy(), PAD_TOKEN, tokens[row].astype(np.int16))
            for row in frames
        }

    def stop(self, row: int) -> None:
        self._starting.pop(row, None)
        self._ready.discard(row)

    def codec_state(self, row: int) -> bytes:
        check_ready(row, self._ready)
        return self._codec.export_bytes(row)


def load_codec_engine(folder: Path, device: torch.device, rows: int | None = None) -> CodecEngine:
    """Load a folder in transformers' layout. Raises `ValueError` or `OSError`."""
    rows = rows or (_GPU_ROWS if device.type == "cuda" else _CPU_ROWS)
    config, weights = read_mimi_folder(folder)
    try:
        return CodecEngine(Mimi(config, weights, rows, device, CODEC_DTYPE), rows, device)
    except torch.OutOfMemoryError as error:
        raise ValueError(f"{rows} calls do not fit in the memory of {device}") from error
