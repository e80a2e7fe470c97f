"""What a session needs of a client's connection, however its frames travel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from duplexfleet.errors import Code, FleetError
from duplexfleet.limits import MIB

Frame = str | bytes  # One whole message, text or binary.


class ClientGoneError(Exception):
    """The client has closed the connection, or lost it."""


@dataclass(frozen=True)
class Handshake:
    """What the client asked for as it connected, before its first frame."""

    route: str
    query: Mapping[str, str] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)  # Look them up in lower case.
    subprotocols: Sequence[str] = ()
    # For a new session, from a route that had to name it beforehand. No client can choose this.
    new_resume_token: str = ""


class Transport(Protocol):
    """An accepted connection that carries frames both ways, whole and in order.

    A transport knows neither what the frames mean nor who the caller is. One task may receive
    while another sends. Once the client has gone, both raise `ClientGoneError`.
    """

    async def receive(self) -> Frame:
        """Wait for the client's next frame. While nobody receives, the client is made to wait."""

    async def send(self, frame: Frame) -> None:
        """Wait while the client is not reading. If the call is cancelled, nothing has been sent."""

    async def close(self, code: int, reason: str) -> None:
        """End the connection with a WebSocket close code. Do nothing if the client has gone."""

    async def wait_closed(self) -> None:
        """Return once the connection has ended, without taking any of its frames."""

    async def closed_cleanly(self) -> bool:
        """Wait briefly for a closing connection to end, and say whether the client agreed to it.

        A client that agreed has received all that was sent. Any other may want to resume.
        """


class InputControl(Protocol):
    """Control over a connection's incoming bytes, for as long as it has no session."""

    def watch_input(self, on_input: Callable[[int], None] | None) -> None:
        """Report the size of all that arrives, parts of frames included. None ends the reports."""

    def pause_input(self) -> None:
        """Make the client wait. Frames that have arrived can still be received."""

    def resume_input(self) -> None: ...

    def expect_close(self) -> None:
        """Discard unread frames, and keep little of what follows. The connection may be cut if too
        many others are closing."""


def check_size(frame: Frame, max_bytes: int) -> None:
    """Raise `message_too_large` if the frame is longer than `max_bytes`, as UTF-8 if it is text."""
    size_bytes = len(frame)
    if isinstance(frame, str) and not frame.isascii():
        # A single emoji makes Python's encoder reserve four bytes for every character of the text,
        # so a long text is measured in slices.
        size_bytes = sum(len(frame[at : at + MIB].encode()) for at in range(0, len(frame), MIB))
    if size_bytes > max_bytes:
        raise FleetError(
            Code.MESSAGE_TOO_LARGE,
            f"a message of {size_bytes} bytes is over the max_message_bytes limit of {max_bytes}",
        )
