"""What the operator's commands share: their flags, and their connection to Redis."""

import argparse
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

import uvloop

from duplexfleet.plane.pipe import Pipe, open_pipe
from duplexfleet.settings import RedisSettings
from duplexfleet_ops import flags, reports

T = TypeVar("T")
Args = TypeVarTuple("Args")

_MAX_SECONDS = 3600


def parse(
    parser: argparse.ArgumentParser, argv: list[str]
) -> tuple[argparse.Namespace, RedisSettings]:
    # In a pod, DUPLEXFLEET_MODEL and _MAX_SESSIONS are its server's: no filter, and no new limit.
    parser.epilog = "Only --json and the flags for Redis also read DUPLEXFLEET_<FLAG>."
    reports.add_json_flag(parser)
    given = flags.parse(parser, argv, {"Redis": RedisSettings})
    return argparse.Namespace(**given), RedisSettings.load(given)


def add_session_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "session",
        metavar="SESSION",
        help="its id or the start of that, or the session_id that its client saw, as [TENANT/]NAME",
    )


def seconds(typed: str) -> float:
    """The type of a flag that has no settings class."""
    with contextlib.suppress(ValueError):
        if 0 < (value := float(typed)) <= _MAX_SECONDS:
            return value
    raise argparse.ArgumentTypeError(f"give seconds, above 0 and up to {_MAX_SECONDS}, as in 0.5")


def with_redis(
    settings: RedisSettings, work: Callable[[Pipe, *Args], Awaitable[T]], *args: *Args
) -> T:
    async def run() -> T:
        async with open_pipe(settings) as pipe:
            return await work(pipe, *args)

    return uvloop.run(run())
