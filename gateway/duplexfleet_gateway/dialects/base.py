"""What a session needs of a wire protocol, and the steps by which a dialect opens a session."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from msgspec import Struct, msgpack

from duplexfleet import json
from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Error, Input, Open, Opened, Output
from duplexfleet.limits import MAX_MESSAGE_BYTES
from duplexfleet_gateway.dialects.playout import PlayoutCommand, PlayoutEvent, PlayoutTerms
from duplexfleet_gateway.transports.base import Frame, Handshake

YES, NO = ("1", "true", "on"), ("0", "false", "off")

REFUSED = 4429
_INTERNAL_ERROR = 1011
_CLOSE_CODES: dict[str, int] = {
    Code.IDLE_TIMEOUT: 1000,
    Code.KICKED: 1008,
    Code.SLOW_CLIENT: 1008,
    Code.SHUTTING_DOWN: 1012,
}


@dataclass(frozen=True)
class OpenRequest:
    """The client wants a new session."""

    model: str  # A model's id, alias or kind.
    event: Open
    # The client's first frame, if it is ordinary input that `decode` must be given after admission.
    first_input_frame: Frame | None = None


@dataclass(frozen=True)
class ResumeRequest:
    """The client wants to go on with a session, of which it has received `last_seq` frames."""

    token: str
    last_seq: int
    attempt: int = 0  # Of two attempts to resume, the higher wins, whichever arrives first.


@dataclass(frozen=True)
class AwaitFrame:
    """The client has yet to say what it wants. Its next frame goes to `Dialect.on_first_frame`."""

    send_first: Sequence[Frame] = ()
    expected: str = "message"  # What the `config_timeout` error says did not come.
    timeout_s: float | None = None  # With None, only the gateway's idle timeout ends the wait.
    max_bytes: int | None = None  # In place of the dialect's `max_message_bytes`.


Step = OpenRequest | ResumeRequest | AwaitFrame


@dataclass(frozen=True)
class DirectReply:
    """An answer that the dialect gives itself, without asking the worker."""

    frame: Frame


class Dialect(ABC):
    """Translates between one wire protocol's frames and the fleet's events, for one connection.

    A dialect does no I/O and no admission. `start`, `on_first_frame` and `on_refusal` each return
    the next step, which the gateway carries out, until a session is opened or resumed. A
    `FleetError` from the first two refuses the client. From then on the gateway calls `decode` and
    `encode`, and a `FleetError` from `decode` fails only that frame.

    A dialect owns `_state`, which holds all that an instance on another gateway needs in order to
    go on exactly where this one is. The state is a stored format: add fields with defaults, and
    change no stored name.
    """

    name: ClassVar[str]  # The name is part of a resume token's digest, so it must never change.
    max_message_bytes = MAX_MESSAGE_BYTES  # The operator's limit, if there is one, replaces this.
    # Whether a client that sends too fast gets `rate_limited`. Most clients stop at any error, and
    # they lose nothing when the gateway just reads more slowly.
    warns_of_rate = False
    stall_timeout_s = math.inf  # How long a response may go on with no traffic either way.
    # The event that greets the client. Direct replies and errors about input are sent after it.
    greeting_event_type: type[Output] = Opened
    tick_s: float | None = None  # How often `on_tick` is called, if at all.
    # With these, the gateway plays the worker's audio in real time, through `encode_playout`.
    playout_terms: PlayoutTerms | None = None
    # Whether a client that resumes says how many frames it has, and is sent those that it missed.
    counts_frames: ClassVar[bool] = True
    # Whether what a client sends while it waits in line is decoded after its admission, or dropped.
    keeps_input_in_line: ClassVar[bool] = True

    _state: Struct

    @property
    def protocol(self) -> str:
        """Its key in `duplexfleet.recording.wire_names`, or "" until the client has shown it."""
        return self.name

    @abstractmethod
    def start(self, handshake: Handshake, session_json: bytes | None) -> Step:
        """Read the handshake, and return the first step.

        `session_json` holds the session settings in the caller's client secret, if any.
        """

    def on_first_frame(self, frame: Frame) -> Step:
        """Read the frame that an `AwaitFrame` asked for. Only a dialect that asks needs this."""
        raise NotImplementedError

    def on_refusal(self, error: FleetError) -> AwaitFrame | None:
        """Give the client another try after an `OpenRequest` was refused, or None to end it."""
        return None

    @abstractmethod
    def decode(self, frame: Frame) -> Iterable[Input | DirectReply | PlayoutCommand]:
        """Translate a client's frame. A bad one raises `FleetError`, and the session goes on."""

    @abstractmethod
    def encode(self, event: Output) -> Iterable[Frame]:
        """Translate a worker's event. One that the protocol cannot express gives no frames."""

    def has_greeted_with(self, event: Output) -> bool:
        """Whether the client has its greeting, now that `encode` has been given this event."""
        return isinstance(event, self.greeting_event_type)

    def on_tick(self) -> Iterable[Input]:
        """Return the input that the dialect makes itself, in real time, in the client's place."""
        return ()

    def notice(self, kind: str, /, **fields: object) -> dict[str, object]:
        """Make one of the fleet's own messages, which no peer's protocol has a name for."""
        return {"type": kind, **fields}

    def encode_playout(self, event: PlayoutEvent) -> Iterable[Frame]:
        """Translate an event of the playout layer. Only a dialect with its terms needs this."""
        raise NotImplementedError

    def waiting(self, position: int) -> Iterable[Frame]:
        """Tell a caller in line its position, which is 1 for the first."""
        yield json.encode_text(self.notice("session.waiting", position=position))

    def moving(self, is_moving: bool) -> Iterable[Frame]:
        """Tell a client that has asked for it that its worker is lost, or that it has one again."""
        yield json.encode_text(self.notice("session.moving" if is_moving else "session.moved"))

    # The next five methods let a client resume on another gateway. The gateway numbers a resumable
    # session's text frames by adding fields to them, so each must be a JSON object.

    def checkpoint(self) -> bytes:
        """Encode the state. This happens about once for every frame, so keep the state small."""
        return msgpack.encode(self._state)

    def restore(self, state: bytes) -> None:
        """Go on from a checkpoint, in place of `start` or after a `ResumeRequest`."""
        self._state = msgpack.decode(state, type=type(self._state))

    def is_resumable(self, query: Mapping[str, str]) -> bool:
        return query.get("resume", "").lower() in YES

    def offer_resume(self, token: str, hold_s: float) -> Iterable[Frame]:
        """Give the client its resume token. This is called on admission, before any event."""
        yield json.encode_text(
            self.notice("session.resumable", resume_token=token, hold_seconds=hold_s)
        )

    def resumed(self, token: str) -> dict[str, object]:
        """Return the first message for a client that has resumed. This follows `restore`."""
        return self.notice("session.resumed", resume_token=token)

    def close_frame(self, error: Error | None, admitted: bool) -> tuple[int, str]:
        """Choose the WebSocket close code and reason. `error` is None for a normal ending."""
        if error is None:
            return 1000, ""
        if not admitted:
            return REFUSED, "session unavailable"
        return _CLOSE_CODES.get(error.code, _INTERNAL_ERROR), error.code
