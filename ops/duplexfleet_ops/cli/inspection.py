"""What the operator's commands share: their flags, and their way to the fleet."""

import argparse
import contextlib
import sys
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar, TypeVarTuple

import uvloop

from duplexfleet.admin import FleetAdmin
from duplexfleet.admin.connecting import (
    URL_VARIABLE,
    Address,
    GatewayAddress,
    connect_to,
    locate,
    locate_redis,
)
from duplexfleet.admin.local_fleets import FleetRecord
from duplexfleet.process.settings import RedisSettings, Settings
from duplexfleet_ops.cli import flags, reports

T = TypeVar("T")
Args = TypeVarTuple("Args")

_MAX_SECONDS = 3600
_ABOUT_UP = "With no address, it uses your running `duplexfleet up`, if there is one."


def parse(
    parser: argparse.ArgumentParser, argv: list[str], **own_settings: type[Settings]
) -> tuple[argparse.Namespace, Address]:
    # These commands are often run inside a pod, where DUPLEXFLEET_MODEL or DUPLEXFLEET_MAX_SESSIONS
    # configure the pod's server. Reading them here would filter a listing, or set a fleet's limit.
    parser.epilog = (
        f"{_ABOUT_UP} --url also reads {URL_VARIABLE}. --json, --auth-token and the flags for "
        "Redis read DUPLEXFLEET_<FLAG>."
    )
    given = _given(
        parser, argv, {**own_settings, "Redis": RedisSettings, "gateway": GatewayAddress}
    )
    return argparse.Namespace(**given), locate(given, _say_which)


def parse_for_redis(
    parser: argparse.ArgumentParser, argv: list[str], **own_settings: type[Settings]
) -> tuple[argparse.Namespace, RedisSettings]:
    """For the commands that cannot go through a gateway."""
    groups: dict[str, type[Settings]] = {**own_settings, "Redis": RedisSettings}
    titles = " and ".join(groups)
    parser.epilog = f"{_ABOUT_UP} Only --json and the {titles} flags also read DUPLEXFLEET_<FLAG>."
    given = _given(parser, argv, groups)
    return argparse.Namespace(**given), locate_redis(given, _say_which)


def add_session_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "session",
        metavar="SESSION",
        help="its id or the start of that, or the session_id that its client saw, as [TENANT/]NAME",
    )


def seconds(typed: str) -> float:
    """An argparse type for a duration, for flags that have no settings class."""
    with contextlib.suppress(ValueError):
        if 0 < (value := float(typed)) <= _MAX_SECONDS:
            return value
    raise argparse.ArgumentTypeError(f"give seconds, above 0 and up to {_MAX_SECONDS}, as in 0.5")


def with_fleet(
    address: Address, work: Callable[[FleetAdmin, *Args], Awaitable[T]], *args: *Args
) -> T:
    async def run() -> T:
        async with connect_to(address) as fleet:
            return await work(fleet, *args)

    return uvloop.run(run())


def _given(
    parser: argparse.ArgumentParser, argv: list[str], groups: Mapping[str, type[Settings]]
) -> flags.Flags:
    reports.add_json_flag(parser)
    return flags.parse(parser, argv, groups)


def _say_which(record: FleetRecord) -> None:
    """The user may have expected the default Redis."""
    print(f"Using your `duplexfleet up` at {record.gateway_url}.", file=sys.stderr)
