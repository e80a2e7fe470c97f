"""The seam between a conversation and the model that answers it."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from duplexfleet.events import CallDelta, Text
from duplexfleet.media.audio import Samples
from duplexfleet_workers.models.voice.replies.prompt import Prompt
from duplexfleet_workers.runtime.session import Session


@dataclass(frozen=True)
class AudioSpec:
    """What a model's mono waveforms are. Silence looks like repetition, so this is declared."""

    rate_hz: int
    is_cumulative: bool = False  # Each waveform is the whole reply so far, not just what is new.


@dataclass
class Meter:
    """A model counts as it goes, so that a cancelled reply has true figures too."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0  # This and the counts of audio are parts of the totals above.
    input_audio_tokens: int = 0
    output_audio_tokens: int = 0
    is_cut_short: bool = False  # By `max_output_tokens`.


Piece = Text | CallDelta | Samples


class ReplyModel(ABC):
    """Loaded once per worker. A model without `audio` is given Piper's voices."""

    id: str
    description: str = ""
    audio: AudioSpec | None = None
    voices: tuple[str, ...] = ()  # The first is the default.
    language: str = ""  # If it speaks just one, callers are taken to speak it too.
    listens: bool = False  # It takes recordings, so a reply need not wait for their transcripts.
    calls_tools: bool = False
    chooses_tools: bool = True  # Else it calls one only when that is required.
    has_speed: bool = False

    async def warm_up(self) -> None:
        """Do the slow first calls. Raise `SetupError` if the model turns out to be unusable."""

    @abstractmethod
    def reply(self, session: Session, prompt: Prompt, meter: Meter) -> AsyncGenerator[Piece, None]:
        """Yield the answer as it is made. Closing the generator must stop the work.

        Waveforms are due only if `prompt.setup.speaks`. A `FleetError` is quoted to the caller.
        """

    async def prepare(self, session: Session, prompt: Prompt) -> None:
        """The caller has begun a turn that will follow `prompt`: there is time to read ahead."""

    async def forget(self, session: Session) -> None:
        """The session is over: release whatever was kept for it."""
