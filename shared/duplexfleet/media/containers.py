"""Opening a caller's file with FFmpeg, which believes what a container says of its contents."""

import io
from collections.abc import Iterator
from typing import Any

import av
from av.container import InputContainer

from duplexfleet.limits import MIB
from duplexfleet.media.mp4_index import has_huge_index

_SIZE_MARGIN_PX = 64  # Codecs pad a frame to whole blocks.
_MAX_PROBED_VIDEO_TRACKS = 2  # A film and its cover.
_MAX_EXPANSION = 2  # Bytes of packets for each byte of the file. An edit list may repeat some.


def pixel_limit(side_px: int) -> dict[str, str]:
    return {"max_pixels": str((side_px + _SIZE_MARGIN_PX) ** 2)}


def open_container(
    data: bytes, demuxers: str, side_px: int, max_tracks: int = 24
) -> InputContainer | None:
    """`None` if it is damaged, or if none of `demuxers` takes it.

    List no playlist, or other format that refers to files or URLs: then none is ever parsed.
    """
    if has_huge_index(data):
        return None
    options = pixel_limit(side_px) | {
        "format_whitelist": demuxers,
        "protocol_whitelist": "none",
        "max_streams": str(max_tracks),
        "skip_frame": "all",
    }
    # Opening starts a decoder for every track, to learn what the container leaves unsaid. Some
    # reserve many MiB whatever the pixel limit, so the tracks are first counted without any.
    unprobed = _open(data, options | {"codec_whitelist": "none"})
    if unprobed is None or len(unprobed.streams.video) > _MAX_PROBED_VIDEO_TRACKS:
        return unprobed
    unprobed.close()
    return _open(data, options)


def _open(data: bytes, options: dict[str, str]) -> InputContainer | None:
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
