"""One response's items: what is sent is entered in the conversation and announced."""

from collections.abc import Callable
from dataclasses import asdict

from duplexfleet.conversation import (
    Item,
    ItemStatus,
    Message,
    Notice,
    Setup,
    Speech,
    Summary,
    ToolCall,
    Usage,
    new_id,
)
from duplexfleet.events import (
    Announcement,
    Audio,
    CallDelta,
    Content,
    ItemAdded,
    ItemDeleted,
    ItemDone,
    Respond,
    ResponseStatus,
    Text,
)
from duplexfleet_workers.models.voice.history import Entry, History, Playback
from duplexfleet_workers.models.voice.replies.seam import Meter
from duplexfleet_workers.runtime.response import LastWords, Reporter
from duplexfleet_workers.runtime.session import Session


class Answer(Reporter):
    def __init__(
        self,
        session: Session,
        history: History,
        request: Respond,
        setup: Setup,
        notices: tuple[Notice, ...],
        on_end: Callable[["Answer"], None],
    ) -> None:
        self.request = request
        self.setup = setup
        self.meter = Meter()
        self.entries: list[Entry] = []
        self._session = session
        self._history = history
        self._on_end = on_end
        self._index = 0
        # It follows what it answers, even if the caller adds more while it is being made.
        self._after = history.last_id or ""
        self._summary = Summary(
            request.is_aside,
            setup.speaks,
            setup.output_format,
            setup.voice,
            setup.max_output_tokens,
            request.metadata,
            notices,
        )

    @property
    def audio_ms(self) -> float:
        return sum(entry.playback.sent_ms for entry in self.entries if entry.playback)

    @property
    def has_made_a_call(self) -> bool:
        return any(isinstance(entry.item, ToolCall) for entry in self.entries[:-1])

    def started(self, index: int) -> Summary:
        self._index = index
        return self._summary

    def sending(self, content: Content) -> None:
        entry = self._entry_for(content)
        match entry.item, content:
            case ToolCall() as call, CallDelta(arguments=arguments):
                entry.item = call.but(arguments=call.arguments + arguments)
            case Message(speech=None) as message, Text(text):
                entry.item = message.but(text=message.text + text)
            case Message() as message, Text(text):
                entry.item = message.but(speech=Speech(message.words + text))
            case Message() as message, Audio(data) if entry.playback:
                duration_ms = self.setup.output_format.duration_ms(len(data))
                entry.playback.add(duration_ms, len(message.words))

    def ended(self, status: ResponseStatus) -> Summary:
        is_cut_short = self.meter.is_cut_short and status == "completed"
        if status != "completed" and self.entries and (playback := self.entries[-1].playback):
            playback.cut(playback.sent_ms)
        self._end_item("completed" if status == "completed" and not is_cut_short else "incomplete")
        self._on_end(self)
        return self._summary_of([entry.item for entry in self.entries], is_cut_short)

    def last_words(self) -> LastWords:
        """The unfinished item is closed and deleted, since a checkpoint's history leaves it out."""
        items = [entry.item for entry in self.entries]
        words: list[Announcement] = []
        for entry in self.entries[-1:]:
            items[-1] = item = entry.item.but(status="incomplete")
            words.append(ItemDone(item, self._history.previous_id(entry), self._index))
            if entry in self._history.entries:
                words.append(ItemDeleted(item.id))
        return LastWords(tuple(words), self._summary_of(items, is_cut_short=False))

    def _summary_of(self, items: list[Item], is_cut_short: bool) -> Summary:
        counts = asdict(self.meter)
        del counts["is_cut_short"]
        return self._summary.but(
            items=tuple(items), usage=Usage(**counts), is_cut_short=is_cut_short, notices=()
        )

    def _entry_for(self, content: Content) -> Entry:
        match self.entries[-1].item if self.entries else None, content:
            case (Message(), Text() | Audio()):
                pass
            case ToolCall() as call, CallDelta(call_id) if call.call_id == call_id:
                pass
            case _, CallDelta(call_id, name):
                self._begin_item(ToolCall(new_id("item"), call_id, name, status="in_progress"))
            case _:
                speech = Speech("") if self.setup.speaks else None
                playback = Playback(self.setup.speed) if self.setup.speaks else None
                message = Message(new_id("item"), "assistant", "", speech, "in_progress")
                self._begin_item(message, playback)
        return self.entries[-1]

    def _begin_item(self, item: Item, playback: Playback | None = None) -> None:
        self._end_item("completed")
        self.entries.append(entry := Entry(item, playback))
        if not self.request.is_aside:
            for item_id in self._history.insert(entry, self._after):
                self._session.announce(ItemDeleted(item_id))
            self._after = item.id
        self._session.announce(ItemAdded(item, self._history.previous_id(entry), self._index))

    def _end_item(self, status: ItemStatus) -> None:
        if self.entries:
            entry = self.entries[-1]
            entry.item = item = entry.item.but(status=status)
            self._session.announce(ItemDone(item, self._history.previous_id(entry), self._index))
