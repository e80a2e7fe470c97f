"""`duplexfleet jobs`"""

import argparse

import uvloop

from duplexfleet.logs import configure_logging
from duplexfleet.process import Shutdown
from duplexfleet_ops import flags
from duplexfleet_workers.jobs.runner import run_jobs
from duplexfleet_workers.jobs.settings import RunnerSettings


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    settings = RunnerSettings.load(flags.parse(parser, argv, {"jobs": RunnerSettings}))
    configure_logging("jobs", settings.log_format)
    uvloop.run(run_jobs(settings, Shutdown()))
    return 0
