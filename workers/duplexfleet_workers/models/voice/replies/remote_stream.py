"""From the bytes of a streamed chat completion to the pieces of a reply. It does no I/O."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import DecodeError, Struct, json

from duplexfleet.events import CallDelta, Text
from duplexfleet.limits import KIB, MIB
from duplexfleet_workers.models.voice.replies.remote_calls import CallPart, Calls
from duplexfleet_workers.models.voice.replies.remote_errors import ServerError
from duplexfleet_workers.models.voice.replies.seam import Meter

MAX_EVENT_BYTES = MIB

_MAX_CHARS_PER_TOKEN = 64  # On average over an answer. More, and the server ignores the limit.
_FAILED_REASONS = ("abort", "content_filter", "error")
_THINK_TAGS = ("<think>", "</think>")
_THINK_TAG = re.compile("(</?think>)")


class _Delta(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[CallPart] | None = None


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
        self._calls = Calls(max_calls, used_ids)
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
        parts = delta.tool_calls or ()
        chars = len(delta.content or "") + len(delta.reasoning or delta.reasoning_content or "")
        chars += sum(len(part.name) + len(part.arguments) for part in parts)
        self.output_chars += chars
        self._meter.output_tokens += bool(chars)  # Servers send about one token to a chunk.
        if self.output_chars > self._max_chars:
            raise ServerError("sent far more than the limit on the answer's tokens allows")
        if text := self._words.feed(delta.content or ""):
            if self._calls.has_begun:
                self._held_text += text
            else:
                yield Text(text)
        for part in parts:
            yield from self._calls.feed(part)

    def _finish(self, reason: str) -> Iterator[Text | CallDelta]:
        if reason in _FAILED_REASONS:
            raise ServerError(f"gave up on its answer ({reason})")
        self._meter.is_cut_short = reason == "length"
        yield from self._calls.finish(self._meter.is_cut_short)
        if (text := self._held_text + self._words.feed("", is_last=True)).strip():
            yield Text(text)
        self.is_finished = True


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
