"""From a stream of text to the same text with its speech."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from time import monotonic
from typing import NamedTuple

from duplexfleet.conversation import Setup
from duplexfleet.events import Text
from duplexfleet.process.tasks import cancel_and_wait, wait_up_to
from duplexfleet_workers.models.voice.reply_model import AudioSpec, ReplyPiece
from duplexfleet_workers.models.voice.tts.clause_audio import ClauseAudio, Span, align
from duplexfleet_workers.models.voice.tts.clauses import ClauseSplitter, speakable
from duplexfleet_workers.models.voice.tts.spoken import spell_out
from duplexfleet_workers.models.voice.tts.synthesizer import Synthesizer
from duplexfleet_workers.models.voice.tts.voices import choose_voice, language_of
from duplexfleet_workers.sdk.session import Session

MAX_UNREAD_PIECES = 32  # How far the text is read ahead, in clauses and pieces of tool calls.
MAX_CLAUSES_AHEAD = 2  # How far speech is made beyond the clause that is being read.
_CONTEXT_CHARS = 200
# A long second clause takes about as long to write and speak as this many tokens take to write.
_SECOND_CLAUSE_TOKENS = 22
_SPOKEN_CHARS_PER_S = 13
_MAX_HOLD_S = 1.0


class SpeechPipeline:
    """Speaks text with any `Synthesizer`, a clause at a time and ahead of its reader.

    It keeps no state for a session. An error of the text's source or of the synthesizer ends only
    the stream that met it, after all that came before the error.
    """

    def __init__(self, synthesizer: Synthesizer) -> None:
        self.synthesizer = synthesizer
        self.audio = AudioSpec(synthesizer.rate_hz)
        for language in {voice.language or "en" for voice in synthesizer.voices}:
            spell_out("$1", language)  # This loads the language's data, which is slow.

    async def speak(
        self, session: Session, pieces: AsyncGenerator[ReplyPiece, None], setup: Setup
    ) -> AsyncGenerator[ReplyPiece, None]:
        """Yield `pieces`, with the text cut into clauses and each clause followed by its audio.

        In a conversation, a clause and its audio are cut further around what is spelled out. A
        session that `speaks_only` gets whole clauses, because it checkpoints between them. Closing
        the generator stops the source and the synthesizer, and waits for both.
        """
        if setup.speaks:
            pieces = _SpokenReply(self.synthesizer, session, setup).run(pieces)
        async with contextlib.aclosing(pieces):
            async for piece in pieces:
                yield piece


class _Clause(NamedTuple):
    audio: ClauseAudio
    task: asyncio.Task[None]


class _SpokenReply:
    """Owns one reply's tasks: one that reads the text, and one for each clause that is not done."""

    def __init__(self, synthesizer: Synthesizer, session: Session, setup: Setup) -> None:
        self._synthesizer = synthesizer
        self._session = session
        self._setup = setup
        self._voice = choose_voice(synthesizer.voices, setup.voice, setup.language)
        self._recent_text = ""
        self._tasks: set[asyncio.Task[None]] = set()
        self._unread: asyncio.Queue[_Clause | ReplyPiece | None] = asyncio.Queue()
        self._room_for_text = asyncio.Semaphore(MAX_UNREAD_PIECES)
        # Until the first audio is there, one clause has the synthesizer to itself.
        self._room_for_speech = asyncio.Semaphore(1)
        self._has_first_audio = False
        self._opening_token_times: list[float] = []  # When each piece of the first clause came.
        self._has_more_than_first_clause = asyncio.Event()  # Or the text has ended.
        self._free_requests = asyncio.Semaphore(synthesizer.max_parallel_clauses)

    async def run(
        self, pieces: AsyncGenerator[ReplyPiece, None]
    ) -> AsyncGenerator[ReplyPiece, None]:
        reading = asyncio.create_task(self._read(pieces))
        reading.add_done_callback(lambda _: self._unread.put_nowait(None))
        self._tasks.add(reading)
        try:
            while (item := await self._unread.get()) is not None:
                self._room_for_text.release()
                if not isinstance(item, _Clause):
                    yield item
                    continue
                async with contextlib.aclosing(item.audio.pieces()) as spoken:
                    async for piece in spoken:
                        yield piece
                await item.task
                self._tasks.remove(item.task)
                self._room_for_speech.release()
            await reading
        finally:
            await cancel_and_wait(self._tasks)

    async def _read(self, pieces: AsyncGenerator[ReplyPiece, None]) -> None:
        clauses = ClauseSplitter(self._voice.language or self._setup.language)
        async with contextlib.aclosing(pieces):
            async for piece in pieces:
                text = piece.text if isinstance(piece, Text) else None
                if text and not self._recent_text:
                    self._opening_token_times.append(monotonic())
                for clause in clauses.flush() if text is None else clauses.feed(text):
                    await self._add_clause(clause)
                if text is None:
                    await self._room_for_text.acquire()
                    self._unread.put_nowait(piece)
        self._has_more_than_first_clause.set()
        for clause in clauses.flush():
            await self._add_clause(clause)

    async def _add_clause(self, clause: str) -> None:
        if self._recent_text:
            self._has_more_than_first_clause.set()
        await self._room_for_text.acquire()
        spoken, spans = await self._session.run_blocking(self._prepare, clause, self._recent_text)
        self._recent_text = (self._recent_text + clause)[-_CONTEXT_CHARS:]
        if not spoken:
            self._unread.put_nowait(Text(clause))
            return
        audio = ClauseAudio(spans, self._synthesizer.rate_hz, self._setup.speed)
        task = asyncio.create_task(self._synthesize(spoken, audio))
        self._tasks.add(task)
        self._unread.put_nowait(_Clause(audio, task))

    def _prepare(self, clause: str, before: str) -> tuple[str, list[Span]]:
        """The text for the synthesizer, and the clause in the parts that are sent."""
        text = speakable(clause)
        language = language_of(before + clause, self._voice, self._setup.language)
        spoken = spell_out(text, language, speakable(before))
        is_whole = self._setup.speaks_only or spoken == text
        spans = [Span(clause, len(spoken))] if is_whole else align(clause, spoken)
        # A synthesizer that reads written forms takes about as long over them as any other.
        return text if self._synthesizer.reads_written_forms else spoken, spans

    async def _synthesize(self, text: str, audio: ClauseAudio) -> None:
        try:
            await self._room_for_speech.acquire()
            speech = self._synthesizer.synthesize(
                self._session, text, self._voice, self._setup.speed
            )
            async with self._free_requests, contextlib.aclosing(speech):
                async for samples in speech:
                    if not self._has_first_audio:
                        self._has_first_audio = True
                        await self._hold_first_audio(text)
                        for _ in range(MAX_CLAUSES_AHEAD):
                            self._room_for_speech.release()
                    await audio.add(samples)
        finally:
            audio.end()

    async def _hold_first_audio(self, text: str) -> None:
        """If the text comes so slowly that the first clause would be over before the second is
        ready, start it later. A gap in a sentence is worse than a longer wait for one."""
        times = self._opening_token_times
        if len(times) < 2 or self._setup.speaks_only:
            return
        second_clause_s = _SECOND_CLAUSE_TOKENS * (times[-1] - times[0]) / (len(times) - 1)
        first_clause_s = len(text) / _SPOKEN_CHARS_PER_S / self._setup.speed
        if (hold_s := min(second_clause_s - first_clause_s, _MAX_HOLD_S)) > 0:
            await wait_up_to(self._has_more_than_first_clause, hold_s)
