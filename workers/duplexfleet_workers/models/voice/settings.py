"""The voice kind's flags."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, SecretStr, StringConstraints

from duplexfleet import json
from duplexfleet.limits import MAX_PROMPT_BYTES
from duplexfleet.process.settings import Token, flag_name
from duplexfleet_workers.sdk.settings import TorchSettings

DEFAULT_INSTRUCTIONS = (
    "You are a helpful voice assistant. Answer in one to three short sentences of plain spoken "
    "language, without lists or formatting."
)

StagePrefix = Literal["asr", "llm", "tts"]
Guesses = Literal["auto", "on", "off"]

_STAGE_NAMES = {"asr": "recognition", "llm": "language", "tts": "speech"}
_SERVER_TIMEOUT_S = 30.0
# On a CPU, a long prompt takes most of a minute, and it may first have to wait for other callers'.
_LOCAL_TIMEOUT_S = 120.0
_TIMEOUT_HELP = "seconds for which that stage may give nothing; 30 on a server, else 120"
_EXTRA_BODY_HELP = "JSON object of fields to add to each request to that server; null removes one"
_GUESSES_HELP = "start that stage before a turn has ended; auto: if its model declares that it may"
_OWN_FIELDS = frozenset({"file", "input", "messages", "model", "stream"})


def _check_extra_body(text: str) -> str:
    try:
        fields = json.decode(text)
    except json.DecodeError:
        fields = None
    if not isinstance(fields, dict):
        raise ValueError('give a JSON object, such as {"temperature": 0.2}')
    if reserved := sorted(_OWN_FIELDS.intersection(fields)):
        raise ValueError(f"the worker itself sets {reserved[0]}")
    return text


def _check_form_fields(text: str) -> str:
    for value in json.decode(text).values():
        values = value if isinstance(value, list) else [value]
        if any(isinstance(each, dict | list) for each in values):
            raise ValueError("it is sent as a form, so give only plain values or lists of them")
    return text


ServerUrl = Annotated[str, StringConstraints(pattern=r"^https?://\S+$")]
ExtraBody = Annotated[str, AfterValidator(_check_extra_body)]
ExtraForm = Annotated[ExtraBody, AfterValidator(_check_form_fields)]


@dataclass(frozen=True)
class StageSettings:
    """One stage's flags. It has an `adapter` or a `url`, or neither if it is built in."""

    prefix: StagePrefix
    adapter: str | None
    url: str | None
    api_key: SecretStr | None
    model: str | None
    timeout_s: float
    extra_body: dict[str, Any]
    guesses: Guesses

    @property
    def name(self) -> str:
        return _STAGE_NAMES[self.prefix]

    @property
    def is_built_in(self) -> bool:
        return self.adapter is None and self.url is None

    def takes_guesses(self, by_default: bool) -> bool:
        return by_default if self.guesses == "auto" else self.guesses == "on"

    def flag(self, field: str) -> str:
        return flag_name(_field_name(self.prefix, field))


def _field_name(prefix: StagePrefix, field: str) -> str:
    """The language stage has the `--model` and the `--adapter` that every kind has."""
    return field if prefix == "llm" and field in ("model", "adapter") else f"{prefix}_{field}"


class VoiceSettings(TorchSettings):
    asr_model: str | None = Field(
        default=None,
        min_length=1,
        description="Whisper checkpoint: a hub name or a folder; or the model to ask --asr-url for",
    )
    asr_adapter: str | None = Field(
        default=None, description="MODULE:ATTRIBUTE of a Recognizer class"
    )
    asr_url: ServerUrl | None = Field(
        default=None,
        repr=False,
        description="an OpenAI-compatible server for recognition, as http://HOST:PORT/v1",
    )
    asr_api_key: Token | None = Field(default=None, description="bearer token for --asr-url")
    asr_extra_body: ExtraForm | None = Field(default=None, description=_EXTRA_BODY_HELP)
    asr_timeout_s: float | None = Field(default=None, gt=0, description=_TIMEOUT_HELP)
    asr_guesses: Guesses = Field(
        default="auto", description="start recognition at shorter pauses too; auto: if built in"
    )

    llm_url: ServerUrl | None = Field(
        default=None,
        repr=False,
        description="an OpenAI-compatible server for the language stage, as http://HOST:PORT/v1",
    )
    llm_api_key: Token | None = Field(default=None, description="bearer token for --llm-url")
    llm_extra_body: ExtraBody | None = Field(default=None, description=_EXTRA_BODY_HELP)
    llm_timeout_s: float | None = Field(default=None, gt=0, description=_TIMEOUT_HELP)
    llm_guesses: Guesses = Field(default="auto", description=_GUESSES_HELP)

    tts_voice: str = Field(
        default="en_US-ljspeech-medium",
        min_length=1,
        description="comma-separated Piper, Kokoro or --tts-url voices; the first is default",
    )
    voice_aliases: str = Field(
        default="", description="comma-separated NAME=VOICE pairs, for OpenAI's names of voices"
    )
    tts_adapter: str | None = Field(
        default=None, description="MODULE:ATTRIBUTE of a Synthesizer class"
    )
    tts_url: ServerUrl | None = Field(
        default=None,
        repr=False,
        description="an OpenAI-compatible server for speech, as http://HOST:PORT/v1",
    )
    tts_model: str | None = Field(
        default=None,
        min_length=1,
        description="Kokoro checkpoint: a hub name or a folder; or the model to ask --tts-url for",
    )
    tts_api_key: Token | None = Field(default=None, description="bearer token for --tts-url")
    tts_extra_body: ExtraBody | None = Field(default=None, description=_EXTRA_BODY_HELP)
    tts_timeout_s: float | None = Field(default=None, gt=0, description=_TIMEOUT_HELP)
    tts_guesses: Guesses = Field(default="auto", description=_GUESSES_HELP)

    vad_model: str | None = Field(
        default=None, min_length=1, description="Silero VAD .onnx file, if not the package's own"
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
    kv_cache_gb: float | None = Field(
        default=None,
        gt=0,
        description="GPU memory for the language model's cache; by default, from what is free",
    )
    max_new_tokens: int = Field(default=512, ge=1, le=4096, description="longest answer")

    def stage(self, prefix: StagePrefix) -> StageSettings:
        def value(field: str) -> Any:
            return getattr(self, _field_name(prefix, field))

        url = None if value("adapter") else value("url")
        return StageSettings(
            prefix,
            value("adapter"),
            url,
            value("api_key"),
            value("model"),
            value("timeout_s") or (_SERVER_TIMEOUT_S if url else _LOCAL_TIMEOUT_S),
            json.decode(value("extra_body") or "{}"),
            value("guesses"),
        )

    @property
    def needs_torch(self) -> bool:
        return self.stage("asr").is_built_in or self.stage("llm").is_built_in
