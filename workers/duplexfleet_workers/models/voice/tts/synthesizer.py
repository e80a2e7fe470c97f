"""The interface of the speech stage."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from duplexfleet.media.audio import Samples
from duplexfleet_workers.sdk.session import Session

WARM_UP_CLAUSE = "Ready."


@dataclass(frozen=True)
class Voice:
    name: str
    language: str = ""  # An ISO 639-1 code, or empty for a voice that speaks any language.


class Synthesizer(ABC):
    """Turns clauses into speech. One instance serves all of a worker's sessions at the same time.

    It keeps nothing for a session. After an exception other than `FleetError`, `synthesize` is
    called once more, if it had not yielded yet. Otherwise that response fails, and the session goes
    on.
    """

    id: str
    voices: tuple[Voice, ...]  # The first is the default.
    rate_hz: int = 24_000
    has_speed: bool = False
    # If true, numbers, money and dates reach it as they were written, and not spelled out.
    reads_written_forms: bool = False
    max_parallel_clauses: int = 1  # How many clauses of one reply it may be given at a time.
    takes_guesses: bool = False  # It may be given a reply to a turn that has not ended yet.

    async def warm_up(self) -> None:
        """Do the slow first calls. Raise `SetupError` if the model turns out to be unusable."""

    @abstractmethod
    def synthesize(
        self, session: Session, text: str, voice: Voice, speed: float
    ) -> AsyncGenerator[Samples, None]:
        """Yield new mono samples as they are made. Closing the generator must stop the work."""
