"""Counting what one session uses, from its events. No I/O here."""

from time import monotonic

from duplexfleet.events import AnySetup, Audio, Delta, Dropped, Input, Opened, Output
from duplexfleet.metering import UsageTotals


class UsageCounter:
    """Adds up one session's time, audio and tokens on this worker, until they are taken.

    Audio with no declared format has no known length, and is not counted.
    """

    def __init__(self) -> None:
        self.used = UsageTotals()
        self.total_input_audio_s = 0.0  # Unlike `used`, this is never taken.
        self._counted_until: float | None = None

    def start_clock(self) -> None:
        """Call this when the worker begins to serve the caller. A restore's time is not counted."""
        self._counted_until = monotonic()

    def on_input(self, event: Input, setup: AnySetup | None) -> None:
        if isinstance(event, Audio):
            audio_format = event.format or (setup.input_format if setup else None)
            if audio_format is not None:
                duration_ms = audio_format.duration_ms(len(event.data))
                self.used.input_audio_ms += duration_ms
                self.total_input_audio_s += duration_ms / 1000

    def on_output(self, event: Output) -> None:
        match event:
            case Delta(content=content):
                if isinstance(content, Audio) and content.format:
                    self.used.output_audio_ms += content.format.duration_ms(len(content.data))
            case Dropped(count=count):
                self.used.dropped_frames += count
            case Opened():
                self.used.sessions += 1
            case _ if tokens := event.token_usage:
                self.used.input_tokens += tokens.input_tokens
                self.used.output_tokens += tokens.output_tokens

    def take(self) -> dict[str, int]:
        """Return what has been used since the last call."""
        if self._counted_until is not None:
            now = monotonic()
            self.used.session_ms += (now - self._counted_until) * 1000
            self._counted_until = now
        return self.used.take()
