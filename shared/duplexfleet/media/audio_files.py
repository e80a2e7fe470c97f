"""Reading audio files of any ordinary kind, and writing WAV."""

import io
import itertools
import wave
from collections.abc import Callable, Iterable, Iterator

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer

from duplexfleet.errors import Code, FleetError
from duplexfleet.limits import MAX_FRAME_SIDE_PX
from duplexfleet.media.audio import NO_SAMPLES, Resampler, Samples, as_samples
from duplexfleet.media.containers import open_container, packets_of

MAX_FILE_S = 3600
_MAX_TRACKS = 128  # A film's subtitles are tracks too.

_DEMUXERS = "wav,w64,aiff,caf,au,mp3,aac,flac,ogg,amr,asf,mov,matroska,mpegts,avi"
_CONTAINERS = "WAV, MP3, FLAC, Ogg, M4A, AAC, AIFF, CAF, AU, AMR, WMA, MP4, WebM, MPEG-TS, AVI"
_SIGNATURES = (b"RIFF", b"FORM", b"fLaC", b"OggS", b"ID3", b"\x1a\x45\xdf\xa3")
_MIN_RATE_HZ = 4000  # Below it, a tiny file would stand for an hour of samples.
_MAX_RATE_HZ = 768_000
_MAX_MP3_FRAME_BYTES = 1441
_UNSET_SIZE_BYTES = 0x7F00_0000  # A writer that cannot seek back states this much or more.
_LENGTH_MARGIN_S = 0.25  # A stated length may include the encoder's padding.


def _damaged() -> FleetError:
    return FleetError(Code.INVALID_MEDIA, "the file is cut short or damaged")


def decode_file(data: bytes, rate_hz: int, check: Callable[[], None] = lambda: None) -> Samples:
    """The mean of the channels of a file's audio. Whatever is wrong is raised as a `FleetError`.

    A cut goes unnoticed in a file that states no length, such as a WAV written to a pipe.
    `check` is called often, and may raise to end the work.
    """
    with _open(data) as container:
        try:
            frames = _frames(container, _audio_track(container), data, check)
            samples = np.concatenate([NO_SAMPLES, *_converted(frames, rate_hz)])
        except av.FFmpegError:
            raise _damaged() from None
    if not len(samples):
        raise FleetError(Code.INVALID_AUDIO, "the file's audio is empty")
    return samples.clip(-1, 1, out=samples)  # Resampling overshoots at a loud edge.


def encode_wav(pcm: bytes, rate_hz: int) -> bytes:
    """A file of mono, 16-bit, little-endian samples."""
    if len(pcm) % 2:
        message = f"{len(pcm)} bytes are not a whole number of 2-byte samples"
        raise FleetError(Code.INVALID_AUDIO, message)
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setnchannels(1)
        writer.setsampwidth(2)
        writer.setframerate(rate_hz)
        writer.writeframes(pcm)
    return file.getvalue()


def _open(data: bytes) -> InputContainer:
    if not data:
        raise FleetError(Code.INVALID_MEDIA, "the file is empty")
    if _ends_early(data):
        raise _damaged()
    if (container := open_container(data, _DEMUXERS, MAX_FRAME_SIDE_PX, _MAX_TRACKS)) is not None:
        return container
    if data.startswith(_SIGNATURES) or data[4:8] == b"ftyp":
        raise _damaged()
    message = f"the file is not audio in a known container ({_CONTAINERS})"
    raise FleetError(Code.INVALID_MEDIA, message)


def _ends_early(data: bytes) -> bool:
    """FFmpeg takes these containers to be as long as what is left of them."""
    if data.startswith((b"RIFF", b"FORM")):
        stated_bytes = int.from_bytes(data[4:8], "little" if data.startswith(b"RIFF") else "big")
        # The first 8 bytes are not meant to be counted, but some writers do count them.
        return len(data) + 1 < stated_bytes < _UNSET_SIZE_BYTES
    at = 0
    while data.startswith(b"OggS", at):
        table = at + 27  # The sizes of a page's segments follow its header, which counts them.
        body = table + int.from_bytes(data[table - 1 : table])
        at = body + sum(data[table:body])
    return at > len(data)


def _audio_track(container: InputContainer) -> AudioStream:
    if not container.streams.audio:
        raise FleetError(Code.INVALID_MEDIA, "the file has no audio track")
    for stream in container.streams.audio:
        if stream.codec_context is not None:
            if stream.name == "flac":  # Its checksums are ignored by default.
                stream.codec_context.options = {"err_detect": "crccheck+explode"}
            return stream
    raise FleetError(Code.INVALID_MEDIA, "the file's audio codec is not supported")


def _frames(
    container: InputContainer, stream: AudioStream, data: bytes, check: Callable[[], None]
) -> Iterator[av.AudioFrame]:
    kind = container.format.name
    if "mp4" in kind and any(entry.pos + entry.size > len(data) for entry in stream.index_entries):
        raise _damaged()
    decoded_s = end_s = 0.0
    stated_s: float | None = None
    has_skipped = False
    for packet in packets_of(container, len(data)):
        check()
        if packet.pts is not None and packet.time_base is not None:
            end_s = max(end_s, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream is not stream:
            continue
        if stated_s is None:
            stated_s = _stated_length_s(kind, stream, data, packet.pos or 0)
            _check_length(stated_s)
        try:
            frames = stream.decode(packet)
        except av.InvalidDataError:
            # Tags and half samples are left at the end of good files: only a hole is damage.
            has_skipped = True
            continue
        for frame in frames:
            if has_skipped and packet.size:
                raise _damaged()
            if not _MIN_RATE_HZ <= frame.sample_rate <= _MAX_RATE_HZ:
                allowed = f"{_MIN_RATE_HZ} to {_MAX_RATE_HZ} Hz"
                message = f"a rate of {frame.sample_rate} Hz is not within {allowed}"
                raise FleetError(Code.INVALID_AUDIO, message)
            decoded_s += frame.samples / frame.sample_rate
            _check_length(decoded_s)
            yield frame
    if "matroska" in kind:  # It states only the length of its longest track.
        longest_s = (container.duration or 0) / av.time_base
        is_short = end_s < longest_s - max(_LENGTH_MARGIN_S, longest_s / 20)
    else:  # An MP4's track may have gaps, and its index has been checked.
        is_short = "mp4" not in kind and decoded_s < (stated_s or 0) - _LENGTH_MARGIN_S
    if is_short or (has_skipped and not decoded_s):
        raise _damaged()


def _stated_length_s(kind: str, stream: AudioStream, data: bytes, audio_at: int) -> float:
    """0 if the container has none, or only a guess."""
    is_stated = _counts_frames(data, audio_at) if kind == "mp3" else kind in ("flac", "ogg")
    if is_stated or "mp4" in kind:
        return float((stream.duration or 0) * (stream.time_base or 0))
    return 0


def _check_length(length_s: float) -> None:
    if length_s > MAX_FILE_S + _LENGTH_MARGIN_S:
        raise FleetError(Code.LIMIT_EXCEEDED, f"the audio is over the limit of {MAX_FILE_S} s")


def _counts_frames(mp3: bytes, audio_at: int) -> bool:
    """Without a header frame that does, the length is only a guess from the first bit rate."""
    header = mp3[max(audio_at - _MAX_MP3_FRAME_BYTES, 0) : audio_at]
    return b"Xing\0\0\0" in header or b"Info\0\0\0" in header


def _converted(frames: Iterable[av.AudioFrame], rate_hz: int) -> Iterator[Samples]:
    """Converted as they come, so that memory is bounded by the result. A format may change."""
    runs = itertools.groupby(frames, lambda f: (f.sample_rate, f.format.name, f.layout.name))
    for (from_hz, _, _), run in runs:
        to_float = av.AudioResampler(format="flt")
        resampler = Resampler(from_hz, rate_hz)
        for frame in itertools.chain.from_iterable(map(to_float.resample, run)):
            channels = frame.to_ndarray().reshape(frame.samples, -1)
            with np.errstate(invalid="ignore", over="ignore"):  # `as_samples` refuses the result.
                mono = channels.mean(axis=1)
            yield resampler.feed(as_samples(mono))
        yield resampler.feed(NO_SAMPLES, is_last=True)
