"""`duplexfleet doctor`"""

import argparse
import dataclasses
import json
import logging

import uvloop

from duplexfleet.errors import SetupError, excerpt
from duplexfleet.plane import controls, registry, tenants
from duplexfleet.plane.jobs.backlog import read_backlog
from duplexfleet.plane.pipe import RedisUnavailableError, open_pipe
from duplexfleet.plane.vitals import read_vitals, refusal_in
from duplexfleet.settings import RedisSettings
from duplexfleet_ops import inspection
from duplexfleet_ops.checkup.findings import Finding
from duplexfleet_ops.checkup.jobs import check_jobs
from duplexfleet_ops.checkup.machine import check_machine
from duplexfleet_ops.checkup.redis import check_redis
from duplexfleet_ops.checkup.workers import check_workers

_MAX_FOUND_CHARS = 1000


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    args, settings = inspection.parse(parser, argv)
    logging.disable(logging.WARNING)  # What Redis refuses is a finding.
    findings = [*uvloop.run(_check_fleet(settings)), *check_machine()]
    if args.json:
        print(json.dumps(list(map(dataclasses.asdict, findings)), indent=2))
    else:
        _print(findings)
    return int(any(finding.status == "fail" for finding in findings))


async def _check_fleet(settings: RedisSettings) -> list[Finding]:
    findings: list[Finding] = []
    try:
        async with open_pipe(settings) as pipe:
            vitals, limits = await read_vitals(pipe), await controls.read_limits(pipe)
            findings += check_redis(vitals, bool(limits) or await tenants.has_keys(pipe))
            pools, workers = await registry.pools(pipe), await registry.live_workers(pipe)
            findings += check_workers(pools, workers, limits)
            findings.append(check_jobs(await read_backlog(pipe)))
    except SetupError as error:
        found, _, fix = str(error).rpartition(": ")  # Each of them ends with what to do.
        findings.append(Finding("redis", "fail", found, fix))
    except RedisUnavailableError as error:
        if refusal := refusal_in(error):
            fix = "give a user who may read the fleet's keys and run INFO, TIME, EVAL and EVALSHA"
            findings.append(Finding("access", "fail", f"Redis refused: {refusal}", fix))
        else:
            findings.append(Finding("access", "fail", "Redis stopped answering", "see its log"))
    return findings


def _print(findings: list[Finding]) -> None:
    width = max(len(finding.check) for finding in findings)
    for finding in findings:
        found = excerpt(finding.found, _MAX_FOUND_CHARS)
        print(f"{finding.status.upper():<7}  {excerpt(finding.check):<{width}}  {found}")
        if finding.fix:
            print(f"{'':<7}  {'':<{width}}  Fix: {finding.fix}")
