"""`bench vision --quality`: its flags, its footage, and the fleet that it starts."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import Field

from duplexfleet.errors import SetupError
from duplexfleet.media.clips import ClipLimits, DecodedClip, open_clip
from duplexfleet.process.settings import Settings
from duplexfleet_bench.harness import Report, fleet_of, machine
from duplexfleet_bench.quality import packages
from duplexfleet_bench.vision_quality.labels import Camera, read_cameras
from duplexfleet_bench.vision_quality.playing import remarks_on
from duplexfleet_bench.vision_quality.scoring import score
from duplexfleet_ops.cli.file_client import read_file
from duplexfleet_ops.launch import kinds
from duplexfleet_workers.models.vision.settings import VisionSettings

log = logging.getLogger(__name__)

VTEST_EVENTS = Path(__file__).with_name("vtest.csv")
_ANY_LENGTH = ClipLimits(duration_s=math.inf, packets=math.inf)


class VisionQualitySettings(Settings):
    quality: bool = Field(default=False, description="measure the truth of remarks instead")
    footage: Path | None = Field(
        default=None, description="a fixed camera's video; by default vtest.avi"
    )
    events: Path | None = Field(default=None, description="a CSV of what --footage shows, and when")
    speed: float = Field(default=1.0, ge=0.01, description="of the footage, for --quality")


async def run(flags: Mapping[str, object]) -> tuple[Report, bool]:
    settings = VisionQualitySettings.load(flags)
    kind = kinds.resolve("vision", dict(flags))
    assert isinstance(kind.settings, VisionSettings)
    footage = await asyncio.to_thread(footage_of, settings)
    with opened(footage, settings.events) as (clip, cameras):
        seconds = range(math.floor(clip.duration_s) + 1)
        frames = clip.frames(map(clip.index_at, seconds))
        async with fleet_of(kind, len(cameras)) as fleet:
            remarks = await remarks_on(
                fleet.url, frames, cameras, kind.settings.window_size, settings.speed
            )
    about: Report = {
        "machine": machine(),
        "model": fleet.models[0],
        "footage": footage.name,
        "cameras": len(cameras),
        "frames": len(cameras) * len(seconds),
    }
    return about | score(cameras, remarks, seconds[-1]), True


@contextlib.contextmanager
def opened(footage: Path, events: Path | None) -> Iterator[tuple[DecodedClip, list[Camera]]]:
    with open_clip(read_file(footage), _ANY_LENGTH) as clip:
        size_px = next(clip.frames([0])).size
        yield clip, read_cameras(events or VTEST_EVENTS, clip.duration_s, size_px)


def footage_of(settings: VisionQualitySettings) -> Path:
    if settings.footage and not settings.events:
        raise SetupError("--footage needs --events, the list of what it shows")
    if settings.footage:
        return settings.footage
    log.info("vtest.avi is from Debian's %s, of 96 MB, which is fetched once", packages.OPENCV)
    packages.fetch([packages.OPENCV])
    return packages.folder_of(packages.OPENCV) / "vtest.avi"
