"""Playing a script to a worker."""

import asyncio
import time
from collections.abc import Callable
from time import monotonic

import msgspec
from msgspec.structs import replace

from duplexfleet import events
from duplexfleet.errors import Code, FleetError, SetupError
from duplexfleet.events import Input, Output
from duplexfleet.limits import MAX_OPEN_S
from duplexfleet.moments import Direction, Moment
from duplexfleet.plane.calls import Call
from duplexfleet.tasks import first_of, wait_up_to
from duplexfleet_ops.replay.run import UNFINISHED, Run
from duplexfleet_ops.replay.script import Cue, Script, Step, renamed

# A model that keeps sending, but never what is awaited, gets this many times the patience.
_BUSY_PATIENCES = 10
_OPEN_DEADLINE_S = 2 * MAX_OPEN_S  # The worker enforces its own limit, and says why.
_MOMENT_OVERHEAD_BYTES = 256


class Player:
    """What the model does not do within `patience_s` of silence is not waited for again."""

    def __init__(self, script: Script, is_fast: bool, patience_s: float, max_bytes: int) -> None:
        self.run = Run()
        self.moments: list[Moment] = []  # With this machine's clock for both directions.
        self._script = script
        self._is_fast = is_fast
        self._patience_s = patience_s
        self._left_bytes = max_bytes
        self._places = {old_id: place for place, old_id in script.recorded.ids().items()}
        self._numbers = {reply.index: n for n, reply in enumerate(script.recorded.replies)}
        self._counts: dict[Direction, int] = {"in": 0, "out": 0}
        self._excused = Cue()  # How many of each the model has failed to give.
        self._stuck_reply = 0
        self._has_news = asyncio.Event()
        self._began_at = 0.0  # It moves on by however long an input is held past its time.

    async def play(self, call: Call, opening: events.Open) -> None:
        """A session that fails is a result too: its error is in `run.closed`."""
        self._began_at = monotonic()
        self._note(opening)
        try:
            await first_of(self._listen(call), self._send_all(call))
        except FleetError as error:
            self._note(events.Closed(events.Error.of(error)))
        else:
            self._note(events.Closed())

    async def _listen(self, call: Call) -> None:
        async for event in call:
            self._note(event)
            self._has_news.set()

    async def _send_all(self, call: Call) -> None:
        """It ends only by raising: it is the worker that closes a session."""
        if not await wait_up_to(self._has_news, _OPEN_DEADLINE_S):
            raise FleetError(Code.WORKER_LOST, "the worker did not open the session")
        for step in self._script.steps:
            await self._wait_for_turn(step)
            event = await self._translated(step.event)
            try:
                async with asyncio.timeout(_BUSY_PATIENCES * self._patience_s):
                    await call.send(event)
            except TimeoutError:
                raise FleetError(Code.STALL_TIMEOUT, "the model took no more input") from None
            self._note(event)
        recorded_s = self._script.steps[-1].at_s
        await self._wait(lambda: False, self._began_at + recorded_s)
        raise FleetError(Code.STALL_TIMEOUT, "the model did not finish within --patience")

    async def _wait_for_turn(self, step: Step) -> None:
        due_at, cue = self._began_at + step.at_s, step.cue
        await asyncio.sleep(0 if self._is_fast else max(due_at - monotonic(), 0))
        if self._has_reached(cue):
            return
        if not await self._wait(lambda: self._has_reached(cue), due_at):
            lacking = (wanted - had for wanted, had in zip(cue, Cue.at(self.run), strict=True))
            self._excused, self._stuck_reply = Cue(*map(max, self._excused, lacking)), cue.started
        self._began_at += max(monotonic() - due_at, 0)

    def _has_reached(self, cue: Cue) -> bool:
        run, excused = self.run, self._excused
        started = cue.started - excused.started
        if (
            run.greetings < cue.greetings - excused.greetings
            or len(run.replies) < started
            or run.ended_replies < cue.ended - excused.ended
        ):
            return False
        if started <= 0 or cue.started == self._stuck_reply:
            return True
        reply = run.replies[started - 1]
        return reply.status != UNFINISHED or reply.deltas >= cue.deltas

    async def _translated(self, event: Input) -> Input:
        """With this run's ids and indexes in place of the recorded run's."""
        if isinstance(event, events.Cancel) and event.index in self._numbers:
            number, replies = self._numbers[event.index], self.run.replies
            return replace(event, index=replies[number].index) if number < len(replies) else event
        named: list[str] = []

        def note_name(old_id: str) -> str:
            named.append(old_id)
            return old_id

        renamed(event, note_name)
        if not (places := {old: self._places[old] for old in named if old in self._places}):
            return event
        if not await self._wait(lambda: self.run.ids().keys() >= set(places.values())):
            self._places = {old: place for old, place in self._places.items() if old not in places}
        ids = self.run.ids()
        return renamed(event, lambda old: ids.get(places[old], old) if old in places else old)

    async def _wait(self, holds: Callable[[], bool], due_at: float = 0) -> bool:
        give_up_at = max(due_at, monotonic()) + _BUSY_PATIENCES * self._patience_s
        while not holds():
            self._has_news.clear()
            if monotonic() > give_up_at or not await wait_up_to(self._has_news, self._patience_s):
                return False
        return True

    def _note(self, event: Input | Output) -> None:
        self._left_bytes -= len(msgspec.msgpack.encode(event)) + _MOMENT_OVERHEAD_BYTES
        if self._left_bytes < 0:
            raise SetupError("the replay's events have outgrown --max-events-bytes")
        direction: Direction = "in" if isinstance(event, Input) else "out"
        self._counts[direction] += 1
        seq, now_us = self._counts[direction], time.time_ns() // 1000
        self.moments.append(Moment(direction=direction, seq=seq, written_us=now_us, event=event))
        self.run.note(self.moments[-1])
