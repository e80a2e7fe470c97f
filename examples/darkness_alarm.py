"""Custom hooks with no model: an alarm for a camera that goes dark.

duplexfleet up vision --adapter examples.darkness_alarm:hooks
"""

from collections.abc import Iterator, Sequence

from PIL import ImageStat

from duplexfleet_workers.api import Decision, HookSession, VisionHooks, Window

DARK_LEVEL = 40  # Of 255.


def brightness(window: Window) -> float:
    return ImageStat.Stat(window.last_picture().convert("L")).mean[0]


def gate(session: HookSession, windows: Sequence[Window]) -> Decision:
    before, now = map(brightness, windows)
    return Decision(now < DARK_LEVEL <= before, event_id=windows[-1].segment_id)


def generate(
    session: HookSession, windows: Sequence[Window], query: str | None, decision: Decision | None
) -> Iterator[str]:
    if decision is not None:
        yield "The picture has gone dark. "
    yield f"Brightness is {brightness(windows[-1]) / 255:.0%}."


hooks = VisionHooks(gate=gate, generate=generate, window_size=2)
