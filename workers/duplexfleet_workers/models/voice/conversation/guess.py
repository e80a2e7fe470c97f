"""A reply that is begun in a pause, on the guess that the caller's turn is over."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

from duplexfleet.events import CallDelta, Text
from duplexfleet.process.tasks import cancel_and_wait
from duplexfleet_workers.models.voice.caller_wait import CallerWait
from duplexfleet_workers.models.voice.prompt import Prompt
from duplexfleet_workers.models.voice.reply_model import Meter, ReplyModel, ReplyPiece
from duplexfleet_workers.models.voice.stages import Stages
from duplexfleet_workers.sdk.batching import work_due_at
from duplexfleet_workers.sdk.session import Session, log_failure
from duplexfleet_workers.sdk.stopwatch import Stopwatch

MAX_UNREAD_PIECES = 32
_MAX_AGE_S = 3.0  # A client that ends turns or asks for responses itself may never do so.


class Guess:
    """Runs one `ReplyModel.reply` up to its first audio, before any response has asked for it.

    It owns the reply's task, its unread pieces, its `meter`, and a copy of the prompt's roll-off
    point. It has no way to reach the caller, the history or a checkpoint, so to discard it is only
    to stop it. That also happens if no response takes it in time, or if it fails before one does:
    the response then asks the model itself. A later failure is raised in that response.
    """

    def __init__(self, session: Session, stages: Stages, prompt: Prompt) -> None:
        self.meter = Meter()
        self._stages = stages
        self._wait = CallerWait(is_guess=True)
        self.roll_off = replace(prompt.roll_off)  # The model moves this one.
        self._prompt = replace(prompt, roll_off=replace(prompt.roll_off))
        self._unread: asyncio.Queue[ReplyPiece | Exception | None] = asyncio.Queue()
        self._is_discarded = False
        self._expiry = asyncio.get_running_loop().call_later(_MAX_AGE_S, self.discard)
        self._task = session.spawn(self._run(session, stages.reply_model))
        self._task.add_done_callback(lambda _: self._unread.put_nowait(None))

    def answers(self, prompt: Prompt) -> bool:
        return not self._is_discarded and prompt == self._prompt

    def discard(self) -> None:
        """The session waits for the model to stop, before its slot is used again."""
        if not self._is_discarded:
            self._mark_discarded()
            self._task.cancel()

    def keep(
        self, stopwatch: Stopwatch, due_at: Callable[[], float | None]
    ) -> AsyncGenerator[ReplyPiece, None]:
        """Give a response the whole reply, as `ReplyModel.reply` would have."""
        self._expiry.cancel()
        self._wait.begin(stopwatch, due_at)
        self._stages.count_guess(is_kept=True)
        return self._pieces()

    async def _pieces(self) -> AsyncGenerator[ReplyPiece, None]:
        try:
            while (piece := await self._unread.get()) is not None:
                if isinstance(piece, Exception):
                    raise piece
                yield piece
                self._unread.task_done()
            await self._task
        finally:
            await cancel_and_wait([self._task])

    async def _run(self, session: Session, model: ReplyModel) -> None:
        # This task reads the reply to its end, even once a response has taken it, because a
        # model's timeouts and task groups are tied to the task that entered them.
        prompt = replace(self._prompt, roll_off=self.roll_off, wait=self._wait)
        work_due_at.set(self._wait.due_at)
        try:
            async with contextlib.aclosing(model.reply(session, prompt, self.meter)) as pieces:
                async for piece in pieces:
                    self._unread.put_nowait(piece)
                    # A model may write its next waveform over this one, so that must wait too.
                    is_audio = not isinstance(piece, Text | CallDelta)
                    if is_audio or self._unread.qsize() >= MAX_UNREAD_PIECES:
                        await self._unread.join()
        except Exception as error:
            if self._wait.has_begun:
                self._unread.put_nowait(error)
            else:
                self._mark_discarded()
                log_failure(error, session.log_id, "a guessed reply failed")

    def _mark_discarded(self) -> None:
        if not (self._is_discarded or self._wait.has_begun):
            self._stages.count_guess(is_kept=False)
        self._is_discarded = True
        self._expiry.cancel()
