"""What has passed between a client and its session, and what is still to be sent. No I/O here.

Each method is one whole step. So a checkpoint, which is taken between steps, always agrees with the
frames that have been numbered and the events that have been posted.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from time import monotonic

import msgspec

from duplexfleet.errors import SERVERS_FAULT, Code, FleetError
from duplexfleet.events import Closed, Error, Finish, Input, Output, ResponseEnded
from duplexfleet.limits import KIB
from duplexfleet_gateway.connection import Frame, check_size
from duplexfleet_gateway.dialects.base import Dialect, Reply
from duplexfleet_gateway.dialects.fields import as_json
from duplexfleet_gateway.journal import Journal
from duplexfleet_gateway.rules import Activity

CHECKPOINT_VERSION = 1

# Output waits in Redis, so little need wait here. The rest of the room is for replies, since input
# has to go on while a client is not reading.
_MAX_OUTPUT_FRAMES, _MAX_OUTPUT_BYTES = 64, 256 * KIB
_MAX_FRAMES = 1024


class _EarlyReply(msgspec.Struct, tag=True):
    text: str


class _State(msgspec.Struct):
    version: int
    inputs_received: int
    last_seq: int
    is_open: bool
    responses: set[int]
    is_greeted: bool
    early: list[Error | _EarlyReply]
    has_finished: bool
    outcome: Closed | None


class Exchange:
    def __init__(self, dialect: Dialect, activity: Activity, max_message_bytes: int) -> None:
        self.journal: Journal | None = None  # If the session is resumable.
        self.unsent: deque[Frame] = deque()
        self.inputs_received = 0
        self.has_finished = False
        self.outcome: Closed | None = None
        self._dialect = dialect
        self._activity = activity
        self._max_message_bytes = max_message_bytes
        self._unsent_bytes = 0
        self._is_greeted = False
        self._early: list[Error | Reply] = []  # They wait for the greeting.

    @property
    def has_room_for_output(self) -> bool:
        return len(self.unsent) < _MAX_OUTPUT_FRAMES and self._unsent_bytes < _MAX_OUTPUT_BYTES

    @property
    def has_room_for_replies(self) -> bool:
        return len(self.unsent) + len(self._early) < _MAX_FRAMES

    def from_client(self, frame: Frame) -> list[Input]:
        self.inputs_received += 1
        inputs: list[Input] = []
        if self.has_finished:  # We read on only to notice a disconnect.
            return inputs
        try:
            check_size(frame, self._max_message_bytes)
            for event in self._dialect.decode(frame):
                if isinstance(event, Reply):
                    self.reply(event)
                else:
                    inputs.append(event)
                    self.has_finished |= isinstance(event, Finish)
        except FleetError as error:
            self.reply(Error.of(error))
        return inputs

    def reply(self, reply: Error | Reply) -> None:
        if not self._is_greeted:
            self._early.append(reply)
        elif isinstance(reply, Reply):
            self.queue([reply.frame])
        else:
            self.from_worker(reply)

    def from_worker(self, event: Output) -> None:
        self.queue(self._dialect.encode(event))
        self._activity.note(event)
        if not self._is_greeted and isinstance(event, self._dialect.greets_at):
            self._is_greeted = True
            while self._early:
                self.reply(self._early.pop(0))

    def conclude(self, error: Error | None) -> None:
        """Queue the events that the client is still owed."""
        if self.outcome is not None:
            return
        self.outcome = Closed(error)
        if error is not None:
            self.from_worker(error)
        for index in sorted(self._activity.responses):
            self.from_worker(ResponseEnded(index, "failed", error.code if error else None))
        self.from_worker(self.outcome)

    def close_frame(self, admitted: bool) -> tuple[int, str]:
        error = self.outcome.error if self.outcome else None
        if error is not None and not self._activity.is_open and error.code not in SERVERS_FAULT:
            admitted = False  # To the caller it is all one whether gateway or worker refused it.
        return self._dialect.close_frame(error, admitted)

    def queue(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            if self.journal is not None:
                frame = self.journal.add(frame, self.inputs_received, monotonic())
            self.unsent.append(frame)
            self._unsent_bytes += len(frame)

    def sent(self) -> None:
        self._unsent_bytes -= len(self.unsent.popleft())

    def trim_journal(self, acknowledged_seq: int = 0) -> None:
        if journal := self.journal:
            journal.trim(journal.last_seq - len(self.unsent), monotonic(), acknowledged_seq)

    def checkpoint_changes(self) -> dict[str, bytes | None]:
        assert self.journal is not None
        self.trim_journal()
        early = [e if isinstance(e, Error) else _EarlyReply(str(e.frame)) for e in self._early]
        state = _State(
            CHECKPOINT_VERSION,
            self.inputs_received,
            self.journal.last_seq,
            self._activity.is_open,
            self._activity.responses,
            self._is_greeted,
            early,
            self.has_finished,
            self.outcome,
        )
        parts = {"exchange": msgspec.msgpack.encode(state), "dialect": self._dialect.checkpoint()}
        return self.journal.take_changes() | parts

    def restore(self, parts: Mapping[str, bytes], received_seq: int, token: str) -> Frame:
        """Queue what the client has missed, and return the message that comes before it."""
        if (version := msgspec.msgpack.decode(parts["exchange"])["version"]) != CHECKPOINT_VERSION:
            message = f"this gateway cannot read a checkpoint of version {version}"
            raise FleetError(Code.INVALID_SESSION_RESUME, message)
        state = msgspec.msgpack.decode(parts["exchange"], type=_State)
        journal = Journal()
        self.queue(journal.restore(parts, state.last_seq, received_seq, monotonic()))
        self.journal = journal
        self._dialect.restore(parts["dialect"])
        self.inputs_received, self.has_finished = state.inputs_received, state.has_finished
        self._activity.is_open, self._activity.responses = state.is_open, state.responses
        self._is_greeted, self.outcome = state.is_greeted, state.outcome
        self._early = [e if isinstance(e, Error) else Reply(e.text) for e in state.early]
        return as_json(self._dialect.resumed(token) | {"inputs_received": self.inputs_received})
