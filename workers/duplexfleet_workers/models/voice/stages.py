"""The models that a voice worker holds, and the settings that they can honour."""

from dataclasses import dataclass

from duplexfleet.conversation import Change, Notice, Setup
from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet_workers.models.voice.hearing.recognizer import Recognizer
from duplexfleet_workers.models.voice.hearing.vad import Vad
from duplexfleet_workers.models.voice.replies.seam import ReplyModel
from duplexfleet_workers.models.voice.settings import VoiceSettings

_FOR_ANSWERS = "instructions", "max_output_tokens", "tools", "voice"
_BYTES_PER_TOKEN = 4


@dataclass(frozen=True)
class Stages:
    id: str
    vad: Vad
    recognizer: Recognizer
    replier: ReplyModel
    settings: VoiceSettings

    def honour(self, change: Change, before: Setup) -> tuple[Setup, tuple[Notice, ...]]:
        """The settings that will really hold, and a notice for each that differs from the wish."""
        wish, replier = change.applied_to(before), self.replier
        if wish.required_tool not in ("", *(tool.name for tool in wish.tools)):
            if "required_tool" in change.fields:
                message = f"there is no tool named {excerpt(wish.required_tool)}"
                raise FleetError(Code.INVALID_EVENT, message, "tool_choice")
            wish = wish.but(required_tool="", tool_choice="auto")  # Its tool has been taken away.
        voices = {voice.lower(): voice for voice in replier.voices}
        default_voice = next(iter(replier.voices), "")
        setup = wish.but(
            model=self.id,
            instructions=wish.instructions or self.settings.instructions,
            voice=voices.get(wish.voice.lower(), wish.voice) or default_voice,
            language=wish.language.lower().replace("_", "-").partition("-")[0],
            reports_transcripts=wish.reports_transcripts or wish.transcribes_only,
        )
        notices = list(change.notices)

        def overrule(field: str, value: object, message: str) -> None:
            nonlocal setup
            setup = setup.but(**{field: value})
            notices.append(Notice(field, message))

        if wish.model not in ("", self.id):
            overrule("model", self.id, f"this session's model is {self.id}, and cannot change")
        if setup.voice not in (default_voice, *replier.voices):
            listed = ", ".join(replier.voices) or "only the model's own"
            overrule("voice", before.voice or default_voice, f"no such voice; there are: {listed}")
        if setup.language and setup.language not in self.recognizer.languages:
            overrule("language", "", "the recogniser does not know this language")
        if setup.speed != 1 and not replier.has_speed:
            overrule("speed", 1.0, "this model speaks at one speed")
        if setup.tools and not replier.calls_tools:
            overrule("tools", (), "this model calls no tools")
            setup = setup.but(required_tool="", tool_choice="auto")
        if setup.tool_choice == "required" and not setup.tools:
            overrule("tool_choice", "auto", "there is no tool to require")
        if setup.tools and setup.tool_choice == "auto" and not replier.chooses_tools:
            overrule("tool_choice", "none", "this model calls a tool only when one is required")
        if (setup.max_output_tokens or 0) > (limit := self.settings.max_new_tokens):
            overrule("max_output_tokens", limit, f"this worker's answers end at {limit} tokens")
        if setup.transcribes_only:
            unused = [field for field in _FOR_ANSWERS if getattr(change.values, field)]
            notices += [Notice(field, "a transcription session has no answers") for field in unused]
        elif (change.values.instructions or change.values.tools) and self._looks_too_long(setup):
            message = f"with the tools, they may not fit {self.settings.context_tokens} tokens"
            notices.append(Notice("instructions", message))
        return setup, tuple(notices)

    def _looks_too_long(self, setup: Setup) -> bool:
        size = sum(len(tool.description) + len(tool.parameters_json) for tool in setup.tools)
        tokens = (size + len(setup.instructions.encode())) // _BYTES_PER_TOKEN
        return tokens > self.settings.context_tokens - self.settings.max_new_tokens
