"""Turning one response's content into items of the conversation."""

from collections.abc import Callable
from dataclasses import asdict
from time import monotonic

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
from duplexfleet_workers.models.voice.conversation.history import (
    ConversationHistory,
    HistoryEntry,
    Playback,
)
from duplexfleet_workers.models.voice.reply_model import Meter
from duplexfleet_workers.sdk.batching import in_background
from duplexfleet_workers.sdk.response import MoveEnding, ResponseObserver
from duplexfleet_workers.sdk.session import Session

_MIN_LEAD_S = 0.5  # With less audio than this left to play, a caller may soon hear a gap.
# More speech is due this long before the caller runs out. A long clause takes over a second to
# write and to speak, and may first have to wait for another caller's.
_WANTED_LEAD_S = 2.5


class ResponseTracker(ResponseObserver):
    """Builds one response's items from the content that is sent, and announces each item.

    It owns the response's `Meter` and its entries, of which only the last can be unfinished. Unless
    the response is out of band, the entries are in the history too. The session calls it just as
    each piece is sent, so after a cancel or a failure the history holds exactly what the caller was
    sent.
    """

    def __init__(
        self,
        session: Session,
        history: ConversationHistory,
        request: Respond,
        setup: Setup,
        notices: tuple[Notice, ...],
        on_end: Callable[["ResponseTracker"], None],
    ) -> None:
        self.request = request
        self.ignores_general_cancel = request.is_aside
        self.setup = setup
        self.meter = Meter()
        self.entries: list[HistoryEntry] = []
        # By the clock, for a caller who plays each piece of audio as soon as it can.
        self.first_audio_at: float | None = None
        self.plays_until = 0.0
        self._session = session
        self._history = history
        self._on_end = on_end
        self._index = 0
        self._has_live_caller = not (request.is_aside or in_background.get())
        self._began_at = monotonic()
        # The response's items go after the last item that it answers, even if the caller adds more
        # while it is being generated.
        self._after_id = history.last_id or ""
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
    def silence_s(self) -> float:
        """How long a caller who plays this response has had nothing to play, since it began."""
        if self.request.is_aside or not self.setup.speaks:
            return 0.0
        return max(monotonic() - self._began_at - self.audio_ms / 1000, 0.0)

    @property
    def unplayed_s(self) -> float:
        """How much of the audio that was sent the caller has yet to play."""
        playbacks = [entry.playback for entry in self.entries if entry.playback]
        if not playbacks or playbacks[-1].is_over:
            return 0.0
        return max(self.plays_until - monotonic(), 0.0)

    @property
    def is_awaited(self) -> bool:
        """Whether a caller is waiting for its first output, or is about to run out of its audio."""
        if not self._has_live_caller:
            return False
        return self.unplayed_s < _MIN_LEAD_S if self.setup.speaks else not self.entries

    @property
    def has_completed_tool_call(self) -> bool:
        return any(isinstance(entry.item, ToolCall) for entry in self.entries[:-1])

    def due_at(self) -> float | None:
        """Once it plays: when the stages should work on it, by `monotonic`, to leave no gap."""
        return self.plays_until - _WANTED_LEAD_S if self.first_audio_at else None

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
                self.first_audio_at = self.first_audio_at or monotonic()
                self.plays_until = max(self.plays_until, monotonic()) + duration_ms / 1000

    def ended(self, status: ResponseStatus) -> Summary:
        is_cut_short = self.meter.is_cut_short and status == "completed"
        if status != "completed" and self.entries and (playback := self.entries[-1].playback):
            playback.cut(playback.sent_ms)
        self._end_item("completed" if status == "completed" and not is_cut_short else "incomplete")
        self._on_end(self)
        return self._summary_of([entry.item for entry in self.entries], is_cut_short)

    def move_ending(self) -> MoveEnding:
        """What a successor announces to end this response.

        It closes the unfinished item and deletes it, because the checkpoint leaves that item out.
        """
        items = [entry.item for entry in self.entries]
        announcements: list[Announcement] = []
        for entry in self.entries[-1:]:
            items[-1] = item = entry.item.but(status="incomplete")
            announcements.append(ItemDone(item, self._history.previous_id(entry), self._index))
            if entry in self._history.entries:
                announcements.append(ItemDeleted(item.id))
        return MoveEnding(tuple(announcements), self._summary_of(items, is_cut_short=False))

    def _summary_of(self, items: list[Item], is_cut_short: bool) -> Summary:
        counts = asdict(self.meter)
        del counts["is_cut_short"]
        return self._summary.but(
            items=tuple(items), usage=Usage(**counts), is_cut_short=is_cut_short, notices=()
        )

    def _entry_for(self, content: Content) -> HistoryEntry:
        """The last entry if `content` continues it, or else a new one."""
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
        self.entries.append(entry := HistoryEntry(item, playback))
        if not self.request.is_aside:
            for item_id in self._history.insert(entry, self._after_id):
                self._session.announce(ItemDeleted(item_id))
            self._after_id = item.id
        self._session.announce(ItemAdded(item, self._history.previous_id(entry), self._index))

    def _end_item(self, status: ItemStatus) -> None:
        if self.entries:
            entry = self.entries[-1]
            entry.item = item = entry.item.but(status=status)
            self._session.announce(ItemDone(item, self._history.previous_id(entry), self._index))
