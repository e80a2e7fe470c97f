"""Windows a second through the whole fleet.

Every measured window shows a new scene, so it is the fleet's worst case: each must be encoded,
opens the gate, and is remarked on. A session sends its next window when the remark has ended.
"""

import asyncio
import contextlib
import itertools
import logging
import operator
import statistics
import time
from collections.abc import Mapping
from typing import NamedTuple, Self

from PIL import Image, ImageDraw, ImageFont

from duplexfleet.client import ClientSession, connect
from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Delta, Error, ResponseEnded, Text
from duplexfleet.media.encoding import encode_jpeg, encode_mp4
from duplexfleet_bench.harness import Report, in_turn, spread_of
from duplexfleet_bench.vision.sides import REMARK_TIMEOUT_S, settle_on
from duplexfleet_bench.waiting import deadline

log = logging.getLogger(__name__)

_WORDS = ("STOP", "EXIT", "OPEN", "SALE", "HELLO", "TAXI", "CAFE")
_SHAPES = ("ellipse", "rectangle")
_COLOURS = ("red", "blue", "green", "orange", "purple")


class _Video(NamedTuple):
    opening_picture: bytes  # It is not measured.
    clips: list[bytes]

    @classmethod
    def starting_with(cls, number: int, windows: int) -> Self:
        clips = [scene(number + 1 + window) for window in range(windows)]
        return cls(encode_jpeg(_scene_picture(number)), clips)


class TimedRemark(NamedTuple):
    text: str
    wait_s: float  # From sending the first clip to the remark's first word.


def scene(number: int) -> bytes:
    """A one-second clip. Words and shapes alternate, so that neighbours always differ."""
    return encode_mp4([_scene_picture(number)] * 8, fps=8)


def _scene_picture(number: int) -> Image.Image:
    picture = Image.new("RGB", (640, 360), "white")
    draw = ImageDraw.Draw(picture)
    if number % 2:
        word = _WORDS[number // 2 % len(_WORDS)]
        draw.text((320, 180), word, "black", ImageFont.load_default(120), anchor="mm")
    else:
        shape = getattr(draw, _SHAPES[number // 2 % len(_SHAPES)])
        shape((220, 80, 420, 280), fill=_COLOURS[number // 2 % len(_COLOURS)])
    return picture


async def remark_on(session: ClientSession, clips: list[bytes]) -> TimedRemark:
    began_at, first_at, text = time.monotonic(), None, ""
    for clip in clips:
        await session.send_video(clip)
    async with deadline("a remark on a new scene: lower --gate-threshold", REMARK_TIMEOUT_S):
        async for event in session:
            match event:
                case Delta(content=Text(piece)):
                    first_at, text = first_at or time.monotonic(), text + piece
                case ResponseEnded(status="completed"):
                    return TimedRemark(text, (first_at or time.monotonic()) - began_at)
                case Error(code, message):
                    raise FleetError(code, message)
    raise FleetError(Code.CONNECTION_LOST, "the session closed without a remark")


async def time_rounds(
    urls: Mapping[str, str], rounds: int, sessions: int, windows: int, window_size: int
) -> tuple[Report, bool]:
    """In a round each side gets the same clips. The run is valid if every remark has words."""
    times_s: dict[str, list[float]] = {side: [] for side in urls}
    remarks: dict[str, list[str]] = {side: [] for side in urls}
    for turn in range(rounds):
        firsts = [3 * (turn * sessions + session) for session in range(sessions)]
        videos = [_Video.starting_with(first, windows) for first in firsts]
        for side, url in in_turn(urls, turn):
            time_s, said = await _time_round(url, videos, window_size)
            log.info("%s: %d windows in %.1f s", side, len(said), time_s)
            times_s[side].append(time_s)
            remarks[side] += said
    report: Report = {
        "sessions": sessions,
        "windows": len(remarks["fleet"]),
        "windows_per_s": {side: round(len(remarks[side]) / sum(times_s[side]), 3) for side in urls},
        # A side whose remarks are shorter has less to do.
        "words_per_remark": {
            side: round(statistics.mean(len(text.split()) for text in said), 1)
            for side, said in remarks.items()
        },
    }
    if "baseline" in urls:
        ours_s, theirs_s = times_s["fleet"], times_s["baseline"]
        report["speedup"] = round(sum(theirs_s) / sum(ours_s), 2)
        report["speedup_by_round"] = spread_of(list(map(operator.truediv, theirs_s, ours_s)))
        report["identical_remarks"] = sum(map(operator.eq, remarks["fleet"], remarks["baseline"]))
    return report, all(map(all, remarks.values()))


async def _time_round(url: str, videos: list[_Video], window_size: int) -> tuple[float, list[str]]:
    async def watch(session: ClientSession, video: _Video) -> list[str]:
        return [(await remark_on(session, [clip])).text for clip in video.clips]

    async with contextlib.AsyncExitStack() as stack:
        sessions = [await stack.enter_async_context(connect(url)) for _ in videos]
        for session, video in zip(sessions, videos, strict=True):
            await settle_on(session, video.opening_picture, window_size)
        began_at = time.monotonic()
        remarks = await asyncio.gather(*map(watch, sessions, videos))
        return time.monotonic() - began_at, list(itertools.chain(*remarks))
