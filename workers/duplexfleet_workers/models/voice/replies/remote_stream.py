"""From the bytes of a streamed chat completion to the pieces of a reply. It does no I/O."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from msgspec import DecodeError, Struct, json

from duplexfleet.conversation import new_id
from duplexfleet.events import CallDelta, Text
from duplexfleet.limits import KIB, MIB
from duplexfleet_workers.models.voice.replies.seam import Meter

MAX_EVENT_BYTES = MIB
MAX_CALLS = 128

_MAX_CHARS_PER_TOKEN = 64  # On average over an answer. More, and the server ignores the limit.
_FAILED_REASONS = ("abort", "content_filter", "error")
_THINK_TAGS = ("<think>", "</think>")
_THINK_TAG = re.compile("(</?think>)")


class ServerError(Exception):
    """`cause` ends a sentence about the server. `detail` is for the log, and never for a caller."""

    def __init__(self, cause: str, detail: bytes = b"", status: int | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.detail = detail
        self.status = status


class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _CallPart(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Delta(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_CallPart] | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


_CHUNKS = json.Decoder(_Chunk)


class ReplyParser:
    """Gives the same pieces however the bytes are cut. Faults are raised as `ServerError`."""

    def __init__(
        self,
        meter: Meter,
        max_tokens: int,
        max_calls: int | None = None,
        used_ids: Iterable[str] = (),
    ) -> None:
        self.is_finished = False  # Only the usage may still come.
        self.output_chars = 0  # Spoken or not. While it grows, the server is at work.
        self._meter = meter
        self._max_chars = 4 * KIB + _MAX_CHARS_PER_TOKEN * max_tokens
        self._events = _Events()
        self._words = _Words()
        self._calls = _Calls(max_calls, used_ids)
        self._held_text = ""  # It would interrupt a call.

    def feed(self, data: bytes) -> Iterator[Text | CallDelta]:
        for event in self._events.feed(data):
            if event.strip() == b"[DONE]":
                self.end()
            else:
                yield from self._take(event)

    def end(self) -> None:
        if not self.is_finished:
            raise ServerError("ended its answer without finishing it", self._events.unended)

    def _take(self, event: bytes) -> Iterator[Text | CallDelta]:
        try:
            chunk = _CHUNKS.decode(event)
        except (DecodeError, UnicodeDecodeError, RecursionError):
            raise ServerError("sent malformed JSON", event) from None
        if chunk.error or chunk.object == "error":
            raise ServerError("reported an error while answering", event)
        pieces: list[Text | CallDelta] = []
        if chunk.choices and not self.is_finished:
            choice = chunk.choices[0]
            if choice.delta is not None:
                pieces += self._extend(choice.delta)
            if choice.finish_reason:
                pieces += self._finish(choice.finish_reason)
        if (usage := chunk.usage) is not None:
            meter, details = self._meter, usage.prompt_tokens_details or _PromptDetails()
            meter.input_tokens = usage.prompt_tokens or meter.input_tokens
            meter.output_tokens = usage.completion_tokens or meter.output_tokens
            meter.cached_tokens = details.cached_tokens or meter.cached_tokens
        yield from pieces

    def _extend(self, delta: _Delta) -> Iterator[Text | CallDelta]:
        parts = [(part, *_name_and_arguments(part)) for part in delta.tool_calls or ()]
        chars = len(delta.content or "") + len(delta.reasoning or delta.reasoning_content or "")
        chars += sum(len(name) + len(arguments) for _, name, arguments in parts)
        self.output_chars += chars
        self._meter.output_tokens += bool(chars)  # Servers send about one token to a chunk.
        if self.output_chars > self._max_chars:
            raise ServerError("sent far more than the limit on the answer's tokens allows")
        if text := self._words.feed(delta.content or ""):
            if self._calls.has_begun:
                self._held_text += text
            else:
                yield Text(text)
        for part, name, arguments in parts:
            yield from self._calls.feed(part, name, arguments)

    def _finish(self, reason: str) -> Iterator[Text | CallDelta]:
        if reason in _FAILED_REASONS:
            raise ServerError(f"gave up on its answer ({reason})")
        self._meter.is_cut_short = reason == "length"
        yield from self._calls.finish(self._meter.is_cut_short)
        if (text := self._held_text + self._words.feed("", is_last=True)).strip():
            yield Text(text)
        self.is_finished = True


def _name_and_arguments(part: _CallPart) -> tuple[str, str]:
    function = part.function or _Function()
    if isinstance(function.arguments, dict):
        return function.name or "", json.encode(function.arguments).decode()
    return function.name or "", function.arguments or ""


class _Events:
    """The data of server-sent events."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data = bytearray()
        self._is_after_return = False

    @property
    def unended(self) -> bytes:
        return bytes(self._data + self._line)

    def feed(self, data: bytes) -> Iterator[bytes]:
        for part in data.splitlines(keepends=True):
            ends_a_pair = self._is_after_return and part == b"\n"
            self._is_after_return = part.endswith(b"\r")
            if ends_a_pair:
                continue
            self._line += part.rstrip(b"\r\n")
            if len(self._line) + len(self._data) > MAX_EVENT_BYTES:
                raise ServerError(f"sent an event of over {MAX_EVENT_BYTES} bytes", self.unended)
            if part.endswith((b"\r", b"\n")):
                yield from self._end_line()

    def _end_line(self) -> Iterator[bytes]:
        line, self._line = bytes(self._line), bytearray()
        field, _, value = line.partition(b":")
        if field == b"error":  # Older builds of llama.cpp.
            raise ServerError("reported an error while answering", value)
        if field == b"data":
            self._data += value + b"\n"
        elif not line:
            event, self._data = bytes(self._data).strip(), bytearray()
            if event:
                yield event


class _Words:
    """What is to be spoken: no leading white space, and nothing between `<think>` tags."""

    def __init__(self) -> None:
        self._held = ""  # It may turn out to be the start of a tag.
        self._is_thinking = False
        self._has_begun = False

    def feed(self, text: str, is_last: bool = False) -> str:
        parts = _THINK_TAG.split(self._held + text)
        at = parts[-1].rfind("<")
        self._held = ""
        if at >= 0 and not is_last and any(tag.startswith(parts[-1][at:]) for tag in _THINK_TAGS):
            parts[-1], self._held = parts[-1][:at], parts[-1][at:]
        spoken = ""
        for part in parts:
            if part in _THINK_TAGS:
                self._is_thinking = part == "<think>"
            elif not self._is_thinking:
                spoken += part
        spoken = spoken if self._has_begun else spoken.lstrip()
        self._has_begun |= bool(spoken)
        return spoken


@dataclass
class _Call:
    id: str
    server_id: str | None
    name: str = ""
    unsent: str = ""
    has_arguments: bool = False  # From then on, its name is whole.


class _Calls:
    """The first call streams. The others wait for the end, as a server may interleave them."""

    def __init__(self, max_calls: int | None, used_ids: Iterable[str]) -> None:
        self.has_begun = False
        self._max_calls = max_calls
        self._used_ids = set(used_ids)
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}

    def feed(self, part: _CallPart, name: str, arguments: str) -> Iterator[CallDelta]:
        call = self._by_index.get(part.index)
        if call is None or (name and _is_another(call, part, name)):
            call = self._by_index[part.index] = self._begin(part.id)
        if name != call.name:  # Some servers repeat it in every chunk.
            call.name += name
        call.unsent += arguments
        call.has_arguments |= bool(arguments)
        if call is self._calls[0] and call.name and call.unsent:
            self.has_begun = True
            unsent, call.unsent = call.unsent, ""
            yield CallDelta(call.id, call.name, unsent)

    def finish(self, is_cut_short: bool) -> Iterator[CallDelta]:
        for call in self._calls[: self._max_calls]:
            if is_cut_short and not call.has_arguments:  # Its name may be cut too.
                continue
            if not call.name:
                raise ServerError("called a tool without naming it")
            if call.unsent or not call.has_arguments:
                yield CallDelta(call.id, call.name, call.unsent or "{}")

    def _begin(self, server_id: str | None) -> _Call:
        if len(self._calls) == MAX_CALLS:
            raise ServerError(f"made over {MAX_CALLS} tool calls in one answer")
        # Some servers count from `call_0` in every answer, but results are matched by id.
        call_id = server_id or ""
        if not 0 < len(call_id) <= 64 or call_id in self._used_ids:
            call_id = new_id("call")
        self._used_ids.add(call_id)
        self._calls.append(_Call(call_id, server_id))
        return self._calls[-1]


def _is_another(call: _Call, part: _CallPart, name: str) -> bool:
    """Whether a named part begins a call. Some servers give every call the same index, or none."""
    if part.id and call.server_id:
        return part.id != call.server_id or (call.has_arguments and name != call.name)
    return call.has_arguments and bool(call.name) and (name != call.name or part.index is None)
