"""Opening a caller's file with FFmpeg, which believes what a container says of its contents."""

import io
import re
import struct
from collections.abc import Iterator
from typing import Any

import av
from av.container import InputContainer

from duplexfleet.limits import MIB

_SIZE_MARGIN_PX = 64  # Codecs pad a frame to whole blocks.
_MAX_EXPANSION = 2  # Samples, or bytes of packets, for each byte of an honest file.
_MAX_INDEX_ENTRIES = 4_000_000  # Half a day of film. FFmpeg takes 36 bytes for each.
_PCM_SAMPLES_PER_ENTRY = 160  # At least.

_MP4_BOXES = b"ftyp", b"moov", b"mdat", b"free"
_SAMPLE_COUNT = re.compile(rb"(?:stsz|stz2)(?=.{8}(.{4}))", re.DOTALL)
_CHUNK_COUNT = re.compile(rb"(?:stco|co64)(?=.{4}(.{4}))", re.DOTALL)
_IS_SOUND = re.compile(rb"hdlr.{8}soun", re.DOTALL)
_SAMPLES_LAST_ONE_TICK = re.compile(rb"stts.{4}\0\0\0\x01.{4}\0\0\0\x01", re.DOTALL)


def pixel_limit(side_px: int) -> dict[str, str]:
    return {"max_pixels": str((side_px + _SIZE_MARGIN_PX) ** 2)}


def open_container(data: bytes, demuxers: str, side_px: int) -> InputContainer | None:
    """`None` if it is damaged, or if none of `demuxers` takes it.

    List no playlist, or other format that refers to files or URLs: then none is ever parsed.
    """
    if _has_huge_index(data):
        return None
    options = pixel_limit(side_px) | {
        "format_whitelist": demuxers,
        "protocol_whitelist": "none",
        # Opening probes every track, by default with a decoded frame of each.
        "max_streams": "24",
        "skip_frame": "all",
    }
    try:
        return av.open(io.BytesIO(data), "r", options=options, metadata_errors="replace")
    except (av.FFmpegError, OSError, ValueError):
        return None


def packets_of(container: InputContainer, size_bytes: int) -> Iterator["av.Packet[Any]"]:
    """Raises as FFmpeg does for damage if the index lists the same bytes again and again."""
    room_bytes = _MAX_EXPANSION * size_bytes + MIB
    for packet in container.demux():
        if (room_bytes := room_bytes - packet.size) < 0:
            raise av.InvalidDataError(0, "the packets are larger than their file")
        yield packet


def _has_huge_index(data: bytes) -> bool:
    """FFmpeg builds an MP4's whole index on opening, and a few bytes can ask for gigabytes."""
    all_samples = entries = 0
    for header in _mp4_headers(data):
        if b"dcomzlib" in header:  # Compressed, as QuickTime once could.
            return True
        for track in header.split(b"trak")[1:]:
            all_samples += (samples := _sum_of(_SAMPLE_COUNT, track))
            if _IS_SOUND.search(track) and _SAMPLES_LAST_ONE_TICK.search(track):  # PCM
                samples = _sum_of(_CHUNK_COUNT, track) * _longest_chunk(track)
                samples //= _PCM_SAMPLES_PER_ENTRY
            entries += samples
    return entries > _MAX_INDEX_ENTRIES or all_samples > _MAX_EXPANSION * len(data)


def _mp4_headers(data: bytes) -> Iterator[bytes]:
    """Every outermost box but the media. Nothing, for another sort of file."""
    at, is_mp4 = 0, False
    while at + 16 <= len(data):
        size, kind, long_size = struct.unpack_from(">I4sQ", data, at)
        size = max({0: len(data), 1: long_size}.get(size, size), 8)
        is_mp4 |= kind in _MP4_BOXES
        if is_mp4 and kind != b"mdat":
            yield data[at : at + size]
        at += size


def _sum_of(count: re.Pattern[bytes], track: bytes) -> int:
    return sum(map(int.from_bytes, count.findall(track)))


def _longest_chunk(track: bytes) -> int:
    """In samples."""
    table = track.partition(b"stsc")[2]
    end = min(8 + 12 * int.from_bytes(table[4:8]), len(table))
    return max((int.from_bytes(table[at : at + 4]) for at in range(12, end, 12)), default=0)
