"""Starting a conversation's responses, and putting together what each is to answer."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import replace
from time import monotonic

from msgspec import Struct

from duplexfleet.conversation import Change, Message, Reference, Setup
from duplexfleet.errors import Code, FleetError
from duplexfleet.events import Content, Respond
from duplexfleet.media import audio
from duplexfleet.media.audio import Samples
from duplexfleet.media.formats import PCM_16K
from duplexfleet.timing.turn import TRANSCRIPT
from duplexfleet_workers.models.voice.conversation.false_interruption import (
    CutReply,
    ends_in_noise,
)
from duplexfleet_workers.models.voice.conversation.guesser import Guesser
from duplexfleet_workers.models.voice.conversation.history import (
    MAX_CHARS,
    ConversationHistory,
    HistoryEntry,
)
from duplexfleet_workers.models.voice.conversation.output import to_contents
from duplexfleet_workers.models.voice.conversation.pictures import picture_notices
from duplexfleet_workers.models.voice.conversation.response_tracker import ResponseTracker
from duplexfleet_workers.models.voice.conversation.turn_detector import PausedTurn
from duplexfleet_workers.models.voice.prompt import Prompt, RollOffPoint, text_of
from duplexfleet_workers.models.voice.reply_model import ReplyPiece
from duplexfleet_workers.models.voice.stages import Stages
from duplexfleet_workers.models.voice.stt.transcriber import Transcriber
from duplexfleet_workers.sdk.batching import work_due_at
from duplexfleet_workers.sdk.session import Session, error_event_for
from duplexfleet_workers.sdk.stopwatch import Stopwatch

MAX_OUT_OF_BAND_RESPONSES = 4

# A caller who speaks during this last part of a reply is answering it, and not talking over it.
_REPLY_END_S = 0.5
# A caller who speaks during this first part of a reply had decided to before hearing any of it.
_REPLY_START_S = 0.5


class PlayingReply(Struct):
    """A stored format: a reply whose audio has all been sent, but not yet played."""

    request: Respond
    item_ids: list[str]
    ends_at_unix_s: float


class Responder:
    """Starts a session's responses, and builds the prompt of each.

    One response at a time goes into the conversation. A few out-of-band ones (`is_aside`) may run
    beside it. `start` raises `FleetError` if a response may not begin; a later error fails only
    that response. The responses' tasks belong to the `Session`, which also cancels them.

    While no response goes into the conversation, its `Guesser` may begin the next one's reply.
    """

    def __init__(
        self,
        session: Session,
        stages: Stages,
        history: ConversationHistory,
        transcriber: Transcriber,
        on_end: Callable[[ResponseTracker], None],
    ) -> None:
        self.in_progress: list[ResponseTracker] = []
        # The request whose reply the caller's sound has cut off, until the next response ends.
        self.interrupted: Respond | None = None
        self._latest: ResponseTracker | None = None  # Of those that go into the conversation.
        self._latest_answers_turn = False
        self._session = session
        self._stages = stages
        self._history = history
        self._transcriber = transcriber
        self._on_end = on_end
        self._roll_off = RollOffPoint()
        self._prefill_task: asyncio.Task[None] | None = None
        self._guesser = Guesser(session, stages, history, self._plain_prompt)

    @property
    def is_busy(self) -> bool:
        """Whether a response that goes into the conversation is in progress."""
        return any(not response.request.is_aside for response in self.in_progress)

    @property
    def is_speaking(self) -> bool:
        """Whether the caller is hearing a reply of which a good part is still to come."""
        latest = self._latest
        if latest is None or latest.first_audio_at is None:
            return False
        return self.is_busy or latest.unplayed_s > _REPLY_END_S

    @property
    def playing_reply(self) -> PlayingReply | None:
        """For a checkpoint: a reply that has been sent whole, and is still being played."""
        latest = self._latest
        if latest is None or self.is_busy or not latest.unplayed_s:
            return None
        item_ids = [entry.item.id for entry in latest.entries]
        return PlayingReply(latest.request, item_ids, round(time.time() + latest.unplayed_s, 1))

    def restore_playing(self, reply: PlayingReply, setup: Setup) -> None:
        latest = ResponseTracker(
            self._session, self._history, reply.request, setup, (), self._ended
        )
        latest.entries = [entry for id_ in reply.item_ids if (entry := self._history.find(id_))]
        length_s = latest.audio_ms / 1000
        # The length bounds the harm of two machines' clocks that disagree.
        latest.plays_until = monotonic() + min(reply.ends_at_unix_s - time.time(), length_s)
        latest.first_audio_at = latest.plays_until - length_s
        self._latest = latest

    def interrupt(self, setup: Setup, speech_began_at: float) -> None:
        """The caller has begun a turn: cancel the reply, and note that it may have to go on."""
        latest = self._latest
        if latest is None or not (self.is_busy or latest.unplayed_s):
            return
        # A reply to a turn that has said nothing yet needs no note: the history shows the turn.
        needs_note = latest.request.items is None and (
            latest.entries or not self._latest_answers_turn
        )
        interrupted = self.interrupted or (latest.request if needs_note else None)
        self._session.cancel_responses("turn_detected")
        self.interrupted = interrupted  # The end of the cancelled response has cleared it.
        heard_s = speech_began_at - (latest.first_audio_at or monotonic())
        if setup.eagerness and heard_s < _REPLY_START_S:
            # The caller has only gone on. With no reply between them, both parts are one turn.
            for entry in latest.entries:
                if entry.playback and entry.playback.played_ms is None:
                    entry.playback.played_ms = 0

    def start(self, request: Respond, setup: Setup, stopwatch: Stopwatch | None = None) -> None:
        """Without a `stopwatch`, the wait is timed from the input that is being handled."""
        self._check_can_start(request, setup)
        usual_setup, _ = self._stages.resolve_setup(Change(), setup)
        setup, notices = self._stages.resolve_setup(request.change or Change(), setup)
        entries = list(self._history.entries)
        if request.items is not None:
            entries = [
                self._history.get(item.id, field="response.input")
                if isinstance(item, Reference)
                else HistoryEntry(item)
                for item in request.items
            ]
            if sum(len(text_of(entry.item)) for entry in entries) > MAX_CHARS:
                message = f"the response's input is over the limit of {MAX_CHARS} characters"
                raise FleetError(Code.LIMIT_EXCEEDED, message, "response.input")
            notices += picture_notices(request.items, self._stages.reply_model.max_pictures)
        response = ResponseTracker(
            self._session, self._history, request, setup, notices, self._ended
        )
        self.in_progress.append(response)
        self._stages.open_responses.add(response)
        last = entries[-1].item if entries else None
        is_turn = isinstance(last, Message) and last.role == "user" and last.speech is not None
        if not request.is_aside:
            self._latest, self._latest_answers_turn = response, is_turn
            is_plain = request.items is None and setup == usual_setup
            self._guesser.is_response_expected |= is_turn and is_plain
        stopwatch = stopwatch or self._session.stopwatch()
        if is_turn or self._transcriber.utterances:
            stopwatch.begin(TRANSCRIPT)
        self._session.respond(self._generate(response, entries, stopwatch), response, stopwatch)

    def on_speech_started(self, setup: Setup) -> None:
        """Have the model read the history while the caller is still speaking."""
        self.discard_guess()
        is_prefilling = self._prefill_task is not None and not self._prefill_task.done()
        if not (is_prefilling or self.is_busy or setup.transcribes_only):
            self._prefill_task = self._session.spawn(self._prefill(setup))

    def on_turn_ended(self) -> None:
        self._guesser.is_response_expected = False

    def update_guess(self, setup: Setup, turn: PausedTurn | None, has_changed: bool) -> None:
        """`has_changed` says that the setup or the history may have, which is slower to check."""
        if not self.is_busy:
            if has_changed:
                self._guesser.discard_if_outdated(setup)
            self._guesser.update(setup, turn)

    def discard_guess(self) -> None:
        if not self.is_busy:  # Otherwise the response in progress may have taken it.
            self._guesser.discard()

    def close(self) -> None:
        self._guesser.discard()
        self._stages.open_responses.difference_update(self.in_progress)

    def _check_can_start(self, request: Respond, setup: Setup) -> None:
        if setup.transcribes_only:
            raise FleetError(Code.INVALID_EVENT, "a transcription session has no responses", "type")
        if self.is_busy and not request.is_aside:
            message = "a response is in progress: wait until it is done, or cancel it"
            raise FleetError(Code.CONVERSATION_ALREADY_HAS_ACTIVE_RESPONSE, message)
        if request.is_aside and len(self.in_progress) - self.is_busy >= MAX_OUT_OF_BAND_RESPONSES:
            message = (
                f"over the limit of {MAX_OUT_OF_BAND_RESPONSES} out-of-band responses at a time"
            )
            raise FleetError(Code.LIMIT_EXCEEDED, message)

    def _ended(self, response: ResponseTracker) -> None:
        self.in_progress.remove(response)
        self._stages.open_responses.discard(response)
        if not response.request.is_aside:
            self.interrupted = None
            self._guesser.discard()
        self._on_end(response)

    async def _prefill(self, setup: Setup) -> None:
        try:
            prompt = await self._prompt(setup, list(self._history.entries), Respond())
            await self._stages.reply_model.prepare(self._session, prompt)
        except Exception as error:
            # The caller is not told: the reply will fail in the same way, and report it then.
            error_event_for(error, self._session.log_id, Code.MODEL_ERROR, "reading ahead failed")

    async def _generate(
        self, response: ResponseTracker, entries: list[HistoryEntry], stopwatch: Stopwatch
    ) -> AsyncGenerator[Content, None]:
        prompt = await self._prompt(response.setup, entries, response.request)
        if not response.request.is_aside and (guess := self._guesser.take(prompt)):
            response.meter, self._roll_off, self.interrupted = guess.meter, guess.roll_off, None
            pieces: AsyncGenerator[ReplyPiece, None] | None = guess.keep(stopwatch, response.due_at)
        else:
            prompt.wait.begin(stopwatch, response.due_at)
            work_due_at.set(prompt.wait.due_at)
            pieces = self._pieces(response, prompt, entries)
        if pieces is None:
            return
        audio_spec = self._stages.reply_model.audio
        assert audio_spec is not None
        contents = to_contents(self._session, pieces, audio_spec, response.setup)
        async with contextlib.aclosing(contents):
            async for content in contents:
                yield content

    def _pieces(
        self, response: ResponseTracker, prompt: Prompt, entries: list[HistoryEntry]
    ) -> AsyncGenerator[ReplyPiece, None] | None:
        """A new reply or, if the caller only made a noise, the rest of the one that it cut off."""
        request = response.request
        interrupted = None if request.is_aside or request.items is not None else self.interrupted
        has_own_instructions = request.change and "instructions" in request.change.fields
        if has_own_instructions or not ends_in_noise(prompt.items):
            if not request.is_aside:
                self.interrupted = None
            return self._stages.reply_model.reply(self._session, prompt, response.meter)
        if interrupted is None or (cut := CutReply.at_end_of(entries)) is None:
            return None
        # The reply keeps its own instructions and tools, but its form has been announced anew.
        setup = (interrupted.change or Change()).applied_to(prompt.setup)
        setup = setup.but(speaks=prompt.setup.speaks, output_format=prompt.setup.output_format)
        prompt = replace(prompt, setup=self._stages.resolve_setup(Change(), setup)[0])
        return cut.remainder(self._session, self._stages, prompt, response.meter)

    async def _prompt(self, setup: Setup, entries: list[HistoryEntry], request: Respond) -> Prompt:
        item_ids = {entry.item.id for entry in entries}
        recorded = self._history.recordings if self._stages.reply_model.listens else {}
        recordings = {
            item_id: await self._session.run_blocking(audio.decode, pcm, PCM_16K)
            for item_id, pcm in list(recorded.items())
            if item_id in item_ids
        }
        # An item whose recording is in the prompt need not wait for its transcript.
        await self._transcriber.wait_for_transcripts(item_ids - recordings.keys())
        return self._prompt_now(setup, entries, request, recordings)

    def _plain_prompt(self, setup: Setup, turn: PausedTurn | None) -> Prompt:
        history = self._history
        entries = history.entries_after_turn(*turn) if turn else history.entries
        setup, _ = self._stages.resolve_setup(Change(), setup)
        return self._prompt_now(setup, entries, Respond(), {})

    def _prompt_now(
        self,
        setup: Setup,
        entries: list[HistoryEntry],
        request: Respond,
        recordings: Mapping[str, Samples],
    ) -> Prompt:
        # The voice follows the caller's language, which only the latest transcript may have told.
        setup = setup.but(language=setup.language or self._transcriber.language)
        items = self._history.pictures.put_into(
            [entry.as_heard for entry in entries], self._stages.reply_model.max_pictures
        )
        max_new_tokens = setup.max_output_tokens or self._stages.settings.max_new_tokens
        roll_off = (
            RollOffPoint() if request.is_aside or request.items is not None else self._roll_off
        )
        return Prompt(
            setup,
            items,
            max_new_tokens,
            recordings,
            request.is_aside,
            roll_off,
            cut_reply_ids=frozenset(entry.item.id for entry in entries if entry.is_partly_heard),
        )
