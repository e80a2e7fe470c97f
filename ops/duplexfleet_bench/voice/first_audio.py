"""The wait from the end of speech to the first audio, and the tokens a second of a burst of turns.

The sides take turns at each question, so that a drift in the machine's speed affects them alike.
"""

import asyncio
import logging
import statistics
from collections.abc import Awaitable, Callable, Mapping, Sequence
from time import monotonic

import numpy as np

from duplexfleet.media.audio import Samples
from duplexfleet_bench.harness import Report
from duplexfleet_bench.voice.turns import (
    STAGES,
    MeasuredTurn,
    median_wait_s,
    uploaded_turn,
    wait_ratio,
)

log = logging.getLogger(__name__)

Side = Callable[[Samples], Awaitable[MeasuredTurn]]


async def time_waits(
    answerers: Mapping[str, Side], questions: Sequence[Samples]
) -> tuple[Report, bool]:
    """The run is valid if every reply has words."""
    sides: dict[str, list[MeasuredTurn]] = {}
    for question in questions:
        for side, answer in answerers.items():
            turn = await answer(question)
            log.info("%s: %.2f s from %r to %r", side, turn.wait_s, turn.transcript, turn.text)
            sides.setdefault(side, []).append(turn)
    ours = sides["fleet"]
    report: Report = {
        "reply": {
            "sentences": statistics.median(turn.sentences for turn in ours),
            "tokens": statistics.median(turn.tokens for turn in ours),
        },
        "first_audio_s": {side: median_wait_s(turns) for side, turns in sides.items()},
    }
    if others := sides.get("baseline"):
        identical = sum(a.text == b.text for a, b in zip(ours, others, strict=True))
        report["first_audio_ratio"] = wait_ratio(ours, others)
        report["identical_replies"] = f"{identical} of {len(ours)}"
    if others := sides.get("peer"):
        report["first_audio_over_peer"] = wait_ratio(ours, others)
    report |= {f"{side}_shares": _shares(turns) for side, turns in sides.items()}
    report["replies_with_a_gap"] = {
        side: sum(turn.playback.gap_s > 0 for turn in turns) for side, turns in sides.items()
    }
    return report, all(turn.text for turns in sides.values() for turn in turns)


async def time_burst(urls: Mapping[str, str], questions: Sequence[Samples]) -> Report:
    """All the questions are sent at once, and timed until the last reply has been made speech."""
    rates = {}
    for side, url in urls.items():
        log.info("%s: timing %d callers at once", side, len(questions))
        began_at = monotonic()
        turns = await asyncio.gather(*(uploaded_turn(url, question) for question in questions))
        rates[side] = sum(turn.tokens for turn in turns) / (monotonic() - began_at)
    report: Report = {
        "callers": len(questions),
        "tokens_per_s": {side: round(rate, 1) for side, rate in rates.items()},
    }
    if "baseline" in rates:
        report["speedup"] = round(rates["fleet"] / rates["baseline"], 2)
    return report


def _shares(turns: Sequence[MeasuredTurn]) -> dict[str, float]:
    totals = np.sum([turn.stage_s for turn in turns], axis=0)
    return dict(zip(STAGES, (totals / totals.sum()).round(2).tolist(), strict=True))
