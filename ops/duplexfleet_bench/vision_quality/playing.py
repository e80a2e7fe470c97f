"""Showing footage to a fleet as cameras would, a picture a second, and keeping the remarks."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator, Sequence

from PIL import Image

from duplexfleet.client import ClientSession, connect
from duplexfleet.errors import FleetError
from duplexfleet.events import Delta, Error, ResponseEnded, ResponseStarted, Text
from duplexfleet.media.encoding import encode_jpeg
from duplexfleet.media.pictures import shrunk
from duplexfleet.process.tasks import running
from duplexfleet.process.threads import in_thread
from duplexfleet_bench.vision_quality.labels import Camera
from duplexfleet_bench.vision_quality.scoring import Remark
from duplexfleet_bench.waiting import until

log = logging.getLogger(__name__)

_MAX_SIDE_PX = 1280
_REMARK_TIMEOUT_S = 600


def camera_picture(frame: Image.Image, camera: Camera) -> bytes:
    """The JPEG that `camera` sends for a frame of the footage."""
    return encode_jpeg(shrunk(frame.crop(camera.crop), _MAX_SIDE_PX))


class _CameraSession:
    """One camera's session, and its completed remarks. An `error` from it raises `FleetError`."""

    def __init__(self, camera: Camera, session: ClientSession) -> None:
        self.remarks: list[Remark] = []
        self.is_remarking = False
        self.session = session
        self._camera = camera

    async def show(self, frame: Image.Image, second: int) -> None:
        picture = await in_thread(camera_picture, frame, self._camera)
        await self.session.send_image(picture, segment_id=str(second))

    async def listen(self) -> None:
        second, text = 0, ""
        async for event in self.session:
            match event:
                case ResponseStarted(frames=frames):
                    self.is_remarking, second, text = True, int(frames[-1].segment_id or 0), ""
                case Delta(content=Text(piece)):
                    text += piece
                case ResponseEnded(status=status):
                    self.is_remarking = False
                    if status == "completed":
                        log.info("%s, at %d s: %s", self._camera, second, text)
                        self.remarks.append(Remark(second, text))
                case Error(code, message):
                    raise FleetError(code, message)


async def remarks_on(
    url: str, frames: Iterator[Image.Image], cameras: Sequence[Camera], window_size: int, fps: float
) -> list[list[Remark]]:
    """Play `frames`, one for each second of the footage, to all cameras at `fps` a second.

    The footage stops while a remark is made, so that a slow machine misses less than it would live.
    """
    async with contextlib.AsyncExitStack() as stack:
        views = [_CameraSession(c, await stack.enter_async_context(connect(url))) for c in cameras]

        async def play() -> None:
            second = 0
            while frame := await in_thread(next, frames, None):
                # The first frame is repeated, since a gate only runs once it has all its windows.
                for view in views * (1 if second else window_size):
                    await view.show(frame, second)
                await asyncio.sleep(1 / fps)
                await until(
                    "the remarks to end",
                    lambda: not any(view.is_remarking for view in views),
                    _REMARK_TIMEOUT_S,
                )
                second += 1
            for view in views:
                await view.session.finish()

        listening = asyncio.gather(*(view.listen() for view in views))
        async with running(play()):
            await listening
    return [view.remarks for view in views]
