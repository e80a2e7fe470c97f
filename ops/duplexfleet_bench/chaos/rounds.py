"""One round at a time: from a whole fleet, through a fault, to a whole fleet again."""

import asyncio
import random
from collections import Counter, defaultdict
from collections.abc import Mapping
from time import monotonic

from duplexfleet_bench.chaos.callers import Callers
from duplexfleet_bench.chaos.faults import Fault
from duplexfleet_bench.chaos.fleet import ChaosFleet
from duplexfleet_bench.chaos.records import Owners, owners_of
from duplexfleet_bench.chaos.snapshot import FleetSnapshot
from duplexfleet_bench.waiting import until

# Each fault follows a random pause, or all would land at the same point between two heartbeats.
_MAX_PAUSE_S = 0.5
# Each kind of fault hits these kinds' workers in turn. Echo's have most of the calls.
_WORKER_KINDS = "echo", "lockstep", "echo", "video"


class Rounds:
    """Injects faults into a fleet with calls, and collects the delays that they cause."""

    def __init__(
        self, fleet: ChaosFleet, callers: Callers, faults: Mapping[str, Fault], rng: random.Random
    ) -> None:
        self.faults = faults
        self.injected: Counter[str] = Counter()
        # By kind of call, and then of fault: the longest delay of each call that one touched.
        self.pauses_s: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._fleet = fleet
        self._callers = callers
        self._rng = rng

    async def run(self, kind: str) -> None:
        """Raises `RunError` if a call is harmed: later faults would only hide the cause."""
        callers = self._callers
        await asyncio.sleep(self._rng.uniform(0, _MAX_PAUSE_S))
        before = await self._recovered()
        snapshot = FleetSnapshot(
            self._fleet,
            callers,
            before,
            await self._fleet.listed_workers(),
            self._rng,
            self._next_worker_kind(kind),
            self._rng.choice([call for call in callers.live if not call.is_stock]).gateway_port,
        )
        self.injected[kind] += 1
        began_at = monotonic()
        await self.faults[kind](snapshot)
        after = await self._recovered()
        # The measurement ends before `restore`, whose new processes take the cores for a second.
        ended_at = monotonic()
        await callers.caught_up()
        for call in callers.live:
            if call in snapshot.touched or after[call.name] != before[call.name]:
                self.pauses_s[call.kind][kind].append(call.longest_delay_s(began_at, ended_at))
        await self._fleet.restore()
        await callers.replace_ended()

    def _next_worker_kind(self, fault: str) -> str:
        """Kinds of fault start at different places, so that a short run hits every kind too."""
        present = {call.kind for call in self._callers.current}
        kinds = [kind for kind in _WORKER_KINDS if kind in present]
        return kinds[(list(self.faults).index(fault) + self.injected[fault]) % len(kinds)]

    async def _recovered(self) -> dict[str, Owners]:
        owners: dict[str, Owners] = {}

        async def all_are_stored() -> bool:
            nonlocal owners
            self._callers.check()
            names = [call.name for call in self._callers.live]
            owners = await owners_of(self._fleet.connection, names)
            # A worker that has just died still has its leases.
            running = await self._fleet.listed_workers()
            return len(owners) == len(names) and all(o.worker in running for o in owners.values())

        await self._callers.caught_up()
        await until("every call's leases and checkpoints to be in Redis", all_are_stored)
        return owners
