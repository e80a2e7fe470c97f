"""Cutting the caller's audio into turns, whose phrases are transcribed as they are found."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from msgspec import Struct, field

from duplexfleet.conversation import Setup, new_id
from duplexfleet.errors import Code, FleetError
from duplexfleet.events import SpeechStarted, SpeechStopped
from duplexfleet.limits import MAX_TURN_S
from duplexfleet.media.partial_sample import PartialSample
from duplexfleet.timing.arrivals import AudioArrivals
from duplexfleet.timing.turn import TRANSCRIPT
from duplexfleet_workers.models.voice.conversation.turn_end import Completeness, completeness_of
from duplexfleet_workers.models.voice.conversation.turn_words import is_acknowledgement
from duplexfleet_workers.models.voice.stt.transcriber import Phrase, Transcriber, Utterance
from duplexfleet_workers.models.voice.vad.frontend import AudioFrontend, FrontendState
from duplexfleet_workers.models.voice.vad.segmenter import (
    SAMPLES_PER_MS,
    PhraseFound,
    SegmenterEvent,
    SpeechResumed,
    TurnEnded,
    TurnStarted,
)
from duplexfleet_workers.models.voice.vad.silero import SileroVad
from duplexfleet_workers.sdk.session import Session
from duplexfleet_workers.sdk.stopwatch import Stopwatch

# Audio is taken in slices of this length where its pauses are judged, so that none is passed over.
_JUDGED_SLICE_MS = 100
# Sound that goes on for longer is no acknowledgement, so it interrupts before it is recognised.
_MAX_ACKNOWLEDGEMENT_MS = 700
# All later input waits for a pause's words. If they take longer, the turn ends as a finished one.
_MAX_WORDS_WAIT_S = 3.0
_MIN_RECOGNITION_WAIT_S = 0.001  # Most calls find the words ready, and return sooner than this.
_MAX_RECOGNITION_WAITS = 16
# A reply's first audio seldom takes longer than this, so an earlier guess would gain nothing.
_MAX_GUESS_LEAD_MS = 700
# A client that commits turns itself, and lets a pause run over by this much, is not about to.
_MAX_GUESS_LAG_MS = 2000


@dataclass(frozen=True)
class UserTurn:
    item_id: str
    pcm: bytes | None  # At 16 kHz. A turn that is too long to keep has none.
    stopwatch: Stopwatch  # It runs from the end of the speech, or from the input that committed it.
    stopped: SpeechStopped | None = None  # If silence ended it.


class PausedTurn(NamedTuple):
    """An open turn, as it will be if the caller says no more."""

    item_id: str
    transcript: str


class TurnDetectorState(Struct):
    frontend: FrontendState = field(name="ear")
    turn_start: int  # In samples at 16 kHz, as are all positions here.
    item_id: str | None
    unannounced_since: int | None = None


class TurnDetector:
    """Feeds audio to an `AudioFrontend`, and hands the phrases that it finds to a `Transcriber`.

    It owns the frontend and the open turn. Whoever gets a `UserTurn` from it must add the turn's
    item and then call `Transcriber.report`, so that a transcript never comes before its item.
    An overlong turn and an empty commit raise `FleetError`.

    Two settings make it wait for the words in a pause. With `eagerness`, they decide how long the
    pause may be. With `ignores_acknowledgements`, a turn that begins while a reply is playing stays
    unannounced until it proves to be more than a noise or an acknowledgement, or else is dropped.
    Later audio waits meanwhile, so the result does not depend on how fast the audio is sent.

    A session has one for its stream of audio. One that is made with an `item_id` takes only that
    item's audio, and is in no checkpoint: after a move, the item is handled again from its start.
    """

    def __init__(
        self,
        session: Session,
        vad: SileroVad,
        transcriber: Transcriber,
        item_id: str = "",
        is_reply_playing: Callable[[], bool] = lambda: False,
        may_recognize_early: bool = False,
    ) -> None:
        self.arrivals = AudioArrivals()
        self._session = session
        self._frontend = AudioFrontend(session, vad, may_recognize_early)
        self._transcriber = transcriber
        self._item_id = item_id
        self._is_reply_playing = is_reply_playing
        self._turn_start = 0
        self._speech_start_us: int | None = None  # When the open turn's first speech arrived.
        # Set while the open turn is unannounced, to where its latest stretch of sound began.
        self._unannounced_since: int | None = None
        self._utterance: Utterance | None = None
        # A phrase that is being recognised during a pause, on the guess that the pause ends it.
        self._tentative_phrase: Phrase | None = None
        self._overdue_phrase: Phrase | None = None
        self._received_ms = 0.0  # It is ahead of `now_ms` by what the resampler keeps back.
        # When the latest waits for the recogniser began and ended. They hold up all later audio.
        self._recognition_waits: deque[tuple[float, float]] = deque(maxlen=_MAX_RECOGNITION_WAITS)

    @property
    def now_ms(self) -> int:
        return self._frontend.state.buffer.end // SAMPLES_PER_MS

    @property
    def is_speech_active(self) -> bool:
        return self._frontend.state.segmenter.is_in_turn

    def paused_turn(self, setup: Setup) -> PausedTurn | None:
        """The open turn, if all its words are known and its silence may soon end it."""
        segmenter, utterance = self._frontend.state.segmenter, self._utterance
        is_sounding = segmenter.phrase_start is not None and not segmenter.is_paused
        if utterance is None or is_sounding or self._unannounced_since is not None:
            return None
        # An earlier turn's transcript would be in the prompt too.
        if self._transcriber.utterances != [utterance] or not (text := self._text_so_far()):
            return None
        completeness = self._completeness() if setup.eagerness else Completeness.FINISHED
        left_ms = completeness.closing_silence_ms(setup.silence_duration_ms) - segmenter.quiet_ms
        is_near_end = -_MAX_GUESS_LAG_MS <= left_ms <= _MAX_GUESS_LEAD_MS
        return PausedTurn(utterance.item_id, text) if is_near_end else None

    async def feed(self, data: bytes, setup: Setup) -> AsyncIterator[SpeechStarted | UserTurn]:
        """Yield each start of speech, and each turn that silence ends.

        Starts are yielded even if the setup leaves it to the client to end turns.
        """
        for piece in self._slices(len(data), setup):
            # After a move the first slice may be a later one. The previous worker has then checked
            # this append, and a second check would count the audio that it took in twice.
            if piece.start == 0:
                self._check_append(data, setup)
            await self._wait_for_recognition(self._transcriber.wait_for_capacity())
            judged_setup = await self._with_closing_silence(setup)
            events = await self._frontend.feed(pcm := data[piece], judged_setup)
            self._note_arrival(setup.input_format.duration_ms(len(pcm)))
            for event in events:
                for result in self._apply(event, setup):
                    yield result
            if self._unannounced_since is not None and self._is_interruption(setup):
                yield self._announce_turn()
            is_between_turns = setup.detects_turns and self._utterance is None
            needed_from = self._frontend.state.segmenter.needed_from(setup)
            self._frontend.state.buffer.discard_before(
                needed_from if is_between_turns else self._turn_start
            )

    async def commit(self, setup: Setup) -> UserTurn:
        """End the open turn now, whether or not it has any speech."""
        await self._wait_for_recognition(self._transcriber.wait_for_capacity())
        events = await self._frontend.feed(b"", setup, is_last=True)
        end = self._frontend.state.buffer.end
        if end == self._turn_start:
            message = "there is no audio to commit: append some first"
            raise FleetError(Code.INPUT_AUDIO_BUFFER_COMMIT_EMPTY, message)
        self._end_phrases(events, end, setup)
        return self._end_turn(end)

    async def end_without_silence(self, setup: Setup) -> list[SpeechStarted | UserTurn]:
        """End the open turn as silence would have, because no more audio has come."""
        if self._unannounced_since is not None:
            segmenter, end = self._frontend.state.segmenter, self._frontend.state.buffer.end
            if segmenter.phrase_start is not None and self._tentative_phrase is None:
                start = segmenter.phrase_start
                self._tentative_phrase = self._recognize(start, end, segmenter.clarity)
            await self._wait_for_words()
        await self._wait_for_recognition(self._transcriber.wait_for_capacity())
        events = await self._frontend.feed(b"", setup, is_last=True)
        end = self._frontend.state.buffer.end
        self._end_phrases(events, end, setup)
        return self._apply(TurnEnded(end), setup)

    async def clear(self, setup: Setup) -> None:
        await self._frontend.feed(b"", setup, is_last=True)
        self._frontend.state.partial_sample = PartialSample()
        self._turn_start = self._frontend.state.buffer.end
        self._frontend.state.segmenter.flush(self._turn_start, setup)
        self._drop_turn()

    def checkpoint(self, setup: Setup, keeps_whole_turn: bool) -> tuple[TurnDetectorState, bytes]:
        """The state, and the audio that a phrase may yet need or, if asked, the whole turn's."""
        needed_from = self._frontend.state.segmenter.needed_from(setup)
        if keeps_whole_turn and self._frontend.state.buffer.start <= self._turn_start:
            needed_from = min(needed_from, self._turn_start)
        frontend, pcm = self._frontend.checkpoint(needed_from)
        item_id = self._utterance.item_id if self._utterance else None
        state = TurnDetectorState(frontend, self._turn_start, item_id, self._unannounced_since)
        return state, pcm

    def restore(self, state: TurnDetectorState, pcm: bytes) -> None:
        """Call this after the transcriber's utterances have been restored."""
        state.frontend.buffer.pcm += pcm
        self._frontend.restore(state.frontend)
        self._received_ms = self.now_ms
        self._turn_start, self._unannounced_since = state.turn_start, state.unannounced_since
        matching = (u for u in self._transcriber.utterances if u.item_id == state.item_id)
        self._utterance = next(matching, None)
        segmenter = state.frontend.segmenter
        if segmenter.phrase_start is not None and segmenter.tentative_end is not None:
            self._tentative_phrase = self._recognize(
                segmenter.phrase_start, segmenter.tentative_end, segmenter.clarity
            )

    def _slices(self, size_bytes: int, setup: Setup) -> Iterator[slice]:
        """Slice an append, so that a large upload does not delay other callers' audio."""
        is_judged = setup.detects_turns and (setup.eagerness or setup.ignores_acknowledgements)
        step_ms, audio_format = _JUDGED_SLICE_MS if is_judged else 1000, setup.input_format
        step = audio_format.rate_hz * step_ms // 1000 * audio_format.frame_bytes
        if self._item_id:
            return (slice(start, start + step) for start in range(0, size_bytes, step))
        return self._session.pieces(size_bytes, step)

    def _note_arrival(self, length_ms: float) -> None:
        start_ms, self._received_ms = self._received_ms, self._received_ms + length_ms
        if (input_at_us := self._session.input_at_us) is not None:
            self.arrivals.add(start_ms, self._received_ms, input_at_us)

    def _check_append(self, data: bytes, setup: Setup) -> None:
        length_ms = setup.input_format.duration_ms(len(data))
        length_ms += self.now_ms - self._turn_start // SAMPLES_PER_MS
        if self._utterance is not None and length_ms > 1000 * MAX_TURN_S:
            message = f"the turn is over the limit of {MAX_TURN_S} s: commit it, or clear it"
            raise FleetError(Code.LIMIT_EXCEEDED, message, "audio")

    def _apply(self, event: SegmenterEvent, setup: Setup) -> list[SpeechStarted | UserTurn]:
        match event:
            case TurnStarted(start):
                is_new = setup.detects_turns and self._utterance is None
                if is_new:
                    self._turn_start = start
                item_id, start_ms = self._current_utterance().item_id, start // SAMPLES_PER_MS
                self._speech_start_us = self.arrivals.arrival_us(start_ms + setup.prefix_padding_ms)
                if not (is_new and setup.ignores_acknowledgements and self._is_reply_playing()):
                    return [SpeechStarted(item_id, start_ms, input_at_us=self._speech_start_us)]
                self._unannounced_since = self._frontend.state.segmenter.position
            case PhraseFound(start, end, is_tentative, clarity):
                phrase = self._tentative_phrase or self._recognize(start, end, clarity)
                self._tentative_phrase = phrase if is_tentative else None
                if not is_tentative:
                    self._current_utterance().phrases.append(phrase)
                    self._transcriber.report()
            case SpeechResumed():
                self._cancel_tentative_phrase()
            case TurnEnded(end) if setup.detects_turns:
                return self._on_silence(end)
        return []

    def _end_phrases(self, events: list[SegmenterEvent], end: int, setup: Setup) -> None:
        """Take the stream's last `events` and the open phrase, but leave the turn open."""
        for event in [*events, *self._frontend.state.segmenter.flush(end, setup)]:
            self._apply(event, setup.but(detects_turns=False))

    def _on_silence(self, end: int) -> list[SpeechStarted | UserTurn]:
        started = []
        if self._unannounced_since is not None:
            text = self._text_so_far()
            # If the reply has ended meanwhile, a "yes" is the answer to it.
            if text == "" or (text and is_acknowledgement(text) and self._is_reply_playing()):
                self._drop_turn()
                self._turn_start = end
                return []
            started.append(self._announce_turn())
        stopped = SpeechStopped(self._current_utterance().item_id, end // SAMPLES_PER_MS)
        return [*started, self._end_turn(end, stopped)]

    async def _with_closing_silence(self, setup: Setup) -> Setup:
        """The setup for the next slice, in which a pause may be as long as the words suggest."""
        segmenter, usual_ms = self._frontend.state.segmenter, setup.silence_duration_ms
        if not setup.detects_turns:
            return setup
        if self._unannounced_since is not None and segmenter.is_paused:
            await self._wait_for_words()
            self._unannounced_since = segmenter.position
        if not setup.eagerness:
            return setup
        # A short pause cannot end the turn whatever the words are, so it need not wait for them.
        shortest_ms = Completeness.QUESTION.closing_silence_ms(usual_ms)
        completeness = Completeness.UNFINISHED
        if segmenter.is_paused and segmenter.quiet_ms + _JUDGED_SLICE_MS >= shortest_ms:
            await self._wait_for_words()
            completeness = self._completeness()
        return setup.but(silence_duration_ms=completeness.closing_silence_ms(usual_ms))

    def _completeness(self) -> Completeness:
        last = next((phrase for phrase in self._phrases()[::-1] if phrase.text), Phrase(b""))
        text = self._text_so_far() or ""
        return completeness_of(text, last.language, last.end_probability, last.intonation)

    async def _wait_for_words(self) -> None:
        if (phrases := self._phrases()) and phrases[-1] is not self._overdue_phrase:
            try:
                async with asyncio.timeout(_MAX_WORDS_WAIT_S):
                    await self._wait_for_recognition(self._transcriber.wait_for_phrases(phrases))
            except TimeoutError:
                self._overdue_phrase = phrases[-1]

    async def _wait_for_recognition(self, wait: Awaitable[None]) -> None:
        began_at = monotonic()
        try:
            await wait
        finally:
            if (ended_at := monotonic()) - began_at >= _MIN_RECOGNITION_WAIT_S:
                self._recognition_waits.append((began_at, ended_at))

    def _is_interruption(self, setup: Setup) -> bool:
        """Whether the unannounced turn has proved to be more than a noise or an acknowledgement."""
        segmenter = self._frontend.state.segmenter
        assert self._unannounced_since is not None
        if not (setup.detects_turns and setup.ignores_acknowledgements):
            return True
        if segmenter.is_paused:
            text = self._text_so_far()
            return bool(text and not is_acknowledgement(text))
        sound_ms = (segmenter.position - self._unannounced_since) // SAMPLES_PER_MS
        return sound_ms - segmenter.quiet_ms > _MAX_ACKNOWLEDGEMENT_MS

    def _announce_turn(self) -> SpeechStarted:
        self._unannounced_since = None
        item_id, start_ms = self._current_utterance().item_id, self._turn_start // SAMPLES_PER_MS
        return SpeechStarted(item_id, start_ms, input_at_us=self._speech_start_us)

    def _phrases(self) -> list[Phrase]:
        tentative = [self._tentative_phrase] if self._tentative_phrase else []
        return [*self._current_utterance().phrases, *tentative]

    def _text_so_far(self) -> str | None:
        """The open turn's words, or `None` if a phrase is still being recognised or has failed."""
        phrases = self._phrases()
        if any(phrase.text is None or phrase.error for phrase in phrases):
            return None
        return " ".join(phrase.text for phrase in phrases if phrase.text)

    def _recognize(self, start: int, end: int, clarity: float) -> Phrase:
        pcm = self._frontend.state.buffer.between(start, end)
        return self._transcriber.start_recognition(Phrase(pcm, clarity=clarity))

    def _current_utterance(self) -> Utterance:
        if self._utterance is None:
            utterance = Utterance(
                self._item_id or new_id("item"), is_provisional=bool(self._item_id)
            )
            self._utterance = self._transcriber.begin(utterance)
        return self._utterance

    def _cancel_tentative_phrase(self) -> None:
        if self._tentative_phrase is not None:
            self._transcriber.cancel_recognition(self._tentative_phrase)
            self._tentative_phrase = None

    def _drop_turn(self) -> None:
        self._cancel_tentative_phrase()
        if self._utterance is not None:
            self._transcriber.discard(self._utterance.item_id)
        self._utterance = self._unannounced_since = None

    def _end_turn(self, end: int, stopped: SpeechStopped | None = None) -> UserTurn:
        utterance, buffer = self._current_utterance(), self._frontend.state.buffer
        pcm = buffer.between(self._turn_start, end) if buffer.start <= self._turn_start else None
        utterance.is_complete, utterance.is_provisional = True, False
        self._utterance, self._unannounced_since, self._turn_start = None, None, end
        stopwatch = self._session.stopwatch(self._speech_end_us(end) if stopped else None)
        utterance.ended_at_us = stopwatch.input_at_us
        for began_at, ended_at in self._recognition_waits:
            stopwatch.reassign(TRANSCRIPT, began_at, ended_at)
        return UserTurn(utterance.item_id, pcm, stopwatch, stopped)

    def _speech_end_us(self, turn_end: int) -> int | None:
        """When the audio arrived in which the speech ends, before the turn's closing silence."""
        segmenter = self._frontend.state.segmenter
        # The segmenter has taken the whole slice, in which the next turn may have begun.
        speech_end = min(segmenter.position - segmenter.quiet_samples, turn_end)
        return self.arrivals.arrival_us(speech_end / SAMPLES_PER_MS)
