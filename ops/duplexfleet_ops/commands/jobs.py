"""`duplexfleet jobs`"""

import argparse
import signal

import uvloop

from duplexfleet.logs import configure_logging
from duplexfleet.process import Shutdown
from duplexfleet_ops import flags
from duplexfleet_workers.jobs.settings import RunnerSettings


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    settings = RunnerSettings.load(flags.parse(parser, argv, {"jobs": RunnerSettings}))
    configure_logging("jobs", settings.log_format)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Until it listens, it has nothing to give back.
    from duplexfleet_workers.jobs.runner import run_jobs  # The codecs are slow to import.

    uvloop.run(run_jobs(settings, Shutdown()))
    return 0
