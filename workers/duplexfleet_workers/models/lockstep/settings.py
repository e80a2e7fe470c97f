"""The lockstep kind's flags."""

from typing import Literal

from pydantic import Field

from duplexfleet.limits import MAX_PROMPT_BYTES
from duplexfleet.lockstep import FRAME_S
from duplexfleet_workers.sdk.settings import TorchSettings

DEFAULT_MODEL = "nvidia/personaplex-7b-v1"
DEFAULT_VOICE = "NATF2.pt"
# The prompt with which NVIDIA trained the model for the role of an assistant.
DEFAULT_PERSONA = (
    "You are a wise and friendly teacher. "
    "Answer questions or provide advice in a clear and engaging way."
)


class LockstepSettings(TorchSettings):
    # This is the worker's `--slots`. The engine reads it too, to allocate a row for each slot.
    slots: int | None = Field(default=None, ge=1)
    default_voice: str = Field(default=DEFAULT_VOICE, description="for calls that name none")
    default_persona: str = Field(
        default=DEFAULT_PERSONA, max_length=MAX_PROMPT_BYTES, description="for calls that give none"
    )
    keep_persona: bool = Field(
        default=False, description="keep voice and persona in context for the whole call"
    )
    kv_cache: Literal["exact", "int8"] = Field(
        default="exact",
        description="int8 fits twice the calls, and rounds what they remember",
    )
    context: int | None = Field(
        default=None, ge=16, description="80 ms frames that a call remembers; fewer fit more calls"
    )
    max_tick_s: float = Field(
        default=FRAME_S, gt=0, description="seconds per tick above which no further call is taken"
    )
    finish_timeout_s: float = Field(
        default=30.0, ge=0, description="seconds of silence fed so that a reply can finish"
    )
