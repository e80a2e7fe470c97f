"""A model that only writes, with a voice that speaks each clause while the next is written."""

import contextlib
from collections.abc import AsyncGenerator

from duplexfleet.events import Text
from duplexfleet_workers.models.errands import Errands
from duplexfleet_workers.models.voice.replies.clauses import Clauses, speakable
from duplexfleet_workers.models.voice.replies.piper import RATE_HZ, Voice
from duplexfleet_workers.models.voice.replies.prompt import Prompt
from duplexfleet_workers.models.voice.replies.seam import AudioSpec, Meter, Piece, ReplyModel
from duplexfleet_workers.runtime.batching import ModelThread
from duplexfleet_workers.runtime.session import Session


class Cascade(ReplyModel):
    audio = AudioSpec(RATE_HZ)
    has_speed = True

    def __init__(self, writer: ReplyModel, voices: list[Voice], thread: ModelThread | None) -> None:
        """With a `thread`, speech takes turns with the other stages on it."""
        self.id = writer.id
        self.description = f"Whisper, {writer.description or writer.id} and Piper."
        self.listens, self.calls_tools = writer.listens, writer.calls_tools
        self.chooses_tools = writer.chooses_tools
        self._writer = writer
        self._voices = {voice.name: voice for voice in voices}
        self.voices = tuple(self._voices)
        if len({voice.language for voice in voices}) == 1:
            self.language = voices[0].language
        self._errands = Errands(thread) if thread else None

    async def warm_up(self) -> None:
        await self._writer.warm_up()

    async def reply(
        self, session: Session, prompt: Prompt, meter: Meter
    ) -> AsyncGenerator[Piece, None]:
        setup, clauses = prompt.setup, Clauses()
        voice, speed = self._voices[setup.voice], setup.speed
        run = self._errands.run if self._errands else session.run_blocking
        async with contextlib.aclosing(self._writer.reply(session, prompt, meter)) as pieces:
            while True:
                piece = await anext(pieces, None)
                text = piece.text if setup.speaks and isinstance(piece, Text) else None
                for clause in clauses.flush() if text is None else clauses.feed(text):
                    # The text goes just ahead of its audio, which tells where each word lies.
                    yield Text(clause)
                    breaths = await session.run_blocking(voice.breaths, speakable(clause), speed)
                    for breath in breaths:
                        yield await run(voice.speak, breath, speed)
                if piece is None:
                    return
                if text is None:
                    yield piece

    async def prepare(self, session: Session, prompt: Prompt) -> None:
        await self._writer.prepare(session, prompt)

    async def forget(self, session: Session) -> None:
        await self._writer.forget(session)
