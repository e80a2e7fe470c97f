"""Transcribing turns: phrases are recognised side by side, and reported in order."""

import asyncio
from collections.abc import Callable

from msgspec import Struct

from duplexfleet.conversation import Setup, Usage
from duplexfleet.errors import Code
from duplexfleet.events import Error, TranscriptDelta, TranscriptDone, TranscriptFailed
from duplexfleet.formats import PCM_16K
from duplexfleet.media import audio
from duplexfleet_workers.models.voice.hearing.recognizer import Recognizer
from duplexfleet_workers.runtime.session import Session, explain

_MAX_UNRECOGNISED_PHRASES = 4
_SURE_OF_LANGUAGE_MS = 2000  # A shorter phrase is taken to be in the language of the last one.


class Phrase(Struct, eq=False):
    pcm: bytes  # Dropped once it has been recognised.
    text: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    error: Error | None = None


class Utterance(Struct, eq=False):
    """The speech of one item."""

    item_id: str
    phrases: list[Phrase] = []
    reported: int = 0  # How many of the phrases are in `text`.
    text: str = ""
    is_complete: bool = False
    is_draft: bool = False  # Its item is still being created: it is neither reported nor stored.


class Scribe:
    def __init__(
        self,
        session: Session,
        recognizer: Recognizer,
        current_setup: Callable[[], Setup],
        on_transcript: Callable[[str, str], None],
    ) -> None:
        self.utterances: list[Utterance] = []  # Those without a whole transcript yet.
        self.last_language = ""
        self._session = session
        self._recognizer = recognizer
        self._current_setup = current_setup
        self._on_transcript = on_transcript
        self._tasks: dict[Phrase, asyncio.Task[None]] = {}
        self._progressed = asyncio.Event()

    def begin(self, utterance: Utterance) -> Utterance:
        self.utterances.append(utterance)
        for phrase in utterance.phrases:  # It has some if it comes from a checkpoint.
            if phrase.text is None:
                self.recognise(phrase)
        return utterance

    def recognise(self, phrase: Phrase) -> Phrase:
        """Start on `phrase`, which need not belong to an utterance yet."""
        self._tasks[phrase] = self._session.spawn(self._recognise(phrase))
        return phrase

    def abandon(self, phrase: Phrase) -> None:
        if task := self._tasks.pop(phrase, None):
            task.cancel()

    def discard(self, item_id: str) -> None:
        for utterance in [u for u in self.utterances if u.item_id == item_id]:
            self.utterances.remove(utterance)
            for phrase in utterance.phrases:
                self.abandon(phrase)
        self._progressed.set()

    def report(self) -> None:
        """Pass on whatever is ready. Call it after changing an utterance."""
        setup = self._current_setup()
        for utterance in list(self.utterances):
            if utterance.is_complete or (setup.live_transcripts and not utterance.is_draft):
                self._report_phrases(utterance, setup)
            if not utterance.is_complete:
                continue
            if utterance.reported < len(utterance.phrases):
                break
            self.utterances.remove(utterance)
            self._on_transcript(utterance.item_id, utterance.text)
            outcome = _outcome(utterance)
            if setup.reports_transcripts:
                self._session.announce(outcome)
            elif isinstance(outcome, TranscriptFailed):  # Else it would pass for silence.
                self._session.announce(outcome.error)
        self._progressed.set()

    async def room(self) -> None:
        """Wait while recognition is far behind, which holds back an upload."""
        await self._until(lambda: len(self._tasks) < _MAX_UNRECOGNISED_PHRASES)

    async def transcribed(self, item_ids: set[str]) -> None:
        await self._until(lambda: all(u.item_id not in item_ids for u in self.utterances))

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():  # The worker's deadline for a model step bounds this.
            self._progressed.clear()
            await self._progressed.wait()

    async def _recognise(self, phrase: Phrase) -> None:
        setup = self._current_setup()
        is_long = PCM_16K.duration_ms(len(phrase.pcm)) >= _SURE_OF_LANGUAGE_MS
        language = setup.language or ("" if is_long else self.last_language)
        try:
            samples = await self._session.run_blocking(audio.decode, phrase.pcm, PCM_16K)
            heard = await self._recognizer.transcribe(
                self._session, samples, language, setup.recognition_prompt
            )
        except Exception as error:
            phrase.text = ""
            phrase.error = explain(error, self._session.id, Code.MODEL_ERROR, "recognition failed")
        else:
            phrase.text = heard.text
            phrase.input_tokens, phrase.output_tokens = heard.input_tokens, heard.output_tokens
            if is_long and heard.text:
                self.last_language = heard.language
        phrase.pcm = b""
        del self._tasks[phrase]
        self.report()

    def _report_phrases(self, utterance: Utterance, setup: Setup) -> None:
        for phrase in utterance.phrases[utterance.reported :]:
            if phrase.text is None:
                return
            utterance.reported += 1
            if phrase.text:
                addition = " " * bool(utterance.text) + phrase.text
                utterance.text += addition
                if setup.reports_transcripts:
                    self._session.announce(TranscriptDelta(utterance.item_id, addition))


def _outcome(utterance: Utterance) -> TranscriptDone | TranscriptFailed:
    phrases = utterance.phrases
    if error := next((phrase.error for phrase in phrases if phrase.error), None):
        return TranscriptFailed(utterance.item_id, error)
    heard, written = sum(p.input_tokens for p in phrases), sum(p.output_tokens for p in phrases)
    usage = Usage(heard, written, input_audio_tokens=heard)
    return TranscriptDone(utterance.item_id, utterance.text, usage)
