"""`bench vision`: its flags, and the sides that it starts.

In the report, "fleet" is this tree and "baseline" is the release. With `--quality`, the
`vision_quality` package measures instead.
"""

import asyncio
import contextlib
import logging
from collections.abc import Mapping

from pydantic import Field

from duplexfleet.errors import SetupError
from duplexfleet_bench.harness import Report, fleet_of, machine
from duplexfleet_bench.release import ReleaseSettings, release_gateway
from duplexfleet_bench.vision import first_word, throughput
from duplexfleet_bench.vision_quality import command as quality
from duplexfleet_ops.launch import kinds
from duplexfleet_workers.models.vision.settings import VisionSettings

log = logging.getLogger(__name__)


class VisionBenchSettings(ReleaseSettings, quality.VisionQualitySettings):
    sessions: int = Field(default=4, ge=1, le=64, description="simultaneous sessions")
    windows: int = Field(default=2, ge=1, le=1000, description="windows of a session in a round")
    rounds: int = Field(default=3, ge=1, le=100, description="rounds that each side is timed for")
    timed_events: int = Field(
        default=10, ge=0, le=1000, description="events of --footage that are timed to a first word"
    )
    tuned_baseline: bool = Field(
        default=False, description="has no effect: the baseline is --release, with its own kernels"
    )


async def run(flags: Mapping[str, object]) -> tuple[Report, bool]:
    settings = VisionBenchSettings.load(flags)
    if settings.quality:
        return await quality.run(flags)
    kind = kinds.resolve("vision", dict(flags))
    assert isinstance(kind.settings, VisionSettings)
    window_size, release = kind.settings.window_size, settings.baseline()
    if kind.settings.adapter is not None or window_size < 2:
        raise SetupError("bench vision needs SmolVLM2 and a --window-size of at least 2")
    from duplexfleet_workers.models.common import hub  # Late, since it needs the vision extra.

    excerpts = await asyncio.to_thread(_excerpts, settings)

    # The sessions of the round before may hold their slots for a moment longer.
    slots = 2 * settings.sessions
    async with contextlib.AsyncExitStack() as stack:
        others = {}
        if release != "none":
            started = release_gateway(release, kind, slots)
            others["baseline"] = await stack.enter_async_context(started)
        fleet = await stack.enter_async_context(fleet_of(kind, slots))
        urls = {"fleet": fleet.url} | others
        figures, is_valid = await throughput.time_rounds(
            urls, settings.rounds, settings.sessions, settings.windows, window_size
        )
        if excerpts:
            figures |= await first_word.time_events(urls, excerpts, window_size)
    about: Report = {
        "machine": machine(),
        "model": fleet.models[0],
        "device": f"{hub.placement(kind.settings)[0]}, {kind.settings.dtype}",
        "baseline": release,
        "tuned_baseline": settings.tuned_baseline,
    }
    return about | figures, is_valid


def _excerpts(settings: VisionBenchSettings) -> list[first_word.Excerpt]:
    if not settings.timed_events:
        return []
    try:
        footage = quality.footage_of(settings)
    except SetupError as error:
        if settings.model_fields_set & {"footage", "events", "timed_events"}:
            raise
        log.warning("no events are timed, for lack of footage: %s", error)
        return []
    with quality.opened(footage, settings.events) as (clip, cameras):
        events = first_word.choose_events(cameras, clip.duration_s, settings.timed_events)
        if not events:
            raise SetupError(
                f"{footage} has no event with 2 s of footage on each side and no other event in "
                "them: list one in --events, or use --timed-events 0"
            )
        return [first_word.cut_excerpt(clip, *event) for event in events]
