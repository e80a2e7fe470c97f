"""The `session` and `response` objects of OpenAI's clients, read as a change of settings.

GA's and beta's names do not collide, so either is taken from any client. A value that is malformed
is an error, and changes nothing. One that we cannot honour becomes a notice.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from duplexfleet.conversation import TRANSCRIBE, Change, Notice, Setup, Tool
from duplexfleet.formats import PCM_24K, AudioFormat
from duplexfleet.limits import KIB, MAX_PROMPT_BYTES
from duplexfleet_gateway.dialects.fields import invalid, over_limit
from duplexfleet_gateway.dialects.openai_style import PCM_RATES_HZ
from duplexfleet_gateway.dialects.realtime import names
from duplexfleet_gateway.dialects.values import Value

_MAX_TOOLS = 128
_MAX_TOOL_BYTES = 256 * KIB
_MAX_RECOGNITION_PROMPT_BYTES = 4 * KIB
_MAX_NOTICES = 32
_SILENCE_MS_BY_EAGERNESS = {"low": 1200, "medium": 700, "auto": 700, "high": 400}
_SAID_BY_THE_SERVER = "id", "object", "expires_at", "served_model"


class _Reading:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.notices: list[Notice] = []

    def set(self, **values: object) -> None:
        self.values |= values

    def reset(self, *fields: str) -> None:
        self.values |= {field: getattr(Setup(), field) for field in fields}

    def notice(self, value: Value, message: str) -> None:
        if len(self.notices) < _MAX_NOTICES:
            self.notices.append(Notice(value.path, message))

    def read(
        self, value: Value, readers: Mapping[str, "_Reader"], skip: Collection[str] = ()
    ) -> None:
        for key, field in value.fields():
            if key in readers and (field or key in _NULL_TURNS_OFF):
                readers[key](self, field)
            elif field.raw not in (None, []) and key not in skip:
                self.notice(field, "this setting is not supported, and has no effect")

    def change(self) -> Change:
        return Change.of(*self.notices, **self.values)


_Reader = Callable[[_Reading, Value], None]


def session_change(session: Value, **implied: object) -> Change:
    reading = _Reading()
    reading.read(session, _SESSION, skip=_SAID_BY_THE_SERVER)
    reading.set(**implied)
    return reading.change()


def response_change(response: Value) -> Change:
    reading = _Reading()
    reading.read(response, _RESPONSE, skip=("conversation", "input", "metadata"))
    return reading.change()


def transcribing(is_on: bool) -> dict[str, Any]:
    return {"transcribes_only": is_on, "live_transcripts": is_on}


def temperature(value: Value) -> float:
    return value.number(0, 2)


def _to(field: str, read: Callable[[Value], object]) -> _Reader:
    return lambda reading, value: reading.set(**{field: read(value)})


def _within(**readers: _Reader) -> _Reader:
    return lambda reading, value: reading.read(value, readers)


def _type(reading: _Reading, value: Value) -> None:
    reading.set(**transcribing(value.one_of(("realtime", "transcription")) == "transcription"))


def _model(reading: _Reading, value: Value) -> None:
    reading.set(model=names.particular_model(value.text()))
    if names.fleet_model(value.text()) == TRANSCRIBE:
        reading.set(**transcribing(True))


def _speaks(value: Value) -> bool:
    if not (modalities := [element.one_of(("audio", "text")) for element in value.elements(2)]):
        raise invalid(value.path, "an array with audio or text")
    return "audio" in modalities


def _format(value: Value) -> AudioFormat:
    if isinstance(value.raw, str):
        known = names.BETA_FORMATS | names.GA_FORMATS
        return known[value.one_of(known)]
    layout = names.GA_FORMATS[value["type"].one_of(names.GA_FORMATS)] if value["type"] else PCM_24K
    rate, rates_hz = value["rate"], PCM_RATES_HZ if layout == PCM_24K else (layout.rate_hz,)
    return AudioFormat(layout.encoding, rate.one_of(rates_hz)) if rate else layout


def _voice(value: Value) -> str:
    name = value["id"].text() if "id" in value else value.text()
    return "" if name in names.VOICES else name


def _turn_detection(reading: _Reading, value: Value) -> None:
    if not value or value["type"]:  # A new detector takes over nothing from the last.
        reading.reset(*_DETECTOR_FIELDS)
    reading.set(detects_turns=bool(value))
    if not value:
        return
    skipped = ["type"]
    if value["type"] and value["type"].one_of(("server_vad", "semantic_vad")) == "semantic_vad":
        eagerness = value["eagerness"]
        level = eagerness.one_of(_SILENCE_MS_BY_EAGERNESS) if eagerness else "auto"
        reading.set(silence_duration_ms=_SILENCE_MS_BY_EAGERNESS[level])
        reading.notice(value["type"], "server_vad is used, with a silence that suits the eagerness")
        skipped.append("eagerness")
    reading.read(value, _TURN_DETECTION, skipped)


def _transcription(reading: _Reading, value: Value) -> None:
    reading.set(reports_transcripts=bool(value))
    if not value:
        reading.reset("language", "recognition_prompt")
        return
    reading.read(value, _TRANSCRIPTION, skip=("prompt", "keywords"))
    if "prompt" in value or "keywords" in value:
        keywords = value["keywords"].elements(100) if value["keywords"] else []
        hints = value["prompt"].text(_MAX_RECOGNITION_PROMPT_BYTES, default="")
        listed = ", ".join(keyword.text() for keyword in keywords)
        reading.set(recognition_prompt=" ".join(filter(None, (hints, listed))))


def _recognizer(reading: _Reading, value: Value) -> None:
    if names.particular_model(value.text()):
        reading.notice(value, "the worker's own Whisper is used")


def _languages(reading: _Reading, value: Value) -> None:
    codes = [element.text() for element in value.elements(100)]
    reading.set(language=codes[0] if len(codes) == 1 else "")
    if len(codes) > 1:
        reading.notice(value, "recognition cannot be held to several languages")


def _tools(reading: _Reading, value: Value) -> None:
    tools: dict[str, Tool] = {}
    for tool in value.elements(_MAX_TOOLS):
        if tool["type"].text(default="function") != "function":
            reading.notice(tool, "only function tools are supported; this one is left out")
            continue
        if (name := tool["name"].name()) in tools:
            raise invalid(tool["name"].path, "unlike the other tools' names")
        tools[name] = Tool(name, tool["description"].text(MAX_PROMPT_BYTES, default=""))
        if parameters := tool["parameters"]:
            tools[name] = tools[name].but(parameters_json=parameters.json_object(_MAX_TOOL_BYTES))
    if sum(len(t.description) + len(t.parameters_json) for t in tools.values()) > _MAX_TOOL_BYTES:
        raise over_limit(value.path, f"{_MAX_TOOL_BYTES} bytes")
    reading.set(tools=tuple(tools.values()))


def _tool_choice(reading: _Reading, value: Value) -> None:
    if value.raw in ("auto", "none", "required"):
        reading.set(tool_choice=value.raw, required_tool="")
    elif isinstance(value.raw, str):  # Beta's type is a string, so its users give a tool's name.
        reading.set(tool_choice="required", required_tool=value.name())
    elif value["type"].text(default="function") == "function":
        function = value["function"] or value
        reading.set(tool_choice="required", required_tool=function["name"].name())
    else:
        reading.notice(value, "only a function tool can be chosen")


def _truncation(reading: _Reading, value: Value) -> None:
    reading.reset("retention_ratio", "max_history_tokens")
    if isinstance(value.raw, str):
        reading.set(rolls_off=value.one_of(("auto", "disabled")) == "auto")
    else:
        value["type"].one_of(("retention_ratio",))
        reading.set(rolls_off=True)
        reading.read(value, _TRUNCATION, skip=("type",))


_NULL_TURNS_OFF = (
    "turn_detection",
    "transcription",
    "input_audio_transcription",
    "idle_timeout_ms",
    "language",
)
_DETECTOR_FIELDS = (
    "vad_threshold",
    "prefix_padding_ms",
    "silence_duration_ms",
    "creates_response",
    "interrupts_response",
    "idle_timeout_ms",
)
_TURN_DETECTION = {
    "threshold": _to("vad_threshold", lambda v: v.number(0, 1)),
    "prefix_padding_ms": _to("prefix_padding_ms", lambda v: v.integer(0, 10_000)),
    "silence_duration_ms": _to("silence_duration_ms", lambda v: v.integer(0, 60_000)),
    "create_response": _to("creates_response", Value.flag),
    "interrupt_response": _to("interrupts_response", Value.flag),
    "idle_timeout_ms": _to("idle_timeout_ms", lambda v: v.integer(1000) if v else None),
}
_TRANSCRIPTION = {
    "model": _recognizer,
    "language": _to("language", lambda v: v.text(default="")),
    "languages": _languages,
}
_TRUNCATION = {
    "retention_ratio": _to("retention_ratio", lambda v: v.number(0, 1)),
    "token_limits": _within(post_instructions=_to("max_history_tokens", lambda v: v.integer(1))),
}
_MAX_TOKENS = _to("max_output_tokens", lambda v: None if v.raw == "inf" else v.integer(1))
_SPEED = _to("speed", lambda v: v.number(0.25, 1.5))
_AUDIO_OUTPUT = _within(
    format=_to("output_format", _format), voice=_to("voice", _voice), speed=_SPEED
)
_AUDIO_INPUT = _within(
    format=_to("input_format", _format),
    turn_detection=_turn_detection,
    transcription=_transcription,
)
_RESPONSE = {
    "instructions": _to("instructions", lambda v: v.text(MAX_PROMPT_BYTES)),
    "tools": _tools,
    "tool_choice": _tool_choice,
    # GA.
    "audio": _within(output=_AUDIO_OUTPUT),
    "max_output_tokens": _MAX_TOKENS,
    "output_modalities": _to("speaks", _speaks),
    "parallel_tool_calls": _to("parallel_tool_calls", Value.flag),
    # Beta.
    "max_response_output_tokens": _MAX_TOKENS,
    "modalities": _to("speaks", _speaks),
    "output_audio_format": _to("output_format", _format),
    "temperature": _to("temperature", temperature),
    "voice": _to("voice", _voice),
}
_SESSION = _RESPONSE | {
    "model": _model,
    # GA.
    "audio": _within(input=_AUDIO_INPUT, output=_AUDIO_OUTPUT),
    "truncation": _truncation,
    "type": _type,
    # Beta.
    "input_audio_format": _to("input_format", _format),
    "input_audio_transcription": _transcription,
    "speed": _SPEED,
    "turn_detection": _turn_detection,
}
