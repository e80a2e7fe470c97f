"""The fleet's slots and sessions, counted for each kind of worker. No I/O here."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from duplexfleet.plane.admission.limits import RuntimeLimits
from duplexfleet.plane.admission.scripts import SessionCounts, WaitingCount
from duplexfleet.plane.admission.status import WorkerTotals


@dataclass
class Pool:
    """All workers of one kind. Only those that accept sessions count towards `slots`."""

    kind: str
    waiting_callers: int = 0  # They include the `waiting_moves`.
    waiting_jobs: int = 0
    workers: int = 0
    slots: int = 0
    occupied_slots: int = 0  # A session that is moving may occupy two, or none.
    # The empty slots that the limits leave for new callers. Pools share the fleet's limit, so the
    # sum over all pools may be more than the fleet admits.
    free_slots: int = 0
    empty_slots: int = 0  # Limits do not keep a moving session or a job out of these.
    sessions: int = 0  # The open ones, with jobs. Each counts once.
    waiting_moves: int = 0  # The sessions that wait for a slot to move to.


def count_pools(
    workers: Sequence[WorkerTotals],
    waiting: Iterable[WaitingCount],
    counts: SessionCounts,
    limits: Mapping[str, int],
) -> list[Pool]:
    pools = {count.kind: Pool(*count) for count in waiting}

    def pool_of(kind: str) -> Pool:
        return pools.setdefault(kind, Pool(kind))

    empty_slots: Counter[tuple[str, str]] = Counter()
    for totals in workers:
        status, pool = totals.status, pool_of(totals.status.kind)
        pool.workers += totals.workers
        pool.occupied_slots += totals.taken_slots
        if status.accepting:
            pool.slots += totals.slots
            empty_slots[status.kind, status.model] += totals.empty_slots
    for count in counts.models:
        pool_of(count.kind).sessions += count.sessions
        pool_of(count.kind).waiting_moves += count.waiting_moves

    # These are the rules of `survey_capacity` in admit.lua.
    reservations = {count.model: count.reservations for count in counts.models}
    prefix, fleet_room = RuntimeLimits.MODEL_PREFIX, room_in_fleet(counts, limits)
    for (kind, model), empty in empty_slots.items():
        pool, limit = pools[kind], limits.get(prefix + model, limits.get(prefix + kind))
        free = _at_most(empty, _room_under(limit, reservations.get(model, 0)))
        pool.empty_slots += empty
        pool.free_slots = _at_most(pool.free_slots + free, fleet_room)
    return [pools[kind] for kind in sorted(pools)]


def room_in_fleet(counts: SessionCounts, limits: Mapping[str, int]) -> int | None:
    """How many more callers the fleet's limit lets in, or `None` if it has no limit."""
    limit = limits.get(RuntimeLimits.MAX_SESSIONS, counts.max_sessions_flag)
    return _room_under(limit, counts.reservations)


def _room_under(limit: int | None, reservations: int) -> int | None:
    return None if limit is None else max(limit - reservations, 0)


def _at_most(slots: int, room: int | None) -> int:
    return slots if room is None else min(slots, room)
