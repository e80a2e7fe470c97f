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
# These limits on one message bound how long its decoding can block the event loop.
MAX_MESSAGE_BYTES = 64 * KIB  # The largest Ogg page fits in this.
MAX_MESSAGE_PACKETS = 500
MAX_MESSAGE_S = 10

_OPUS_RATE_HZ = 48_000  # Granule positions count at this rate, and FFmpeg always decodes at it.
_HEAD, _TAGS = b"OpusHead", b"OpusTags"
_MAPPING = slice(18, 19)  # The channel mapping family in OpusHead. 0 is plain mono or stereo.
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


class RateHalver:
    """Takes one stream of decoded Opus from 48 kHz to 24 kHz."""

    def __init__(self) -> None:
        self._history = np.zeros(len(_LOW_PASS) - 1, np.float32)

    def feed(self, samples: Samples) -> Samples:
        if not len(samples):
            return samples
        # Every Opus packet has an even number of samples, so taking every second one stays in step
        # from one call to the next.
        joined = np.concatenate([self._history, samples])
        self._history = joined[len(samples) :].copy()
        return np.convolve(joined, _LOW_PASS, "valid")[::2].astype(np.float32)


def decode_packet(decoder: av.AudioCodecContext, data: bytes) -> Samples:
    """Return a packet's samples at 48 kHz, or raise `av.FFmpegError` if it is not Opus."""
    # FFmpeg's decoders may read past the end of the data. A packet that FFmpeg itself allocates has
    # padding for that.
    copy = av.Packet(len(data))
    copy.update(data)
    # `to_ndarray` would add half as much again as the decoding costs.
    pcm = b"".join(bytes(frame.planes[0])[: 2 * frame.samples] for frame in decoder.decode(copy))
    return np.frombuffer(pcm, np.int16).astype(np.float32) / np.float32(32768)


@dataclass(frozen=True)
class DecodedAudio:
    samples: Samples
    problem: FleetError | None = None  # Why some audio is missing. The stream goes on.


# A codec's own state cannot be stored. After a resume, a new codec starts from silence, and has
# caught up after a few packets. The two positions below are stored: rename no field.


class ReadPosition(Struct):
    """How far a stream has been read."""

    pages: ogg.Reader = field(default_factory=ogg.Reader)
    is_opus: bool = True


class WritePosition(Struct):
    """How far a stream has been written."""

    serial: int = field(default_factory=lambda: secrets.randbits(31))
    pages: int = 0
    granule: int = 0


class OpusReader:
    """Decodes a client's stream, and gives the audio of each page as soon as the page is whole.

    It owns an Opus decoder. Bad input does not raise: `feed` returns what it could decode, with the
    problem. Header rates, granule positions and the pre-skip are ignored, since clients get them
    wrong.
    """

    def __init__(self, position: ReadPosition | None = None) -> None:
        """Go on from `position`, and update that object in place."""
        self._position = position or ReadPosition()
        self._codec = new_decoder()
        self._halver = RateHalver()

    def feed(self, data: bytes) -> DecodedAudio:
        if len(data) > MAX_MESSAGE_BYTES:
            return DecodedAudio(NO_SAMPLES, _over_limit(f"{MAX_MESSAGE_BYTES} bytes"))
        pages = self._position.pages
        skipped_bytes, problem = pages.skipped_bytes, None
        pieces, samples_left = [NO_SAMPLES], MAX_MESSAGE_S * _OPUS_RATE_HZ
        for count, packet in enumerate(pages.feed(data)):
            if count >= MAX_MESSAGE_PACKETS or samples_left <= 0:
                problem = _over_limit(f"{MAX_MESSAGE_S} s or {MAX_MESSAGE_PACKETS} packets")
                break
            try:
                pieces.append(self._decode(packet))
                samples_left -= len(pieces[-1])
            except FleetError as error:
                problem = error
        if problem is None and pages.skipped_bytes > skipped_bytes:
            problem = _invalid("bytes that are no valid Ogg page were skipped")
        return DecodedAudio(self._halver.feed(np.concatenate(pieces)), problem)

    def _decode(self, packet: ogg.Packet) -> Samples:
        if packet.is_first:
            is_opus = packet.data.startswith(_HEAD) and packet.data[_MAPPING] == b"\0"
            self._position.is_opus = is_opus
            if is_opus:
                self._codec = new_decoder()
        if not self._position.is_opus:
            raise _invalid("the Ogg stream must hold mono or stereo Opus")
        if packet.data.startswith((_HEAD, _TAGS)):  # No valid audio packet begins like these.
            return NO_SAMPLES
        try:
            return decode_packet(self._codec, packet.data)
        except av.FFmpegError:
            raise _invalid("a packet that is not valid Opus was skipped") from None


class OpusWriter:
    """Encodes the stream that goes to a client. It owns an Opus encoder.

    Every call gives whole pages, because the decoder in Moshi's web client keeps nothing from one
    message to the next. The first call also gives the two header pages, because that decoder plays
    only from the third page on.
    """

    def __init__(self, position: WritePosition | None = None) -> None:
        """Go on from `position`, and update that object in place."""
        self._codec = codec = new_encoder()
        self._position = position or WritePosition()
        # Opus codes loudness as a change from the previous packet. An encoder that takes a stream
        # over does not know that packet, so the listener would get a burst several times too loud.
        # Muting the first packet brings encoder and decoder back into agreement.
        self._samples_to_mute = codec.frame_size if self._position.granule else 0

    def feed(self, samples: Samples) -> bytes:
        """Encode samples into pages. Those that do not fill a 20 ms packet wait for more."""
        pages = []
        if not self._position.pages:
            tags = _TAGS + struct.pack("<I", len(_VENDOR)) + _VENDOR + bytes(4)
            pages += [self._page([self._codec.extradata or b""]), self._page([tags])]
        packets = self._encode(samples) if len(samples) else []
        for start in range(0, len(packets), _PACKETS_PER_PAGE):
            page_packets = packets[start : start + _PACKETS_PER_PAGE]
            self._position.granule += (
                len(page_packets) * self._codec.frame_size * _OPUS_RATE_HZ // RATE_HZ
            )
            pages.append(self._page(page_packets))
        return b"".join(pages)

    def _encode(self, samples: Samples) -> list[bytes]:
        if muted := min(self._samples_to_mute, len(samples)):
            self._samples_to_mute -= muted
            samples = np.pad(samples[muted:], (muted, 0))
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], "flt", "mono")
        frame.sample_rate = RATE_HZ
        return [bytes(packet) for packet in self._codec.encode(frame)]

    def _page(self, packets: list[bytes]) -> bytes:
        position = self._position
        position.pages += 1
        return ogg.page(packets, position.serial, position.pages - 1, position.granule)


def new_encoder(sample_format: str = "flt") -> av.AudioCodecContext:
    """Make an encoder that gives a packet for every 20 ms of mono audio at 24 kHz."""
    codec = av.CodecContext.create("libopus", "w")
    assert isinstance(codec, av.AudioCodecContext)
    codec.sample_rate, codec.layout, codec.format = RATE_HZ, "mono", sample_format
    codec.bit_rate, codec.options = _BITS_PER_S, dict(_ENCODING)
    codec.open()
    return codec


def new_decoder() -> av.AudioCodecContext:
    """Make a decoder that gives 16-bit samples, and mixes stereo down to mono."""
    codec = av.CodecContext.create("libopus", "r")
    assert isinstance(codec, av.AudioCodecContext)
    codec.sample_rate, codec.layout = _OPUS_RATE_HZ, "mono"
    return codec


def _invalid(message: str) -> FleetError:
    return FleetError(Code.INVALID_AUDIO, message, "audio")


def _over_limit(limit: str) -> FleetError:
    message = f"the audio of one message is over the limit of {limit}"
    return FleetError(Code.LIMIT_EXCEEDED, message, "audio")
