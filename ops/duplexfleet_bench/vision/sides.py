"""What both measurements do to treat the fleet and its baseline alike."""

from duplexfleet.client import ClientSession
from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Delta, Error, ResponseEnded
from duplexfleet_bench.waiting import deadline

REMARK_TIMEOUT_S = 600


async def settle_on(session: ClientSession, picture: bytes, window_size: int) -> None:
    """Leave a new session as it would be after watching `picture` for some time.

    Its gate then has all its windows, and the question has made the model encode the picture.
    """
    for _ in range(window_size):
        await session.send_image(picture)
    await session.send_text("What is this?")
    is_cancelled = False
    async with deadline("an answer about the first picture", REMARK_TIMEOUT_S):
        async for event in session:
            match event:
                case Delta() if not is_cancelled:
                    is_cancelled = True
                    await session.cancel()
                case ResponseEnded():
                    return
                case Error(code, message):
                    raise FleetError(code, message)
    raise FleetError(Code.CONNECTION_LOST, "the session closed without an answer")
