"""`duplexfleet bench NAME`"""

import argparse
import json

import uvloop
from rich.console import Console
from rich.table import Table

from duplexfleet.logs import configure_logging
from duplexfleet.settings import Settings
from duplexfleet_ops import flags, reports
from duplexfleet_ops.bench import engine, load, lockstep, video, vision, voice
from duplexfleet_ops.bench.chaos import campaign
from duplexfleet_ops.bench.harness import Report
from duplexfleet_ops.bench.plane import comparisons, measure
from duplexfleet_workers.models.lockstep.settings import LockstepSettings
from duplexfleet_workers.models.video.settings import VideoSettings
from duplexfleet_workers.models.vision.settings import VisionSettings
from duplexfleet_workers.models.voice.settings import VoiceSettings

_FLAGS: dict[str, dict[str, type[Settings]]] = {
    "chaos": {"chaos": campaign.ChaosBenchSettings},
    "engine": {"engine": engine.EngineBenchSettings},
    "load": {"load": load.LoadBenchSettings},
    "lockstep": {"load": lockstep.LockstepBenchSettings, "model": LockstepSettings},
    "plane": {"load": measure.PlaneBenchSettings},
    "video": {"load": video.VideoBenchSettings, "model": VideoSettings},
    "vision": {"load": vision.VisionBenchSettings, "model": VisionSettings},
    "voice": {"load": voice.VoiceBenchSettings, "model": VoiceSettings},
}
_RUNNERS = {
    "chaos": campaign.run,
    "engine": engine.run,
    "load": load.run,
    "lockstep": lockstep.run,
    "plane": comparisons.run,
    "video": video.run,
    "vision": vision.run,
    "voice": voice.run,
}


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    """The exit status is 1 for an unsound run, as when frames were lost, never for a slow one."""
    parser.add_argument(
        "name",
        choices=_RUNNERS,
        help="plane (echo sessions), chaos (the same, with faults), engine (lockstep, alone), "
        "load (a fleet of yours), or a kind",
    )
    reports.add_json_flag(parser)
    named = next((word for word in argv if word in _FLAGS), "")
    given = flags.parse(parser, argv, _FLAGS.get(named, {}))
    name, as_json = str(given.pop("name")), given.pop("json")
    configure_logging("bench")
    report, is_sound = uvloop.run(_RUNNERS[name](given))
    if as_json:
        print(json.dumps(report, indent=2))
    elif name == "engine":
        print(engine.describe(report))
    else:
        Console(markup=False, highlight=False).print(_table(report))
    return 0 if is_sound else 1


def _table(report: Report) -> Table:
    table = Table(show_header=False, box=None)
    for name, value in report.items():
        if isinstance(value, dict) and any(isinstance(part, dict) for part in value.values()):
            table.add_row(name.replace("_", " "))
            for label, part in value.items():
                table.add_row(f"  {label}", _in_words(part))
        else:
            table.add_row(name.replace("_", " "), _in_words(value))
    return table


def _in_words(value: object) -> str:
    if not isinstance(value, dict):
        return str(value)
    return ", ".join(f"{name} {part}" for name, part in value.items())
