"""What the three routes have in common."""

from abc import abstractmethod
from collections.abc import Iterable

from duplexfleet import events
from duplexfleet.conversation import new_id
from duplexfleet.lockstep import LockstepSetup
from duplexfleet_gateway.connection import Frame
from duplexfleet_gateway.dialects.base import Admission, Admit, Dialect

_KIND = "lockstep"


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

    @abstractmethod
    def _frames(self, event: events.Output) -> Iterable[Frame]: ...

    async def _admit(self, admit: Admit, model: str | None, setup: LockstepSetup) -> Admission:
        return await admit(model or _KIND, events.Open(self._id, setup))
