"""What the relay needs of a wire protocol."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from duplexfleet.events import Error, Input, Open, Output
from duplexfleet_gateway.connection import Connection, Frame


@dataclass(frozen=True)
class SessionRequest:
    model: str  # An id or a kind.
    opening: Open


class Dialect(Protocol):
    """One instance serves one connection."""

    async def negotiate(self, connection: Connection) -> SessionRequest:
        """Learn what the client wants: from its URL or, where it speaks first, from frames."""

    def decode(self, frame: Frame) -> Iterable[Input]:
        """Raises `FleetError` for a bad frame, after which the session goes on."""

    def encode(self, event: Output) -> Iterable[Frame]:
        """Yields nothing for an event that the protocol has no word for."""

    def close_frame(self, error: Error | None, admitted: bool) -> tuple[int, str]:
        """The WebSocket close code and reason."""
