"""One response: it ends exactly once, on whichever worker, and repeats nothing after a move."""

import asyncio
from collections import deque
from collections.abc import Iterable
from typing import Protocol

from msgspec import Struct, json
from msgspec.structs import astuple

from duplexfleet.conversation import Summary
from duplexfleet.events import (
    Announcement,
    Audio,
    Content,
    Custom,
    Delta,
    Output,
    ResponseEnded,
    ResponseStatus,
    Text,
)
from duplexfleet.timing.turn import FIRST_AUDIO
from duplexfleet_workers.sdk.stopwatch import Stopwatch


class OutputSink(Protocol):
    """Where a session's output goes. In a worker, that is the session's channel."""

    def post(self, event: Output) -> None: ...

    async def wait_for_room(self) -> None: ...

    def defer_later_events(self) -> None:
        """Nothing that is posted from now on reaches the caller before a checkpoint is stored."""

    def prepare_for_event(self, size_bytes: int) -> None:
        """Called just after a wait, before an event is posted. It may take a checkpoint."""


class MoveEnding(Struct, frozen=True):
    """What a successor sends to end a response that does not survive a move, whether after a crash
    or in a drain. It is a stored format."""

    announcements: tuple[Announcement, ...] = ()
    summary: Summary | None = None


class ResponseObserver:
    """A model's hooks into one response. The default does nothing.

    Each hook is called just as its event is posted, with no wait in between. So what an observer
    records and announces is exactly what the caller gets, wherever a cancel lands.
    """

    # With True, only a `Cancel` that names the response's index ends it.
    ignores_general_cancel = False

    def started(self, index: int) -> Summary | None:
        return None

    def sending(self, content: Content) -> None:
        pass

    def ended(self, status: ResponseStatus) -> Summary | None:
        return None

    def move_ending(self) -> MoveEnding:
        """Called for each checkpoint. It must change nothing, since the response goes on here."""
        return MoveEnding()


class DeltasToSkip:
    """The deltas that the last worker sent after its checkpoint. A successor makes them again as it
    replays the input, and must leave them out.

    It remembers only whether each delta was text. Any other counts as media here, and is counted
    exactly, so that no audio is repeated or lost. The text beside it may come out differently in
    the replay, and is dropped until the media has caught up.
    """

    def __init__(self, are_text: Iterable[bool] = ()) -> None:
        self.are_text = deque(are_text)  # For each delta, in order: True for text, False for media.

    def add(self, content: Content) -> None:
        self.are_text.append(isinstance(content, Text))

    @property
    def media_count(self) -> int:
        return self.are_text.count(False)

    def skip_if_sent(self, content: Content) -> bool:
        """Return whether `content` was sent already, and strike it off."""
        expected = self.are_text
        if isinstance(content, Text):
            is_repeat = bool(expected)
            if is_repeat and expected[0]:
                expected.popleft()
            return is_repeat
        while expected:
            if not expected.popleft():  # Text that the replay did not make is passed over.
                return True
        return False


class Response:
    """A stream of deltas with exactly one terminal event. `Session` makes it.

    It may be ended at any wait, by a cancel or a failure. What is sent after that is discarded
    without an error, and the task that `Session.respond` started for it is cancelled.
    """

    def __init__(
        self,
        index: int,
        sink: OutputSink,
        in_progress: set["Response"],
        observer: ResponseObserver,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        self.index = index
        self.producer: asyncio.Task[None] | None = None
        self.observer = observer
        self.survives_move = False  # With False, a move cancels it.
        self.deltas_to_skip = DeltasToSkip()  # It is empty, except just after a move.
        self._sink = sink
        self._stopwatch = stopwatch  # Until the first audio. A response that has moved has none.
        self._has_sent = False
        self._in_progress = in_progress
        self._ended = asyncio.Event()
        in_progress.add(self)

    @property
    def is_open(self) -> bool:
        return not self._ended.is_set()

    async def send(self, *contents: Content) -> None:
        """Wait while the client is too far behind, which pauses whatever produces the content.

        Then send all of `contents` and return, with no further wait.
        """
        checked = list(map(_checked, contents))
        await self._sink.wait_for_room()
        self._sink.prepare_for_event(sum(map(_size_bytes, checked)))
        for content in checked if self.is_open else ():
            self.observer.sending(content)
            if not self.deltas_to_skip.skip_if_sent(content):
                self._sink.post(self._delta(content))

    def end(self, status: ResponseStatus = "completed", reason: str | None = None) -> None:
        if not self.is_open:
            return
        self._ended.set()
        self._in_progress.remove(self)
        stages_ms = self._stopwatch.read_ms() if self._stopwatch and not self._has_sent else None
        summary = self.observer.ended(status)
        self._sink.post(ResponseEnded(self.index, status, reason, summary, stages_ms))
        if self.producer is not None and self.producer is not asyncio.current_task():
            self.producer.cancel()

    async def ended(self) -> None:
        await self._ended.wait()

    def _delta(self, content: Content) -> Delta:
        """The first delta and the first audio also tell the gateway where the wait has gone."""
        stopwatch, is_audio = self._stopwatch, isinstance(content, Audio)
        if stopwatch is None or (self._has_sent and not is_audio):
            return Delta(self.index, content)
        if is_audio:  # A model that begins with sound has had no token to wait for.
            stopwatch.stage, self._stopwatch = FIRST_AUDIO, None
        self._has_sent, stages_ms = True, stopwatch.read_ms()
        stopwatch.begin(FIRST_AUDIO)
        return Delta(self.index, content, stages_ms, input_at_us=stopwatch.input_at_us)


def _size_bytes(content: Content) -> int:
    """Roughly. It only has to tell a large delta from a small one."""
    if isinstance(content, Audio):
        return len(content.data)
    if isinstance(content, Custom):
        return len(json.encode(content.data))
    return sum(len(value) for value in astuple(content) if isinstance(value, bytes | str))


def _checked(content: Content) -> Content:
    """Make custom data plain JSON values. Data that cannot be raises here, in its producer, and not
    later in the gateway, where it would end the session. msgspec does it because plug-ins rely on
    the types that it can write, such as bytes, sets and dates."""
    if isinstance(content, Custom):
        return Custom(content.modality, json.decode(json.encode(content.data)))
    return content
