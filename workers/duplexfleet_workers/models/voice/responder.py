"""Starting a conversation's responses, and putting together what each is to answer."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Sequence

from duplexfleet.conversation import Change, Item, Message, Reference, Setup
from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Content, Respond
from duplexfleet.formats import PCM_16K
from duplexfleet.media import audio
from duplexfleet_workers.models.voice.answer import Answer
from duplexfleet_workers.models.voice.hearing.scribe import Scribe
from duplexfleet_workers.models.voice.history import MAX_CHARS, Entry, History
from duplexfleet_workers.models.voice.outgoing import contents_of
from duplexfleet_workers.models.voice.replies.prompt import Cut, Prompt, text_of
from duplexfleet_workers.models.voice.stages import Stages
from duplexfleet_workers.runtime.session import Session, explain

MAX_ASIDES = 4


class Responder:
    """One response at a time goes into the conversation. A few asides may run beside it."""

    def __init__(
        self,
        session: Session,
        stages: Stages,
        history: History,
        scribe: Scribe,
        on_end: Callable[[Answer], None],
    ) -> None:
        self.answers: list[Answer] = []  # Those in progress.
        self._session = session
        self._stages = stages
        self._history = history
        self._scribe = scribe
        self._on_end = on_end
        self._cut = Cut()
        self._reading_ahead: asyncio.Task[None] | None = None

    @property
    def is_busy(self) -> bool:
        return any(not answer.request.is_aside for answer in self.answers)

    def start(self, request: Respond, setup: Setup) -> None:
        self._check_room(request, setup)
        setup, notices = self._stages.honour(request.change or Change(), setup)
        entries = list(self._history.entries)
        if request.items is not None:
            entries = [
                self._history.get(item.id, field="response.input")
                if isinstance(item, Reference)
                else Entry(item)
                for item in request.items
            ]
            if sum(len(text_of(entry.item)) for entry in entries) > MAX_CHARS:
                message = f"the response's input is over the limit of {MAX_CHARS} characters"
                raise FleetError(Code.LIMIT_EXCEEDED, message, "response.input")
        answer = Answer(self._session, self._history, request, setup, notices, self._ended)
        self.answers.append(answer)
        self._session.respond(self._generate(answer, entries), answer)

    def read_ahead(self, setup: Setup) -> None:
        """Use the time in which the caller speaks."""
        is_reading = self._reading_ahead is not None and not self._reading_ahead.done()
        if not (is_reading or self.is_busy or setup.transcribes_only):
            self._reading_ahead = self._session.spawn(self._read_ahead(setup))

    def _check_room(self, request: Respond, setup: Setup) -> None:
        if setup.transcribes_only:
            raise FleetError(Code.INVALID_EVENT, "a transcription session has no responses", "type")
        if self.is_busy and not request.is_aside:
            message = "a response is in progress: wait until it is done, or cancel it"
            raise FleetError(Code.CONVERSATION_ALREADY_HAS_ACTIVE_RESPONSE, message)
        if request.is_aside and len(self.answers) - self.is_busy >= MAX_ASIDES:
            message = f"over the limit of {MAX_ASIDES} out-of-band responses at a time"
            raise FleetError(Code.LIMIT_EXCEEDED, message)

    def _ended(self, answer: Answer) -> None:
        self.answers.remove(answer)
        self._on_end(answer)

    async def _read_ahead(self, setup: Setup) -> None:
        try:
            prompt = await self._prompt(setup, list(self._history.entries), Respond())
            await self._stages.replier.prepare(self._session, prompt)
        except Exception as error:  # The reply will meet the same trouble, and report it.
            explain(error, self._session.id, Code.MODEL_ERROR, "reading ahead failed")

    async def _generate(
        self, answer: Answer, entries: list[Entry]
    ) -> AsyncGenerator[Content, None]:
        replier, request = self._stages.replier, answer.request
        prompt = await self._prompt(answer.setup, entries, request)
        has_own_instructions = request.change and "instructions" in request.change.fields
        if _ends_in_noise(prompt.items) and not has_own_instructions:
            return
        assert replier.audio is not None
        pieces = replier.reply(self._session, prompt, answer.meter)
        contents = contents_of(self._session, pieces, replier.audio, answer.setup)
        async with contextlib.aclosing(contents):
            async for content in contents:
                yield content

    async def _prompt(self, setup: Setup, entries: list[Entry], request: Respond) -> Prompt:
        item_ids = {entry.item.id for entry in entries}
        recorded = self._history.recordings if self._stages.replier.listens else {}
        recordings = {
            item_id: await self._session.run_blocking(audio.decode, pcm, PCM_16K)
            for item_id, pcm in list(recorded.items())
            if item_id in item_ids
        }
        await self._scribe.transcribed(item_ids - recordings.keys())
        items = [entry.as_heard for entry in entries]
        max_new_tokens = setup.max_output_tokens or self._stages.settings.max_new_tokens
        cut = Cut() if request.is_aside or request.items is not None else self._cut
        return Prompt(setup, items, max_new_tokens, recordings, request.is_aside, cut)


def _ends_in_noise(items: Sequence[Item]) -> bool:
    """Whether, since a reply was last heard, the caller has had turns and said nothing in them."""
    has_noise = False
    for item in reversed(items):
        if not isinstance(item, Message) or (item.words and item.role != "user"):
            break
        if item.role == "user":
            if item.words or item.speech is None or item.speech.transcript is None:
                return False
            has_noise = True
    return has_noise
