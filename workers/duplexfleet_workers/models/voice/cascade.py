"""A language model joined to a speech synthesizer."""

import contextlib
from collections.abc import AsyncGenerator

from duplexfleet_workers.models.voice.caller_wait import CallerWait
from duplexfleet_workers.models.voice.prompt import Prompt
from duplexfleet_workers.models.voice.reply_model import Meter, ReplyModel, ReplyPiece
from duplexfleet_workers.models.voice.tts.pipeline import SpeechPipeline
from duplexfleet_workers.sdk.session import Session


class Cascade(ReplyModel):
    """Gives a text-only `ReplyModel` a voice: each clause is spoken while the next is written.

    It keeps no state for a session. An error in either stage fails only the reply that met it.
    """

    def __init__(self, llm: ReplyModel, speech: SpeechPipeline, recognizer_id: str) -> None:
        synthesizer = speech.synthesizer
        self.id = llm.id
        self.description = f"{recognizer_id}, {llm.description or llm.id} and {synthesizer.id}."
        self.listens = llm.listens
        self.audio, self.has_speed = speech.audio, synthesizer.has_speed
        self.voices = tuple(voice.name for voice in synthesizer.voices)
        if len({voice.language for voice in synthesizer.voices}) == 1:
            self.language = synthesizer.voices[0].language
        self._llm = llm
        self._speech = speech
        self._copy_abilities()

    async def warm_up(self) -> None:
        await self._llm.warm_up()
        self._copy_abilities()  # Those of a server are known only now.
        await self._speech.synthesizer.warm_up()

    def reply(
        self, session: Session, prompt: Prompt, meter: Meter
    ) -> AsyncGenerator[ReplyPiece, None]:
        pieces = self._llm.reply(session, prompt, meter)
        if prompt.setup.speaks:
            pieces = self._text_to_speak(pieces, prompt.wait)
        return self._speech.speak(session, pieces, prompt.setup)

    async def prepare(self, session: Session, prompt: Prompt) -> None:
        await self._llm.prepare(session, prompt)

    async def forget(self, session: Session) -> None:
        await self._llm.forget(session)

    def _copy_abilities(self) -> None:
        self.calls_tools, self.chooses_tools = self._llm.calls_tools, self._llm.chooses_tools
        self.max_pictures, self.takes_guesses = self._llm.max_pictures, self._llm.takes_guesses

    async def _text_to_speak(
        self, pieces: AsyncGenerator[ReplyPiece, None], wait: CallerWait
    ) -> AsyncGenerator[ReplyPiece, None]:
        async with contextlib.aclosing(pieces):
            async for piece in pieces:
                wait.note_token()
                if not self._speech.synthesizer.takes_guesses:
                    await wait.until_begun()
                yield piece
