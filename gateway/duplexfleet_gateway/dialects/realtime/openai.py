"""OpenAI's Realtime protocol. GA and beta differ in names, and in little else."""

from collections.abc import Iterable, Iterator
from typing import TypeGuard

import pybase64
from msgspec import Struct, field

from duplexfleet import events
from duplexfleet.conversation import Item, Message, Notice, Setup, Summary, ToolCall
from duplexfleet.errors import Code
from duplexfleet_gateway.dialects import openai_style
from duplexfleet_gateway.dialects.fields import Json
from duplexfleet_gateway.dialects.realtime import openai_input
from duplexfleet_gateway.dialects.realtime import openai_objects as objects
from duplexfleet_gateway.dialects.values import Value

_TRANSCRIPTION = "conversation.item.input_audio_transcription"


class _ResponseProgress(Struct):
    """A response in progress: its id, its settings, and the output item that it has reached."""

    id: str
    summary: Summary
    item_id: str = ""
    output_index: int = -1

    @property
    def output_ids(self) -> Json:
        return {"response_id": self.id, "output_index": self.output_index}

    @property
    def part_ids(self) -> Json:
        return self.output_ids | {"item_id": self.item_id, "content_index": 0}


class OpenAIProtocol(Struct, tag="openai"):
    """Writes OpenAI's server events. `openai_input.py` reads the client's.

    It owns the responses in progress, because OpenAI's events repeat ids that the fleet's events
    give only once. Its fields, and those of `_ResponseProgress`, are stored in the dialect's
    checkpoint, so their names must not change.

    It sends `error` only where OpenAI would: for an event that is refused, and for the end of the
    session. Pipecat stops reading at that event, so a failed response is told in `response.done`.
    """

    session_id: str
    is_beta: bool
    responses: dict[int, _ResponseProgress] = field(default_factory=dict)
    failure_message: str = ""  # Why the response that ends next has failed.

    @property
    def name(self) -> str:
        return "openai-beta" if self.is_beta else "openai"

    @property
    def _content_prefix(self) -> str:
        return "response." if self.is_beta else "response.output_"

    @property
    def _response_prefix(self) -> str:
        return self.session_id.replace("sess_", "resp_") + "_"

    def decode(self, message: Value) -> Iterable[events.Input]:
        return (openai_input.parse(message, self._response_prefix),)

    def encode(self, event: events.Output) -> Iterator[Json]:
        for kind, fields in self._messages(event):
            yield openai_style.server_event(kind, **fields)

    def response_id(self, index: int) -> str:
        return f"{self._response_prefix}{index}"

    def session(self, setup: Setup) -> Json:
        described = objects.beta_session(setup) if self.is_beta else objects.ga_session(setup)
        return {"id": self.session_id} | described

    def _messages(self, event: events.Output) -> Iterator[tuple[str, Json]]:
        match event:
            case events.Delta(index, content):
                yield from self._delta(self.responses[index], content)
            case events.ResponseStarted(index, summary):
                progress = _ResponseProgress(self.response_id(index), summary or Summary())
                self.responses[index] = progress
                body = self._response(progress) | {"status": "in_progress", "usage": None}
                yield "response.created", {"response": body} | _warnings(progress.summary.notices)
            case events.ResponseEnded(index):
                yield from self._response_done(self.responses.pop(index), event)
            case events.Error(message=message, field=field_name) if self._fails_a_response(event):
                self.failure_message = message
                if field_name == "truncation":  # OpenAI documents an `error` for a full context.
                    yield from _plain_messages(event)
            case events.ItemAdded(index=index):
                yield from self._item_added(event, self.responses.get(index or 0))
            case events.ItemDone(item, previous_id, index):
                yield from self._item_done(item, previous_id, self.responses.get(index or 0))
            case events.ItemRetrieved(item):
                yield "conversation.item.retrieved", {"item": objects.item(item, self.is_beta)}
            case events.Configured(setup, notices):
                prefix = "transcription_" * (self.is_beta and setup.transcribes_only)
                yield (
                    f"{prefix}session.updated",
                    {"session": self.session(setup)} | _warnings(notices),
                )
            case _:
                yield from _plain_messages(event)

    def _fails_a_response(self, error: events.Error) -> bool:
        # A worker of an earlier release gives no index, so there only the code can tell.
        is_about_a_response = error.index is not None or error.code == Code.RESPONSE_FAILED
        return is_about_a_response and bool(self.responses)

    def _delta(
        self, progress: _ResponseProgress, content: events.Content
    ) -> Iterator[tuple[str, Json]]:
        match content:
            case events.Audio(data):
                encoded = pybase64.b64encode_as_string(data)
                yield f"{self._content_prefix}audio.delta", progress.part_ids | {"delta": encoded}
            case events.Text(text):
                kind = "audio_transcript" if progress.summary.speaks else "text"
                yield f"{self._content_prefix}{kind}.delta", progress.part_ids | {"delta": text}
            case events.CallDelta(call_id, _, arguments) if arguments:
                call = {"item_id": progress.item_id, "call_id": call_id, "delta": arguments}
                yield "response.function_call_arguments.delta", progress.output_ids | call

    def _item_added(
        self, added: events.ItemAdded, progress: _ResponseProgress | None
    ) -> Iterator[tuple[str, Json]]:
        item = added.item
        item_field = {"item": objects.item(item, self.is_beta)}
        if progress:
            progress.item_id, progress.output_index = item.id, progress.output_index + 1
            yield "response.output_item.added", progress.output_ids | item_field
        if not (progress and progress.summary.is_aside):
            suffix = "created" if self.is_beta else "added"
            fields = {"previous_item_id": added.previous_id} | item_field
            yield f"conversation.item.{suffix}", fields | _warnings(added.notices)
        if progress and isinstance(item, Message):
            yield "response.content_part.added", progress.part_ids | {"part": _part(item)}

    def _item_done(
        self, item: Item, previous_id: str | None, progress: _ResponseProgress | None
    ) -> Iterator[tuple[str, Json]]:
        item_field = {"item": objects.item(item, self.is_beta)}
        is_announced = not self.is_beta and not (progress and progress.summary.is_aside)
        if progress and _is_unfinished_call(item):
            progress = None  # `_response_done` decides whether this call is given to the client.
        if progress and isinstance(item, Message):
            if item.speech:
                transcript = {"transcript": item.words}
                yield f"{self._content_prefix}audio.done", progress.part_ids
                yield f"{self._content_prefix}audio_transcript.done", progress.part_ids | transcript
            else:
                yield f"{self._content_prefix}text.done", progress.part_ids | {"text": item.text}
            yield "response.content_part.done", progress.part_ids | {"part": _part(item)}
        elif progress and isinstance(item, ToolCall):
            yield _arguments_done(item, progress)
        if is_announced:
            yield "conversation.item.done", {"previous_item_id": previous_id} | item_field
        if progress:
            yield "response.output_item.done", progress.output_ids | item_field

    def _response_done(
        self, progress: _ResponseProgress, ending: events.ResponseEnded
    ) -> Iterator[tuple[str, Json]]:
        progress.summary = ending.summary or progress.summary
        details = _status_details(ending, progress.summary, self.failure_message)
        self.failure_message = ""
        # LiveKit and Pipecat run a call at these two events even if it is incomplete. After a move
        # or a cough that would run the tool twice, and after a failure with half of its arguments.
        if ending.reason not in (events.MOVED, "turn_detected") and ending.status != "failed":
            for call in filter(_is_unfinished_call, progress.summary.items):
                yield _arguments_done(call, progress)
                item_field = {"item": objects.item(call, self.is_beta)}
                yield "response.output_item.done", progress.output_ids | item_field
        response = self._response(progress) | {
            "status": details["type"] if details else "completed",
            "status_details": details,
            "usage": objects.token_counts(progress.summary.usage),
        }
        done: Json = {"response": response}
        if details and "error" in details:
            # This field is our own. The Python client, in every release, raises any event's
            # `error`, and would otherwise wait for audio that never comes.
            done["error"] = details["error"]
        yield "response.done", done

    def _response(self, progress: _ResponseProgress) -> Json:
        conversation_id = self.session_id.replace("sess_", "conv_")
        return objects.response(progress.summary, self.is_beta) | {
            "id": progress.id,
            "conversation_id": None if progress.summary.is_aside else conversation_id,
            "status_details": None,
        }


def _status_details(ending: events.ResponseEnded, summary: Summary, failure: str) -> Json | None:
    if ending.reason == events.MOVED:
        # The protocol's only reasons are `turn_detected` and `client_cancelled`. A move to another
        # worker is neither, so no reason is given.
        return {"type": "cancelled"}
    if ending.status == "cancelled":
        reason = "turn_detected" if ending.reason == "turn_detected" else "client_cancelled"
        return {"type": "cancelled", "reason": reason}
    if ending.status == "failed":
        cause = openai_style.cause(ending.reason or Code.RESPONSE_FAILED)
        message = failure or "the response ended before it was complete"
        return {"type": "failed", "error": cause | {"message": message}}
    return {"type": "incomplete", "reason": "max_output_tokens"} if summary.is_cut_short else None


def _is_unfinished_call(item: Item) -> TypeGuard[ToolCall]:
    return isinstance(item, ToolCall) and item.status == "incomplete"


def _arguments_done(call: ToolCall, progress: _ResponseProgress) -> tuple[str, Json]:
    fields = {"call_id": call.call_id, "name": call.name, "arguments": call.arguments}
    ids = progress.output_ids | {"item_id": call.id}
    return "response.function_call_arguments.done", ids | fields


def _plain_messages(event: events.Output) -> Iterator[tuple[str, Json]]:
    """Translate the events that are the same in GA and beta, and that need no state."""
    match event:
        case events.SpeechStarted(item_id, start_ms):
            yield (
                "input_audio_buffer.speech_started",
                {"item_id": item_id, "audio_start_ms": start_ms},
            )
        case events.SpeechStopped(item_id, end_ms):
            yield "input_audio_buffer.speech_stopped", {"item_id": item_id, "audio_end_ms": end_ms}
        case events.SilenceTimedOut(item_id, start_ms, end_ms):
            span = {"item_id": item_id, "audio_start_ms": start_ms, "audio_end_ms": end_ms}
            yield "input_audio_buffer.timeout_triggered", span
        case events.Committed(item_id, previous_id):
            yield (
                "input_audio_buffer.committed",
                {"item_id": item_id, "previous_item_id": previous_id},
            )
        case events.AudioCleared():
            yield "input_audio_buffer.cleared", {}
        case events.ItemDeleted(item_id):
            yield "conversation.item.deleted", {"item_id": item_id}
        case events.ItemTruncated(item_id, end_ms):
            yield "conversation.item.truncated", _first_part(item_id, audio_end_ms=end_ms)
        case events.TranscriptDelta(item_id, text):
            yield f"{_TRANSCRIPTION}.delta", _first_part(item_id, delta=text)
        case events.TranscriptDone(item_id, text, usage):
            counts = {"type": "tokens"} | objects.token_counts(usage)
            yield f"{_TRANSCRIPTION}.completed", _first_part(item_id, transcript=text, usage=counts)
        case events.TranscriptFailed(item_id, error):
            # The Agents SDK for JavaScript passes over this event if `param` is null.
            cause = openai_style.cause(error.code) | {"message": error.message}
            yield f"{_TRANSCRIPTION}.failed", _first_part(item_id, error=cause)
        case events.NothingToCancel(request_id=request_id):
            # Clients look for the words "Cancellation failed" to know that this error is harmless.
            message = "Cancellation failed: no such response is in progress"
            code = Code.RESPONSE_CANCEL_NOT_ACTIVE
            yield "error", {"error": _error(events.Error(code, message, request_id=request_id))}
        case events.Error():
            yield "error", {"error": _error(event)}


def _first_part(item_id: str, **fields: object) -> Json:
    return {"item_id": item_id, "content_index": 0, **fields}


def _part(message: Message) -> Json:
    if message.speech:
        return {"type": "audio", "transcript": message.words}
    return {"type": "text", "text": message.text}


def _error(error: events.Error) -> Json:
    return openai_style.described(error) | {"event_id": error.request_id}


def _warnings(notices: tuple[Notice, ...]) -> Json:
    """Put notices in a field of our own, since stock clients end the call at an `error` event."""
    return (
        {"warnings": [{"param": n.field, "message": n.message} for n in notices]} if notices else {}
    )
