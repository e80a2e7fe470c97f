"""What came of one run of a session, recorded or replayed. No I/O here."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from duplexfleet import events
from duplexfleet.conversation import Item, Message, ToolCall
from duplexfleet.moments import Moment
from duplexfleet.timeline import Waits

UNFINISHED = "unfinished"


class Place(NamedTuple):
    """Where a worker made an id up. It is the same in two runs, though the id is not."""

    reply: int | None
    kind: str
    number: int


@dataclass
class Reply:
    """One response."""

    index: int
    status: str = UNFINISHED
    reason: str | None = None
    first_output_ms: float | None = None
    deltas: int = 0
    audio_ms: float = 0
    opaque_audio_bytes: int = 0
    video_frames: int = 0
    items: list[Item] = field(default_factory=list)
    media_hash: "hashlib._Hash" = field(default_factory=hashlib.sha256)
    _words: list[str] = field(default_factory=list)
    _call_id: str | None = None

    @property
    def text(self) -> str:
        """With its tool calls, and its custom output as JSON."""
        return "".join(self._words)

    def add(self, content: events.Content) -> None:
        self.deltas += 1
        match content:
            case events.Text(text):
                self._words.append(text)
            case events.CallDelta(call_id, name, arguments):
                self._words.append(f"<call {name}> " * (call_id != self._call_id) + arguments)
                self._call_id = call_id
            case events.Custom(modality, data):
                self._words.append(f"<{modality}> {msgspec.json.encode(data).decode()}")
            case events.Audio(data, layout):
                self.audio_ms += layout.duration_ms(len(data)) if layout else 0
                self.opaque_audio_bytes += 0 if layout else len(data)
                self.media_hash.update(data)
            case events.VideoChunk(data=data, frames=frames):
                self.video_frames += frames
                self.media_hash.update(data)


class Run:
    def __init__(self, moments: Iterable[Moment] = ()) -> None:
        self.opened: events.Opened | None = None
        self.closed: events.Closed | None = None
        self.greetings = 0  # Each says that the model is ready for input.
        self.replies: list[Reply] = []  # Without those that a move cancelled and made again.
        self.transcripts: list[str] = []
        self.errors: list[str] = []
        self.dropped = 0
        self._open_replies: dict[int, Reply] = {}
        self._items: list[Item] = []  # Those of no response.
        self._waits = Waits()
        for moment in moments:
            self.note(moment)

    @property
    def ended_replies(self) -> int:
        return len(self.replies) - len(self._open_replies)

    def note(self, moment: Moment) -> None:
        wait_ms = self._waits.ended_by(moment)
        match event := moment.event:
            case events.Opened():
                self.opened, self.greetings = event, self.greetings + 1
            case events.Primed():
                self.greetings += 1
            case events.ResponseStarted(index):
                self.replies.append(self._open_replies.setdefault(index, Reply(index)))
            case events.Delta(index, content) if reply := self._open_replies.get(index):
                reply.first_output_ms = reply.first_output_ms if reply.deltas else wait_ms
                reply.add(content)
            case events.ResponseEnded(index) if reply := self._open_replies.pop(index, None):
                reply.status, reply.reason = event.status, event.reason
                if event.reason == events.MOVED:
                    self.replies.remove(reply)
            case events.ItemAdded(item, index=index):
                reply = None if index is None else self._open_replies.get(index)
                (reply.items if reply else self._items).append(item)
            case events.TranscriptDone(text=text):
                self.transcripts.append(text)
            case events.Error(code) | events.TranscriptFailed(error=events.Error(code)):
                self.errors.append(code)
            case events.Dropped(count=count):
                self.dropped += count
            case events.Closed():
                self.closed = event

    def ids(self) -> dict[Place, str]:
        found = dict(_ids(None, self._items))
        for number, reply in enumerate(self.replies):
            found.update(_ids(number, reply.items))
        return found


def _ids(reply: int | None, items: Iterable[Item]) -> Iterator[tuple[Place, str]]:
    counts: Counter[str] = Counter()
    for item in items:
        kind = item.role if isinstance(item, Message) else type(item).__name__
        counts[kind] += 1
        yield Place(reply, kind, counts[kind]), item.id
        if isinstance(item, ToolCall):
            yield Place(reply, "call_id", counts[kind]), item.call_id
