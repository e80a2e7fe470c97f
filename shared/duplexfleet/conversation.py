"""What a conversation is made of, in any protocol: its settings and its items.

These travel inside events and checkpoints, so names and defaults are part of the stored format.
"""

import secrets
from typing import Any, Literal, Self

from msgspec import Struct, structs

from duplexfleet.formats import PCM_24K, AudioFormat

__all__ = ["Message", "Setup", "Tool", "ToolCall", "ToolResult"]

TRANSCRIBE = "transcribe"  # The model id under which every voice worker only transcribes.


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(10)}"


class Record(Struct, frozen=True, omit_defaults=True):
    def but(self, **fields: Any) -> Self:
        return structs.replace(self, **fields)


# Settings.


class Tool(Record, frozen=True):
    name: str
    description: str = ""
    parameters_json: bytes = b'{"type":"object","properties":{}}'


class Setup(Record, frozen=True, tag=True):
    """Where a field is empty or `None`, the worker's own default holds."""

    model: str = ""
    transcribes_only: bool = False

    # Hearing.
    input_format: AudioFormat = PCM_24K
    detects_turns: bool = True
    vad_threshold: float = 0.5
    prefix_padding_ms: int = 300
    silence_duration_ms: int = 500
    creates_response: bool = True
    interrupts_response: bool = True
    idle_timeout_ms: int | None = None
    reports_transcripts: bool = False
    live_transcripts: bool = False  # Report each phrase at once, before its turn has ended.
    language: str = ""
    recognition_prompt: str = ""

    # Answering.
    instructions: str = ""
    temperature: float = 0.0
    max_output_tokens: int | None = None
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str = ""  # With "required": this tool, and no other.
    parallel_tool_calls: bool = True
    rolls_off: bool = True  # Else a conversation that outgrows the context is an error.
    retention_ratio: float = 0.75
    max_history_tokens: int | None = None

    # Speaking.
    speaks: bool = True
    output_format: AudioFormat = PCM_24K
    voice: str = ""
    speed: float = 1.0


class Notice(Record, frozen=True):
    """A setting that was not honoured, and what holds instead."""

    field: str
    message: str


class Change(Record, frozen=True):
    """New values for the named fields of a `Setup`."""

    values: Setup = Setup()
    fields: tuple[str, ...] = ()
    notices: tuple[Notice, ...] = ()  # What the dialect itself had to leave out.

    @classmethod
    def of(cls, *notices: Notice, **values: Any) -> Self:
        return cls(Setup(**values), tuple(values), notices)

    def applied_to(self, setup: Setup) -> Setup:
        known = [field for field in self.fields if field in Setup.__struct_fields__]
        return setup.but(**{field: getattr(self.values, field) for field in known})


# Items. One whose id is empty gets an id from the worker.

ItemStatus = Literal["in_progress", "completed", "incomplete"]
Role = Literal["system", "user", "assistant"]


class Speech(Record, frozen=True):
    transcript: str | None = None  # `None` until it has been recognised.
    audio: bytes | None = None  # In the session's input format. Most events leave it out.


class Message(Record, frozen=True, tag=True):
    id: str
    role: Role
    text: str = ""
    speech: Speech | None = None
    status: ItemStatus = "completed"

    @property
    def words(self) -> str:
        """All that was written or said."""
        said = self.speech.transcript if self.speech else None
        return "\n".join(filter(None, (self.text, said)))


class ToolCall(Record, frozen=True, tag=True):
    id: str
    call_id: str
    name: str
    arguments: str = ""
    status: ItemStatus = "completed"


class ToolResult(Record, frozen=True, tag=True):
    id: str
    call_id: str
    output: str


class Reference(Record, frozen=True, tag=True):
    """Stands for an item of the conversation, in a response's own input."""

    id: str


Item = Message | ToolCall | ToolResult


# Responses.


class Usage(Record, frozen=True):
    """The counts of audio and of cached tokens are parts of the totals."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    input_audio_tokens: int = 0
    output_audio_tokens: int = 0


class Summary(Record, frozen=True):
    """A conversation's response, as it stands at its start or its end."""

    is_aside: bool = False  # Its output stays out of the conversation.
    speaks: bool = True
    output_format: AudioFormat = PCM_24K
    voice: str = ""
    max_output_tokens: int | None = None
    metadata: dict[str, str] | None = None
    notices: tuple[Notice, ...] = ()
    items: tuple[Item, ...] = ()
    usage: Usage = Usage()
    is_cut_short: bool = False  # By the limit on its tokens.
