"""Opus packets (RFC 6716) to and from a call's PCM, which is 16-bit mono at 24 kHz.

Lengths and timestamps are in ticks of Opus's RTP clock, which always runs at 48 kHz.
"""

from collections.abc import Iterable
from typing import NamedTuple

import av
import numpy as np

from duplexfleet.media.audio import NO_SAMPLES, Samples
from duplexfleet.media.ogg_opus import RATE_HZ, RateHalver, decode_packet, new_decoder, new_encoder

TICKS_PER_S = 48_000
PCM_BYTES_PER_S = 2 * RATE_HZ
FRAME_S = 0.02
FRAME_TICKS = round(FRAME_S * TICKS_PER_S)
FRAME_BYTES = round(FRAME_S * PCM_BYTES_PER_S)
SHORTEST_FRAME_TICKS = 120

_MAX_PACKET_TICKS = 5760
_MAX_CONCEALED_TICKS = 5760  # By then the decoder's guess has faded, and silence costs less.
# The length of a frame in each of the 32 configurations that a packet's first byte can name.
_FRAME_TICKS_BY_CONFIG = (480, 960, 1920, 2880) * 3 + (480, 960) * 2 + (120, 240, 480, 960) * 4
_FRAME_COUNT_BITS = 0b11


class Piece(NamedTuple):
    """A stretch of a client's audio: a packet, the place of lost packets, or silence."""

    ticks: int
    payload: bytes = b""
    is_lost: bool = False


def packet_ticks(payload: bytes) -> int:
    """How long a packet says that it lasts, or 0 if it cannot be Opus."""
    if not payload:
        return 0
    frames = (1, 2, 2, int.from_bytes(payload[1:2]) & 0x3F)[payload[0] & _FRAME_COUNT_BITS]
    ticks = frames * _FRAME_TICKS_BY_CONFIG[payload[0] >> 3]
    return ticks if ticks <= _MAX_PACKET_TICKS else 0


class Decoder:
    """Decodes one stream. Every piece gives just as much audio as it lasts, even a damaged one."""

    def __init__(self) -> None:
        self._codec = new_decoder()
        self._halver = RateHalver()
        self._empty_frame = b""

    def decode(self, pieces: Iterable[Piece]) -> bytes:
        samples = self._halver.feed(np.concatenate([NO_SAMPLES, *map(self._samples_of, pieces)]))
        return (samples * 32768).clip(-32768, 32767).astype("<i2").tobytes()

    def _samples_of(self, piece: Piece) -> Samples:
        samples = NO_SAMPLES
        if piece.payload:
            samples = self._try_decoding(piece.payload)
            if len(samples):
                self._empty_frame = bytes([piece.payload[0] & ~_FRAME_COUNT_BITS])
        if (piece.payload or piece.is_lost) and not len(samples):
            samples = self._conceal(piece.ticks)
        if len(samples) < piece.ticks:
            return np.pad(samples, (0, piece.ticks - len(samples)))
        return samples[: piece.ticks]

    def _conceal(self, ticks: int) -> Samples:
        # libopus takes a frame of no bytes as lost, and continues the sound that came before it.
        if not self._empty_frame:
            return NO_SAMPLES
        starts = range(0, min(ticks, _MAX_CONCEALED_TICKS), packet_ticks(self._empty_frame))
        return np.concatenate([self._try_decoding(self._empty_frame) for _ in starts])

    def _try_decoding(self, payload: bytes) -> Samples:
        try:
            return decode_packet(self._codec, payload)
        except av.FFmpegError:
            return NO_SAMPLES


class Encoder:
    """Encodes one stream, a frame of 20 ms at a time."""

    def __init__(self) -> None:
        self._codec = new_encoder("s16")

    def encode(self, pcm: bytes) -> bytes:
        frame = av.AudioFrame("s16", "mono", FRAME_BYTES // 2)
        frame.sample_rate = RATE_HZ
        frame.planes[0].update(pcm)
        (packet,) = self._codec.encode(frame)
        return bytes(packet)
