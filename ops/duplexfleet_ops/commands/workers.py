"""`duplexfleet workers`"""

import argparse

from duplexfleet.plane.registry import live_workers
from duplexfleet_ops import fleet_rows, inspection, reports


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    args, settings = inspection.parse(parser, argv)
    rows = fleet_rows.worker_rows(inspection.with_redis(settings, live_workers))
    if_empty = "No live workers. One is listed once it has warmed up."
    reports.show(rows, fleet_rows.WORKER_COLUMNS, args.json, if_empty)
    return 0
