"""OpenAI's Realtime protocol. GA and beta differ in names, and in little else."""

from collections.abc import Iterable, Iterator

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


class _Progress(Struct):
    """How far a response has come."""

    id: str
    summary: Summary
    item_id: str = ""
    output_index: int = -1

    @property
    def place(self) -> Json:
        return {"response_id": self.id, "output_index": self.output_index}

    @property
    def part(self) -> Json:
        return self.place | {"item_id": self.item_id, "content_index": 0}


class OpenAIProtocol(Struct, tag="openai"):
    """Its fields, and those of `_Progress`, are stored in the dialect's checkpoint."""

    session_id: str
    is_beta: bool
    responses: dict[int, _Progress] = field(default_factory=dict)

    @property
    def _output(self) -> str:
        return "response." if self.is_beta else "response.output_"

    @property
    def _response_prefix(self) -> str:
        return self.session_id.replace("sess_", "resp_") + "_"

    def decode(self, message: Value) -> Iterable[events.Input]:
        return (openai_input.parse(message, self._response_prefix),)

    def encode(self, event: events.Output) -> Iterator[Json]:
        for kind, fields in self._messages(event):
            yield openai_style.server_event(kind, **fields)

    def session(self, setup: Setup) -> Json:
        described = objects.beta_session(setup) if self.is_beta else objects.ga_session(setup)
        return {"id": self.session_id} | described

    def _messages(self, event: events.Output) -> Iterator[tuple[str, Json]]:
        match event:
            case events.Delta(index, content):
                yield from self._delta(self.responses[index], content)
            case events.ResponseStarted(index, summary):
                progress = _Progress(f"{self._response_prefix}{index}", summary or Summary())
                self.responses[index] = progress
                body = self._response(progress) | {"status": "in_progress", "usage": None}
                yield "response.created", {"response": body} | _warnings(progress.summary.notices)
            case events.ResponseEnded(index):
                yield "response.done", {"response": self._ended(self.responses.pop(index), event)}
            case events.ItemAdded(item, previous_id, index):
                yield from self._item_added(item, previous_id, self.responses.get(index or 0))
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

    def _delta(self, progress: _Progress, content: events.Content) -> Iterator[tuple[str, Json]]:
        match content:
            case events.Audio(data):
                encoded = pybase64.b64encode_as_string(data)
                yield f"{self._output}audio.delta", progress.part | {"delta": encoded}
            case events.Text(text):
                kind = "audio_transcript" if progress.summary.speaks else "text"
                yield f"{self._output}{kind}.delta", progress.part | {"delta": text}
            case events.CallDelta(call_id, _, arguments) if arguments:
                call = {"item_id": progress.item_id, "call_id": call_id, "delta": arguments}
                yield "response.function_call_arguments.delta", progress.place | call

    def _item_added(
        self, item: Item, previous_id: str | None, progress: _Progress | None
    ) -> Iterator[tuple[str, Json]]:
        shown = {"item": objects.item(item, self.is_beta)}
        if progress:
            progress.item_id, progress.output_index = item.id, progress.output_index + 1
            yield "response.output_item.added", progress.place | shown
        if not (progress and progress.summary.is_aside):
            happening = "created" if self.is_beta else "added"
            yield f"conversation.item.{happening}", {"previous_item_id": previous_id} | shown
        if progress and isinstance(item, Message):
            yield "response.content_part.added", progress.part | {"part": _part(item)}

    def _item_done(
        self, item: Item, previous_id: str | None, progress: _Progress | None
    ) -> Iterator[tuple[str, Json]]:
        shown = {"item": objects.item(item, self.is_beta)}
        if progress and isinstance(item, Message):
            if item.speech:
                transcript = {"transcript": item.words}
                yield f"{self._output}audio.done", progress.part
                yield f"{self._output}audio_transcript.done", progress.part | transcript
            else:
                yield f"{self._output}text.done", progress.part | {"text": item.text}
            yield "response.content_part.done", progress.part | {"part": _part(item)}
        elif progress and isinstance(item, ToolCall):
            call = {"call_id": item.call_id, "name": item.name, "arguments": item.arguments}
            yield (
                "response.function_call_arguments.done",
                progress.place | {"item_id": item.id} | call,
            )
        if not self.is_beta and not (progress and progress.summary.is_aside):
            yield "conversation.item.done", {"previous_item_id": previous_id} | shown
        if progress:
            yield "response.output_item.done", progress.place | shown

    def _response(self, progress: _Progress) -> Json:
        conversation_id = self.session_id.replace("sess_", "conv_")
        return objects.response(progress.summary, self.is_beta) | {
            "id": progress.id,
            "conversation_id": None if progress.summary.is_aside else conversation_id,
            "status_details": None,
        }

    def _ended(self, progress: _Progress, ending: events.ResponseEnded) -> Json:
        progress.summary = ending.summary or progress.summary
        details: Json | None = None
        if ending.reason == events.MOVED:
            details = {"type": "cancelled"}  # Both reasons that the protocol has would be untrue.
        elif ending.status == "cancelled":
            reason = "turn_detected" if ending.reason == "turn_detected" else "client_cancelled"
            details = {"type": "cancelled", "reason": reason}
        elif ending.status == "failed":
            told = {"message": "the response failed, as the error event before this one says"}
            details = {
                "type": "failed",
                "error": openai_style.cause(ending.reason or Code.RESPONSE_FAILED) | told,
            }
        elif progress.summary.is_cut_short:
            details = {"type": "incomplete", "reason": "max_output_tokens"}
        return self._response(progress) | {
            "status": details["type"] if details else "completed",
            "status_details": details,
            "usage": objects.token_counts(progress.summary.usage),
        }


def _plain_messages(event: events.Output) -> Iterator[tuple[str, Json]]:
    """Those that are the same in GA and beta, and need no state."""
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
            yield f"{_TRANSCRIPTION}.failed", _first_part(item_id, error=_error(error))
        case events.NothingToCancel(request_id=request_id):
            # Clients tell by the first two words that this one is harmless.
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
    """A field of our own, since stock clients take an `error` event for the end of the call."""
    return (
        {"warnings": [{"param": n.field, "message": n.message} for n in notices]} if notices else {}
    )
