"""Pairing each `session.update` of `/v1/realtime?duplex=1` with the worker's answer."""

from itertools import accumulate

from msgspec import Struct, field

from duplexfleet import events
from duplexfleet.conversation import new_id
from duplexfleet.errors import Code, FleetError
from duplexfleet.lockstep import LockstepSetup
from duplexfleet_gateway.dialects.lockstep import options
from duplexfleet_gateway.dialects.lockstep.omni_session import Wishes

_MAX_UNANSWERED_UPDATES = 16


class Update(Struct, frozen=True):
    prime: events.Prime  # With only what changes.
    event_id: str | None
    warnings: options.Warnings

    @property
    def restarts(self) -> bool:
        return (self.prime.voice, self.prime.persona) != (None, None)


class Updates(Struct):
    """The updates that await their answer. A worker may answer several with one `Primed`.

    Its fields, and those of `Update`, are stored in the dialect's checkpoint.
    """

    granted: LockstepSetup  # In the client's words, where an empty prompt is the default.
    held: LockstepSetup | None = None  # As the worker last reported it.
    waiting: list[Update] = field(default_factory=list)

    def add(self, wishes: Wishes, event_id: str | None) -> Update:
        if len(self.waiting) >= _MAX_UNANSWERED_UPDATES:
            message = f"over the limit of {_MAX_UNANSWERED_UPDATES} updates awaiting an answer"
            raise FleetError(Code.LIMIT_EXCEEDED, message, "session")
        known = [self._stages()[-1]]
        if self.held is not None and not self.waiting:
            known.append(self.held)
        prime = events.Prime(
            None if wishes.voice in [setup.voice for setup in known] else wishes.voice,
            None if wishes.persona in [setup.persona for setup in known] else wishes.persona,
            request_id=new_id("update"),  # The client's own id may be missing, or used twice.
        )
        self.waiting.append(Update(prime, event_id, wishes.warnings))
        return self.waiting[-1]

    def take_refused(self, request_id: str | None) -> Update | None:
        for update in self.waiting:
            if update.prime.request_id == request_id:
                self.waiting.remove(update)
                return update
        return None

    def take_fulfilled(self) -> list[Update]:
        """Those up to the last whose wishes the worker's setup meets."""
        stages = self._stages()
        count = max((at for at, stage in enumerate(stages) if self._is_met(stage)), default=0)
        return self._take(count, stages)

    def take_unchanging(self) -> list[Update]:
        """Those that need nothing of the worker, and have no other before them."""
        restarts = (at for at, update in enumerate(self.waiting) if update.restarts)
        count = 0 if self.held is None else next(restarts, len(self.waiting))
        return self._take(count, self._stages())

    def _take(self, count: int, stages: list[LockstepSetup]) -> list[Update]:
        taken, self.waiting = self.waiting[:count], self.waiting[count:]
        self.granted = stages[count]
        return taken

    def _stages(self) -> list[LockstepSetup]:
        """What has been granted, and then what is asked for after each update."""
        return list(accumulate(self.waiting, _apply, initial=self.granted))

    def _is_met(self, asked: LockstepSetup) -> bool:
        held = self.held
        return (
            held is not None
            and _fits(asked.voice, held.voice)
            and _fits(asked.persona, held.persona)
        )


def _apply(setup: LockstepSetup, update: Update) -> LockstepSetup:
    return options.with_prompts(setup, update.prime.voice, update.prime.persona)


def _fits(asked: str, held: str) -> bool:
    """The worker fills in what is blank."""
    return asked.strip() in ("", held.strip())
