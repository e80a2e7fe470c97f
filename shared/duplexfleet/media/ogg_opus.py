"""One continuous Ogg/Opus stream (RFC 7845) in each direction, as mono samples at 24 kHz."""

import secrets
import struct
from dataclasses import dataclass

import av
import numpy as np
from msgspec import Struct, field

from duplexfleet.errors import Code, FleetError
from duplexfleet.limits import KIB
from duplexfleet.media import ogg
from duplexfleet.media.audio import NO_SAMPLES, Samples

RATE_HZ = 24_000
# Of one message. They bound how long decoding it can hold up the event loop.
MAX_PIECE_BYTES = 64 * KIB  # The largest page fits.
MAX_PIECE_PACKETS = 500
MAX_PIECE_S = 10

_OPUS_RATE_HZ = 48_000  # Of granule positions, and of whatever FFmpeg decodes.
_HEAD, _TAGS = b"OpusHead", b"OpusTags"
_MAPPING = slice(18, 19)  # In the head. Family 0 is plain mono or stereo.
_VENDOR = b"duplexfleet"
_PACKETS_PER_PAGE = 4
_BITS_PER_S = 48_000
# "lowdelay" looks 2.5 ms ahead instead of 6.5, and leaves out the speech coder, which is slow.
_ENCODING = {"application": "lowdelay", "frame_duration": "20", "compression_level": "5"}


def _half_band(taps: int) -> Samples:
    kernel = np.sinc(np.arange(taps) / 2 - taps // 2 / 2) * np.kaiser(taps, 7)
    scaled: Samples = (kernel / kernel.sum()).astype(np.float32)
    return scaled


# A general resampler gives its output in bursts, which would make every frame wait for the next
# page. This filter gives one sample for every two at once, 0.5 ms late.
_LOW_PASS = _half_band(49)


@dataclass(frozen=True)
class Decoded:
    samples: Samples
    problem: FleetError | None = None  # Why some audio is missing. The stream goes on.


# A codec's own state cannot be stored. One that takes a stream over begins from silence, and has
# caught up after a few packets. These two are a stored format: rename no field.


class Incoming(Struct):
    """How far a stream has been read."""

    pages: ogg.Reader = field(default_factory=ogg.Reader)
    is_opus: bool = True


class Outgoing(Struct):
    """How far a stream has been written."""

    serial: int = field(default_factory=lambda: secrets.randbits(31))
    pages: int = 0
    granule: int = 0


class OpusReader:
    """Gives the audio of a page as soon as the page is whole.

    Header rates, granule positions and the pre-skip are ignored: clients get them wrong.
    """

    def __init__(self, stream: Incoming | None = None) -> None:
        """It goes on with `stream`, and keeps it up to date."""
        self._stream = stream or Incoming()
        self._codec = _decoder()
        self._past = np.zeros(len(_LOW_PASS) - 1, np.float32)

    def feed(self, data: bytes) -> Decoded:
        if len(data) > MAX_PIECE_BYTES:
            return Decoded(NO_SAMPLES, _over_limit(f"{MAX_PIECE_BYTES} bytes"))
        pages = self._stream.pages
        skipped_bytes, problem = pages.skipped_bytes, None
        pieces, room = [NO_SAMPLES], MAX_PIECE_S * _OPUS_RATE_HZ
        for count, packet in enumerate(pages.feed(data)):
            if count >= MAX_PIECE_PACKETS or room <= 0:
                problem = _over_limit(f"{MAX_PIECE_S} s or {MAX_PIECE_PACKETS} packets")
                break
            try:
                pieces.append(self._decode(packet))
                room -= len(pieces[-1])
            except FleetError as error:
                problem = error
        if problem is None and pages.skipped_bytes > skipped_bytes:
            problem = _invalid("bytes that are no valid Ogg page were skipped")
        return Decoded(self._halve(np.concatenate(pieces)), problem)

    def _decode(self, packet: ogg.Packet) -> Samples:
        if packet.is_first:
            is_opus = packet.data.startswith(_HEAD) and packet.data[_MAPPING] == b"\0"
            self._stream.is_opus = is_opus
            if is_opus:
                self._codec = _decoder()
        if not self._stream.is_opus:
            raise _invalid("the Ogg stream must hold mono or stereo Opus")
        if packet.data.startswith((_HEAD, _TAGS)):  # No valid audio packet begins like these.
            return NO_SAMPLES
        copy = av.Packet(len(packet.data))  # With the padding that FFmpeg's decoders read into.
        copy.update(packet.data)
        try:
            frames = self._codec.decode(copy)
        except av.FFmpegError:
            raise _invalid("a packet that is not valid Opus was skipped") from None
        pcm = np.concatenate([NO_SAMPLES, *(frame.to_ndarray()[0] for frame in frames)])
        return (pcm / 32768).astype(np.float32)

    def _halve(self, samples: Samples) -> Samples:
        if not len(samples):
            return samples
        joined = np.concatenate([self._past, samples])  # Opus packets have even lengths.
        self._past = joined[len(samples) :].copy()
        return np.convolve(joined, _LOW_PASS, "valid")[::2].astype(np.float32)


class OpusWriter:
    """Every call gives whole pages: browsers' decoder keeps nothing from one message to the next.

    The first also has the two header pages, since that decoder plays from the third page on.
    """

    def __init__(self, stream: Outgoing | None = None) -> None:
        """It goes on with `stream`, and keeps it up to date."""
        codec = av.CodecContext.create("libopus", "w")
        assert isinstance(codec, av.AudioCodecContext)
        codec.sample_rate, codec.layout, codec.format = RATE_HZ, "mono", "flt"
        codec.bit_rate, codec.options = _BITS_PER_S, dict(_ENCODING)
        codec.open()
        self._codec = codec
        self._stream = stream or Outgoing()
        # Loudness is coded as a change from the last packet, of which a new encoder knows nothing:
        # the listener would get a burst, several times too loud. A silent packet resets both ends.
        self._samples_to_mute = codec.frame_size if self._stream.granule else 0

    def feed(self, samples: Samples) -> bytes:
        """Only what does not fill a packet of 20 ms is held back."""
        pages = []
        if not self._stream.pages:
            tags = _TAGS + struct.pack("<I", len(_VENDOR)) + _VENDOR + bytes(4)
            pages += [self._page([self._codec.extradata or b""]), self._page([tags])]
        packets = self._encode(samples) if len(samples) else []
        for start in range(0, len(packets), _PACKETS_PER_PAGE):
            some = packets[start : start + _PACKETS_PER_PAGE]
            self._stream.granule += len(some) * self._codec.frame_size * _OPUS_RATE_HZ // RATE_HZ
            pages.append(self._page(some))
        return b"".join(pages)

    def _encode(self, samples: Samples) -> list[bytes]:
        if muted := min(self._samples_to_mute, len(samples)):
            self._samples_to_mute -= muted
            samples = np.pad(samples[muted:], (muted, 0))
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], "flt", "mono")
        frame.sample_rate = RATE_HZ
        return [bytes(packet) for packet in self._codec.encode(frame)]

    def _page(self, packets: list[bytes]) -> bytes:
        stream = self._stream
        stream.pages += 1
        return ogg.page(packets, stream.serial, stream.pages - 1, stream.granule)


def _decoder() -> av.AudioCodecContext:
    """It gives 16-bit samples, and mixes stereo down."""
    codec = av.CodecContext.create("libopus", "r")
    assert isinstance(codec, av.AudioCodecContext)
    codec.sample_rate, codec.layout = _OPUS_RATE_HZ, "mono"
    return codec


def _invalid(message: str) -> FleetError:
    return FleetError(Code.INVALID_AUDIO, message, "audio")


def _over_limit(limit: str) -> FleetError:
    message = f"the audio of one message is over the limit of {limit}"
    return FleetError(Code.LIMIT_EXCEEDED, message, "audio")
