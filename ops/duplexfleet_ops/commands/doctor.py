"""`duplexfleet doctor`"""

import argparse
import logging
from collections.abc import AsyncIterator, Iterable

import uvloop
from pydantic import Field

from duplexfleet import json
from duplexfleet.errors import SetupError, excerpt
from duplexfleet.plane.fleet import Fleet, RedisUnavailableError, connect
from duplexfleet.process.settings import PlaneSettings, RedisSettings, Settings
from duplexfleet_ops.cli import inspection
from duplexfleet_ops.doctor.cluster import check_cluster, check_primaries
from duplexfleet_ops.doctor.findings import Finding
from duplexfleet_ops.doctor.jobs import check_jobs
from duplexfleet_ops.doctor.machine import check_machine
from duplexfleet_ops.doctor.redis import ACCESS_FIX, check_access, check_redis
from duplexfleet_ops.doctor.workers import check_workers

_MAX_FOUND_CHARS = 1000


class DoctorSettings(Settings):
    outage_timeout_s: float = Field(
        default=PlaneSettings().outage_timeout_s,
        gt=0,
        description="the fleet's own, which a cluster's failover must fit into",
    )


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    args, settings = inspection.parse_for_redis(parser, argv, cluster=DoctorSettings)
    outage_timeout_s = DoctorSettings.load(vars(args)).outage_timeout_s
    logging.disable(logging.WARNING)  # A refusal by Redis is reported as a finding instead.
    try:
        findings = [*uvloop.run(_check_fleet(settings, outage_timeout_s)), *check_machine()]
    finally:
        logging.disable(logging.NOTSET)
    if args.json:
        print(json.encode_indented(findings))
    else:
        _print(findings)
    return int(any(finding.status == "fail" for finding in findings))


async def _check_fleet(settings: RedisSettings, outage_timeout_s: float) -> list[Finding]:
    findings: list[Finding] = []
    try:
        async with connect(settings) as fleet:
            async for some in _run_checks(fleet, outage_timeout_s):
                findings += some
    except SetupError as error:
        found, _, fix = str(error).rpartition(": ")  # These messages end with what to do.
        findings.append(Finding("redis", "fail", found, fix))
    except RedisUnavailableError as error:
        if refusal := error.refusal:
            findings.append(Finding("access", "fail", f"Redis refused: {refusal}", ACCESS_FIX))
        else:
            findings.append(Finding("access", "fail", "Redis stopped answering", "see its log"))
    return findings


async def _run_checks(fleet: Fleet, outage_timeout_s: float) -> AsyncIterator[Iterable[Finding]]:
    """A cluster's own state comes first, because it may be why the shared keys cannot be read."""
    if cluster := await fleet.cluster_health():
        yield check_cluster(cluster)
    limits = await fleet.limits.read()
    has_lasting_data = bool(limits) or await fleet.credentials.has_keys()
    if cluster:
        yield check_primaries(cluster.primaries, has_lasting_data, outage_timeout_s)
    else:
        yield check_redis(await fleet.redis_health(), has_lasting_data)
        yield [check_access(await fleet.redis_condition(is_dry_run=True))]
    yield check_workers(await fleet.workers.pools(), await fleet.workers.live(), limits)
    yield [check_jobs(await fleet.job_backlog())]


def _print(findings: list[Finding]) -> None:
    width = max(len(finding.check) for finding in findings)
    for finding in findings:
        found = excerpt(finding.found, _MAX_FOUND_CHARS)
        print(f"{finding.status.upper():<7}  {excerpt(finding.check):<{width}}  {found}")
        if finding.fix:
            print(f"{'':<7}  {'':<{width}}  Fix: {finding.fix}")
