"""The wait from an event in a real camera's footage to the first word of the remark on it.

The seconds around each event are played live to one side and then to the other.
"""

import asyncio
import itertools
import logging
import statistics
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import NamedTuple

from duplexfleet.client import ClientSession, connect
from duplexfleet.errors import FleetError
from duplexfleet.events import Delta, Error, ResponseStarted, Text
from duplexfleet.media.clips import DecodedClip
from duplexfleet.process.tasks import running
from duplexfleet_bench.harness import Report, in_turn, spread_of
from duplexfleet_bench.vision.sides import REMARK_TIMEOUT_S, settle_on
from duplexfleet_bench.vision_quality.labels import Camera
from duplexfleet_bench.vision_quality.playing import camera_picture
from duplexfleet_bench.vision_quality.scoring import events_of
from duplexfleet_bench.waiting import deadline

log = logging.getLogger(__name__)

_SECONDS = range(-2, 3)  # The pictures of an excerpt, by their time from its event.


class Excerpt(NamedTuple):
    name: str
    pictures: dict[int, bytes]  # For each of `_SECONDS`.


class _Remark(NamedTuple):
    text: str
    wait_s: float


def choose_events(
    cameras: Sequence[Camera], duration_s: float, count: int
) -> list[tuple[Camera, float]]:
    """Take `count` evenly from the events whose excerpt fits the footage and shows no other."""
    alone = []
    for camera in cameras:
        times_s = events_of(camera, duration_s)
        for event_s in times_s:
            first_s, last_s = event_s + _SECONDS[0], event_s + _SECONDS[-1]
            shown = [time_s for time_s in times_s if first_s < time_s <= last_s]
            if shown == [event_s] and first_s >= 0 and last_s <= duration_s:
                alone.append((camera, event_s))
    count = min(count, len(alone))
    return [alone[number * len(alone) // count] for number in range(count)]


def cut_excerpt(clip: DecodedClip, camera: Camera, event_s: float) -> Excerpt:
    frames = clip.frames(clip.index_at(event_s + second) for second in _SECONDS)
    pictures = map(camera_picture, frames, itertools.repeat(camera))
    return Excerpt(f"{camera}, at {event_s:g} s", dict(zip(_SECONDS, pictures, strict=True)))


async def time_events(
    urls: Mapping[str, str], excerpts: Sequence[Excerpt], window_size: int
) -> Report:
    """The waits are those of the events that every side noticed, so they are of the same events."""
    noticed: dict[str, dict[int, float]] = {side: {} for side in urls}
    for number, excerpt in enumerate(excerpts):
        for side, url in in_turn(urls, number):
            async with connect(url) as session:
                await settle_on(session, excerpt.pictures[_SECONDS[0]], window_size)
                remark = await _play(session, excerpt)
            if remark is None:
                log.info("%s: %s: no remark", side, excerpt.name)
            else:
                log.info("%s: %s: %.2f s to %r", side, excerpt.name, remark.wait_s, remark.text)
                noticed[side][number] = remark.wait_s
    common = set(range(len(excerpts))).intersection(*noticed.values())
    counts = {f"noticed_by_{side}": len(waits_s) for side, waits_s in noticed.items()}
    report: Report = {"events": {"played": len(excerpts), **counts, "timed": len(common)}}
    if common:
        report["first_word_s"] = {
            side: round(statistics.median(waits_s[number] for number in common), 2)
            for side, waits_s in noticed.items()
        }
    if common and "baseline" in urls:
        ratios = [noticed["fleet"][number] / noticed["baseline"][number] for number in common]
        report["first_word_ratio"] = spread_of(ratios)
    return report


async def _play(session: ClientSession, excerpt: Excerpt) -> _Remark | None:
    """Return the first remark on the event's picture or a later one, timed from that picture."""
    # The session has seen the first picture already, and the second is sent at once.
    event_at = monotonic() - _SECONDS[1]
    first_word_at: float | None = None

    async def send() -> None:
        for second in _SECONDS[1:]:
            await asyncio.sleep(event_at + second - monotonic())
            if first_word_at is not None:
                break
            await session.send_image(excerpt.pictures[second], segment_id=str(second))
        await session.finish()

    index, text = None, ""
    # The session is read to its end, so that its worker is idle when the other side is timed.
    async with deadline("the remarks on an event", REMARK_TIMEOUT_S), running(send()):
        async for event in session:
            match event:
                case ResponseStarted() if first_word_at is None and _follows_the_event(event):
                    index = event.index
                case Delta(content=Text(piece)) if event.index == index:
                    first_word_at, text = first_word_at or monotonic(), text + piece
                case Error(code, message):
                    raise FleetError(code, message)
    return None if first_word_at is None else _Remark(text, first_word_at - event_at)


def _follows_the_event(start: ResponseStarted) -> bool:
    return start.segment_id is not None and int(start.segment_id) >= 0
