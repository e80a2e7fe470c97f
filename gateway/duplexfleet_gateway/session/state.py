"""What has passed between a client and its session, and what is still to be sent. No I/O here."""

from collections import deque
from collections.abc import Iterable, Mapping
from time import monotonic

import msgspec

from duplexfleet import json
from duplexfleet.errors import SERVER_FAULTS, Code, FleetError
from duplexfleet.events import Closed, Error, Finish, Input, Output, ResponseEnded, TruncateItem
from duplexfleet.limits import KIB
from duplexfleet_gateway.dialects.base import Dialect, DirectReply
from duplexfleet_gateway.dialects.playout import AudioDue, PlayoutCommand
from duplexfleet_gateway.session.playout import Effect, Playout
from duplexfleet_gateway.session.progress import SessionProgress
from duplexfleet_gateway.session.replay_buffer import ReplayBuffer, check_kept
from duplexfleet_gateway.transports.base import Frame, check_size

CHECKPOINT_VERSION = 1
STATE_PART, _DIALECT_PART = "exchange", "dialect"  # Stored names of a checkpoint's parts.

# The worker's output can wait in Redis, so little of it is queued here. The bound for replies to
# the client's own frames is far higher, because some clients send all their input before they read.
_MAX_OUTPUT_FRAMES, _MAX_OUTPUT_BYTES = 64, 256 * KIB
_MAX_FRAMES_WITH_REPLIES = 1024


class _EarlyReply(msgspec.Struct, tag=True):
    """A stored format: a `DirectReply` that waits for the greeting."""

    text: str


class _StoredRelayState(msgspec.Struct):
    """A stored format."""

    version: int
    inputs_received: int
    last_seq: int
    is_open: bool
    responses: set[int]
    is_greeted: bool
    early: list[Error | _EarlyReply]
    has_finished: bool
    outcome: Closed | None
    reports_moves: bool = False
    is_moving: bool = False


def _read_state(part: bytes) -> _StoredRelayState:
    if (version := msgspec.msgpack.decode(part)["version"]) != CHECKPOINT_VERSION:
        message = f"this gateway cannot read a checkpoint of version {version}"
        raise FleetError(Code.INVALID_SESSION_RESUME, message)
    return msgspec.msgpack.decode(part, type=_StoredRelayState)


def check_resumable(state_part: bytes, part_names: Iterable[str], client_last_seq: int) -> None:
    """Raise what `RelayState.restore` would, without needing the whole checkpoint."""
    check_kept(part_names, _read_state(state_part).last_seq, client_last_seq)


class RelayState:
    """Passes frames and events through the dialect, and owns the frames that are not yet sent.

    No method waits. A checkpoint is taken only while the relay waits, so it always agrees with the
    frames that have been numbered and the events that have been posted.

    A bad frame is answered with an error event and the session goes on. Only `restore` raises a
    `FleetError`, if the client cannot resume from where it asks to.
    """

    def __init__(self, dialect: Dialect, max_message_bytes: int) -> None:
        self.unsent: deque[Frame] = deque()
        self.progress = SessionProgress()
        self.inputs_received = 0  # The client's frames, good or bad.
        self.frames_sent = 0  # From `unsent`, on this connection.
        self.has_client_finished = False  # The client has said that no more input follows.
        self.closed: Closed | None = None  # How the session ended, once its ending is queued.
        self.reports_moves = False  # The client has asked to be told while it has no worker.
        self.is_moving = False  # As the client was last told.
        self.playout = Playout(dialect.playout_terms) if dialect.playout_terms else None
        self._dialect = dialect
        self._max_message_bytes = max_message_bytes
        self._replay_buffer: ReplayBuffer | None = None  # Only a resumable session has one.
        self._unsent_bytes = 0
        self._last_audio_frame = 0  # What `frames_sent` is once the playout's audio has been sent.
        # A client may send frames before the worker has opened its session. Protocols promise that
        # their greeting is the first message, so replies to those frames wait for it.
        self._is_greeted = False
        self._early_replies: list[Error | DirectReply] = []

    @property
    def has_room_for_output(self) -> bool:
        if self.playout is not None and not self.playout.has_room:
            return False
        return len(self.unsent) < _MAX_OUTPUT_FRAMES and self._unsent_bytes < _MAX_OUTPUT_BYTES

    @property
    def has_room_for_replies(self) -> bool:
        return len(self.unsent) + len(self._early_replies) < _MAX_FRAMES_WITH_REPLIES

    def decode_frame(self, frame: Frame) -> list[Input]:
        """Return the events for the worker, and queue any reply that the gateway gives itself."""
        self.inputs_received += 1
        inputs: list[Input] = []
        if self.has_client_finished:  # The relay reads on only so that it notices a disconnect.
            return inputs
        try:
            check_size(frame, self._max_message_bytes)
            for event in self._dialect.decode(frame):
                if isinstance(event, DirectReply):
                    self.queue_direct_reply(event)
                elif isinstance(event, PlayoutCommand):
                    assert self.playout is not None
                    inputs += self.queue_playout(self.playout.on_command(event, monotonic()))
                else:
                    inputs.append(event)
                    self.has_client_finished |= isinstance(event, Finish)
        except FleetError as error:
            self.queue_direct_reply(Error.of(error))
        return inputs

    def queue_direct_reply(self, reply: Error | DirectReply) -> None:
        if not self._is_greeted:
            self._early_replies.append(reply)
        elif isinstance(reply, DirectReply):
            self.queue_frames([reply.frame])
        else:
            self.queue_event(reply)

    def queue_event(self, event: Output) -> None:
        self.queue_frames(self._dialect.encode(event))
        self.progress.on_output(event)
        if not self._is_greeted and self._dialect.has_greeted_with(event):
            self._is_greeted = True
            while self._early_replies:
                self.queue_direct_reply(self._early_replies.pop(0))

    def queue_playout(self, effects: Iterable[Effect]) -> list[Input]:
        """Queue the frames for the playout layer's events, and return its events for the worker."""
        inputs: list[Input] = []
        for effect in effects:
            if isinstance(effect, TruncateItem):
                inputs.append(effect)
            else:
                self.queue_frames(self._dialect.encode_playout(effect))
            if isinstance(effect, AudioDue):
                assert self.playout is not None
                self._last_audio_frame = self.frames_sent + len(self.unsent)
                self.playout.has_unsent_audio = bool(self.unsent)
        return inputs

    def queue_move(self, is_moving: bool) -> None:
        """A move is reported even before the greeting, since a lost worker delays that too."""
        self.is_moving = is_moving
        if self.closed is None:
            self.queue_frames(self._dialect.moving(is_moving))

    def queue_ending(self, error: Error | None) -> None:
        """Queue the error, a terminal event for each open response, and `Closed`, only once."""
        if self.closed is not None:
            return
        self.closed = Closed(error)
        if error is not None:
            self.queue_event(error)
        for index in sorted(self.progress.open_responses):
            self.queue_event(ResponseEnded(index, "failed", error.code if error else None))
        self.queue_event(self.closed)

    def queue_frames(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            if self._replay_buffer is not None and self._dialect.counts_frames:
                frame = self._replay_buffer.add(frame, self.inputs_received, monotonic())
            self.unsent.append(frame)
            self._unsent_bytes += len(frame)

    def on_sent(self) -> None:
        self.frames_sent += 1
        self._unsent_bytes -= len(self.unsent.popleft())
        if self.playout is not None and self.frames_sent == self._last_audio_frame:
            self.playout.has_unsent_audio = False

    def close_frame(self, admitted: bool) -> tuple[int, str]:
        error = self.closed.error if self.closed else None
        if error is not None and not self.progress.is_open and error.code not in SERVER_FAULTS:
            # The worker refused to open the session. A client sees that as any other refusal.
            admitted = False
        return self._dialect.close_frame(error, admitted)

    # For a resumable session.

    def start_numbering(self) -> None:
        """Number each frame from now on, and keep it until the client is known to have it."""
        self._replay_buffer = ReplayBuffer()

    def trim_replay_buffer(self, acknowledged_seq: int = 0) -> None:
        if buffer := self._replay_buffer:
            buffer.trim(buffer.last_seq - len(self.unsent), monotonic(), acknowledged_seq)

    def take_checkpoint_changes(self) -> dict[str, bytes | None]:
        assert self._replay_buffer is not None
        self.trim_replay_buffer()
        stored = _StoredRelayState(
            CHECKPOINT_VERSION,
            self.inputs_received,
            self._replay_buffer.last_seq,
            self.progress.is_open,
            self.progress.open_responses,
            self._is_greeted,
            [e if isinstance(e, Error) else _EarlyReply(str(e.frame)) for e in self._early_replies],
            self.has_client_finished,
            self.closed,
            self.reports_moves,
            self.is_moving,
        )
        changes = self._replay_buffer.take_changes()
        if self.playout is not None:
            changes |= self.playout.take_checkpoint_changes()
        return changes | {
            STATE_PART: msgspec.msgpack.encode(stored),
            _DIALECT_PART: self._dialect.checkpoint(),
        }

    def restore(self, parts: Mapping[str, bytes], client_last_seq: int, token: str) -> Frame:
        """Queue the frames after `client_last_seq`, and return the message to send before them."""
        stored = _read_state(parts[STATE_PART])
        # The missed frames have their numbers already, so they are queued before numbering starts.
        buffer = ReplayBuffer()
        self.queue_frames(buffer.restore(parts, stored.last_seq, client_last_seq, monotonic()))
        self._replay_buffer = buffer
        self._dialect.restore(parts[_DIALECT_PART])
        if self.playout is not None:
            self.playout.restore(parts, monotonic())
        self.inputs_received, self.has_client_finished = stored.inputs_received, stored.has_finished
        self.progress.is_open, self.progress.open_responses = stored.is_open, stored.responses
        self._is_greeted, self.closed = stored.is_greeted, stored.outcome
        self.reports_moves, self.is_moving = stored.reports_moves, stored.is_moving
        self._early_replies = [
            e if isinstance(e, Error) else DirectReply(e.text) for e in stored.early
        ]
        greeting = self._dialect.resumed(token) | {"inputs_received": self.inputs_received}
        return json.encode_text(greeting)
