"""What each protocol calls our events, so that an operator reads them as the client does.

The gateway's dialects do the real translating. This package cannot import them, so a test holds
these tables to what they take and send.
"""

from duplexfleet import events
from duplexfleet.events import Input, Output

# A table's key is the class of an event, and perhaps a variant of it from `WireNames._variants`. An
# event that becomes several messages has the name of the main one. `None` is no message at all.
_Table = dict[str, str | None]

_TRANSCRIPTION = "conversation.item.input_audio_transcription"
_OPENAI: _Table = {
    "Audio": "input_audio_buffer.append",
    "Commit": "input_audio_buffer.commit",
    "ClearAudio": "input_audio_buffer.clear",
    "Configure": "session.update",
    "CreateItem": "conversation.item.create",
    "RetrieveItem": "conversation.item.retrieve",
    "DeleteItem": "conversation.item.delete",
    "TruncateItem": "conversation.item.truncate",
    "Respond": "response.create",
    "Cancel": "response.cancel",
    "PlaybackAck": "playback.ack",
    "Opened": "session.created",
    "Configured": "session.updated",
    "SpeechStarted": "input_audio_buffer.speech_started",
    "SpeechStopped": "input_audio_buffer.speech_stopped",
    "SilenceTimedOut": "input_audio_buffer.timeout_triggered",
    "Committed": "input_audio_buffer.committed",
    "AudioCleared": "input_audio_buffer.cleared",
    "ItemAdded": "conversation.item.added",
    "ItemAdded of a response": "response.output_item.added",
    "ItemDone": "conversation.item.done",
    "ItemDone of a response": "response.output_item.done",
    "ItemRetrieved": "conversation.item.retrieved",
    "ItemDeleted": "conversation.item.deleted",
    "ItemTruncated": "conversation.item.truncated",
    "TranscriptDelta": f"{_TRANSCRIPTION}.delta",
    "TranscriptDone": f"{_TRANSCRIPTION}.completed",
    "TranscriptFailed": f"{_TRANSCRIPTION}.failed",
    "ResponseStarted": "response.created",
    "Delta of audio": "response.output_audio.delta",
    "Delta of spoken text": "response.output_audio_transcript.delta",
    "Delta of silent text": "response.output_text.delta",
    "Delta of tool_call": "response.function_call_arguments.delta",
    "ResponseEnded": "response.done",
    "NothingToCancel": "error",
    "Error": "error",
    "Error of a response": None,
}
_OPENAI_BETA: _Table = _OPENAI | {
    "Configure to transcribe": "transcription_session.update",
    "Configured to transcribe": "transcription_session.updated",
    "ItemAdded": "conversation.item.created",
    "ItemDone": None,
    "Delta of audio": "response.audio.delta",
    "Delta of spoken text": "response.audio_transcript.delta",
    "Delta of silent text": "response.text.delta",
}
_VLLM: _Table = {
    "Audio": "input_audio_buffer.append",
    "Commit": "input_audio_buffer.commit",
    "Configure": "session.update",
    "Opened": "session.created",
    "Delta of audio": "response.audio.delta",
    "Delta of text": "transcription.delta",
    "TranscriptDelta": "transcription.delta",
    "TranscriptDone": "transcription.done",
    "TranscriptFailed": "error",
    "ResponseEnded": "response.audio.done",
    "ResponseEnded by a move": None,
    "Error": "error",
}
_VLLM_OUTPUT_AUDIO: _Table = _VLLM | {
    "Delta of audio": "response.output_audio.delta",
    "ResponseEnded": "response.output_audio.done",
}
_DUPLEX: _Table = {
    "Audio": "input_audio_buffer.append",
    "Prime": "session.update",
    "PlaybackAck": "playback.ack",
    "Cancel": "response.cancel",
    "Finish": "session.close",
    "Primed": "session.updated",
    "Primed first": "session.created",
    "ResponseStarted": "response.created",
    "Delta of audio": "response.output_audio.delta",
    "Delta of text": "response.output_audio_transcript.delta",
    "ResponseEnded": "response.done",
    "Dropped": "input_audio_buffer.dropped",
    "Error": "error",
    "Closed": "session.closed",
    "Closed by an error": "session.expired",
}
# A session's instructions are its one `Prime`, and `session.started` waits for the answer to that.
_LIVE: _Table = {
    "Open": "session.start",
    "Prime": "session.start",
    "Audio": "session.input_audio.append",
    "Finish": "session.close",
    "Primed": "session.started",
    "Delta of audio": "session.output_audio.delta",
    "Delta of text": "session.output_transcript.delta",
    "Dropped": "info",
    "Error": "error",
    "Closed": "session.closed",
}
# Moshi's messages have only a number, and are named here for what it stands for.
_MOSHI: _Table = {
    "Audio": "audio",
    "Prime": "control",
    "Priming": "ping",
    "Primed": "ready",
    "Delta of audio": "audio",
    "Delta of text": "text",
    "Dropped": "metadata",
    "Error": "error",
}
# Its audio is a binary message, which has no name.
_PCM: _Table = {
    "Open": "open",
    "Audio": "audio",
    "Prime": "open",
    "Finish": "close",
    "Primed": "ready",
    "Delta of audio": "audio",
    "Delta of text": "text",
    "Error": "error",
    "Closed": "done",
    "Closed by an error": None,
}
_TWILIO: _Table = {
    "Audio": "media",
    "CreateItem": "dtmf",
    "Finish": "stop",
    "Delta of audio": "media",
}
_MAGE_VL: _Table = {
    "Text": "input.append",
    "Audio": "input.append",
    "Visual": "input.append",
    "Commit": "input.commit",
    "Respond": "response.create",
    "Cancel": "response.cancel",
    "PlaybackAck": "playback.ack",
    "Finish": "close",
    "Opened": "session.created",
    "ResponseStarted": "response.created",
    "Delta": "response.delta",
    "ResponseEnded": "response.done",
    "ResponseEnded cancelled": "response.cancelled",
    "NothingToCancel": "response.cancelled",
    "Error": "error",
}
_VIDEO: _Table = {
    "Open": "session.start",
    "Interact": "session.interaction",
    "PlaybackAck": "session.playback",
    "Cancel": "session.stop",
    "Opened": "video.start",
    "InteractionQueued": "session.interaction.queued",
    "Delta of video": "video.chunk_metadata",
    "ResponseEnded": "session.done",
    "ResponseEnded by a move": None,
    "ResponseEnded failed": None,
    "Error": "error",
}
# By `Dialect.protocol`. These keys are stored in sessions' hashes.
PROTOCOLS = {
    "openai": _OPENAI,
    "openai-beta": _OPENAI_BETA,
    "vllm": _VLLM,
    "vllm-output-audio": _VLLM_OUTPUT_AUDIO,
    "duplex": _DUPLEX,
    "live": _LIVE,
    "moshi": _MOSHI,
    "pcm": _PCM,
    "twilio": _TWILIO,
    "mage-vl": _MAGE_VL,
    "video": _VIDEO,
}


class WireNames:
    """Names one session's events, which must be given in order. Any may be missing."""

    def __init__(self) -> None:
        self._is_spoken: dict[int, bool] = {}  # For each open response, as far as that is known.
        self._awaits_first_primed = False

    def name_of(self, event: Input | Output, protocol: str) -> str | None:
        """Return `None` if the client sees no message for it, or we cannot tell which."""
        table, kind = PROTOCOLS.get(protocol, {}), type(event).__name__
        keys = (*(f"{kind} {variant}" for variant in self._variants(event)), kind)
        self._note(event)
        return next((table[key] for key in keys if key in table), None)

    def _variants(self, event: Input | Output) -> tuple[str, ...]:
        """The most particular comes first."""
        match event:
            case events.Delta(index, events.Text()) if index in self._is_spoken:
                return "of spoken text" if self._is_spoken[index] else "of silent text", "of text"
            case events.Delta(content=content):
                return (f"of {content.modality}",)
            case events.ResponseEnded(status=status, reason=reason):
                return ("by a move", status) if reason == events.MOVED else (status,)
            case events.ItemAdded(index=int()) | events.ItemDone(index=int()):
                return ("of a response",)
            case events.Error(index=int()):
                return ("of a response",)
            case events.Configure(change) if change.values.transcribes_only:
                return ("to transcribe",)
            case events.Configured(setup) if setup.transcribes_only:
                return ("to transcribe",)
            case events.Primed() if self._awaits_first_primed:
                return ("first",)
            case events.Closed(error=events.Error()):
                return ("by an error",)
        return ()

    def _note(self, event: Input | Output) -> None:
        match event:
            case events.ResponseStarted(index, summary) if summary:
                self._is_spoken[index] = summary.speaks
            case events.Delta(index, events.Audio()):
                self._is_spoken.setdefault(index, True)
            case events.ResponseEnded(index):
                self._is_spoken.pop(index, None)
            case events.Opened() | events.Primed():
                self._awaits_first_primed = isinstance(event, events.Opened)
