"""From speech probabilities to turns, and to the phrases that are recognised one by one.

No I/O and no clock here: every position counts samples from the session's first audio.
"""

import dataclasses
from dataclasses import dataclass

from msgspec import Struct, field

from duplexfleet.conversation import Setup
from duplexfleet_workers.models.voice.vad.silero import FRAME_SAMPLES, RATE_HZ

SAMPLES_PER_MS = RATE_HZ // 1000

_ONSET_SAMPLES = 3 * FRAME_SAMPLES  # Speech must last this long to count. A click does not.
_HYSTERESIS = 0.15  # The threshold is this much lower while speech goes on.
_PAUSE_MS = 160  # Recognition starts here, on the guess that the turn is over.
# Or here, where a reply waits for the words. A pause this short comes about every 9 s of speech,
# against every 30 s for the usual one, and each costs a recognition that is stopped.
_EARLY_PAUSE_MS = 64
# A single word needs the quiet after it, or Whisper may take it for noise. It is soon read anyway.
_MIN_EARLY_PHRASE_MS = 1500
_PHRASE_END_MS = 700
_CLARITY_FRAMES = 5
# Past this length the next pause ends a phrase, so little is left to do when the turn ends.
_LONG_PHRASE_MS = 10_000
_LONG_LIVE_PHRASE_MS = 4_000
# Whisper takes at most 30 s. Speech without a pause is cut where it is quietest between these two.
_CUT_FROM_MS, _CUT_BY_MS = 22_000, 28_000


@dataclass(frozen=True)
class TurnStarted:
    start: int


@dataclass(frozen=True)
class TurnEnded:
    end: int


@dataclass(frozen=True)
class PhraseFound:
    """A stretch of speech to recognise.

    A tentative phrase is followed either by the same phrase as final, or by `SpeechResumed`.
    """

    start: int
    end: int
    is_tentative: bool = False
    # The mean probability of speech over its best 160 ms. Even one syllable scores about 0.9.
    clarity: float = dataclasses.field(default=1.0, compare=False)


@dataclass(frozen=True)
class SpeechResumed:
    """The pause was not the end of the tentative phrase, which is withdrawn."""


SegmenterEvent = TurnStarted | TurnEnded | PhraseFound | SpeechResumed


class Segmenter(Struct):
    """The state machine that finds turns and phrases in one stream, a VAD frame at a time.

    A turn is speech up to a silence of `silence_duration_ms`. It has one or more phrases, which end
    at shorter pauses and are each short enough for Whisper. The fields are stored in checkpoints,
    some under the names that `name=` gives.
    """

    position: int = field(default=0, name="at")
    # The end of the last phrase or turn. The padding of a new phrase does not reach back past it.
    consumed_until: int = field(default=0, name="floor")
    is_in_turn: bool = False
    phrase_start: int | None = None
    tentative_end: int | None = field(default=None, name="guessed_end")
    voiced_samples: int = 0  # The length of a sound that is still too short to begin a phrase.
    quiet_samples: int = 0
    quietest: tuple[float, int] | None = None  # Probability and position of the best place to cut.
    # The highest probabilities of the open phrase, or of the sound that may begin one.
    best_probabilities: tuple[float, ...] = ()

    @property
    def quiet_ms(self) -> int:
        return self.quiet_samples // SAMPLES_PER_MS

    @property
    def is_paused(self) -> bool:
        """Whether all the open turn's speech is in phrases, the last of them perhaps tentative."""
        return self.is_in_turn and (self.phrase_start is None or self.tentative_end is not None)

    def step(
        self, probability: float, setup: Setup, is_early: bool = False
    ) -> list[SegmenterEvent]:
        """Take the next frame's probability of speech. With `is_early`, shorter pauses count."""
        self.position += FRAME_SAMPLES
        threshold = setup.vad_threshold
        if self.phrase_start is not None and not self.quiet_samples:
            threshold = max(threshold - _HYSTERESIS, threshold / 2)
        is_voiced = probability >= threshold
        self.quiet_samples += FRAME_SAMPLES
        earlier = self.best_probabilities if is_voiced or self.phrase_start is not None else ()
        self.best_probabilities = tuple(sorted((*earlier, probability))[-_CLARITY_FRAMES:])
        if self.phrase_start is None:
            self.voiced_samples = self.voiced_samples + FRAME_SAMPLES if is_voiced else 0
            found = self._begin_phrase(setup) if self.voiced_samples >= _ONSET_SAMPLES else []
        elif is_voiced:
            found = [] if self.tentative_end is None else [SpeechResumed()]
            self.quiet_samples, self.tentative_end = 0, None
        else:
            found = self._pause(self.phrase_start, setup, is_early)
        if self.phrase_start is not None:
            found += self._cut_if_too_long(self.phrase_start, probability)
        is_over = self.quiet_samples >= max(setup.silence_duration_ms * SAMPLES_PER_MS, 1)
        if self.is_in_turn and is_over and not self.voiced_samples:
            self.is_in_turn, self.consumed_until = False, self.position
            found.append(TurnEnded(self.position))
        return found

    def flush(self, end: int, setup: Setup) -> list[PhraseFound]:
        """The caller ends the turn at `end`. Return the phrase that was still open."""
        if self.voiced_samples:
            self._begin_phrase(setup)
        start = self.phrase_start
        found = [] if start is None else [self._end_phrase(start, self.tentative_end or end)]
        self.is_in_turn, self.consumed_until = False, end
        return [phrase for phrase in found if phrase.start < phrase.end]

    def needed_from(self, setup: Setup) -> int:
        """The earliest position that a phrase yet to be found may include."""
        if self.phrase_start is not None:
            return self.phrase_start
        padding = setup.prefix_padding_ms * SAMPLES_PER_MS
        return max(self.consumed_until, self.position - self.voiced_samples - padding)

    def _begin_phrase(self, setup: Setup) -> list[SegmenterEvent]:
        self.phrase_start = start = self.needed_from(setup)
        was_in_turn, self.is_in_turn = self.is_in_turn, True
        self.voiced_samples = self.quiet_samples = 0
        return [] if was_in_turn else [TurnStarted(start)]

    def _pause(self, start: int, setup: Setup, is_early: bool) -> list[SegmenterEvent]:
        quiet_ms = self.quiet_ms
        # Where a turn is judged by its words, they are recognised together across its pauses.
        phrase_end_ms = setup.silence_duration_ms if setup.eagerness else _PHRASE_END_MS
        if quiet_ms >= min(setup.silence_duration_ms, phrase_end_ms):
            return [self._end_phrase(start, self.tentative_end or self.position)]
        long_ms = _LONG_LIVE_PHRASE_MS if setup.live_transcripts else _LONG_PHRASE_MS
        length_ms = (self.position - start) / SAMPLES_PER_MS
        is_long = length_ms >= long_ms
        is_early &= _MIN_EARLY_PHRASE_MS <= length_ms < long_ms
        pause_ms = _EARLY_PAUSE_MS if is_early else _PAUSE_MS
        if quiet_ms < pause_ms or self.tentative_end is not None:
            return []
        if is_long:
            return [self._end_phrase(start, self.position)]
        self.tentative_end = self.position
        return [PhraseFound(start, self.position, True, self.clarity)]

    def _cut_if_too_long(self, start: int, probability: float) -> list[SegmenterEvent]:
        length_ms = (self.position - start) // SAMPLES_PER_MS
        if length_ms < _CUT_FROM_MS:
            return []
        _, cut = self.quietest = min(self.quietest or (2.0, 0), (probability, self.position))
        if length_ms < _CUT_BY_MS:
            return []
        phrase = self._end_phrase(start, cut)
        self.phrase_start = cut
        return [phrase]

    def _end_phrase(self, start: int, end: int) -> PhraseFound:
        self.phrase_start = self.tentative_end = self.quietest = None
        phrase = PhraseFound(start, end, False, self.clarity)
        self.consumed_until, self.best_probabilities = end, ()
        return phrase

    @property
    def clarity(self) -> float:
        return sum(self.best_probabilities) / _CLARITY_FRAMES
