"""Resampling a caller's audio so that another worker can go on at the very next sample."""

import math

import numpy as np
from msgspec import Struct

from duplexfleet.media.audio import NO_SAMPLES, Resampler, Samples

_CONTEXT_S = 0.05  # Well beyond the reach of the filter.


class Tail(Struct, frozen=True):
    """The newest input. A filter's memory cannot be stored, but this fills it again."""

    rate_hz: int = 0
    samples: bytes = b""
    passed_on: int = 0  # How much of what they convert to.


class MovableResampler:
    tail: Tail

    def __init__(self, to_hz: int, tail: Tail | None = None) -> None:
        self._to_hz = to_hz
        self._begin(tail or Tail())

    def feed(self, samples: Samples, rate_hz: int) -> Samples:
        held = NO_SAMPLES
        if rate_hz != self.tail.rate_hz:
            held = self.drain()
            self._begin(Tail(rate_hz))
        converted = self._convert(samples, is_last=False)
        if rate_hz != self._to_hz:
            self._remember(samples, len(converted))
        return np.concatenate([held, converted])

    def drain(self) -> Samples:
        """The samples that resampling holds back."""
        held = self._convert(NO_SAMPLES, is_last=True)
        self.tail = Tail(self.tail.rate_hz)
        return held

    def _begin(self, tail: Tail) -> None:
        self.tail = tail
        self._resampler = Resampler(tail.rate_hz or self._to_hz, self._to_hz)
        self._unfed: Samples = np.frombuffer(tail.samples, "<f4")
        self._repeats = tail.passed_on

    def _convert(self, samples: Samples, is_last: bool) -> Samples:
        converted = self._resampler.feed(np.concatenate([self._unfed, samples]), is_last)
        new = converted[self._repeats :]
        self._unfed, self._repeats = NO_SAMPLES, max(self._repeats - len(converted), 0)
        return new

    def _remember(self, samples: Samples, passed_on: int) -> None:
        rate_hz, passed_on = self.tail.rate_hz, self.tail.passed_on + passed_on
        # The tail must start where a sample of the one rate falls on a sample of the other.
        beats_per_s = math.gcd(rate_hz, self._to_hz)
        beats = max(math.floor((passed_on / self._to_hz - _CONTEXT_S) * beats_per_s), 0)
        data = self.tail.samples + samples.astype("<f4").tobytes()
        kept = data[4 * beats * rate_hz // beats_per_s :]
        self.tail = Tail(rate_hz, kept, passed_on - beats * self._to_hz // beats_per_s)
