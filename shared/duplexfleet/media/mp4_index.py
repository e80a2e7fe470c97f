"""FFmpeg builds an MP4's whole index on opening, and a few bytes can ask for gigabytes.

This estimates that index from the sample tables. It is no second demuxer: a file that hides its
tables elsewhere can get past it.
"""

import itertools
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator

_MAX_ENTRIES = 4_000_000  # Half a day of film. FFmpeg takes 36 bytes for each.
_MAX_SAMPLES_PER_BYTE = 2
_PCM_SAMPLES_PER_ENTRY = 160  # At least.
_MAX_BOXES = 1_000_000  # A fragment has about seven.
_MAX_TABLES = 4096
_MAX_RUN_BYTES = 12 * 500_000
_MAX_DEPTH = 10  # As FFmpeg's.
# FFmpeg takes a table from any of these. It reads `free` and `hoov` if it finds no `moov`.
_PARENTS = b"moov trak mdia minf stbl dinf edts mvex moof traf tref udta free hoov".split()
_TABLES = b"trak cmov hdlr stts stsc stsz stz2 stco co64".split()  # Each `trak` parts them.

_Box = tuple[bytes, memoryview]
_Track = dict[bytes, list[memoryview]]


def has_huge_index(data: bytes) -> bool:
    """False for a file of another sort."""
    boxes = _boxes(memoryview(data))
    wanted = (box for box in itertools.islice(boxes, _MAX_BOXES) if box[0] in _TABLES)
    tables = list(itertools.islice(wanted, _MAX_TABLES))
    run_bytes = sum(len(body) for kind, body in tables if kind == b"stsc")
    if next(boxes, None) or run_bytes > _MAX_RUN_BYTES:  # Even an estimate would take too long.
        return True
    samples = pcm_entries = 0
    for track in _tracks(tables):
        if track[b"cmov"]:  # Compressed, as QuickTime once could.
            return True
        if _is_pcm(track):
            chunks = sum(_number(table, 1) for table in track[b"stco"] + track[b"co64"])
            pcm_samples = sum(_samples_in(runs, chunks) for runs in track[b"stsc"])
            pcm_entries += chunks + pcm_samples // _PCM_SAMPLES_PER_ENTRY
        else:
            samples += sum(_number(table, 2) for table in track[b"stsz"] + track[b"stz2"])
    return samples + pcm_entries > _MAX_ENTRIES or samples > _MAX_SAMPLES_PER_BYTE * len(data)


def _tracks(tables: Iterable[_Box]) -> Iterator[_Track]:
    track: _Track = defaultdict(list)
    for kind, body in tables:
        if kind == b"trak":
            yield track
            track = defaultdict(list)
        else:
            track[kind].append(body)
    yield track


def _boxes(data: memoryview, depth: int = 0) -> Iterator[_Box]:
    at = 0
    while at + 16 <= len(data) and depth <= _MAX_DEPTH:
        size, kind, long_size = struct.unpack_from(">I4sQ", data, at)
        header = 16 if size == 1 else 8
        if (size := {0: len(data), 1: long_size}.get(size, size)) < header:
            return
        yield kind, (body := data[at + header : at + size])
        if kind in _PARENTS:
            yield from _boxes(body, depth + 1)
        at += size


def _is_pcm(track: _Track) -> bool:
    """Sound whose samples last one tick each, which FFmpeg indexes by the chunk."""
    handlers = {bytes(body[8:12]) for body in track[b"hdlr"]}
    timings = {(_number(table, 1), _number(table, 3)) for table in track[b"stts"]}
    return b"soun" in handlers and b"vide" not in handlers and timings == {(1, 1)}


def _samples_in(runs: memoryview, chunks: int) -> int:
    """Each run gives its first chunk, and how many samples that and the later ones hold."""
    count = min(_number(runs, 1), len(runs) // 12)
    firsts = itertools.chain((_number(runs, 2 + 3 * run) for run in range(count)), [chunks + 1])
    return sum(
        max(end - first, 1) * _number(runs, 3 + 3 * run)
        for run, (first, end) in enumerate(itertools.pairwise(firsts))
    )


def _number(table: memoryview, position: int) -> int:
    return int.from_bytes(table[4 * position : 4 * position + 4])
