"""Checks of the fleet's workers, pool by pool."""

from collections.abc import Iterator, Mapping, Sequence

from duplexfleet.errors import counted
from duplexfleet.plane.fleet import (
    LiveWorker,
    Pool,
)
from duplexfleet_ops.doctor.findings import Finding


def check_workers(
    pools: Sequence[Pool], workers: Sequence[LiveWorker], limits: Mapping[str, int]
) -> Iterator[Finding]:
    if not workers:
        fix = "run `duplexfleet worker KIND` with this --redis-url and --redis-prefix"
        yield Finding("workers", "fail", "none is live; one counts once it has warmed up", fix)
    for pool in pools:
        if pool.workers or pool.waiting_callers or pool.waiting_jobs:
            own = [worker for worker in workers if worker.status.kind == pool.kind]
            yield _pool(pool, own)
    for worker in workers:
        if failed := worker.status.details.failed_self_checks:
            found = f"{worker.id} runs a slower path in place of: {', '.join(failed)}"
            yield Finding("self-checks", "warn", found, "see the cause near the start of its log")
    for name, limit in limits.items():
        if limit == 0 and name != "max_waiting":
            fix = "set it to `none` with `duplexfleet limits`"
            yield Finding("limits", "warn", f"{name} is 0, so no such session is admitted", fix)


def _pool(pool: Pool, workers: Sequence[LiveWorker]) -> Finding:
    not_accepting = [worker.id for worker in workers if not worker.status.accepting]
    overloaded = [
        f"{worker.id} ({worker.status.details.lag_ms / 1000:.1f} s behind)"
        for worker in workers
        if worker.status.accepting and worker.status.details.is_overloaded
    ]
    degraded = [
        f"{worker.id} ({', '.join(worker.status.details.down_stages)})"
        for worker in workers
        if worker.status.accepting and worker.status.details.down_stages
    ]
    check, fix = f"{pool.kind} workers", f"start another: `duplexfleet worker {pool.kind}`"
    found = f"{pool.workers} live, {pool.free_slots} of {pool.slots} slots free"
    if barred := pool.empty_slots - pool.free_slots:
        found += f", and {barred} beyond the limit"
    if not_accepting:
        found += f"; draining: {', '.join(not_accepting)}"
    if overloaded:
        found += f"; overloaded: {', '.join(overloaded)}"
    if degraded:
        found += f"; stages down: {', '.join(degraded)}"
    if pool.waiting_callers or pool.waiting_jobs:
        callers, jobs = counted(pool.waiting_callers, "caller"), counted(pool.waiting_jobs, "job")
        found += f"; waiting: {callers}, {jobs}"
    if not pool.slots:
        return Finding(
            check, "fail" if pool.workers or pool.waiting_callers else "warn", found, fix
        )
    if degraded:
        has_healthy = len(degraded) + len(not_accepting) < len(workers)
        fix = "see the worker's log, and that stage's server; the worker recovers by itself"
        return Finding(check, "warn" if has_healthy else "fail", found, fix)
    if overloaded:
        return Finding(check, "warn", found, f"lower --slots, and {fix}")
    if not pool.empty_slots:
        return Finding(check, "warn", f"full: {found}", fix)
    if pool.waiting_callers:
        fix = "raise the limit that holds them back: see `duplexfleet limits` and --max-sessions"
        return Finding(check, "warn", found, fix)
    if not_accepting:
        return Finding(check, "warn", found, f"if no drain was meant, see its log, and {fix}")
    return Finding(check, "ok", found)
