"""Recordings that are written by the test, and not by a fleet."""

from duplexfleet.events import Input
from duplexfleet.moments import Moment
from duplexfleet.recording.contents import Manifest, Recording
from duplexfleet.recording.writing import write_recording
from tests.support.processes import ROOT

SAMPLE = ROOT / "tests" / "samples" / "recording-v1.zip"
START_MS = 1_800_000_000_000


def moments_of(*script):
    """Events, and between them the milliseconds that pass."""
    moments, now_ms = [], START_MS
    for event in script:
        if isinstance(event, int):
            now_ms += event
        else:
            direction = "in" if isinstance(event, Input) else "out"
            times = {"written_us": now_ms * 1000 - 2000, "stored_ms": now_ms}
            moments.append(Moment(direction=direction, seq=len(moments) + 1, event=event, **times))
    return moments


def recording_of(*script, model="echo"):
    return Recording(Manifest(id="0" * 32, model=model, closed_at_ms=1), moments_of(*script))


def file_of(recording, folder):
    (file := folder / "written.zip").write_bytes(write_recording(recording))
    return file
