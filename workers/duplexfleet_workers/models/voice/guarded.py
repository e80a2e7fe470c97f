"""The three stages' interfaces, with every request going through a `StageGuard`."""

import contextlib
from collections.abc import AsyncGenerator

from duplexfleet.conversation import Message, Setup
from duplexfleet.media.audio import Samples
from duplexfleet_workers.models.voice.guard import StageGuard
from duplexfleet_workers.models.voice.prompt import WARM_UP_TEXT, Prompt
from duplexfleet_workers.models.voice.remote.endpoint import Endpoint
from duplexfleet_workers.models.voice.reply_model import Meter, ReplyModel, ReplyPiece
from duplexfleet_workers.models.voice.settings import StageSettings
from duplexfleet_workers.models.voice.stt.recognizer import Recognizer, Transcript, warm_up_sound
from duplexfleet_workers.models.voice.tts.synthesizer import WARM_UP_CLAUSE, Synthesizer, Voice
from duplexfleet_workers.sdk.session import Session


def _copy_attributes(interface: type, source: object, target: object) -> None:
    for name in interface.__annotations__:
        setattr(target, name, getattr(source, name))


class GuardedRecognizer(Recognizer):
    def __init__(self, inner: Recognizer, stage: StageSettings, endpoint: Endpoint | None) -> None:
        _copy_attributes(Recognizer, inner, self)
        self.inner = inner
        self.guard = StageGuard(
            stage, endpoint, lambda session: self._request(session, warm_up_sound(), "", "")
        )

    async def warm_up(self) -> None:
        await self.inner.warm_up()

    async def transcribe(
        self, session: Session, samples: Samples, language: str, prompt: str
    ) -> Transcript:
        results = self.guard.stream(
            session, lambda: self._request(session, samples, language, prompt)
        )
        async with contextlib.aclosing(results):
            return await anext(results)

    async def _request(
        self, session: Session, samples: Samples, language: str, prompt: str
    ) -> AsyncGenerator[Transcript, None]:
        yield await self.inner.transcribe(session, samples, language, prompt)


class GuardedReplyModel(ReplyModel):
    def __init__(self, inner: ReplyModel, stage: StageSettings, endpoint: Endpoint | None) -> None:
        self.inner = inner
        self._stage = stage
        self._copy_abilities()
        self.guard = StageGuard(stage, endpoint, self._probe)

    async def warm_up(self) -> None:
        await self.inner.warm_up()
        self._copy_abilities()  # It may have found out what it can do.

    def reply(
        self, session: Session, prompt: Prompt, meter: Meter
    ) -> AsyncGenerator[ReplyPiece, None]:
        def request() -> AsyncGenerator[ReplyPiece, None]:
            vars(meter).update(vars(Meter()))  # The caller is not charged for a failed attempt.
            return self.inner.reply(session, prompt, meter)

        return self.guard.stream(session, request)

    async def prepare(self, session: Session, prompt: Prompt) -> None:
        await self.inner.prepare(session, prompt)

    async def forget(self, session: Session) -> None:
        await self.inner.forget(session)

    def _copy_abilities(self) -> None:
        _copy_attributes(ReplyModel, self.inner, self)
        self.takes_guesses = self._stage.takes_guesses(self.inner.takes_guesses)

    async def _probe(self, session: Session) -> AsyncGenerator[ReplyPiece, None]:
        setup = Setup(speaks=False, voice=next(iter(self.voices), ""))
        prompt = Prompt(setup, [Message("", "user", WARM_UP_TEXT)], max_new_tokens=1)
        try:
            async with contextlib.aclosing(self.inner.reply(session, prompt, Meter())) as pieces:
                async for piece in pieces:
                    yield piece
        finally:
            await self.inner.forget(session)


class GuardedSynthesizer(Synthesizer):
    def __init__(self, inner: Synthesizer, stage: StageSettings, endpoint: Endpoint | None) -> None:
        _copy_attributes(Synthesizer, inner, self)
        self.takes_guesses = stage.takes_guesses(inner.takes_guesses)
        self.inner = inner
        self.guard = StageGuard(
            stage,
            endpoint,
            lambda session: inner.synthesize(session, WARM_UP_CLAUSE, inner.voices[0], 1.0),
        )

    async def warm_up(self) -> None:
        await self.inner.warm_up()

    def synthesize(
        self, session: Session, text: str, voice: Voice, speed: float
    ) -> AsyncGenerator[Samples, None]:
        return self.guard.stream(
            session, lambda: self.inner.synthesize(session, text, voice, speed)
        )
