"""What the three routes have in common."""

from duplexfleet import events
from duplexfleet.conversation import new_id
from duplexfleet.lockstep import LockstepSetup
from duplexfleet_gateway.dialects.base import Admission, Admit, Dialect

_KIND = "lockstep"


class CallDialect(Dialect):
    greets_at = events.Primed


async def admit_call(
    admit: Admit, model: str | None, setup: LockstepSetup, session_id: str | None = None
) -> Admission:
    return await admit(model or _KIND, events.Open(session_id or new_id("sess"), setup))
