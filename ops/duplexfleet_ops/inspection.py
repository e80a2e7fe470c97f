"""What the operator's commands share: their flags, and care with their output."""

import argparse
import contextlib

from duplexfleet.settings import RedisSettings
from duplexfleet_ops import flags, reports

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
