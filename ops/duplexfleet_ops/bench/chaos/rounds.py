"""One fault at a time: from a whole fleet, through the fault, to a whole fleet again."""

import asyncio
import random
from collections import Counter, defaultdict
from time import monotonic

from duplexfleet_ops.bench.chaos.calls import FRAME_MS, Call
from duplexfleet_ops.bench.chaos.faults import FAULTS, Scene
from duplexfleet_ops.bench.chaos.fleet import ChaosFleet
from duplexfleet_ops.bench.chaos.records import Holders, holders_of
from duplexfleet_ops.bench.waiting import RunError, until

_MAX_REST_S = 0.5  # Random, or every fault would land at the same point between two heartbeats.


class Rounds:
    def __init__(self, fleet: ChaosFleet, calls: list[Call], seeded: random.Random) -> None:
        self.injected: Counter[str] = Counter()
        self.pauses_s: dict[str, list[float]] = defaultdict(list)  # One a fault and touched call.
        self._fleet = fleet
        self._calls = calls
        self._seeded = seeded

    async def play(self, kind: str) -> None:
        """Raises `RunError` if a call is harmed: later faults would only hide the cause."""
        fault, fleet = FAULTS[kind], self._fleet
        await asyncio.sleep(self._seeded.uniform(0, _MAX_REST_S))
        before = await self._recovered()
        scene = Scene(fleet, before, await fleet.ready_workers(), self._seeded)
        self.injected[kind] += 1
        began_at = monotonic()
        await fault.inject(scene)
        after = await self._recovered()
        ended_at = monotonic()  # Before new processes start, and take the cores for a second.
        await self._caught_up()
        self.pauses_s[kind] += (
            call.longest_delay_s(began_at, ended_at)
            for call in self._calls
            if fault.touches_all or after[call.name] != before[call.name]
        )
        await fleet.restore()
        await self._caught_up()

    async def _recovered(self) -> dict[str, Holders]:
        holders: dict[str, Holders] = {}

        async def all_are_stored() -> bool:
            nonlocal holders
            self._check_calls()
            holders = await holders_of(self._fleet.pipe, (call.name for call in self._calls))
            return len(holders) == len(self._calls)

        await self._caught_up()
        await until("every call's leases and checkpoints to be in Redis", all_are_stored)
        return holders

    async def _caught_up(self) -> None:
        # One frame on, since the last that was due may have been echoed before a fault.
        moment = monotonic() + FRAME_MS / 1000

        def all_are_current() -> bool:
            self._check_calls()
            return all(call.has_caught_up(moment) for call in self._calls)

        await until("every call to catch up", all_are_current)

    def _check_calls(self) -> None:
        if harmed := [call.name for call in self._calls if call.is_harmed]:
            raise RunError(f"{harmed[0]} was harmed")
