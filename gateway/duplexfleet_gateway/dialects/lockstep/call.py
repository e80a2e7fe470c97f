"""What the three routes have in common."""

from abc import abstractmethod
from collections.abc import Iterable

import msgspec

from duplexfleet import events
from duplexfleet.conversation import new_id
from duplexfleet.errors import SERVERS_FAULT
from duplexfleet.lockstep import LockstepSetup
from duplexfleet_gateway.connection import Frame
from duplexfleet_gateway.dialects.base import Admission, Admit, Dialect

_KIND = "lockstep"

_encode_json = msgspec.json.Encoder().encode


def as_json(message: object) -> str:
    return _encode_json(message).decode()


class CallDialect(Dialect):
    subprotocol = "realtime"  # A browser that offers its key as a subprotocol needs one selected.
    greets_at = events.Primed

    def __init__(self) -> None:
        self._id = new_id("sess")
        self._model: str | None = None  # Once a worker has opened the call.

    def encode(self, event: events.Output) -> Iterable[Frame]:
        if isinstance(event, events.Opened):
            self._model = event.model
        return self._frames(event)

    def close_frame(self, error: events.Error | None, admitted: bool) -> tuple[int, str]:
        # To the caller it is all one whether the gateway or the worker refused its settings.
        is_refusal = self._model is None and error is not None and error.code not in SERVERS_FAULT
        return super().close_frame(error, admitted and not is_refusal)

    @abstractmethod
    def _frames(self, event: events.Output) -> Iterable[Frame]: ...

    async def _admit(self, admit: Admit, model: str | None, setup: LockstepSetup) -> Admission:
        return await admit(model or _KIND, events.Open(self._id, setup))
