"""A worker's part in moving a session: handing it on in a drain, and trying one that came here."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from duplexfleet.events import Input, Output
from duplexfleet.plane.channel import Channel
from duplexfleet.plane.handover import Handover, Placing
from duplexfleet.plane.leases import ChannelEndedError
from duplexfleet.plane.pipe import RedisUnavailableError
from duplexfleet.tasks import wait_up_to
from duplexfleet_workers.runtime.batching import ModelThread
from duplexfleet_workers.runtime.seam import Adapter
from duplexfleet_workers.runtime.session import Session

log = logging.getLogger(__name__)

_POLL_S = 0.25
_MAX_HEIRS = 3  # If the session is what kills them, it must not get the whole fleet.
_PAUSE_S = 2.0
_CATCH_UP_S = 10.0
_CATCH_UP_POLL_S = 0.02
_QUIET_TRIAL_S = 2.0


class Moves:
    def __init__(
        self,
        handover: Handover,
        channel: Channel[Output, Input],
        thread: ModelThread,
        draining: asyncio.Event,
        reply_patience_s: float,
    ) -> None:
        self.handover = handover
        self._channel = channel
        self._thread = thread
        self._draining = draining
        self._reply_patience_s = reply_patience_s

    async def hand_on(self, session: Session, adapter: Adapter) -> None:
        """Once the worker drains, find the session an heir. Its channel ends when one takes over.

        The heir does just what it would after a crash, only that the session is served meanwhile.
        """
        await self._draining.wait()
        for _ in range(_MAX_HEIRS):
            while await self._name_heir(is_dry_run=True) is not Placing.PLACED:
                await asyncio.sleep(_POLL_S)
            with contextlib.suppress(TimeoutError):  # Better than having it cut short and repeated.
                async with asyncio.timeout(self._reply_patience_s):
                    await session.replies_ended()
            while not await self._try_an_heir(adapter):
                await asyncio.sleep(_POLL_S)
        log.warning("session %s: no other worker could take it over", session.id)

    async def has_a_way_on(self) -> bool:
        """Whether another worker is restoring the session, or could."""
        return await self._name_heir(is_dry_run=True) in (Placing.PLACED, Placing.UNDER_WAY)

    async def stand_trial(
        self, session: Session, has_caught_up: Callable[[], bool], has_spoken: asyncio.Event
    ) -> None:
        """Whatever killed the last worker has had its chance here once the input and the replies
        that were under way are done with, and the model has gone on from there."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CATCH_UP_S):
                while not has_caught_up():
                    await asyncio.sleep(_CATCH_UP_POLL_S)
                await session.replies_ended()
        await wait_up_to(has_spoken, _QUIET_TRIAL_S)
        await self._thread.step_ended()
        while True:
            with contextlib.suppress(RedisUnavailableError):
                return await self.handover.acquit()
            await asyncio.sleep(_POLL_S)

    async def _try_an_heir(self, adapter: Adapter) -> bool:
        """Returns only if the session is still here: whether that is because an heir has failed."""
        channel, snapshot = self._channel, self._channel.writer.snapshot
        if await self._name_heir(is_dry_run=True) is not Placing.PLACED:
            return False
        async with contextlib.AsyncExitStack() as pause:
            with contextlib.suppress(TimeoutError):  # Then it moves as it would after a crash.
                async with asyncio.timeout(_PAUSE_S):
                    await pause.enter_async_context(adapter.paused())
            channel.save()
            channel.writer.take_checkpoint()
            channel.keep_checkpoints(None)  # The one that the heir loads has to stay the latest.
        try:
            with contextlib.suppress(ChannelEndedError):
                await channel.saved(channel.writer.checkpoints.latest.generation)
            had_an_heir = await self._name_heir() is Placing.PLACED
            while had_an_heir and await self._is_awaited():
                await asyncio.sleep(_POLL_S)
        finally:
            channel.keep_checkpoints(snapshot)
        return had_an_heir

    async def _is_awaited(self) -> bool:
        return await self._name_heir(is_dry_run=True) is Placing.UNDER_WAY

    async def _name_heir(self, is_dry_run: bool = False) -> Placing | None:
        with contextlib.suppress(RedisUnavailableError):
            return await self.handover.name_heir(is_dry_run)
        return None
