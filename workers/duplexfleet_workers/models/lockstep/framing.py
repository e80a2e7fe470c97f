"""Cutting audio of any length into the model's frames."""

import numpy as np

from duplexfleet.lockstep import FRAME_SAMPLES, RATE_HZ
from duplexfleet.media.audio import NO_SAMPLES, Samples
from duplexfleet_workers.models.resampling import MovableResampler, Tail

SILENT_FRAME: Samples = np.zeros(FRAME_SAMPLES, np.float32)


class Framer:
    def __init__(self, tail: Tail | None = None) -> None:
        self.rest = NO_SAMPLES  # What does not fill a frame yet.
        self.resampler = MovableResampler(RATE_HZ, tail)

    def feed(self, samples: Samples, rate_hz: int = RATE_HZ) -> list[Samples]:
        return self.cut(self.resampler.feed(samples, rate_hz))

    def flush(self) -> list[Samples]:
        """All that is left, with silence to fill the last frame."""
        frames = self.cut(self.resampler.drain())
        return frames + self.cut(SILENT_FRAME[: -len(self.rest) % FRAME_SAMPLES])

    def cut(self, resampled: Samples) -> list[Samples]:
        samples = np.concatenate([self.rest, resampled])
        end = len(samples) - len(samples) % FRAME_SAMPLES
        self.rest = samples[end:].copy()
        # Copies, so that one waiting frame does not keep a whole upload alive.
        return [frame.copy() for frame in samples[:end].reshape(-1, FRAME_SAMPLES)]
