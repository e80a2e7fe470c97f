"""The models that a voice worker holds, and the settings that they can honour."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from duplexfleet.conversation import Change, Notice, Setup
from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet_workers.models.voice.guard import StageGuard
from duplexfleet_workers.models.voice.reply_model import ReplyModel
from duplexfleet_workers.models.voice.settings import VoiceSettings
from duplexfleet_workers.models.voice.stt.recognizer import Recognizer, knows_language
from duplexfleet_workers.models.voice.tts.pipeline import SpeechPipeline
from duplexfleet_workers.models.voice.tts.voices import choose_voice
from duplexfleet_workers.models.voice.vad.silero import SileroVad
from duplexfleet_workers.sdk.batching import in_background

_RESPONSE_FIELDS = "instructions", "max_output_tokens", "tools", "voice"
_BYTES_PER_TOKEN = 4


class OpenResponse(Protocol):
    @property
    def is_awaited(self) -> bool:
        """Whether its caller would notice if the stages were any slower."""


@dataclass(frozen=True)
class Stages:
    """The loaded models that all of a worker's sessions share, and the responses that use them."""

    id: str
    vad: SileroVad
    recognizer: Recognizer
    reply_model: ReplyModel
    settings: VoiceSettings
    speech: SpeechPipeline | None = None  # A reply model that speaks by itself has none.
    guards: tuple[StageGuard, ...] = ()
    voice_aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_llm_quantised: bool = False
    open_responses: set[OpenResponse] = dataclasses.field(default_factory=set)
    llm_cache_slots: int | None = None  # Of a language model whose cache is preallocated.
    failed_self_checks: list[str] = dataclasses.field(default_factory=list)

    def count_guess(self, is_kept: bool) -> None:
        for guard in self.guards:
            if guard.prefix == "llm":
                guard.health.guesses_kept += is_kept
                guard.health.guesses_dropped += not is_kept

    def resolve_setup(self, change: Change, current: Setup) -> tuple[Setup, tuple[Notice, ...]]:
        """Apply `change` to `current`, and override whatever these models cannot honour.

        Returns the resulting setup, and a notice for each override. Raises `FleetError` if the
        change requires a tool that is not declared.
        """
        requested, reply_model = change.applied_to(current), self.reply_model
        if requested.required_tool not in ("", *(tool.name for tool in requested.tools)):
            if "required_tool" in change.fields:
                message = f"there is no tool named {excerpt(requested.required_tool)}"
                raise FleetError(Code.INVALID_EVENT, message, "tool_choice")
            # The change has removed the tool that an earlier one required.
            requested = requested.but(required_tool="", tool_choice="auto")
        voices = {voice.lower(): voice for voice in reply_model.voices}
        default_voice = next(iter(reply_model.voices), "")
        aliased_voice = self.voice_aliases.get(requested.voice_alias.lower(), default_voice)
        setup = requested.but(
            model=self.id,
            instructions=requested.instructions or self.settings.instructions,
            voice=voices.get(requested.voice.lower(), requested.voice) or aliased_voice,
            language=requested.language.lower().replace("_", "-").partition("-")[0],
            reports_transcripts=requested.reports_transcripts or requested.transcribes_only,
        )
        notices = list(change.notices)

        def override(field: str, value: object, message: str) -> None:
            nonlocal setup
            setup = setup.but(**{field: value})
            notices.append(Notice(field, message))

        if requested.model not in ("", self.id):
            override("model", self.id, f"this session's model is {self.id}, and cannot change")
        if setup.voice not in (default_voice, *reply_model.voices):
            listed = ", ".join(reply_model.voices) or "only the model's own"
            override("voice", current.voice or default_voice, f"no such voice; there are: {listed}")
        if setup.language and not knows_language(self.recognizer, setup.language):
            override("language", "", "the recogniser does not know this language")
        if self.speech:
            voice = choose_voice(self.speech.synthesizer.voices, setup.voice, setup.language)
            setup = setup.but(voice=voice.name)
        # A job fails at any notice, and one in a language without a voice still has its text.
        if "language" in change.fields and not (in_background.get() or self._can_speak(setup)):
            message = f"no voice here speaks {excerpt(setup.language)}, so replies will sound wrong"
            notices.append(Notice("language", message))
        if setup.speed != 1 and not reply_model.has_speed:
            override("speed", 1.0, "this model speaks at one speed")
        if setup.tools and not reply_model.calls_tools:
            override("tools", (), "this model calls no tools")
            setup = setup.but(required_tool="", tool_choice="auto")
        if setup.tool_choice == "required" and not setup.tools:
            override("tool_choice", "auto", "there is no tool to require")
        if setup.tools and setup.tool_choice == "auto" and not reply_model.chooses_tools:
            override("tool_choice", "none", "this model calls a tool only when one is required")
        if (setup.max_output_tokens or 0) > (limit := self.settings.max_new_tokens):
            override("max_output_tokens", limit, f"this worker's answers end at {limit} tokens")
        if setup.transcribes_only:
            unused = [field for field in _RESPONSE_FIELDS if getattr(change.values, field)]
            notices += [Notice(field, "a transcription session has no answers") for field in unused]
        elif (change.values.instructions or change.values.tools) and self._looks_too_long(setup):
            message = f"with the tools, they may not fit {self.settings.context_tokens} tokens"
            notices.append(Notice("instructions", message))
        return setup, tuple(notices)

    def _can_speak(self, setup: Setup) -> bool:
        if not setup.language or not setup.speaks or setup.transcribes_only:
            return True
        if self.speech is None:
            return self.reply_model.language in ("", setup.language)
        voices = self.speech.synthesizer.voices
        return any(voice.language in ("", setup.language) for voice in voices)

    def _looks_too_long(self, setup: Setup) -> bool:
        size = sum(len(tool.description) + len(tool.parameters_json) for tool in setup.tools)
        tokens = (size + len(setup.instructions.encode())) // _BYTES_PER_TOKEN
        return tokens > self.settings.context_tokens - self.settings.max_new_tokens
