"""From speech probabilities to turns, and to the phrases that are recognised one by one.

No I/O and no clock here: every position counts samples from the session's first audio.
"""

from dataclasses import dataclass

from msgspec import Struct

from duplexfleet.conversation import Setup
from duplexfleet_workers.models.voice.hearing.vad import FRAME_SAMPLES, RATE_HZ

SAMPLES_PER_MS = RATE_HZ // 1000

_ONSET_SAMPLES = 3 * FRAME_SAMPLES  # A click is shorter.
_HYSTERESIS = 0.15
_PAUSE_MS = 160  # Recognition starts here, on the guess that the turn is over.
_PHRASE_END_MS = 700
# Past this length the next pause ends a phrase, so little is left to do when the turn ends.
_LONG_PHRASE_MS = 10_000
_LONG_LIVE_PHRASE_MS = 4_000
# Whisper takes 30 s. Speech without a pause is cut where it is quietest between these two.
_CUT_FROM_MS, _CUT_BY_MS = 22_000, 28_000


@dataclass(frozen=True)
class TurnBegan:
    start: int


@dataclass(frozen=True)
class TurnEnded:
    end: int


@dataclass(frozen=True)
class PhraseFound:
    """A guess is followed by the same phrase as final, or else by `SpeechResumed`."""

    start: int
    end: int
    is_guess: bool = False


@dataclass(frozen=True)
class SpeechResumed:
    pass


Finding = TurnBegan | TurnEnded | PhraseFound | SpeechResumed


class Segmenter(Struct):
    at: int = 0
    floor: int = 0  # What lies before has been dealt with.
    is_in_turn: bool = False
    phrase_start: int | None = None
    guessed_end: int | None = None
    voiced_samples: int = 0  # Of an onset that is still in doubt.
    quiet_samples: int = 0
    quietest: tuple[float, int] | None = None  # Probability and position.

    def step(self, probability: float, setup: Setup) -> list[Finding]:
        """Take the next frame."""
        self.at += FRAME_SAMPLES
        threshold = setup.vad_threshold
        if self.phrase_start is not None and not self.quiet_samples:
            threshold = max(threshold - _HYSTERESIS, threshold / 2)
        is_voiced = probability >= threshold
        self.quiet_samples += FRAME_SAMPLES
        if self.phrase_start is None:
            self.voiced_samples = self.voiced_samples + FRAME_SAMPLES if is_voiced else 0
            found = self._begin_phrase(setup) if self.voiced_samples >= _ONSET_SAMPLES else []
        elif is_voiced:
            found = [] if self.guessed_end is None else [SpeechResumed()]
            self.quiet_samples, self.guessed_end = 0, None
        else:
            found = self._pause(self.phrase_start, setup)
        if self.phrase_start is not None:
            found += self._cut_if_too_long(self.phrase_start, probability)
        is_over = self.quiet_samples >= max(setup.silence_duration_ms * SAMPLES_PER_MS, 1)
        if self.is_in_turn and is_over and not self.voiced_samples:
            self.is_in_turn, self.floor = False, self.at
            found.append(TurnEnded(self.at))
        return found

    def flush(self, end: int, setup: Setup) -> list[PhraseFound]:
        """The caller ends the turn at `end`. Return the phrase that was still open."""
        if self.voiced_samples:
            self._begin_phrase(setup)
        start = self.phrase_start
        found = [] if start is None else [self._end_phrase(start, self.guessed_end or end)]
        self.is_in_turn, self.floor = False, end
        return [phrase for phrase in found if phrase.start < phrase.end]

    def needed_from(self, setup: Setup) -> int:
        """The earliest position that a phrase yet to be found may include."""
        if self.phrase_start is not None:
            return self.phrase_start
        padding = setup.prefix_padding_ms * SAMPLES_PER_MS
        return max(self.floor, self.at - self.voiced_samples - padding)

    def _begin_phrase(self, setup: Setup) -> list[Finding]:
        self.phrase_start = start = self.needed_from(setup)
        was_in_turn, self.is_in_turn = self.is_in_turn, True
        self.voiced_samples = self.quiet_samples = 0
        return [] if was_in_turn else [TurnBegan(start)]

    def _pause(self, start: int, setup: Setup) -> list[Finding]:
        quiet_ms = self.quiet_samples // SAMPLES_PER_MS
        if quiet_ms >= min(setup.silence_duration_ms, _PHRASE_END_MS):
            return [self._end_phrase(start, self.guessed_end or self.at)]
        if quiet_ms < _PAUSE_MS or self.guessed_end is not None:
            return []
        long_ms = _LONG_LIVE_PHRASE_MS if setup.live_transcripts else _LONG_PHRASE_MS
        if self.at - start >= long_ms * SAMPLES_PER_MS:
            return [self._end_phrase(start, self.at)]
        self.guessed_end = self.at
        return [PhraseFound(start, self.at, is_guess=True)]

    def _cut_if_too_long(self, start: int, probability: float) -> list[Finding]:
        length_ms = (self.at - start) // SAMPLES_PER_MS
        if length_ms < _CUT_FROM_MS:
            return []
        _, cut = self.quietest = min(self.quietest or (2.0, 0), (probability, self.at))
        if length_ms < _CUT_BY_MS:
            return []
        phrase = self._end_phrase(start, cut)
        self.phrase_start = cut
        return [phrase]

    def _end_phrase(self, start: int, end: int) -> PhraseFound:
        self.phrase_start = self.guessed_end = self.quietest = None
        self.floor = end
        return PhraseFound(start, end)
