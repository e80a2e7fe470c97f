"""How one side of a session stands, and how it can end."""

import asyncio
import enum
from collections.abc import Callable

from duplexfleet.errors import Code
from duplexfleet.events import Error

_TERMINATIONS: dict[str, str] = {
    Code.AT_CAPACITY: "others filled the session's limit while it could not be renewed",
    Code.KICKED: "an operator has ended the session",
    Code.PREEMPTED: "the job's slot was needed for a live caller",
    Code.REDIS_UNAVAILABLE: "Redis has too little memory left for this session's data",
    Code.INTERNAL_ERROR: "the session's data in Redis is damaged; the log has the details",
}


def termination_error(code: str) -> Error:
    return Error(code, _TERMINATIONS.get(code, "the session was ended"))


class Ending(enum.Enum):
    """Why a side has ended.

    After `PEER_CLOSED` or `ABANDONED` this process still has the side. It can read all that the
    peer wrote, and it closes the session as it leaves. After any other ending it has lost the side.
    """

    PEER_CLOSED = enum.auto()
    ABANDONED = enum.auto()  # We stopped waiting for the peer: recovery failed, or we were kicked.

    REPLACED = enum.auto()  # Another process, or another connection, owns the side now.
    LEASE_LOST = enum.auto()  # Redis was away for too long, or would not give the lease back.
    ENTRIES_LOST = enum.auto()  # Nobody has the entries that the peer wrote any more.
    DATA_DAMAGED = enum.auto()  # Redis answers with an error for this session's keys alone.
    TAKEOVER_FAILED = enum.auto()  # This process could not become the side's next owner.
    CHECKPOINT_FAILED = enum.auto()  # The side's state could not be turned into a checkpoint.
    HANDED_ON = enum.auto()  # This process is leaving the side for another to take.
    DETACHED = enum.auto()  # The block that had attached the side is over.

    @property
    def loses_the_side(self) -> bool:
        return self not in (Ending.PEER_CLOSED, Ending.ABANDONED)


class ChannelEndedError(Exception):
    """A wait on a channel cannot be satisfied any more."""

    def __init__(self, ending: Ending) -> None:
        super().__init__(ending.name)
        self.ending = ending


class SideStatus:
    """The news about one side that its session has to act on, and how the side is to be left.

    The link reports here what it learns from Redis. The session sets `closes_session_on_exit` and
    `error`, which the link reads when the side is detached.
    """

    def __init__(self, on_end: Callable[[], None]) -> None:
        self.ending: Ending | None = None
        self.has_lost_side = False  # Nothing is written, fetched or renewed any more.
        self.ended = asyncio.Event()
        # The peer's lease has lapsed and, if the peer is a gateway, so has its client's time to
        # resume.
        self.peer_missing = asyncio.Event()
        # Redis has said that the peer has its lease. Before the first sync, neither event is set.
        self.peer_present = asyncio.Event()
        self.closes_session_on_exit = (
            True  # With False, the side is left for another process to take.
        )
        self.error: Error | None = (
            None  # Why the session ended. Redis keeps its code for operators.
        )
        self._on_end = on_end
        self._termination_code = ""
        self._terminated = asyncio.Event()

    def end(self, ending: Ending) -> None:
        """The first ending that loses the side is final."""
        if not self.has_lost_side:
            self.ending, self.has_lost_side = ending, ending.loses_the_side
        self._on_end()
        self.ended.set()

    def terminate(self, error_code: str) -> None:
        self._termination_code = error_code
        self._terminated.set()

    async def wait_terminated(self) -> Error:
        """Return the error to close with, if the session is terminated, as by a kick."""
        await self._terminated.wait()
        return termination_error(self._termination_code)
