"""The checks that every engine makes of its arguments. Each raises `ValueError`."""

from collections.abc import Container, Mapping

import numpy as np
from numpy.typing import NDArray

from duplexfleet_workers.models.lockstep.engine.mimi.codec import FRAME_SAMPLES


def check_row(row: int, rows: int) -> None:
    if not 0 <= row < rows:
        raise ValueError(f"there is no row {row} among {rows}")


def check_ready(row: int, ready_rows: Container[int]) -> None:
    if row not in ready_rows:
        raise ValueError(f"row {row} is not ready")


def check_frames(frames: Mapping[int, NDArray[np.float32]], ready_rows: Container[int]) -> None:
    for row, audio in frames.items():
        check_ready(row, ready_rows)
        if audio.shape != (FRAME_SAMPLES,):
            raise ValueError(f"a frame is {FRAME_SAMPLES} samples, not {list(audio.shape)}")
