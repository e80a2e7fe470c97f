"""Transcribing turns: phrases are recognised concurrently, and reported in order."""

import asyncio
from collections.abc import Callable, Sequence

from msgspec import Struct, field

from duplexfleet.conversation import Setup, Usage
from duplexfleet.errors import Code
from duplexfleet.events import (
    Announcement,
    Error,
    TranscriptDelta,
    TranscriptDone,
    TranscriptFailed,
)
from duplexfleet.media import audio
from duplexfleet.media.formats import PCM_16K
from duplexfleet_workers.models.voice.stt.language import CallerLanguage
from duplexfleet_workers.models.voice.stt.noise import is_noise
from duplexfleet_workers.models.voice.stt.recognizer import Recognizer, Transcript, knows_language
from duplexfleet_workers.models.voice.vad.intonation import Intonation, intonation_of
from duplexfleet_workers.sdk.session import Session, error_event_for

_MAX_PENDING_PHRASES = 4


class Phrase(Struct, eq=False):
    """A stretch of speech that Whisper takes in one piece. `text` is `None` until it has."""

    pcm: bytes  # Dropped once it has been recognised.
    text: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    error: Error | None = None
    language: str = ""
    end_probability: float = 1.0
    clarity: float = 1.0  # As in `PhraseFound`.
    intonation: Intonation = "level"  # It is measured only where it may end a turn.


class Utterance(Struct, eq=False):
    """The phrases of one item. Checkpoints store it, with some fields under their `name=`."""

    item_id: str
    phrases: list[Phrase] = []
    reported_phrases: int = field(default=0, name="reported")  # How many are in `text`.
    text: str = ""
    is_complete: bool = False  # The turn has ended, so no phrase will be added.
    # True while an uploaded item is being created. The utterance is then neither reported nor
    # stored, because after a move that item is created again from its start.
    is_provisional: bool = field(default=False, name="is_draft")
    ended_at_us: int | None = None  # When the end of the turn reached the gateway.


class Transcriber:
    """Recognises one session's phrases, and announces transcripts in the order of their turns.

    It owns the utterances that lack a whole transcript, and a task for each phrase in progress.
    `on_phrase` is called after each phrase, and `on_transcript` gets the item's id and text once an
    utterance is whole. If a phrase fails, it adds no text, the caller is told when its utterance
    ends, and the session goes on.
    """

    def __init__(
        self,
        session: Session,
        recognizer: Recognizer,
        current_setup: Callable[[], Setup],
        on_transcript: Callable[[str, str], None],
        expected_language: str = "",
        on_phrase: Callable[[], None] = lambda: None,
    ) -> None:
        self.utterances: list[Utterance] = []
        is_known = knows_language(recognizer, expected_language)
        self.caller_language = CallerLanguage(expected_language if is_known else "")
        self._session = session
        self._recognizer = recognizer
        self._current_setup = current_setup
        self._on_transcript = on_transcript
        self._on_phrase = on_phrase
        self._tasks: dict[Phrase, asyncio.Task[None]] = {}
        self._progressed = asyncio.Event()

    @property
    def language(self) -> str:
        """The caller's language: as set, or else as detected so far, or else empty."""
        return self._current_setup().language or self.caller_language.detected

    def begin(self, utterance: Utterance) -> Utterance:
        self.utterances.append(utterance)
        for phrase in utterance.phrases:  # Only one that comes from a checkpoint has any yet.
            if phrase.text is None:
                self.start_recognition(phrase)
        return utterance

    def start_recognition(self, phrase: Phrase) -> Phrase:
        """Start on `phrase`, which need not belong to an utterance yet."""
        self._tasks[phrase] = self._session.spawn(self._recognize(phrase))
        return phrase

    def cancel_recognition(self, phrase: Phrase) -> None:
        if task := self._tasks.pop(phrase, None):
            task.cancel()
            self._progressed.set()

    def discard(self, item_id: str) -> None:
        for utterance in [u for u in self.utterances if u.item_id == item_id]:
            self.utterances.remove(utterance)
            for phrase in utterance.phrases:
                self.cancel_recognition(phrase)
        self._progressed.set()

    def report(self) -> None:
        """Pass on whatever is ready. Call it after changing an utterance."""
        setup = self._current_setup()
        for utterance in list(self.utterances):
            if utterance.is_complete or (setup.live_transcripts and not utterance.is_provisional):
                self._report_phrases(utterance, setup)
            if not utterance.is_complete:
                continue
            if utterance.reported_phrases < len(utterance.phrases):
                break
            self.utterances.remove(utterance)
            self._on_transcript(utterance.item_id, utterance.text)
            final_event = _final_event(utterance)
            # A failure is always told, or the caller would take it for speech that was not heard.
            if setup.reports_transcripts or isinstance(final_event, TranscriptFailed):
                self._announce(final_event, utterance)
        self._progressed.set()

    async def wait_for_capacity(self) -> None:
        """Wait while recognition is far behind. This is the backpressure on a fast upload."""
        await self._until(lambda: len(self._tasks) < _MAX_PENDING_PHRASES)

    async def wait_for_transcripts(self, item_ids: set[str]) -> None:
        await self._until(lambda: all(u.item_id not in item_ids for u in self.utterances))

    async def wait_for_phrases(self, phrases: Sequence[Phrase]) -> None:
        """Wait until each has its text. They need not belong to an utterance."""
        await self._until(lambda: all(phrase.text is not None for phrase in phrases))

    async def _until(self, condition: Callable[[], bool]) -> None:
        # This needs no timeout: every call to the recogniser has a deadline of its own.
        while not condition():
            self._progressed.clear()
            await self._progressed.wait()

    async def _recognize(self, phrase: Phrase) -> None:
        try:
            transcript = await self._transcribe(phrase, self._current_setup())
        except Exception as error:
            phrase.text = ""
            phrase.error = error_event_for(
                error, self._session.log_id, Code.MODEL_ERROR, "recognition failed"
            )
        else:
            phrase.text = transcript.text
            phrase.input_tokens = transcript.input_tokens
            phrase.output_tokens = transcript.output_tokens
            phrase.language = transcript.language or self.language
            phrase.end_probability = transcript.end_probability
        phrase.pcm = b""
        del self._tasks[phrase]
        self.report()
        self._on_phrase()

    async def _transcribe(self, phrase: Phrase, setup: Setup) -> Transcript:
        async def recognize(language: str) -> Transcript:
            prompt = setup.recognition_prompt
            heard = await self._recognizer.transcribe(self._session, samples, language, prompt)
            if is_noise(heard, phrase.clarity, setup.vad_threshold):
                return Transcript("", heard.language, heard.input_tokens)
            return heard

        samples = await self._session.run_blocking(audio.decode, phrase.pcm, PCM_16K)
        if setup.eagerness:
            phrase.intonation = await self._session.run_blocking(intonation_of, samples)
        length_ms = PCM_16K.duration_ms(len(phrase.pcm))
        if not setup.language and self.caller_language.depends_on_earlier(length_ms):
            # In a fast upload, the phrases that can tell the language may still be in progress.
            await self._until(lambda: next(iter(self._tasks)) is phrase)
        language = setup.language or self.caller_language.for_phrase(length_ms)
        transcript = await recognize(language)
        if not language and (language := self.caller_language.correct(transcript, length_ms)):
            return await recognize(language)
        return transcript

    def _report_phrases(self, utterance: Utterance, setup: Setup) -> None:
        for phrase in utterance.phrases[utterance.reported_phrases :]:
            if phrase.text is None:
                return
            utterance.reported_phrases += 1
            if phrase.text:
                addition = " " * bool(utterance.text) + phrase.text
                utterance.text += addition
                if setup.reports_transcripts:
                    self._announce(TranscriptDelta(utterance.item_id, addition), utterance)

    def _announce(self, event: Announcement, utterance: Utterance) -> None:
        with self._session.answering(utterance.ended_at_us):
            self._session.announce(event)


def _final_event(utterance: Utterance) -> TranscriptDone | TranscriptFailed:
    phrases = utterance.phrases
    if error := next((phrase.error for phrase in phrases if phrase.error), None):
        return TranscriptFailed(utterance.item_id, error)
    input_tokens = sum(phrase.input_tokens for phrase in phrases)
    output_tokens = sum(phrase.output_tokens for phrase in phrases)
    usage = Usage(input_tokens, output_tokens, input_audio_tokens=input_tokens)
    language = next((phrase.language for phrase in reversed(phrases) if phrase.text), "")
    return TranscriptDone(utterance.item_id, utterance.text, usage, language)
