"""A conversation: the same rules for every protocol and every model."""

import msgspec

from duplexfleet import events
from duplexfleet.conversation import Change, Message, Setup, Speech
from duplexfleet.errors import FleetError
from duplexfleet.events import Respond
from duplexfleet_workers.models.voice.answer import Answer
from duplexfleet_workers.models.voice.editor import Editor
from duplexfleet_workers.models.voice.hearing import stored
from duplexfleet_workers.models.voice.hearing.listener import Listener, Turn
from duplexfleet_workers.models.voice.hearing.scribe import Scribe
from duplexfleet_workers.models.voice.history import Entry, History
from duplexfleet_workers.models.voice.responder import Responder
from duplexfleet_workers.models.voice.stages import Stages
from duplexfleet_workers.runtime.seam import Adapter, Checkpoint, read_versioned
from duplexfleet_workers.runtime.session import Session

CHECKPOINT_VERSION = 1

_SILENT_TURN = "(The caller has said nothing for a while. Ask briefly if they are still there.)"


class _State(msgspec.Struct):
    version: int
    setup: Setup
    due: list[Respond]  # Responses in progress are made again, unless that would repeat a call.
    owes_a_response: bool
    quiet_since_ms: int
    has_lost_last_speech: bool = False
    recorded: list[str] = []  # The ids of items.


class VoiceAdapter(Adapter):
    setup: Setup

    def __init__(self, session: Session, stages: Stages, setup: Setup) -> None:
        self.setup, _ = stages.honour(Change(), setup)
        self._session = session
        self._stages = stages
        self._history = history = History()
        self._scribe = Scribe(
            session, stages.recognizer, self._for_recognition, history.set_transcript
        )
        self._listener = Listener(session, stages.vad, self._scribe)
        self._editor = Editor(session, stages, history, self._scribe)
        self._responder = Responder(session, stages, history, self._scribe, self._answer_ended)
        self._owes_a_response = False  # To a turn that ended while another was being answered.
        self._quiet_since_ms = 0  # By the caller's audio. It lies ahead while a reply is playing.

    async def handle(self, event: events.Input) -> None:
        match event:
            case events.Audio(data):
                await self._hear(data)
            case events.Commit(responds):
                self._add_turn(await self._listener.commit(self.setup))
                if responds:
                    self._responder.start(Respond(), self.setup)
            case events.ClearAudio():
                await self._listener.clear(self.setup)
                self._session.announce(events.AudioCleared())
            case events.Configure(change):
                self.setup, notices = self._stages.honour(change, self.setup)
                if "idle_timeout_ms" in change.fields:
                    self._quiet_since_ms = max(self._quiet_since_ms, self._listener.now_ms)
                self._session.announce(events.Configured(self.setup, notices))
            case Respond():
                request = await self._editor.transcribe_input(event, self._for_recognition())
                self._responder.start(request, self.setup)
                self._owes_a_response &= event.is_aside
            case events.Cancel(index=None):
                self._owes_a_response = False
            case events.CreateItem(item, after):
                await self._editor.create(item, after, self.setup)
            case events.RetrieveItem(item_id):
                await self._editor.retrieve(item_id, self.setup)
            case events.DeleteItem(item_id):
                self._history.delete(item_id)
                self._session.announce(events.ItemDeleted(item_id))
            case events.TruncateItem(item_id, audio_end_ms):
                self._history.truncate(item_id, audio_end_ms)
                self._session.announce(events.ItemTruncated(item_id, audio_end_ms))
            case events.PlaybackAck(played_ms, item_id):
                self._history.acknowledge(item_id, played_ms)

    async def finish(self) -> None:
        if self.setup.detects_turns and self._listener.hears_speech:
            self._add_turn(await self._listener.commit(self.setup))
            self._answer_turn()
        await self._scribe.transcribed({entry.item.id for entry in self._history.entries})
        await self._session.complete_responses()
        self._respond_if_owed()

    async def close(self) -> None:
        await self._stages.replier.forget(self._session)

    def checkpoint(self) -> Checkpoint:
        answers, history = self._responder.answers, self._history
        unfinished = [entry for answer in answers for entry in answer.entries[-1:]]
        # Recordings are large, and only a model that listens answers differently without them.
        listens = self._stages.replier.listens
        recordings = history.recordings if listens else {}
        state = _State(
            CHECKPOINT_VERSION,
            self.setup,
            [answer.request for answer in answers if not answer.has_made_a_call],
            self._owes_a_response,
            self._quiet_since_ms,
            history.has_lost_last_speech or any(entry.playback for entry in unfinished),
            list(recordings),
        )
        items = [entry for entry in history.entries if entry not in unfinished]
        return (
            {"state": msgspec.msgpack.encode(state), "items": msgspec.msgpack.encode(items)}
            | {stored.part_name("recording", item_id): pcm for item_id, pcm in recordings.items()}
            | stored.parts_of(self._listener, self._scribe, self.setup, listens)
        )

    async def restore(self, checkpoint: Checkpoint) -> None:
        state = read_versioned(checkpoint["state"], _State, CHECKPOINT_VERSION)
        self.setup, _ = self._stages.honour(Change.of(model=""), state.setup)
        self._owes_a_response, self._quiet_since_ms = state.owes_a_response, state.quiet_since_ms
        self._history.entries = msgspec.msgpack.decode(checkpoint["items"], type=list[Entry])
        self._history.has_lost_last_speech = state.has_lost_last_speech
        for item_id in state.recorded:
            self._history.record(item_id, checkpoint[stored.part_name("recording", item_id)])
        stored.restore(self._listener, self._scribe, checkpoint)
        for request in state.due:
            self._respond_unasked(request)
            self._owes_a_response &= request.is_aside  # It now sees the later turn too.
        self._respond_if_owed()

    # Hearing.

    def _for_recognition(self) -> Setup:
        if self.setup.language or self.setup.transcribes_only:
            return self.setup
        language = self._stages.replier.language
        is_known = language in self._stages.recognizer.languages
        return self.setup.but(language=language) if is_known else self.setup

    async def _hear(self, data: bytes) -> None:
        setup = self.setup
        async for happening in self._listener.hear(data, setup):
            if isinstance(happening, Turn):
                self._add_turn(happening)
                self._answer_turn()
                continue
            if setup.detects_turns:
                self._session.announce(happening)
                if setup.interrupts_response:
                    self._owes_a_response = False  # The answer to this turn will do for both.
                    self._session.cancel_responses("turn_detected")
            self._responder.read_ahead(setup)
        if self._has_been_quiet_too_long():
            await self._time_out()

    def _add_turn(self, turn: Turn, text: str = "") -> None:
        if turn.stopped:
            self._session.announce(turn.stopped)
        self._session.announce(events.Committed(turn.item_id, self._history.last_id))
        self._editor.add(Message(turn.item_id, "user", text, Speech()), turn.pcm)
        self._quiet_since_ms = self._listener.now_ms

    def _has_been_quiet_too_long(self) -> bool:
        timeout_ms = self.setup.idle_timeout_ms if self.setup.detects_turns else None
        if timeout_ms is None or self._listener.hears_speech or self._responder.is_busy:
            return False
        return self._listener.now_ms - self._quiet_since_ms >= timeout_ms

    async def _time_out(self) -> None:
        turn = await self._listener.commit(self.setup)
        span_ms = self._quiet_since_ms, self._listener.now_ms
        self._session.announce(events.SilenceTimedOut(turn.item_id, *span_ms))
        self._add_turn(turn, _SILENT_TURN)
        self._answer_turn()

    # Responding.

    def _answer_turn(self) -> None:
        self._owes_a_response |= self.setup.creates_response and not self.setup.transcribes_only
        self._respond_if_owed()

    def _respond_if_owed(self) -> None:
        if self._owes_a_response and not self._responder.is_busy:
            self._owes_a_response = False
            self._respond_unasked(Respond())

    def _respond_unasked(self, request: Respond) -> None:
        try:
            self._responder.start(request, self.setup)
        except FleetError as error:
            self._session.announce(events.Error.of(error))

    def _answer_ended(self, answer: Answer) -> None:
        async def catch_up() -> None:  # A task, so that it follows this response's last event.
            self._respond_if_owed()

        if not answer.request.is_aside:
            self._quiet_since_ms = self._listener.now_ms + round(answer.audio_ms)
            if self._owes_a_response:
                self._session.spawn(catch_up())
