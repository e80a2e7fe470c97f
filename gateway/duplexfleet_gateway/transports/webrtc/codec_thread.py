"""The thread that encodes and decodes the audio of all of a gateway's WebRTC calls."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Protocol

from duplexfleet.process.tasks import Wakeup, wait_uninterrupted

log = logging.getLogger(__name__)

_BATCH_INTERVAL_S = 0.01


class CodecUser(Protocol):
    """One call's part in a batch. Only `convert` runs on the codec thread."""

    def collect(self, now_s: float) -> bool:
        """Set aside the audio that is ready, and return whether there is any."""

    def convert(self) -> None:
        """Decode and encode what was set aside, and touch nothing else."""

    def deliver(self, now_s: float) -> None: ...

    def fail(self) -> None:
        """`convert` has raised, so the call must end."""


class CodecThread:
    """Every 10 ms, hands the audio of all calls to one thread, for as long as `run` runs.

    libopus works without Python's lock, so the event loop goes on meanwhile. A hand-over costs
    about as much as decoding a frame, which is why calls share one. There is never more than one
    batch under way: if the thread falls behind, the batches grow.
    """

    def __init__(self) -> None:
        self._users: dict[CodecUser, None] = {}
        self._has_users = Wakeup()

    @contextlib.contextmanager
    def serving(self, user: CodecUser) -> Iterator[None]:
        self._users[user] = None
        self._has_users.wake()
        try:
            yield
        finally:
            del self._users[user]

    async def run(self) -> None:
        with ThreadPoolExecutor(1, "opus") as thread:
            while True:
                while not self._users:
                    await self._has_users.wait()
                started_at_s = monotonic()
                await self._run_batch(thread, started_at_s)
                await asyncio.sleep(max(started_at_s + _BATCH_INTERVAL_S - monotonic(), 0))

    async def _run_batch(self, thread: ThreadPoolExecutor, now_s: float) -> None:
        if batch := [user for user in self._users if user.collect(now_s)]:
            work = asyncio.get_running_loop().run_in_executor(thread, _convert_all, batch)
            failed = await wait_uninterrupted(work)
            for user in batch:
                if user in failed:
                    user.fail()
                elif user in self._users:
                    user.deliver(now_s)


def _convert_all(batch: list[CodecUser]) -> set[CodecUser]:
    failed = set()
    for user in batch:
        try:
            user.convert()
        except Exception:
            log.exception("the codec of a WebRTC call failed")
            failed.add(user)
    return failed
