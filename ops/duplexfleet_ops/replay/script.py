"""From a recording to what a replay sends, and when. No I/O here.

A caller reacts to what it gets. So each input has a cue: how far the model had come when it was
first sent. A cancel then lands at the same word, however fast the model or the replay is.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from msgspec.structs import replace

from duplexfleet import events
from duplexfleet.conversation import Item, Reference, Setup, ToolResult
from duplexfleet.errors import SetupError
from duplexfleet.events import AnySetup, Input
from duplexfleet.lockstep import LockstepSetup
from duplexfleet.recording.contents import Recording
from duplexfleet.video import VideoSetup
from duplexfleet_ops.replay.run import UNFINISHED, Run


class Cue(NamedTuple):
    greetings: int = 0
    started: int = 0
    ended: int = 0
    deltas: int = 0  # Of the response that started last.

    @classmethod
    def at(cls, run: Run) -> Self:
        deltas = run.replies[-1].deltas if run.replies else 0
        return cls(run.greetings, len(run.replies), run.ended_replies, deltas)


class Step(NamedTuple):
    at_s: float
    cue: Cue
    event: Input


@dataclass(frozen=True)
class Script:
    setup: AnySetup | None
    steps: list[Step]
    recorded: Run


def script_of(recording: Recording, is_fast: bool) -> Script:
    moments, recorded = recording.moments, Run()
    inputs = [moment for moment in moments if moment.direction == "in"]
    if not inputs or not isinstance(opening := inputs[0].event, events.Open):
        raise SetupError("the recording lacks the session's start, so it cannot be replayed")
    # A lockstep model speaks only while it hears, so its audio never waits for what it says.
    media_waits = is_fast and not isinstance(opening.setup, LockstepSetup)
    steps, at_s = [], 0.0
    for moment in moments:
        event = moment.event
        if not isinstance(event, events.Closed):
            at_s = (moment.unix_ms - inputs[0].unix_ms) / 1000
        if isinstance(event, events.Audio | events.Visual) and not media_waits:
            steps.append(Step(at_s, Cue(recorded.greetings), event))
        elif isinstance(event, Input) and event is not opening:
            steps.append(Step(at_s, Cue.at(recorded), event))
        recorded.note(moment)
    has_finished = any(isinstance(step.event, events.Finish) for step in steps)
    for event in _hanging_up(opening.setup, recorded, has_finished):
        steps.append(Step(at_s, Cue.at(recorded), event))
    settled = recorded.opened.setup if recorded.opened else None
    return Script(_setup(opening.setup, settled, is_fast), steps, recorded)


def _hanging_up(setup: AnySetup | None, recorded: Run, has_finished: bool) -> Iterator[Input]:
    """Most callers just go away. The replay closes properly, without causing more than they did."""
    for reply in recorded.replies:
        if reply.status == UNFINISHED:
            yield events.Cancel(reply.index)
    if not has_finished:
        if isinstance(setup, Setup):
            yield events.ClearAudio()
        yield events.Finish()


def _setup(asked: AnySetup | None, settled: AnySetup | None, is_fast: bool) -> AnySetup | None:
    """What the caller asked for, and the seeds that the worker drew. Defaults are the new one's."""
    match asked, settled:
        case LockstepSetup() as call, LockstepSetup(text_seed=text_seed, audio_seed=audio_seed):
            is_live = call.is_live and not is_fast  # Else it would drop what comes too fast.
            return call.but(text_seed=text_seed, audio_seed=audio_seed, is_live=is_live)
        case VideoSetup() as video, VideoSetup(seed=seed):
            return video.but(seed=seed)
    return asked


def renamed(event: Input, rename: Callable[[str], str]) -> Input:
    """The event with each id that it refers to passed through `rename`."""

    def item(old: Item) -> Item:
        return old.but(call_id=rename(old.call_id)) if isinstance(old, ToolResult) else old

    match event:
        case (
            events.RetrieveItem(item_id)
            | events.DeleteItem(item_id)
            | events.TruncateItem(item_id)
            | events.PlaybackAck(item_id=str() as item_id)
        ):
            return replace(event, item_id=rename(item_id))
        case events.CreateItem(created, after):
            return replace(event, item=item(created), after=after and rename(after))
        case events.Respond(items=tuple() as items):
            named = (
                Reference(rename(i.id)) if isinstance(i, Reference) else item(i) for i in items
            )
            return replace(event, items=tuple(named))
    return event
