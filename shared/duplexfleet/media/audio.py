"""Between audio in a declared format and mono float samples, in a stream or all at once."""

import numpy as np
import soxr
from numpy.typing import NDArray

from duplexfleet.errors import Code, FleetError
from duplexfleet.formats import AudioFormat, Encoding

Samples = NDArray[np.float32]  # Mono, within ±1.

NO_SAMPLES: Samples = np.zeros(0, np.float32)


def as_samples(values: NDArray[np.generic]) -> Samples:
    """A copy, so that its owner may reuse the buffer. 16-bit integers are scaled."""
    if values.ndim != 1:
        raise FleetError(Code.INVALID_AUDIO, f"audio must be mono, not of shape {values.shape}")
    if values.dtype == np.int16:
        return values.astype(np.float32) / np.float32(32768)
    if values.dtype.kind != "f":
        raise FleetError(Code.INVALID_AUDIO, f"samples must be float or int16, not {values.dtype}")
    if not np.isfinite(values).all():
        raise FleetError(Code.INVALID_AUDIO, "the audio has samples that are NaN or infinite")
    samples: Samples = np.clip(values, -1, 1).astype(np.float32)
    return samples


def check_whole(data: bytes, layout: AudioFormat) -> None:
    if len(data) % layout.frame_bytes:
        message = f"{len(data)} bytes are not a whole number of {layout.frame_bytes}-byte samples"
        raise FleetError(Code.INVALID_AUDIO, message, "audio")


def decode(data: bytes, layout: AudioFormat) -> Samples:
    check_whole(data, layout)
    if layout.encoding in _G711:
        samples = as_samples(_G711[layout.encoding].levels[np.frombuffer(data, np.uint8)])
    else:
        samples = as_samples(np.frombuffer(data, _PCM_TYPES[layout.encoding]))
    if layout.channels > 1:
        samples = samples.reshape(-1, layout.channels).mean(axis=1, dtype=np.float32)
    return samples


def encode(samples: Samples, layout: AudioFormat) -> bytes:
    samples = np.clip(samples, -1, 1).repeat(layout.channels)
    if layout.encoding == "pcm_f32le":
        return samples.astype("<f4").tobytes()
    pcm = (samples * 32767).astype("<i2")
    return (_G711[layout.encoding].codes_of(pcm) if layout.encoding in _G711 else pcm).tobytes()


def resample(samples: Samples, from_hz: int, to_hz: int) -> Samples:
    return Resampler(from_hz, to_hz).feed(samples, is_last=True)


class Resampler:
    """Gives the same samples however the input is cut. It holds back a few until `is_last`."""

    def __init__(self, from_hz: int, to_hz: int) -> None:
        self._stream = None if from_hz == to_hz else soxr.ResampleStream(from_hz, to_hz, 1)

    def feed(self, samples: Samples, is_last: bool = False) -> Samples:
        if self._stream is None:
            return samples
        converted: Samples = self._stream.resample_chunk(samples, is_last)
        if is_last:
            self._stream.clear()
        return converted


class _Law:
    """One of G.711's two companding laws, given by the level of each of its 256 codes."""

    def __init__(self, levels: NDArray[np.integer]) -> None:
        self.levels = levels.astype(np.int16)
        self._codes_by_level = np.argsort(levels, kind="stable").astype(np.uint8)
        rising = levels[self._codes_by_level]
        self._borders = (rising[:-1] + rising[1:]) // 2

    def codes_of(self, pcm: NDArray[np.int16]) -> NDArray[np.uint8]:
        return self._codes_by_level[np.searchsorted(self._borders, pcm, side="right")]


def _mu_law() -> _Law:
    bits = np.arange(256) ^ 0xFF
    size = ((((bits & 0x0F) << 3) + 0x84) << ((bits >> 4) & 7)) - 0x84
    return _Law(np.where(bits & 0x80, -size, size))


def _a_law() -> _Law:
    bits = np.arange(256) ^ 0x55
    step, segment = ((bits & 0x0F) << 4) + 8, (bits >> 4) & 7
    size = np.where(segment, (step + 0x100) << np.maximum(segment - 1, 0), step)
    return _Law(np.where(bits & 0x80, size, -size))


_G711: dict[Encoding, _Law] = {"mulaw": _mu_law(), "alaw": _a_law()}
_PCM_TYPES: dict[Encoding, str] = {"pcm_s16le": "<i2", "pcm_f32le": "<f4"}
