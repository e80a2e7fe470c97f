"""Audio files in the forms that recorders, editors and browsers really save."""

import io
from dataclasses import dataclass

import av
import numpy as np
from av.stream import Disposition

from duplexfleet.media.audio import resample


@dataclass(frozen=True)
class Variant:
    container: str
    codec: str
    rate_hz: int
    layout: str = "mono"
    is_piped: bool = False  # The writer cannot go back to fill in the length.
    picture: str = ""  # "cover" or "video"


VARIANTS = {
    "wav-8-bit": Variant("wav", "pcm_u8", 11_025),
    "wav-16-bit": Variant("wav", "pcm_s16le", 16_000),
    "wav-24-bit-stereo": Variant("wav", "pcm_s24le", 96_000, "stereo"),
    "wav-32-bit": Variant("wav", "pcm_s32le", 37_123),
    "wav-float-stereo": Variant("wav", "pcm_f32le", 44_100, "stereo"),
    "wav-mu-law": Variant("wav", "pcm_mulaw", 8_000),
    "wav-7.1": Variant("wav", "pcm_s16le", 48_000, "7.1"),
    "wav-piped": Variant("wav", "pcm_s16le", 22_050, is_piped=True),
    "mp3-with-cover": Variant("mp3", "libmp3lame", 44_100, "stereo", picture="cover"),
    "mp3-piped": Variant("mp3", "libmp3lame", 22_050, is_piped=True),
    "flac": Variant("flac", "flac", 48_000, "stereo"),
    "ogg-vorbis": Variant("ogg", "vorbis", 44_100, "stereo"),
    "ogg-opus": Variant("ogg", "libopus", 48_000),
    "m4a": Variant("ipod", "aac", 44_100),
    "aac": Variant("adts", "aac", 32_000, is_piped=True),
    "aiff": Variant("aiff", "pcm_s16be", 44_100, "stereo"),
    "webm": Variant("webm", "libopus", 48_000),
    "webm-piped": Variant("webm", "libopus", 48_000, is_piped=True),
    "mp4-video": Variant("mp4", "aac", 48_000, "stereo", picture="video"),
}


class _Pipe:
    def __init__(self, file):
        self.write = file.write


def encoded(samples, rate_hz, variant):
    """Mono `samples` on every channel of a file. `variant` is a `Variant`, or the name of one."""
    variant = VARIANTS.get(variant, variant)
    file = io.BytesIO()
    with av.open(_Pipe(file) if variant.is_piped else file, "w", variant.container) as container:
        container.metadata["title"] = "Une question"
        pictures = _pictures(container, variant.picture, len(samples) / rate_hz)
        track = container.add_stream(variant.codec, variant.rate_hz, layout=variant.layout)
        track.codec_context.options = {"strict": "experimental"}  # FFmpeg's own Vorbis encoder is.
        container.start_encoding()
        container.mux([packet for stream, frame in pictures for packet in stream.encode(frame)])
        if len(samples):
            channels = resample(samples, rate_hz, variant.rate_hz).repeat(track.layout.nb_channels)
            frame = av.AudioFrame.from_ndarray(channels[None], "flt", variant.layout)
            frame.sample_rate, frame.pts = variant.rate_hz, 0
            container.mux(track.encode(frame))
        container.mux(track.encode(None))
    return file.getvalue()


def _pictures(container, kind, duration_s):
    """Add a track ahead of the audio, and return it with each of the frames to encode."""
    if not kind:
        return []
    is_cover = kind == "cover"
    stream = container.add_stream("mjpeg" if is_cover else "mpeg4", 5, width=64, height=48)
    stream.pix_fmt = "yuvj420p" if is_cover else "yuv420p"
    if is_cover:
        stream.disposition = Disposition.attached_pic
    pixels = np.full((48, 64, 3), 200, np.uint8)
    count = 1 if is_cover else round(5 * duration_s) + 5  # A video outlasts its sound.
    frames = [av.VideoFrame.from_ndarray(pixels, "rgb24") for _ in range(count)]
    return [(stream, frame) for frame in [*frames, None]]
