"""The most callers that a worker holds in conversation.

Each caller speaks, waits, listens to the whole reply, thinks, and speaks again, all in real time.
"""

import asyncio
import itertools
import logging
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic

from duplexfleet.media.audio import Samples
from duplexfleet.process.tasks import first_of
from duplexfleet_bench.harness import Report
from duplexfleet_bench.load import next_count
from duplexfleet_bench.voice.turns import MeasuredTurn, live_call, median_wait_s

log = logging.getLogger(__name__)

_THINKING_S = 1.0, 3.0
_USUAL_TURN_S = 12.0  # From one question to the next. The callers begin at random within it.
_LATE_SHARE = 0.1
_PAUSE_S = 1.5  # Between steps, so that the earlier step's work has stopped.


@dataclass
class Step:
    """The turns of some callers who talked at the same time."""

    callers: int
    late_s: float
    turns: list[MeasuredTurn] = field(default_factory=list)

    @property
    def gaps(self) -> int:
        return sum(turn.playback.gap_s > 0 for turn in self.turns)

    @property
    def late(self) -> int:
        return sum(turn.wait_s > self.late_s for turn in self.turns)

    @property
    def is_held(self) -> bool:
        return not self.gaps and self.late <= _LATE_SHARE * len(self.turns)

    def summary(self) -> Report:
        return {
            "turns": len(self.turns),
            "with_a_gap": self.gaps,
            "late": self.late,
            "p50_s": median_wait_s(self.turns),
            "max_s": round(max(turn.wait_s for turn in self.turns), 2),
        }


@dataclass(frozen=True)
class Search:
    """Finds each side's most callers, several times over. The sides take turns at the steps.

    The first round doubles the callers until a step fails, and then bisects. A later round has
    other timings. It starts from the last one's result, and moves by one caller at a time.
    """

    urls: Mapping[str, str]
    questions: Sequence[Samples]
    seconds: float
    late_s: float
    max_callers: int

    async def report(self, rounds: int) -> Report:
        steps: dict[str, Report] = {}
        found: list[dict[str, int]] = []
        for number in range(1, rounds + 1):
            found.append(await self._round(number, found[-1] if found else None, steps))
        report: Report = {
            "seconds": self.seconds,
            "late_s": self.late_s,
            "max_callers": self.max_callers,
            "steps": steps,
            "callers_held": {side: [held[side] for held in found] for side in self.urls},
        }
        if all(held.get("baseline") for held in found):
            ratios = [round(held["fleet"] / held["baseline"], 2) for held in found]
            middle = round(statistics.median(ratios), 2)
            report["callers_ratio"] = {"median": middle, "best": max(ratios), "worst": min(ratios)}
        return report

    async def _round(
        self, number: int, earlier: Mapping[str, int] | None, steps: dict[str, Report]
    ) -> dict[str, int]:
        held, failed = dict.fromkeys(self.urls, 0), dict[str, int]()
        counts = dict.fromkeys(self.urls, min(2, self.max_callers))
        counts |= {side: max(count, 1) for side, count in (earlier or {}).items()}
        while counts:
            for side, count in list(counts.items()):
                step = await self._step(self.urls[side], count, number)
                steps[name := f"round {number}, {side}, {count} callers"] = step.summary()
                log.info("%s: %s", name, steps[name])
                (held if step.is_held else failed)[side] = count
                del counts[side]
                if following := next_count(held[side], failed.get(side), self.max_callers):
                    neighbour = count + 1 if step.is_held else count - 1
                    counts[side] = neighbour if earlier else following
                await asyncio.sleep(_PAUSE_S)
        return held

    async def _step(self, url: str, count: int, seed: int) -> Step:
        """The first gap ends a step, since nothing can then save it."""
        step, has_gap, began_at = Step(count, self.late_s), asyncio.Event(), monotonic()

        def on_turn(turn: MeasuredTurn) -> None:
            step.turns.append(turn)
            if step.gaps:
                has_gap.set()

        async def caller(number: int) -> None:
            rng = random.Random(f"{seed} {number}")
            await asyncio.sleep(rng.uniform(0, min(_USUAL_TURN_S, self.seconds)))
            await converse(url, self.questions, rng, on_turn, began_at + self.seconds)

        async def all_callers() -> None:
            async with asyncio.TaskGroup() as group:
                for number in range(count):
                    group.create_task(caller(number))

        await first_of(all_callers(), has_gap.wait())
        return step


async def converse(
    url: str,
    questions: Sequence[Samples],
    rng: random.Random,
    on_turn: Callable[[MeasuredTurn], None],
    ends_at: float,
) -> None:
    """Hold one call, and hang up when its next question would come after `ends_at`."""
    async with live_call(url) as caller:
        for question in itertools.cycle(rng.sample(questions, len(questions))):
            on_turn(turn := await caller.ask(question))
            assert turn.playback.ends_at is not None
            speaks_at = turn.playback.ends_at + rng.uniform(*_THINKING_S)
            if speaks_at > ends_at:
                return
            await asyncio.sleep(speaks_at - monotonic())
