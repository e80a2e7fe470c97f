"""A recorded session exported: as a job's result, or into the operator's folder."""

import asyncio
import logging
from pathlib import Path

from duplexfleet.errors import Code, FleetError, SetupError
from duplexfleet.files import write_whole
from duplexfleet.plane.jobs.exports import begin_export, end_export
from duplexfleet.plane.jobs.formats import Export
from duplexfleet.plane.pipe import Pipe
from duplexfleet.plane.recordings import export_recording, load_recording, recorded_sessions
from duplexfleet.recording.writing import write_recording
from duplexfleet_workers.jobs.turn import Product, Turn

log = logging.getLogger(__name__)


async def export(turn: Turn, spec: Export) -> Product:
    """The gateway has checked whose session it is."""
    await turn.caller()
    turn.progress = 0.0
    try:
        recording = await load_recording(turn.store.pipe, spec.session)
    except LookupError:
        message = "the recording expired while the job was queued"
        raise FleetError(Code.RECORDING_NOT_FOUND, message, "session") from None
    file = await asyncio.to_thread(write_recording, recording)
    turn.check_size(len(file))
    return Product.of(file, "application/zip", warnings=tuple(recording.flaws))


async def archive(pipe: Pipe, folder: Path) -> None:
    """Write the recordings of closed sessions that no runner has written yet."""
    for recording in await recorded_sessions(pipe):
        if recording.is_closed and await begin_export(pipe, recording.id):
            await _archive_one(pipe, recording.id, folder / f"{recording.id}.zip")


async def _archive_one(pipe: Pipe, session: str, path: Path) -> None:
    about = {"session": session}
    try:
        await asyncio.to_thread(write_whole, path, await export_recording(pipe, session))
    except LookupError:
        log.warning("session %s: its recording expired unwritten", session, extra=about)
    except SetupError as error:
        log.error("session %s: its recording is not written: %s", session, error, extra=about)
    else:
        await end_export(pipe, session)
        log.info("session %s: its recording is written", session, extra=about)
