"""Cutting audio of any length into the model's frames."""

import numpy as np

from duplexfleet.lockstep import FRAME_SAMPLES, RATE_HZ
from duplexfleet.media.audio import NO_SAMPLES, Resampler, Samples

SILENT_FRAME: Samples = np.zeros(FRAME_SAMPLES, np.float32)


class Framer:
    def __init__(self) -> None:
        self.rest = NO_SAMPLES  # What does not fill a frame yet.
        self._rate_hz = RATE_HZ
        self._resampler = Resampler(RATE_HZ, RATE_HZ)

    def feed(self, samples: Samples, rate_hz: int = RATE_HZ) -> list[Samples]:
        held = NO_SAMPLES
        if rate_hz != self._rate_hz:
            held = self._resampler.feed(NO_SAMPLES, is_last=True)
            self._rate_hz, self._resampler = rate_hz, Resampler(rate_hz, RATE_HZ)
        return self._cut(held, self._resampler.feed(samples))

    def drain(self) -> list[Samples]:
        """Take in the samples that resampling holds back."""
        return self._cut(self._resampler.feed(NO_SAMPLES, is_last=True))

    def flush(self) -> list[Samples]:
        """All that is left, with silence to fill the last frame."""
        frames = self.drain()
        return frames + self._cut(SILENT_FRAME[: -len(self.rest) % FRAME_SAMPLES])

    def _cut(self, *parts: Samples) -> list[Samples]:
        samples = np.concatenate([self.rest, *parts])
        end = len(samples) - len(samples) % FRAME_SAMPLES
        self.rest = samples[end:].copy()
        # Copies, so that one waiting frame does not keep a whole upload alive.
        return [frame.copy() for frame in samples[:end].reshape(-1, FRAME_SAMPLES)]
