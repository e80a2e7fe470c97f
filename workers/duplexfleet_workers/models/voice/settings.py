"""The voice kind's flags."""

from typing import Annotated

from pydantic import Field, StringConstraints

from duplexfleet.limits import MAX_PROMPT_BYTES
from duplexfleet.settings import Token
from duplexfleet_workers.runtime.settings import TorchSettings

DEFAULT_INSTRUCTIONS = (
    "You are a helpful voice assistant. Answer in one to three short sentences of plain spoken "
    "language, without lists or formatting."
)


class VoiceSettings(TorchSettings):
    asr_model: str | None = Field(
        default=None, min_length=1, description="Whisper checkpoint: a hub name or a folder"
    )
    tts_voice: str = Field(
        default="en_US-ljspeech-medium",
        min_length=1,
        description="Piper voices, by name or .onnx file, comma-separated; the first is default",
    )
    vad_model: str | None = Field(
        default=None, min_length=1, description="Silero VAD .onnx file, if not the package's own"
    )
    llm_url: Annotated[str, StringConstraints(pattern=r"^https?://\S+$")] | None = Field(
        default=None,
        repr=False,
        description="an OpenAI-compatible server for the language stage, as http://HOST:PORT/v1",
    )
    llm_api_key: Token | None = Field(default=None, description="bearer token for --llm-url")
    llm_timeout_s: float = Field(
        default=30.0, gt=0, description="seconds for which --llm-url may send nothing"
    )
    served_model_name: str | None = Field(
        default=None, min_length=1, description="the model's id for clients; by default, --model"
    )
    instructions: str = Field(
        default=DEFAULT_INSTRUCTIONS,
        max_length=MAX_PROMPT_BYTES,
        description="system prompt of sessions that set none",
    )
    context_tokens: int = Field(
        default=4096, ge=128, description="prompt and answer together; 16384 for a model on a GPU"
    )
    max_new_tokens: int = Field(default=512, ge=1, le=4096, description="longest answer")
