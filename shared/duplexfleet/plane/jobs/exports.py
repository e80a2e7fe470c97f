"""Which recordings have been written to a folder, so that any number of runners write each once."""

from duplexfleet.plane.pipe import Pipe

_WRITING_MS = 60_000  # If a runner dies or fails meanwhile, the recording is tried again after it.
_MARGIN_MS = 3_600_000
_ARCHIVER_MS = 60_000  # It outlasts a runner's restart.


async def announce_archiver(pipe: Pipe) -> int:
    """Keep unwritten recordings from making room for a while. Returns how many sessions have
    found no room to be recorded since any runner last called it."""
    return int(await pipe.command("SET", pipe.keys("archiver"), 0, "PX", _ARCHIVER_MS, "GET") or 0)


async def begin_export(pipe: Pipe, session: str) -> bool:
    """Return whether it falls to the caller."""
    mark = pipe.keys("exported", session)
    return bool(await pipe.command("SET", mark, "writing", "NX", "PX", _WRITING_MS))


async def end_export(pipe: Pipe, session: str) -> None:
    """The mark outlasts the recording."""
    left_ms = max(await pipe.command("PTTL", pipe.keys("recording", session)), 0)
    await pipe.command("SET", pipe.keys("exported", session), "written", "PX", left_ms + _MARGIN_MS)
