"""How long speech takes to come back from a model that returns it, found from the sound itself.

Counting packets would not do, since a gateway may conceal, skip or add audio.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from duplexfleet.media import audio
from duplexfleet.media.audio import Samples
from duplexfleet.media.formats import PCM_24K
from duplexfleet_bench.quality import corpus
from duplexfleet_bench.webrtc import opus
from duplexfleet_bench.webrtc.opus import CLOCK_HZ, PACKET_S, PACKET_TICKS, HeardPacket

_RATE_HZ = 4000  # Opus keeps the waveform of low frequencies, which also have most of the energy.
_MAX_ROUND_TRIP_S = 10
_MIN_CORRELATION = 0.5  # If a pause was shortened, only the larger part of a second matches.
_IN_TIME_PERCENT = 90
_SPEECH_S = 30  # It must not repeat itself within the longest round trip.


class LoopedSpeech:
    """Opus packets that a caller says over and over, with the sound that they decode to."""

    def __init__(self, pcm: bytes) -> None:
        self._packets = opus.encode(pcm)
        in_order = (HeardPacket(0, n * PACKET_TICKS, data) for n, data in enumerate(self._packets))
        self._samples = audio.resample(opus.decode(in_order), PCM_24K.rate_hz, _RATE_HZ)

    @classmethod
    def from_corpus(cls) -> "LoopedSpeech":
        """English sentences, one straight after the other."""
        pieces, length_s = [], 0.0
        for recording in corpus.sentences("en", "reporting"):
            pieces.append(recording.encoded())
            if (length_s := length_s + recording.duration_s) >= _SPEECH_S:
                break
        return cls(b"".join(pieces))

    def packets(self, first: int, count: int) -> list[bytes]:
        return [self._packets[n % len(self._packets)] for n in range(first, first + count)]

    def samples(self, start: int, count: int) -> Samples:
        return self._samples.take(np.arange(start, start + count), mode="wrap")


@dataclass(frozen=True)
class ReturnedSecond:
    arrived_at: float
    round_trip_s: float | None  # It is None if the sound is not recognised as what was said.


def returned_seconds(
    heard: Sequence[HeardPacket], speech: LoopedSpeech, began_at: float
) -> list[ReturnedSecond]:
    """Find each second of `heard` in the speech, whose packet 0 was due at `began_at`.

    A round trip is from when a packet was due to when its sound could be played. Packets that come
    early do not help a player, so a second counts as having arrived when nine in ten are in time.
    """
    if not heard:
        return []
    samples = audio.resample(opus.decode(heard), PCM_24K.rate_hz, _RATE_HZ)
    first_ticks = min(packet.ticks for packet in heard)
    # For each packet, when its second would have begun to arrive at that packet's own delay.
    arrivals: dict[int, list[float]] = defaultdict(list)
    for packet in heard:
        second, ticks = divmod(packet.ticks - first_ticks, CLOCK_HZ)
        arrivals[second].append(packet.arrived_at - ticks / CLOCK_HZ)
    returned = []
    for second in sorted(n for n in arrivals if (n + 1) * _RATE_HZ <= len(samples)):
        arrived_at = float(np.percentile(arrivals[second], _IN_TIME_PERCENT))
        start = round((arrived_at - began_at - _MAX_ROUND_TRIP_S) * _RATE_HZ)
        said = speech.samples(start, round((_MAX_ROUND_TRIP_S + 1 + PACKET_S) * _RATE_HZ))
        offset = _find(samples[second * _RATE_HZ :][:_RATE_HZ], said)
        round_trip_s = (
            None if offset is None else arrived_at - began_at - (start + offset) / _RATE_HZ
        )
        returned.append(ReturnedSecond(arrived_at, round_trip_s))
    return returned


def _find(part: Samples, whole: Samples) -> int | None:
    """Where `part` begins in `whole`, by normalised cross-correlation."""
    size = 1 << (len(whole) - 1).bit_length()
    products = np.fft.irfft(np.fft.rfft(whole, size) * np.fft.rfft(part, size).conj())
    sums = np.concatenate([[0], np.cumsum(np.square(whole, dtype=np.float64))])
    energies = (sums[len(part) :] - sums[: -len(part)]) * float(np.square(part).sum())
    correlations = products[: len(energies)] / np.sqrt(np.maximum(energies, 1e-6))
    best = int(correlations.argmax())
    return best if correlations[best] >= _MIN_CORRELATION else None
