"""One response: it ends exactly once, on whichever worker, and repeats nothing after a move."""

import asyncio
from collections import deque
from typing import Protocol

from msgspec import Struct, json

from duplexfleet.conversation import Summary
from duplexfleet.events import (
    Announcement,
    Content,
    Custom,
    Delta,
    Output,
    ResponseEnded,
    ResponseStatus,
    Text,
)


class Outlet(Protocol):
    """Where output goes: in a worker, the session's channel."""

    def post(self, event: Output) -> None: ...

    async def room(self) -> None: ...

    def hold(self) -> None:
        """Nothing that is posted from now on reaches the caller before a checkpoint is stored."""


class LastWords(Struct, frozen=True):
    """How another worker ends a response that it cannot go on with."""

    announcements: tuple[Announcement, ...] = ()
    summary: Summary | None = None


class Reporter:
    """Follows one response. It is called as each thing happens, with no wait in between, so what
    it records and announces is exactly what the caller gets, wherever a cancel lands."""

    def started(self, index: int) -> Summary | None:
        return None

    def sending(self, content: Content) -> None:
        pass

    def ended(self, status: ResponseStatus) -> Summary | None:
        return None

    def last_words(self) -> LastWords:
        """For a checkpoint. It changes nothing: the response usually goes on here."""
        return LastWords()


class Repeats:
    """The deltas that the caller got after the checkpoint, which a replay will make again.

    Media is counted exactly. Text may come out differently beside it, and is dropped until the
    media has caught up.
    """

    def __init__(self) -> None:
        self.are_text: deque[bool] = deque()

    def add(self, content: Content) -> None:
        self.are_text.append(isinstance(content, Text))

    @property
    def media(self) -> int:
        return self.are_text.count(False)

    def take(self, content: Content) -> bool:
        """Whether `content` is one of them."""
        expected = self.are_text
        if isinstance(content, Text):
            is_repeat = bool(expected)
            if is_repeat and expected[0]:
                expected.popleft()
            return is_repeat
        while expected:
            if not expected.popleft():
                return True
        return False


class Response:
    """Whatever is sent after its end is discarded."""

    def __init__(
        self, index: int, outlet: Outlet, in_progress: set["Response"], reporter: Reporter
    ) -> None:
        self.index = index
        self.producer: asyncio.Task[None] | None = None
        self.reporter = reporter
        self.is_aside = False
        self.repeats: Repeats | None = None  # Only if it goes on after a move.
        self._outlet = outlet
        self._in_progress = in_progress
        self._ended = asyncio.Event()
        in_progress.add(self)

    @property
    def is_open(self) -> bool:
        return not self._ended.is_set()

    async def send(self, *contents: Content) -> None:
        """Waits while the client is too far behind, which pauses whatever produces the content.

        Then it sends all of `contents` and returns, with no further wait.
        """
        checked = list(map(_checked, contents))
        await self._outlet.room()
        for content in checked if self.is_open else ():
            self.reporter.sending(content)
            if not (self.repeats and self.repeats.take(content)):
                self._outlet.post(Delta(self.index, content))

    def end(self, status: ResponseStatus = "completed", reason: str | None = None) -> None:
        if not self.is_open:
            return
        self._ended.set()
        self._in_progress.remove(self)
        self._outlet.post(ResponseEnded(self.index, status, reason, self.reporter.ended(status)))
        if self.producer is not None and self.producer is not asyncio.current_task():
            self.producer.cancel()

    async def ended(self) -> None:
        await self._ended.wait()


def _checked(content: Content) -> Content:
    """Here, what JSON cannot hold fails only its producer."""
    if isinstance(content, Custom):
        return Custom(content.modality, json.decode(json.encode(content.data)))
    return content
