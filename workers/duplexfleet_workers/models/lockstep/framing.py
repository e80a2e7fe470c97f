"""Cutting audio of any length into the model's frames."""

import numpy as np

from duplexfleet.lockstep import FRAME_SAMPLES, RATE_HZ
from duplexfleet.media.audio import NO_SAMPLES, Samples
from duplexfleet.media.resampling import MovableResampler, ResamplerTail

SILENT_FRAME: Samples = np.zeros(FRAME_SAMPLES, np.float32)


class Framer:
    """Resamples one call's audio, and keeps the samples that do not fill a frame yet."""

    def __init__(self, tail: ResamplerTail | None = None) -> None:
        self.rest = NO_SAMPLES
        self.resampler = MovableResampler(RATE_HZ, tail)

    def feed(self, samples: Samples, rate_hz: int = RATE_HZ) -> list[Samples]:
        return self.cut(self.resampler.feed(samples, rate_hz))

    def flush(self) -> list[Samples]:
        """Return all that is left, with silence to fill the last frame."""
        frames = self.cut(self.resampler.flush())
        return frames + self.cut(SILENT_FRAME[: -len(self.rest) % FRAME_SAMPLES])

    def cut(self, resampled: Samples) -> list[Samples]:
        samples = np.concatenate([self.rest, resampled])
        end = len(samples) - len(samples) % FRAME_SAMPLES
        self.rest = samples[end:].copy()
        # Each frame is a copy, because a view would keep the whole message in memory while it
        # waits.
        return [frame.copy() for frame in samples[:end].reshape(-1, FRAME_SAMPLES)]
