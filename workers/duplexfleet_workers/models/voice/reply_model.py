"""The interface between a conversation and the model that answers it."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from duplexfleet.events import CallDelta, Text
from duplexfleet.media.audio import Samples
from duplexfleet_workers.models.voice.prompt import Prompt
from duplexfleet_workers.sdk.session import Session


@dataclass(frozen=True)
class AudioSpec:
    """The format of a model's mono waveforms.

    `is_cumulative` is declared, not guessed from the samples, because identical chunks of silence
    would look like a repeated waveform.
    """

    rate_hz: int
    is_cumulative: bool = False  # Each waveform is the whole reply so far, not just what is new.


@dataclass
class Meter:
    """One reply's token counts. The model updates them as it goes, in case it is cancelled."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0  # This and the counts of audio are parts of the totals above.
    input_audio_tokens: int = 0
    output_audio_tokens: int = 0
    is_cut_short: bool = False  # The reply was ended by `max_output_tokens`.


ReplyPiece = Text | CallDelta | Samples


class ReplyModel(ABC):
    """Answers prompts. One instance serves all of a worker's sessions at the same time.

    It owns the weights, and whatever it caches for a session until `forget`. Nothing of it is in a
    checkpoint, so each `Prompt` holds the whole conversation. After an exception other than
    `FleetError`, `reply` is called once more, if it had not yielded yet. Otherwise that response
    fails, and the session goes on. A model without `audio` is given the speech stage's voices.
    """

    id: str
    description: str = ""
    audio: AudioSpec | None = None
    voices: tuple[str, ...] = ()  # The first is the default.
    language: str = ""  # If it speaks just one, callers are taken to speak it too.
    listens: bool = False  # It takes recordings, so a reply need not wait for their transcripts.
    calls_tools: bool = False
    chooses_tools: bool = True  # If false, it calls a tool only when `tool_choice` requires one.
    max_pictures: int = 0  # How many of the newest pictures a prompt's messages may have.
    has_speed: bool = False  # It honours `Setup.speed`.
    # `reply` may be called in a pause, and its output thrown away if the caller goes on. Set this
    # only if a reply has no side effect: it sends, counts and remembers nothing by itself.
    takes_guesses: bool = False

    async def warm_up(self) -> None:
        """Do the slow first calls. Raise `SetupError` if the model turns out to be unusable."""

    @abstractmethod
    def reply(
        self, session: Session, prompt: Prompt, meter: Meter
    ) -> AsyncGenerator[ReplyPiece, None]:
        """Yield the answer as it is made. Closing the generator must stop the work.

        Waveforms are due only if `prompt.setup.speaks`. A `FleetError` is quoted to the caller.
        """

    async def prepare(self, session: Session, prompt: Prompt) -> None:
        """The caller has begun a turn that will follow `prompt`, so there is time to prefill it."""

    async def forget(self, session: Session) -> None:
        """The session is over: release whatever was kept for it."""
