"""A stream of audio, gathered into turns whose phrases go to the scribe as they are found."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

from msgspec import Struct

from duplexfleet.conversation import Setup, new_id
from duplexfleet.errors import Code, FleetError
from duplexfleet.events import SpeechStarted, SpeechStopped
from duplexfleet.limits import MAX_TURN_S
from duplexfleet.media import audio
from duplexfleet_workers.models.voice.hearing.ear import Ear, EarState
from duplexfleet_workers.models.voice.hearing.scribe import Phrase, Scribe, Utterance
from duplexfleet_workers.models.voice.hearing.turns import (
    SAMPLES_PER_MS,
    Finding,
    PhraseFound,
    SpeechResumed,
    TurnBegan,
    TurnEnded,
)
from duplexfleet_workers.models.voice.hearing.vad import Vad
from duplexfleet_workers.runtime.session import Session


@dataclass(frozen=True)
class Turn:
    item_id: str
    pcm: bytes | None  # At 16 kHz. A turn that is too long to keep has none.
    stopped: SpeechStopped | None = None  # If silence ended it.


class ListenerState(Struct):
    ear: EarState
    turn_start: int
    item_id: str | None


class Listener:
    """Whoever takes a `Turn` from it calls `scribe.report` once its item exists.

    With an `item_id` it hears one item's audio, and is in no checkpoint: a move starts it afresh.
    """

    def __init__(self, session: Session, vad: Vad, scribe: Scribe, item_id: str = "") -> None:
        self._session = session
        self._ear = Ear(session, vad)
        self._scribe = scribe
        self._item_id = item_id
        self._turn_start = 0
        self._utterance: Utterance | None = None
        self._guess: Phrase | None = None

    @property
    def now_ms(self) -> int:
        return self._ear.state.tape.end // SAMPLES_PER_MS

    @property
    def hears_speech(self) -> bool:
        return self._ear.state.segmenter.is_in_turn

    async def hear(self, data: bytes, setup: Setup) -> AsyncIterator[SpeechStarted | Turn]:
        """Speech is reported whether or not it is the server that ends turns."""
        for second in self._seconds(len(data), setup):
            if second.start == 0:  # Else the last worker has accepted it.
                self._check(data, setup)
            await self._scribe.room()
            for finding in await self._ear.hear(data[second], setup):
                if happening := self._follow(finding, setup):
                    yield happening
            is_between_turns = setup.detects_turns and self._utterance is None
            needed_from = self._ear.state.segmenter.needed_from(setup)
            self._ear.state.tape.erase_before(needed_from if is_between_turns else self._turn_start)

    async def commit(self, setup: Setup) -> Turn:
        await self._scribe.room()
        findings = await self._ear.hear(b"", setup, is_last=True)
        end = self._ear.state.tape.end
        if end == self._turn_start:
            message = "there is no audio to commit: append some first"
            raise FleetError(Code.INPUT_AUDIO_BUFFER_COMMIT_EMPTY, message)
        for finding in [*findings, *self._ear.state.segmenter.flush(end, setup)]:
            self._follow(finding, setup.but(detects_turns=False))
        return self._end_turn(end)

    async def clear(self, setup: Setup) -> None:
        await self._ear.hear(b"", setup, is_last=True)
        self._turn_start = self._ear.state.tape.end
        self._ear.state.segmenter.flush(self._turn_start, setup)
        self._drop_guess()
        if self._utterance is not None:
            self._scribe.discard(self._utterance.item_id)
            self._utterance = None

    def checkpoint(self, setup: Setup, keeps_turn: bool) -> tuple[ListenerState, bytes]:
        """With the audio that a phrase may yet need, or else the whole turn's."""
        needed_from = self._ear.state.segmenter.needed_from(setup)
        if keeps_turn and self._ear.state.tape.start <= self._turn_start:
            needed_from = min(needed_from, self._turn_start)
        ear, pcm = self._ear.checkpoint(needed_from)
        item_id = self._utterance.item_id if self._utterance else None
        return ListenerState(ear, self._turn_start, item_id), pcm

    def restore(self, state: ListenerState, pcm: bytes) -> None:
        """Call it once the scribe has its utterances again."""
        state.ear.tape.pcm += pcm
        self._ear.restore(state.ear)
        self._turn_start = state.turn_start
        ours = (u for u in self._scribe.utterances if u.item_id == state.item_id)
        self._utterance = next(ours, None)

    def _seconds(self, size_bytes: int, setup: Setup) -> Iterator[slice]:
        """So that a large upload takes turns with other callers' audio."""
        step = setup.input_format.rate_hz * setup.input_format.frame_bytes
        if self._item_id:
            return (slice(start, start + step) for start in range(0, size_bytes, step))
        return self._session.pieces(size_bytes, step)

    def _check(self, data: bytes, setup: Setup) -> None:
        length_ms = setup.input_format.duration_ms(len(data))
        length_ms += self.now_ms - self._turn_start // SAMPLES_PER_MS
        if self._utterance is not None and length_ms > 1000 * MAX_TURN_S:
            message = f"the turn is over the limit of {MAX_TURN_S} s: commit it, or clear it"
            raise FleetError(Code.LIMIT_EXCEEDED, message, "audio")
        audio.check_whole(data, setup.input_format)

    def _follow(self, finding: Finding, setup: Setup) -> SpeechStarted | Turn | None:
        match finding:
            case TurnBegan(start):
                if setup.detects_turns and self._utterance is None:
                    self._turn_start = start
                return SpeechStarted(self._current().item_id, start // SAMPLES_PER_MS)
            case PhraseFound(start, end, is_guess):
                pcm = self._ear.state.tape.between(start, end)
                phrase = self._guess or self._scribe.recognise(Phrase(pcm))
                self._guess = phrase if is_guess else None
                if not is_guess:
                    self._current().phrases.append(phrase)
                    self._scribe.report()
            case SpeechResumed():
                self._drop_guess()
            case TurnEnded(end) if setup.detects_turns:
                stopped = SpeechStopped(self._current().item_id, end // SAMPLES_PER_MS)
                return self._end_turn(end, stopped)
        return None

    def _current(self) -> Utterance:
        if self._utterance is None:
            utterance = Utterance(self._item_id or new_id("item"), is_draft=bool(self._item_id))
            self._utterance = self._scribe.begin(utterance)
        return self._utterance

    def _drop_guess(self) -> None:
        if self._guess is not None:
            self._scribe.abandon(self._guess)
            self._guess = None

    def _end_turn(self, end: int, stopped: SpeechStopped | None = None) -> Turn:
        utterance, tape = self._current(), self._ear.state.tape
        pcm = tape.between(self._turn_start, end) if tape.start <= self._turn_start else None
        utterance.is_complete, utterance.is_draft = True, False
        self._utterance, self._turn_start = None, end
        return Turn(utterance.item_id, pcm, stopped)
