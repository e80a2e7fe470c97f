"""`duplexfleet bench NAME`"""

import argparse
import math

import msgspec
import uvloop

from duplexfleet import json
from duplexfleet.process.logs import configure_logging
from duplexfleet.process.settings import Settings
from duplexfleet_bench.catalog import BENCHMARKS
from duplexfleet_ops.cli import flags, reports
from duplexfleet_workers.sdk.plugins import find_model


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    """The exit status is 1 for an invalid run, as when frames were lost, never for a slow one."""
    parser.add_argument(
        "name",
        choices=BENCHMARKS,
        help="plane (echo sessions), chaos (calls, with faults), engine (lockstep, alone), "
        "control (a cluster's shared keys), gpu (engines at full size), kv-cache (its 8 bits), "
        "crowd (calls beside a crowd), decoding (files, alone), long (one long call), "
        "loss (WebRTC on a bad network), "
        "language (tokens a second), load (a fleet of yours), or a kind",
    )
    reports.add_json_flag(parser)
    groups: dict[str, type[Settings]] = {}
    if named := next(filter(None, map(BENCHMARKS.get, argv)), None):
        groups["benchmark"] = named.settings_type
        groups |= {f"{kind} worker": find_model(kind).settings_type for kind in named.kinds}
    given = flags.parse(parser, argv, groups)
    benchmark, as_json = BENCHMARKS[str(given.pop("name"))], given.pop("json")
    configure_logging("bench")
    report, is_valid = uvloop.run(benchmark.run(given))
    print(json.encode_indented(_with_infinities(report)) if as_json else benchmark.describe(report))
    return 0 if is_valid else 1


def _with_infinities(value: object) -> object:
    """The latency of frames that never came back is printed as `Infinity`, and not as null."""
    if isinstance(value, dict):
        return {name: _with_infinities(part) for name, part in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return msgspec.Raw("NaN" if math.isnan(value) else str(value).replace("inf", "Infinity"))
    return value
