"""The items of one conversation, as the caller heard them. No I/O here."""

import numpy as np
from msgspec import Struct

from duplexfleet.conversation import Item, Message, Speech, ToolCall
from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet.limits import KIB
from duplexfleet_workers.models.voice.conversation.pictures import RecentPictures, is_empty
from duplexfleet_workers.models.voice.prompt import text_of
from duplexfleet_workers.models.voice.vad.frontend import MAX_RECORDED_BYTES

MAX_ITEMS = 1024
MAX_CHARS = 512 * KIB

# Some models send text long before they speak it. This bound on the rate of speech keeps such text
# from counting as heard.
_FASTEST_CHARS_PER_S = 22


class Playback(Struct):
    """Where the words of a spoken reply lie in its audio, and how much of that was heard."""

    speed: float = 1.0
    # Pairs of (milliseconds of audio sent, characters of text sent by then).
    marks: list[tuple[float, int]] = []
    cut_ms: float | None = None  # Where a cancel or a truncation has ended the audio for good.
    played_ms: float | None = None  # The caller's latest `playback.ack`, which may still rise.

    @property
    def sent_ms(self) -> float:
        return self.marks[-1][0] if self.marks else 0.0

    @property
    def is_over(self) -> bool:
        """Whether the audio has been cut, or the caller has reported playing all of it."""
        return self.cut_ms is not None or (self.played_ms or 0) + 1 >= self.sent_ms

    def add(self, duration_ms: float, chars_so_far: int) -> None:
        mark = self.sent_ms + duration_ms, chars_so_far
        if self.marks and self.marks[-1][1] == chars_so_far:
            self.marks.pop()
        self.marks.append(mark)

    def cut(self, at_ms: float) -> None:
        self.cut_ms = at_ms if self.cut_ms is None else min(at_ms, self.cut_ms)

    def heard(self, text: str, is_all_sent: bool) -> str:
        """The whole words of `text` that the caller has heard, interpolated between the marks."""
        limits = [limit for limit in (self.cut_ms, self.played_ms) if limit is not None]
        heard_ms = min(limits, default=0) + 1  # Callers count in whole milliseconds.
        if not limits or (is_all_sent and heard_ms >= self.sent_ms):
            return text
        times_ms, counts = zip((0.0, 0), *self.marks, strict=True)
        at_most = heard_ms / 1000 * _FASTEST_CHARS_PER_S * self.speed
        chars = int(min(np.interp(heard_ms, times_ms, counts), at_most))
        while 0 < chars < len(text) and all(map(_is_in_a_word, text[chars - 1 : chars + 1])):
            chars -= 1
        return text[:chars].rstrip()


def _is_in_a_word(char: str) -> bool:
    return (char.isalnum() or char in "'\u2019") and char < "\u2e80"  # CJK has no spaces.


class HistoryEntry(Struct, eq=False):
    """An item of the conversation. It has a `playback` if the assistant spoke it."""

    item: Item
    playback: Playback | None = None

    @property
    def as_heard(self) -> Item:
        """The item, with a spoken reply's transcript cut to what the caller has heard."""
        item = self.item
        if self.playback is None or not isinstance(item, Message):
            return item
        return item.but(speech=Speech(self.playback.heard(item.words, item.status == "completed")))

    @property
    def is_wholly_heard(self) -> bool:
        """Whether it is a finished message, of which the caller has missed no word."""
        item = self.item
        is_finished = isinstance(item, Message) and item.status == "completed"
        return is_finished and text_of(self.as_heard).strip() == text_of(item).strip()

    @property
    def is_partly_heard(self) -> bool:
        is_cut = self.playback is not None and not self.is_wholly_heard
        return is_cut and bool(text_of(self.as_heard).strip())


class ConversationHistory:
    """A conversation's items in order, and the audio of its newest spoken turns.

    Both are bounded, and the oldest go first. A method that is given an unknown item or an
    impossible position raises `FleetError`, and changes nothing.
    """

    def __init__(self) -> None:
        self.entries: list[HistoryEntry] = []
        self.recordings: dict[str, bytes] = {}  # 16 kHz PCM by item id, oldest first.
        self.pictures = RecentPictures()
        # True if a move has dropped the newest spoken reply, which was unfinished. The caller may
        # still be playing it, so a `playback.ack` that names no item is ignored: it would cut an
        # earlier reply instead.
        self.has_lost_last_speech = False
        # The unfinished items that the latest moves have dropped. A client that is still playing
        # one truncates it when the caller speaks, and an error for that would end Pipecat's call.
        self.lost_item_ids: list[str] = []

    @property
    def last_id(self) -> str | None:
        return self.entries[-1].item.id if self.entries else None

    def find(self, item_id: str) -> HistoryEntry | None:
        return next((entry for entry in reversed(self.entries) if entry.item.id == item_id), None)

    def get(
        self, item_id: str, code: Code = Code.ITEM_NOT_FOUND, field: str = "item_id"
    ) -> HistoryEntry:
        if entry := self.find(item_id):
            return entry
        message = f"the conversation has no item with the id {excerpt(item_id)}"
        raise FleetError(code, message, field)

    def has_tool_call(self, call_id: str) -> bool:
        return any(isinstance(e.item, ToolCall) and e.item.call_id == call_id for e in self.entries)

    def previous_id(self, entry: HistoryEntry) -> str | None:
        at = self.entries.index(entry) if entry in self.entries else 0
        return self.entries[at - 1].item.id if at else None

    def insert(self, entry: HistoryEntry, after: str | None = None) -> list[str]:
        """Add `entry`, and return the ids of the old items that were dropped to make room.

        `after` is an id, or "" for the start. With none, or one that is gone, the entry goes last.
        Empty messages are dropped first, and system messages only when nothing else is left.
        """
        anchor = self.find(after) if after else None
        at = self.entries.index(anchor) + 1 if anchor else 0 if after == "" else len(self.entries)
        self.entries.insert(at, entry)
        self.has_lost_last_speech &= entry.playback is None
        chars = sum(len(text_of(e.item)) for e in self.entries)
        dropped = []
        while len(self.entries) > 1 and (len(self.entries) > MAX_ITEMS or chars > MAX_CHARS):
            oldest = min((e for e in self.entries if e is not entry), key=_worth)
            chars -= len(text_of(oldest.item))
            dropped.append(oldest.item.id)
            self.delete(oldest.item.id)
        return dropped

    def entries_after_turn(self, item_id: str, transcript: str) -> list[HistoryEntry]:
        """What `entries` would be once a spoken turn was added. This changes nothing."""
        copy = ConversationHistory()
        copy.entries = list(self.entries)
        copy.insert(HistoryEntry(Message(item_id, "user", "", Speech())))
        copy.set_transcript(item_id, transcript)
        return copy.entries

    def delete(self, item_id: str) -> None:
        self.entries.remove(self.get(item_id, Code.ITEM_DELETE_INVALID_ITEM_ID))
        self.recordings.pop(item_id, None)
        self.pictures.forget(item_id)

    def record(self, item_id: str, pcm: bytes) -> None:
        self.recordings[item_id] = pcm
        while sum(map(len, self.recordings.values())) > MAX_RECORDED_BYTES:
            del self.recordings[next(iter(self.recordings))]

    def set_transcript(self, item_id: str, text: str) -> None:
        if (entry := self.find(item_id)) and isinstance(entry.item, Message):
            entry.item = entry.item.but(speech=Speech(text))

    def truncate(self, item_id: str, audio_end_ms: int) -> None:
        if item_id in self.lost_item_ids:
            return
        playback = _playback_of(self.get(item_id, Code.ITEM_TRUNCATE_INVALID_ITEM_ID))
        length_ms = playback.sent_ms if playback.cut_ms is None else playback.cut_ms
        if audio_end_ms > length_ms + 1:
            message = (
                f"audio_end_ms is {audio_end_ms}, but the item has {length_ms:.0f} ms of audio"
            )
            raise FleetError(Code.INVALID_EVENT, message, "audio_end_ms")
        playback.cut(audio_end_ms)

    def acknowledge(self, item_id: str | None, played_ms: int) -> None:
        if item_id in self.lost_item_ids or (self.has_lost_last_speech and not item_id):
            return
        spoken = (entry.item.id for entry in reversed(self.entries) if entry.playback)
        if item_id := item_id or next(spoken, None):
            _playback_of(self.get(item_id)).played_ms = played_ms


def _playback_of(entry: HistoryEntry) -> Playback:
    if entry.playback is None:
        message = "the item is not one that the assistant has spoken"
        raise FleetError(Code.INVALID_EVENT, message, "item_id")
    return entry.playback


def _worth(entry: HistoryEntry) -> int:
    """A camera adds an empty message every second, which must not push the caller's words out."""
    if not isinstance(entry.item, Message) or entry.item.role == "assistant":
        return 1
    return 0 if is_empty(entry.item) else 2 if entry.item.role == "system" else 1
