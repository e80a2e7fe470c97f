"""What the relay needs of a wire protocol."""

import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from msgspec import Struct, msgpack

from duplexfleet.errors import Code
from duplexfleet.events import Error, Input, Open, Opened, Output
from duplexfleet.limits import MAX_MESSAGE_BYTES
from duplexfleet.plane.leases import Lease
from duplexfleet.sockets import WAITING
from duplexfleet_gateway.connection import Connection, Frame
from duplexfleet_gateway.dialects.fields import as_json

YES, NO = ("1", "true", "on"), ("0", "false", "off")

_REFUSED = 4429, "session unavailable"
_INTERNAL_ERROR = 1011
_CLOSE_CODES: dict[str, int] = {
    Code.IDLE_TIMEOUT: 1000,
    Code.KICKED: 1008,
    Code.SLOW_CLIENT: 1008,
    Code.SHUTTING_DOWN: 1012,
}


@dataclass(frozen=True)
class Admission:
    lease: Lease
    opening: Open


@dataclass(frozen=True)
class Resumption:
    """A client's wish to go on with a session, of which it has had `last_seq` frames."""

    token: str
    last_seq: int
    attempt: int = 0  # Of two, the higher wins, whichever arrives first.


@dataclass(frozen=True)
class Reply:
    """An answer that the dialect gives itself, with no word from the worker."""

    frame: Frame


# Takes a model's id or kind. A refusal is raised as a `FleetError`.
Admit = Callable[[str, Open], Awaitable[Admission]]


class Dialect(ABC):
    """One instance serves one connection."""

    name: ClassVar[str]  # It is in the digest of a resume token, and so a stored format.
    max_message_bytes = MAX_MESSAGE_BYTES  # Unless the operator sets another limit.
    warns_of_rate = False  # Nothing is lost by slower reading, and most clients stop at any error.
    stall_timeout_s = math.inf  # For a response in progress, with no traffic either way.
    greets_at: type[Output] = Opened  # Replies and complaints about input wait for it.

    _state: Struct  # All that a new instance needs to go on exactly where this one is.

    @abstractmethod
    async def negotiate(self, connection: Connection, admit: Admit) -> Admission | Resumption:
        """Learn what the client wants: from its URL or, where it speaks first, from frames."""

    @abstractmethod
    def decode(self, frame: Frame) -> Iterable[Input | Reply]:
        """Raises `FleetError` for a bad frame, after which the session goes on."""

    @abstractmethod
    def encode(self, event: Output) -> Iterable[Frame]:
        """Yields nothing for an event that the protocol has no word for."""

    def waiting(self, position: int) -> Iterable[Frame]:
        """For a caller in line, during `negotiate`. The first in line has position 1."""
        yield as_json({"type": WAITING, "position": position})

    # For a client that can resume on another gateway. Every text frame must be a JSON object.

    def checkpoint(self) -> bytes:
        """It is taken between two events, about as often as there are frames: keep it small."""
        return msgpack.encode(self._state)

    def restore(self, state: bytes) -> None:
        """In place of `negotiate`, or after one that returned a `Resumption`."""
        self._state = msgpack.decode(state, type=type(self._state))

    def is_resumable(self, query: Mapping[str, str]) -> bool:
        return query.get("resume", "").lower() in YES

    def offer_resume(self, token: str, hold_s: float) -> Iterable[Frame]:
        """Called once, on admission, before any event."""
        yield as_json({"type": "session.resumable", "resume_token": token, "hold_seconds": hold_s})

    def resumed(self, token: str) -> dict[str, object]:
        """The first message on a new connection. It is called after `restore`."""
        return {"type": "session.resumed", "resume_token": token}

    def close_frame(self, error: Error | None, admitted: bool) -> tuple[int, str]:
        """The WebSocket close code and reason."""
        if error is None:
            return 1000, ""
        if not admitted:
            return _REFUSED
        return _CLOSE_CODES.get(error.code, _INTERNAL_ERROR), error.code
