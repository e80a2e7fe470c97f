"""Judging the fleet's workers, pool by pool."""

from collections.abc import Iterator, Mapping, Sequence

from duplexfleet.plane.registry import LiveWorker, Pool
from duplexfleet_ops.checkup.findings import Finding


def check_workers(
    pools: Sequence[Pool], workers: Sequence[LiveWorker], limits: Mapping[str, int]
) -> Iterator[Finding]:
    if not workers:
        fix = "run `duplexfleet worker KIND` with this --redis-url and --redis-prefix"
        yield Finding("workers", "fail", "none is live; one counts once it has warmed up", fix)
    for pool in pools:
        if pool.workers or pool.waiting_callers or pool.waiting_jobs:
            own = [worker for worker in workers if worker.advert.kind == pool.kind]
            yield _pool(pool, [worker.id for worker in own if not worker.advert.accepting])
    for name, limit in limits.items():
        if limit == 0 and name != "max_waiting":
            fix = "set it to `none` with `duplexfleet limits`"
            yield Finding("limits", "warn", f"{name} is 0, so no such session is admitted", fix)


def _pool(pool: Pool, not_accepting: list[str]) -> Finding:
    check, fix = f"{pool.kind} workers", f"start another: `duplexfleet worker {pool.kind}`"
    found = f"{pool.workers} live, {pool.free_slots} of {pool.slots} slots free"
    if not_accepting:
        found += f"; draining or overloaded: {', '.join(not_accepting)}"
    if pool.waiting_callers or pool.waiting_jobs:
        found += f"; waiting: {pool.waiting_callers} callers, {pool.waiting_jobs} jobs"
    if not pool.slots:
        return Finding(
            check, "fail" if pool.workers or pool.waiting_callers else "warn", found, fix
        )
    if not pool.free_slots:
        return Finding(check, "warn", f"full: {found}", fix)
    if pool.waiting_callers:
        fix = "raise the limit that holds them back: see `duplexfleet limits` and --max-sessions"
        return Finding(check, "warn", found, fix)
    if not_accepting:
        return Finding(check, "warn", found, f"if no drain was meant, see its log, and {fix}")
    return Finding(check, "ok", found)
