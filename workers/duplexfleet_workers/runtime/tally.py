"""Counting what one session uses, from its events. No I/O here."""

from time import monotonic

from duplexfleet.conversation import Setup, Summary, Usage
from duplexfleet.events import (
    AnySetup,
    Audio,
    Delta,
    Dropped,
    Input,
    Opened,
    Output,
    ResponseEnded,
    TranscriptDone,
)
from duplexfleet.metering import Used


class Tally:
    """Audio with no declared format has no length, and is not counted."""

    def __init__(self) -> None:
        self.used = Used()
        self._counted_until: float | None = None

    def start_clock(self) -> None:
        """This worker serves the caller from now on."""
        self._counted_until = monotonic()

    def handled(self, event: Input, setup: AnySetup | None) -> None:
        if isinstance(event, Audio):
            layout = event.format or (setup.input_format if isinstance(setup, Setup) else None)
            self.used.input_audio_ms += layout.duration_ms(len(event.data)) if layout else 0

    def sent(self, event: Output) -> None:
        match event:
            case Delta(content=Audio(data, layout)) if layout:
                self.used.output_audio_ms += layout.duration_ms(len(data))
            case ResponseEnded(summary=Summary(usage=usage)) | TranscriptDone(usage=usage):
                self._count_tokens(usage)
            case Dropped(count=count):
                self.used.dropped_frames += count
            case Opened():
                self.used.sessions += 1

    def take(self) -> dict[str, int]:
        """What has been used since the last call."""
        if self._counted_until is not None:
            now = monotonic()
            self.used.session_ms += (now - self._counted_until) * 1000
            self._counted_until = now
        return self.used.take()

    def _count_tokens(self, usage: Usage) -> None:
        self.used.input_tokens += usage.input_tokens
        self.used.output_tokens += usage.output_tokens
