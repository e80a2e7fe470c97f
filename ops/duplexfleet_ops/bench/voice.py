"""`bench voice`: the wait for an answer, and tokens a second, beside stages run one by one.

One caller speaks in real time, for the wait. Then many send their questions at the same moment.
"""

import asyncio
import logging
import statistics
import time
from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import Field

from duplexfleet.errors import SetupError
from duplexfleet.media.audio import Samples
from duplexfleet.settings import Settings
from duplexfleet_ops import kinds
from duplexfleet_ops.bench.harness import Report, fleet_of, machine
from duplexfleet_ops.bench.voice_turns import STAGES, Turn, take_turn, transcribed_call
from duplexfleet_workers.models.voice.settings import VoiceSettings

log = logging.getLogger(__name__)

BASELINE = (
    "the same models under one lock: the same closing silence, then Whisper's generate, the "
    "language model's generate for the whole answer, and Piper for the whole answer"
)


class VoiceBenchSettings(Settings):
    callers: int = Field(default=8, ge=1, le=64, description="simultaneous callers")
    turns: int = Field(default=5, ge=1, le=100, description="turns for which the wait is timed")
    tuned_baseline: bool = Field(default=False, description="give the baseline our CPU kernels too")


async def run(flags: Mapping[str, object]) -> tuple[Report, bool]:
    settings = VoiceBenchSettings.load(flags)
    kind = kinds.resolve("voice", dict(flags))
    assert isinstance(kind.settings, VoiceSettings)
    if kind.settings.adapter or kind.settings.llm_url:
        raise SetupError("bench voice compares local models: leave out --adapter and --llm-url")

    from duplexfleet_ops.bench.voice_baseline import Baseline  # It imports torch.

    baseline = Baseline(kind.settings, settings.tuned_baseline)
    questions = baseline.speaker.ask(max(settings.callers, settings.turns))
    ours, theirs = [], []
    async with fleet_of(kind, settings.callers) as fleet:
        await baseline.turn(questions[0], await _turn(fleet.url, questions[0], is_live=False))
        log.info("timing one caller")  # The two take turns, so that a drift in speed hits both.
        for question in questions[: settings.turns]:
            ours.append(await _turn(fleet.url, question, is_live=True))
            theirs.append(await baseline.turn(question, ours[-1]))
        log.info("timing %d callers", settings.callers)
        crowd = questions[: settings.callers]
        began_at = time.monotonic()
        our_crowd = await asyncio.gather(*(_turn(fleet.url, q, is_live=False) for q in crowd))
        fleet_rate = sum(turn.tokens for turn in our_crowd) / (time.monotonic() - began_at)
    began_at = time.monotonic()
    their_crowd = await asyncio.gather(*map(baseline.turn, crowd, our_crowd))
    baseline_rate = sum(turn.tokens for turn in their_crowd) / (time.monotonic() - began_at)

    ratios = [a.wait_s / b.wait_s for a, b in zip(ours, theirs, strict=True)]
    pairs = list(zip([*ours, *our_crowd], [*theirs, *their_crowd], strict=True))
    report: Report = {
        "machine": machine(),
        "models": baseline.models,
        "device": baseline.device,
        "baseline": BASELINE,
        "tuned_baseline": settings.tuned_baseline,
        "reply": {
            "sentences": statistics.median(turn.sentences for turn in ours),
            "tokens": statistics.median(turn.tokens for turn in ours),
        },
        "first_audio_s": {"fleet": _median_wait_s(ours), "baseline": _median_wait_s(theirs)},
        "first_audio_ratio": {
            "median": round(statistics.median(ratios), 2),
            "best": round(min(ratios), 2),
            "worst": round(max(ratios), 2),
        },
        "fleet_shares": _shares(ours),
        "baseline_shares": _shares(theirs),
        "callers": settings.callers,
        "tokens_per_s": {"fleet": round(fleet_rate, 1), "baseline": round(baseline_rate, 1)},
        "speedup": round(fleet_rate / baseline_rate, 2),
        "identical_replies": f"{sum(a.text == b.text for a, b in pairs)} of {len(pairs)}",
    }
    return report, all(a.text and b.text for a, b in pairs)


async def _turn(url: str, question: Samples, is_live: bool) -> Turn:
    async with transcribed_call(url) as call:
        return await take_turn(call, question, is_live)


def _median_wait_s(turns: Sequence[Turn]) -> float:
    return round(statistics.median(turn.wait_s for turn in turns), 2)


def _shares(turns: Sequence[Turn]) -> dict[str, float]:
    totals = np.sum([turn.stage_s for turn in turns], axis=0)
    return dict(zip(STAGES, (totals / totals.sum()).round(2).tolist(), strict=True))
