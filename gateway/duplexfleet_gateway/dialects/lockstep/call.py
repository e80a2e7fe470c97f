"""Opening a call and greeting its client, shared by the PCM, Moshi and Omni dialects."""

from duplexfleet import events
from duplexfleet.conversation import new_id
from duplexfleet.lockstep import LockstepSetup
from duplexfleet_gateway.dialects.base import Dialect, OpenRequest
from duplexfleet_gateway.transports.base import Frame

KIND = "lockstep"


class CallDialect(Dialect):
    """A lockstep dialect. It greets its client once the model has read the voice and persona."""

    greeting_event_type = events.Primed


def open_call(
    model: str | None,
    setup: LockstepSetup,
    session_id: str | None = None,
    first_input_frame: Frame | None = None,
) -> OpenRequest:
    event = events.Open(session_id or new_id("sess"), setup)
    return OpenRequest(model or KIND, event, first_input_frame)
