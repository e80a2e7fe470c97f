"""`duplexfleet export SESSION`"""

import argparse
import io
import json
import sys
import zipfile
from pathlib import Path

from duplexfleet.errors import SetupError
from duplexfleet.files import write_whole
from duplexfleet.plane.pipe import Pipe
from duplexfleet.plane.recordings import load_recording
from duplexfleet.plane.sessions import find_session
from duplexfleet.recording.contents import Recording
from duplexfleet.recording.writing import write_recording
from duplexfleet_ops import inspection


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    inspection.add_session_argument(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="by default ID.zip")
    args, settings = inspection.parse(parser, argv)
    recording = inspection.with_redis(settings, _load, args.session)
    output = args.output or Path(f"{recording.manifest.id}.zip")
    if args.output is None and output.exists():  # It may hold more than Redis still does.
        raise SetupError(f"{output} exists: to replace it, name it with -o")
    write_whole(output, data := write_recording(recording))
    for flaw in recording.flaws:
        print(flaw, file=sys.stderr)
    report = {
        "id": recording.manifest.id,
        "file": str(output),
        "size_bytes": len(data),
        "events": len(recording.moments),
        "members": zipfile.ZipFile(io.BytesIO(data)).namelist(),
        "flaws": recording.flaws,
    }
    print(json.dumps(report, indent=2) if args.json else output)
    return 0


async def _load(pipe: Pipe, typed: str) -> Recording:
    session = await find_session(pipe, typed)
    try:
        return await load_recording(pipe, session.id)
    except LookupError:
        raise SetupError(
            f"{session.id} has no recording. To record new sessions, start the gateway with "
            "--record, or make their API key with `keys create --record`. If that is so "
            "already, raise the gateway's --max-recordings"
        ) from None
