"""`duplexfleet bench NAME`"""

import argparse
import json
from collections.abc import Callable, Coroutine, Sequence
from typing import NamedTuple

import uvloop

from duplexfleet.logs import configure_logging
from duplexfleet.settings import Settings
from duplexfleet_ops import flags, reports
from duplexfleet_ops.bench import engine, load, lockstep, video, vision, voice
from duplexfleet_ops.bench.chaos import campaign
from duplexfleet_ops.bench.harness import Report
from duplexfleet_ops.bench.long import tenths
from duplexfleet_ops.bench.long.calls import CALL_KINDS
from duplexfleet_ops.bench.plane import comparisons, measure
from duplexfleet_workers.runtime.plugins import find_model


def _describe(report: Report) -> str:
    rows: list[tuple[str, object]] = []
    for name, value in report.items():
        if isinstance(value, dict) and any(isinstance(part, dict) for part in value.values()):
            rows.append((name.replace("_", " "), ""))
            rows += ((f"  {label}", part) for label, part in value.items())
        else:
            rows.append((name.replace("_", " "), value))
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {_in_words(value)}".rstrip() for label, value in rows)


def _in_words(value: object) -> str:
    if not isinstance(value, dict):
        return str(value)
    return ", ".join(f"{name} {part}" for name, part in value.items())


class _Benchmark(NamedTuple):
    run: Callable[[flags.Flags], Coroutine[None, None, tuple[Report, bool]]]
    settings_type: type[Settings]
    kinds: Sequence[str] = ()  # Those whose worker's flags it passes on.
    describe: Callable[[Report], str] = _describe


_BENCHMARKS = {
    "chaos": _Benchmark(campaign.run, campaign.ChaosBenchSettings),
    "engine": _Benchmark(engine.run, engine.EngineBenchSettings, describe=engine.describe),
    "load": _Benchmark(load.run, load.LoadBenchSettings),
    "lockstep": _Benchmark(lockstep.run, lockstep.LockstepBenchSettings, ["lockstep"]),
    "long": _Benchmark(tenths.run, tenths.LongBenchSettings, list(CALL_KINDS)),
    "plane": _Benchmark(comparisons.run, measure.PlaneBenchSettings),
    "video": _Benchmark(video.run, video.VideoBenchSettings, ["video"]),
    "vision": _Benchmark(vision.run, vision.VisionBenchSettings, ["vision"]),
    "voice": _Benchmark(voice.run, voice.VoiceBenchSettings, ["voice"]),
}


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    """The exit status is 1 for an unsound run, as when frames were lost, never for a slow one."""
    parser.add_argument(
        "name",
        choices=_BENCHMARKS,
        help="plane (echo sessions), chaos (the same, with faults), engine (lockstep, alone), "
        "long (one long call), load (a fleet of yours), or a kind",
    )
    reports.add_json_flag(parser)
    groups: dict[str, type[Settings]] = {}
    if named := next(filter(None, map(_BENCHMARKS.get, argv)), None):
        groups["benchmark"] = named.settings_type
        groups |= {f"{kind} worker": find_model(kind).settings_type for kind in named.kinds}
    given = flags.parse(parser, argv, groups)
    benchmark, as_json = _BENCHMARKS[str(given.pop("name"))], given.pop("json")
    configure_logging("bench")
    report, is_sound = uvloop.run(benchmark.run(given))
    print(json.dumps(report, indent=2) if as_json else benchmark.describe(report))
    return 0 if is_sound else 1
