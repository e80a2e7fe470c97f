"""Resampling a stream of audio so that another process can go on at the very next sample."""

import math

import numpy as np
from msgspec import Struct, field

from duplexfleet.media.audio import NO_SAMPLES, Resampler, Samples

_CONTEXT_S = 0.05  # Well beyond the reach of the filter.
# At the lower of the two rates. Input that is further away moves a sample by under a millionth.
_FILTER_REACH_SAMPLES = 96


class ResamplerTail(Struct, frozen=True):
    """The newest input of a resampler, as stored in a checkpoint.

    The filter's own state cannot be stored, but feeding it these samples again rebuilds it.
    """

    rate_hz: int = 0
    samples: bytes = b""
    # How many of the output samples that `samples` converts to have been returned already.
    emitted: int = field(default=0, name="passed_on")


class MovableResampler:
    """Resamples one stream of audio, whose rate may change, to `to_hz`.

    `tail` is all of its state. Each piece is converted together with those samples, and the output
    that was already returned is skipped. So a resampler made from another's `tail` continues
    without a gap or a repeat.

    It keeps back only the output that later input can still change. A streaming resampler works in
    blocks instead, and keeps back up to 37 ms of 24 kHz audio and 115 ms of a telephone's.
    """

    tail: ResamplerTail

    def __init__(self, to_hz: int, tail: ResamplerTail | None = None) -> None:
        self._to_hz = to_hz
        self._start_from(tail or ResamplerTail())

    def feed(self, samples: Samples, rate_hz: int) -> Samples:
        buffered = NO_SAMPLES
        if rate_hz != self.tail.rate_hz:
            buffered = self.flush()
            self._start_from(ResamplerTail(rate_hz))
        if rate_hz != self._to_hz:
            unsettled = _FILTER_REACH_SAMPLES * self._to_hz // min(rate_hz, self._to_hz)
            converted = self._convert(samples)[:-unsettled]
            self._extend_tail(samples, len(converted))
            samples = converted
        return np.concatenate([buffered, samples])

    def flush(self) -> Samples:
        """End the stream, and return the samples that were being kept back."""
        buffered = self._convert(NO_SAMPLES)
        self.tail = ResamplerTail(self.tail.rate_hz)
        return buffered

    def _start_from(self, tail: ResamplerTail) -> None:
        self.tail = tail
        self._resampler = Resampler(tail.rate_hz or self._to_hz, self._to_hz)

    def _convert(self, samples: Samples) -> Samples:
        """All the new output, as if the stream ended with `samples`."""
        whole = np.concatenate([np.frombuffer(self.tail.samples, "<f4"), samples])
        return self._resampler.feed(whole, is_last=True)[self.tail.emitted :]

    def _extend_tail(self, samples: Samples, emitted: int) -> None:
        rate_hz, emitted = self.tail.rate_hz, self.tail.emitted + emitted
        # The tail must start at an instant that has both an input and an output sample, or a
        # replay would be shifted by part of a sample. Such instants come `common_hz` times a
        # second, so old input is dropped in whole periods of that rate.
        common_hz = math.gcd(rate_hz, self._to_hz)
        dropped_periods = max(math.floor((emitted / self._to_hz - _CONTEXT_S) * common_hz), 0)
        data = self.tail.samples + samples.astype("<f4").tobytes()
        kept = data[4 * dropped_periods * rate_hz // common_hz :]
        self.tail = ResamplerTail(
            rate_hz, kept, emitted - dropped_periods * self._to_hz // common_hz
        )
