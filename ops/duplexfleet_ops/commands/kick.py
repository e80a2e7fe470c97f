"""`duplexfleet kick SESSION`"""

import argparse
import asyncio
import json
from time import monotonic

import msgspec

from duplexfleet.errors import SetupError, excerpt
from duplexfleet.plane import controls
from duplexfleet.plane.pipe import Pipe
from duplexfleet.plane.sessions import SessionInfo, find_session, read_session
from duplexfleet_ops import inspection

_POLL_S = 0.05


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    inspection.add_session_argument(parser)
    parser.add_argument(
        "--wait", type=inspection.seconds, default=30.0, help="seconds to wait for its end (30)"
    )
    args, settings = inspection.parse(parser, argv)
    session = inspection.with_redis(settings, _kick, args.session, args.wait)
    summary = f"{session.id} ({excerpt(session.full_name)}) has been ended."
    print(json.dumps(msgspec.to_builtins(session), indent=2) if args.json else summary)
    return 0


async def _kick(pipe: Pipe, typed: str, wait_s: float) -> SessionInfo:
    session = await find_session(pipe, typed)
    if not await controls.kick(pipe, session.id):
        raise SetupError(f"{session.id} has ended already")
    give_up_at = monotonic() + wait_s
    while (latest := await read_session(pipe, session.id)) and latest.is_open:
        if monotonic() > give_up_at:
            raise SetupError(f"{session.id} was told to end, and is still {latest.state}")
        await asyncio.sleep(_POLL_S)
    return latest or msgspec.structs.replace(session, state="closed")
