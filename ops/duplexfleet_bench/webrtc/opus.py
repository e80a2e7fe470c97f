"""A caller's Opus, which is made before a call and decoded after it, so that calls stay cheap."""

from collections.abc import Iterable
from typing import NamedTuple

import av
import numpy as np

from duplexfleet.media import audio
from duplexfleet.media.audio import Samples
from duplexfleet.media.formats import PCM_24K
from duplexfleet.media.ogg_opus import new_decoder

PACKET_S = 0.02
CLOCK_HZ = 48_000  # Opus always has this RTP clock, whatever the audio's own rate.
PACKET_TICKS = 960
SILENCE = b"\xf8\xff\xfe"  # One packet of digital silence.

_BITS_PER_S = 32_000  # As browsers send.


class HeardPacket(NamedTuple):
    arrived_at: float  # By `time.monotonic`.
    ticks: int  # Its RTP timestamp, counted from that of the call's first packet to arrive.
    payload: bytes


def encode(pcm: bytes) -> list[bytes]:
    """Packets of 20 ms, from 16-bit mono PCM at 24 kHz."""
    codec = av.CodecContext.create("libopus", "w")
    assert isinstance(codec, av.AudioCodecContext)
    codec.sample_rate, codec.layout, codec.format = CLOCK_HZ, "mono", "flt"
    codec.bit_rate = _BITS_PER_S
    codec.options = {"application": "voip"}
    samples = audio.resample(audio.decode(pcm, PCM_24K), PCM_24K.rate_hz, CLOCK_HZ)
    if not len(samples):
        return []
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate, frame.pts = CLOCK_HZ, 0
    return [bytes(packet) for packet in [*codec.encode(frame), *codec.encode(None)]]


def decode(packets: Iterable[HeardPacket]) -> Samples:
    """Mono audio at 24 kHz. Each packet lies where its timestamp says, and gaps are silent."""
    ordered = sorted(packets, key=lambda packet: packet.ticks)
    if not ordered:
        return audio.NO_SAMPLES
    codec = new_decoder()
    pieces, end = [audio.NO_SAMPLES], ordered[0].ticks
    for packet in ordered:
        if packet.ticks >= end and packet.payload:
            pieces.append(np.zeros(packet.ticks - end, np.float32))
            end = packet.ticks
            for frame in codec.decode(av.Packet(packet.payload)):
                pieces.append(audio.as_samples(frame.to_ndarray()[0]))
                end += frame.samples
    return audio.resample(np.concatenate(pieces), CLOCK_HZ, PCM_24K.rate_hz)
