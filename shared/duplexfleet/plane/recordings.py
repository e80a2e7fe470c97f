"""The recordings that Redis holds, and their export."""

import asyncio

from duplexfleet.plane.onlooker import Onlooker
from duplexfleet.plane.pipe import Pipe
from duplexfleet.plane.sessions import SessionInfo, list_sessions, read_session
from duplexfleet.recording.contents import Manifest, Recording
from duplexfleet.recording.writing import write_recording
from duplexfleet.tasks import see_through


async def recorded_sessions(pipe: Pipe) -> list[SessionInfo]:
    """One that `is_closed` has its whole recording."""
    return [session for session in await list_sessions(pipe, "recordings") if session.recording]


async def load_recording(pipe: Pipe, session: str) -> Recording:
    """As far as it goes now. Raises `LookupError` if the session has none."""
    before = await read_session(pipe, session)
    moments = [moment async for page in Onlooker(pipe, session).recorded() for moment in page]
    after = await read_session(pipe, session)  # It may have expired, or made room, meanwhile.
    if not (before and after and after.recording):
        raise LookupError(f"session {session} has no recording")
    manifest = Manifest(
        id=before.id,
        name=before.name,
        tenant=before.tenant,
        model=before.model,
        kind=before.kind,
        opened_at_ms=before.opened_at_ms,
        closed_at_ms=before.closed_at_ms,
        error=before.error,
        moves=after.moves,
        late_frames=int(after.used.late_frames),
        dropped_frames=int(after.used.dropped_frames),
        is_cut_short=after.recording == "cut_short",
    )
    return Recording(manifest, moments)


async def export_recording(pipe: Pipe, session: str) -> bytes:
    """The file that `export` writes. Raises `LookupError` if the session has no recording."""
    recording = await load_recording(pipe, session)
    loop = asyncio.get_running_loop()
    return await see_through(loop.run_in_executor(None, write_recording, recording))
