"""Noticing that a worker has died, without waiting for its leases to lapse.

When a process dies, its system closes its sockets, and Redis drops its subscription at once. A
frozen process or a lost machine gives no such sign, and is left to the leases.
"""

import asyncio
import logging
from collections.abc import Sequence
from time import monotonic
from typing import NoReturn

from duplexfleet.plane.channel.link import Link
from duplexfleet.plane.failover import scripts
from duplexfleet.plane.failover.scripts import ListedWorker
from duplexfleet.plane.redis.connection import RedisUnavailableError

log = logging.getLogger(__name__)

# A new watcher cannot judge a worker that died before its first look. With three, a crash is still
# noticed at once when two of them die together with the worker.
MAX_WATCHERS = 3
_WATCHER_LEASE_MS = 2500
_MIN_POLL_S, _MAX_POLL_S = 0.125, 1.0
_LOOKUPS_PER_S = 4000  # Between those bounds, a watcher looks at this many workers in a second.
# A live worker that loses its subscription advertises at once, and subscribes again within 0.1 s.
_CONFIRM_S = 0.24


class CrashDetector:
    """Decides from successive listings which workers have died. No I/O here.

    A wrong verdict loses nothing, thanks to the fence, but it moves sessions for no reason. Cut
    connections look just like deaths, and would move every session in the fleet. So a worker is
    dead only if all of these hold:

    - It was seen subscribed after our own last trouble with Redis, so it got over that trouble.
    - It has then neither been subscribed nor advertised for `_CONFIRM_S`.
    - It did not vanish together with most of the fleet's other workers.
    """

    def __init__(self) -> None:
        self._was_subscribed: set[str] = set()
        # An advertisement changes a worker's `listed_until`, and so starts its time again.
        self._vanished_at: dict[ListedWorker, float] = {}

    @property
    def has_suspects(self) -> bool:
        return bool(self._vanished_at)

    def on_outage(self) -> None:
        self._was_subscribed.clear()
        self._vanished_at.clear()

    def find_dead(self, listing: Sequence[ListedWorker], now: float) -> list[ListedWorker]:
        vanished = [
            worker
            for worker in listing
            if not worker.is_subscribed and worker.worker_id in self._was_subscribed
        ]
        if len(vanished) > max(1, len(listing) / 2):
            vanished = []
        self._was_subscribed = {worker.worker_id for worker in listing if worker.is_subscribed}
        self._was_subscribed.update(worker.worker_id for worker in vanished)
        self._vanished_at = {worker: self._vanished_at.get(worker, now) for worker in vanished}
        return [worker for worker, at in self._vanished_at.items() if now - at >= _CONFIRM_S]


def poll_interval_s(workers: int) -> float:
    return min(max(workers / _LOOKUPS_PER_S, _MIN_POLL_S), _MAX_POLL_S)


async def expire_dead_workers(link: Link) -> NoReturn:
    """Watch all of the fleet's workers, or wait for a place among the few processes that do.

    The first of them to notice a death acts.
    """
    detector, known_outages, pause_s = CrashDetector(), link.outages, _MIN_POLL_S
    while True:
        await asyncio.sleep(min(pause_s, _CONFIRM_S) if detector.has_suspects else pause_s)
        try:
            listing = await scripts.watch_workers(
                link.control,
                link.owner.process_id,
                lease_ms=_WATCHER_LEASE_MS,
                max_watchers=MAX_WATCHERS,
            )
            if listing is None:
                # What it saw as a watcher would be outdated by the time that it is one again.
                detector, pause_s = CrashDetector(), link.heartbeat_s
                continue
            pause_s = poll_interval_s(len(listing))
            if link.outages != known_outages:
                # This listing may be from before the outage, so it vouches for no worker.
                known_outages = link.outages
                detector.on_outage()
                continue
            for worker in detector.find_dead(listing, monotonic()):
                # After a planned switch, the worker may only have gone to the new primary first.
                await link.server.ask_sentinel()
                if link.outages == known_outages and await scripts.expire_worker(
                    link.control, worker.worker_id, worker.listed_until
                ):
                    log.warning("%s has died; its sessions are moved now", worker.worker_id)
        except RedisUnavailableError:
            detector.on_outage()
