"""Passing a session on to another worker, when this one drains."""

import asyncio
import contextlib
import logging
import sys

from duplexfleet.plane.worker import (
    ChannelEndedError,
    Handover,
    RedisUnavailableError,
    SuccessorSearch,
    WorkerChannel,
)
from duplexfleet_workers.sdk.model import Adapter
from duplexfleet_workers.sdk.session import Session

log = logging.getLogger(__name__)

_POLL_S = 0.25
# A session may crash each successor that restores it. A drain tries this many, not the whole fleet.
_MAX_SUCCESSORS = 3
_ADAPTER_PAUSE_TIMEOUT_S = 2.0


class HandoverLimit:
    """Bounds the state that `Adapter.paused` adds to Redis, for all of one worker's sessions.

    Only so many sessions move at a time, so a drain could run out of time with most of them still
    waiting. Once it `is_hurrying`, they all move at once, with their ordinary checkpoints.
    """

    def __init__(self, max_bytes: int = 1, bytes_each: int = 0) -> None:
        self.is_hurrying = False
        self._has_large_state = bytes_each > 0
        self.places = asyncio.Semaphore(
            max(max_bytes // bytes_each, 1) if bytes_each else sys.maxsize
        )

    def on_deadline_near(self) -> None:
        self.is_hurrying = self._has_large_state


class Migration:
    """Finds one session a successor in a drain. The `Session` owns the task that runs it.

    It does not fail if Redis is away or no worker has room: it asks again until it is cancelled.
    A session that cannot move simply goes on here, until the drain's time is up.

    It holds a place in `handovers` while the state of its paused adapter is in Redis.
    """

    def __init__(
        self,
        handover: Handover,
        channel: WorkerChannel,
        draining: asyncio.Event,
        response_wait_s: float,
        handovers: HandoverLimit,
    ) -> None:
        self._handover = handover
        self._checkpointer = channel.checkpointer
        self._draining = draining
        self._response_wait_s = response_wait_s
        self._handovers = handovers

    async def move_on_drain(self, session: Session, adapter: Adapter) -> None:
        """Once the worker drains, find the session a successor.

        The successor does just what it would after a crash, while the session is still served here.
        When it takes over, our channel ends, and that cancels this task.
        """
        await self._draining.wait()
        for _ in range(_MAX_SUCCESSORS):
            while await self._search(only_make_room=True) is not SuccessorSearch.HAS_ROOM:
                await asyncio.sleep(_POLL_S)
            # A move cancels a response in progress and makes it again, so a short wait is better.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._response_wait_s):
                    await session.wait_for_responses_to_end()
            while not await self._try_to_hand_over(adapter):
                await asyncio.sleep(_POLL_S)
            # We get here only if a successor was appointed and did not take over.
        log.warning("session %s: no other worker could take it over", session.log_id)

    async def make_room_elsewhere(self) -> bool:
        """Return whether another worker is restoring the session, or has a slot kept for it."""
        outcome = await self._search(only_make_room=True, is_stopping=True)
        return outcome in (SuccessorSearch.HAS_ROOM, SuccessorSearch.NOT_NEEDED)

    async def _try_to_hand_over(self, adapter: Adapter) -> bool:
        """Return whether a successor was appointed.

        This never waits for a place. A session has to keep asking for room, or else new callers
        would be given the slot that it needs.
        """
        if await self._search(only_make_room=True) is not SuccessorSearch.HAS_ROOM:
            return False
        if self._handovers.is_hurrying:
            return await self._appoint_and_wait(contextlib.nullcontext())
        if self._handovers.places.locked():
            return False
        async with self._handovers.places:
            return await self._appoint_and_wait(adapter.paused())

    async def _appoint_and_wait(self, pause: contextlib.AbstractAsyncContextManager[None]) -> bool:
        """Appoint a successor, and wait for as long as it is restoring the session.

        Return whether one was appointed. If it takes over, this task is cancelled instead.
        """
        async with contextlib.AsyncExitStack() as stack:
            # An adapter that does not pause in time is checkpointed as it is, as for a crash.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ADAPTER_PAUSE_TIMEOUT_S):
                    await stack.enter_async_context(pause)
            # A successor may take over only from the latest checkpoint. If we went on taking them,
            # the one that it had restored would always be out of date.
            generation = self._checkpointer.take_last()
        try:
            with contextlib.suppress(ChannelEndedError):
                await self._checkpointer.wait_stored(generation)
            was_appointed = await self._search() is SuccessorSearch.APPOINTED
            # The search says NOT_NEEDED until the successor has withdrawn or died.
            while (
                was_appointed
                and await self._search(only_make_room=True) is SuccessorSearch.NOT_NEEDED
            ):
                await asyncio.sleep(_POLL_S)
        finally:
            self._checkpointer.unpause()
        return was_appointed

    async def _search(
        self, only_make_room: bool = False, is_stopping: bool = False
    ) -> SuccessorSearch | None:
        """Return None while Redis is away."""
        with contextlib.suppress(RedisUnavailableError):
            return await self._handover.choose_successor(only_make_room, is_stopping)
        return None
