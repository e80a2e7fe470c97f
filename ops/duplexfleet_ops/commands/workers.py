"""`duplexfleet workers`"""

import argparse

import uvloop

from duplexfleet.plane.pipe import open_pipe
from duplexfleet.plane.registry import LiveWorker, live_workers
from duplexfleet.settings import RedisSettings
from duplexfleet_ops import fleet_rows, inspection, reports


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    args, settings = inspection.parse(parser, argv)
    rows = fleet_rows.worker_rows(uvloop.run(_read(settings)))
    if_empty = "No live workers. One is listed once it has warmed up."
    reports.show(rows, fleet_rows.WORKER_COLUMNS, args.json, if_empty)
    return 0


async def _read(settings: RedisSettings) -> list[LiveWorker]:
    async with open_pipe(settings) as pipe:
        return await live_workers(pipe)
