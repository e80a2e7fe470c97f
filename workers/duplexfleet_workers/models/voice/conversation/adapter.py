"""The adapter of a voice session, which is the same for every protocol and every model."""

from time import monotonic

import msgspec

from duplexfleet import events
from duplexfleet.conversation import Change, Message, Setup, Speech
from duplexfleet.errors import FleetError
from duplexfleet.events import Respond
from duplexfleet_workers.models.voice.conversation import checkpoints
from duplexfleet_workers.models.voice.conversation.history import ConversationHistory, HistoryEntry
from duplexfleet_workers.models.voice.conversation.items import ItemHandler
from duplexfleet_workers.models.voice.conversation.responder import PlayingReply, Responder
from duplexfleet_workers.models.voice.conversation.response_tracker import ResponseTracker
from duplexfleet_workers.models.voice.conversation.turn_detector import TurnDetector, UserTurn
from duplexfleet_workers.models.voice.conversation.turn_timeout import TurnTimeout
from duplexfleet_workers.models.voice.stages import Stages
from duplexfleet_workers.models.voice.stt.transcriber import Transcriber
from duplexfleet_workers.sdk.model import Adapter, Checkpoint, read_versioned
from duplexfleet_workers.sdk.session import Session
from duplexfleet_workers.sdk.stopwatch import Stopwatch

CHECKPOINT_VERSION = 1

_AFTER_A_MOVE_MS = 2000  # A successor waits for the audio of an open turn as after a long append.
_LATE_S = 1.0  # A worker that is this far behind the audio talks over a caller who interrupts.
_MAX_LOST_ITEMS = 8
_IDLE_TURN_TEXT = "(The caller has said nothing for a while. Ask briefly if they are still there.)"


class VoiceState(msgspec.Struct):
    """The checkpoint's "state" part. `name=` gives a field's stored name, which must not change."""

    version: int
    setup: Setup
    # The requests of the responses in progress, which a successor starts again. One that has
    # completed a tool call is left out, or the client would be asked to run the tool twice.
    pending_requests: list[Respond] = msgspec.field(name="due")
    has_unanswered_turn: bool = msgspec.field(name="owes_a_response")
    quiet_since_ms: int
    has_lost_last_speech: bool = False
    recorded_item_ids: list[str] = msgspec.field(default_factory=list, name="recorded")
    interrupted_request: Respond | None = None
    playing_reply: PlayingReply | None = None
    lost_item_ids: list[str] = msgspec.field(default_factory=list)


class VoiceAdapter(Adapter):
    """One spoken conversation: it routes the caller's events, and decides when to respond.

    It owns the session's `Setup` and these parts:

    - `TurnDetector` cuts the caller's audio into turns, and `Transcriber` transcribes them.
      `TurnTimeout` ends a turn whose audio has stopped coming.
    - `ConversationHistory` has the items, and `ItemHandler` adds those of the caller.
    - `Responder` runs the responses, and may begin one's reply while the caller is still pausing.

    A `FleetError` from `handle` rejects that one event. A failed recognition or reply is reported
    to the caller, and the session goes on. A checkpoint may be taken at any `await`. A successor
    restores the history and the unfinished input from it, and starts the responses that were in
    progress again from their beginning.
    """

    setup: Setup

    def __init__(self, session: Session, stages: Stages, setup: Setup) -> None:
        self.setup, _ = stages.resolve_setup(Change(), setup)
        self._session = session
        self._stages = stages
        self._history = history = ConversationHistory()
        self._transcriber = Transcriber(
            session,
            stages.recognizer,
            lambda: self.setup,
            history.set_transcript,
            "" if setup.transcribes_only else stages.reply_model.language,
            self._update_guess,
        )
        asr = stages.settings.stage("asr")
        self._turn_detector = TurnDetector(
            session,
            stages.vad,
            self._transcriber,
            is_reply_playing=self._is_reply_playing,
            may_recognize_early=asr.takes_guesses(by_default=asr.is_built_in),
        )
        self._turn_timeout = TurnTimeout()
        self._items = ItemHandler(session, stages, history, self._transcriber)
        self._responder = Responder(
            session, stages, history, self._transcriber, self._response_ended
        )
        # True while a turn that has ended waits for the response in progress to finish.
        self._has_unanswered_turn = False
        self._stopwatch: Stopwatch | None = None  # That turn's, unless the session has moved since.
        # Where the idle timeout starts to count, as a position in the caller's audio. It lies in
        # the future while the caller is still playing a reply.
        self._quiet_since_ms = 0
        self._audio_due_us = 0  # Of the latest append, on the gateway's clock.

    async def handle(self, event: events.Input) -> None:
        async with self._turn_timeout.handling_input():
            await self._handle(event)
            self._update_guess(has_changed=not isinstance(event, events.Audio))

    async def run(self) -> None:
        self._expect_more_audio(_AFTER_A_MOVE_MS)
        await self._turn_timeout.run(self._end_open_turn)

    async def _handle(self, event: events.Input) -> None:
        match event:
            case events.Audio(data):
                await self._handle_audio(data)
            case events.Commit(responds):
                self._add_turn(turn := await self._turn_detector.commit(self.setup))
                if responds:
                    self._responder.start(Respond(), self.setup, turn.stopwatch)
            case events.ClearAudio():
                await self._turn_detector.clear(self.setup)
                self._session.announce(events.AudioCleared())
            case events.Configure(change):
                self.setup, notices = self._stages.resolve_setup(change, self.setup)
                if "idle_timeout_ms" in change.fields:
                    self._quiet_since_ms = max(self._quiet_since_ms, self._turn_detector.now_ms)
                self._session.announce(events.Configured(self.setup, notices))
            case Respond():
                request = await self._items.transcribe_input(event, self.setup)
                self._responder.start(request, self.setup)
                self._has_unanswered_turn &= event.is_aside
            case events.Cancel(index=None):
                self._has_unanswered_turn = False
                self._responder.discard_guess()
            case events.CreateItem(item, after, notices):
                await self._items.create(item, after, self.setup, notices)
            case events.RetrieveItem(item_id):
                await self._items.retrieve(item_id, self.setup)
            case events.DeleteItem(item_id):
                self._history.delete(item_id)
                self._session.announce(events.ItemDeleted(item_id))
            case events.TruncateItem(item_id, audio_end_ms):
                self._history.truncate(item_id, audio_end_ms)
                self._session.announce(events.ItemTruncated(item_id, audio_end_ms))
            case events.PlaybackAck(played_ms, item_id):
                self._history.acknowledge(item_id, played_ms)

    async def finish(self) -> None:
        async with self._turn_timeout.handling_input():
            await self._end_open_turn()
        await self._transcriber.wait_for_transcripts(
            {entry.item.id for entry in self._history.entries}
        )
        await self._session.complete_responses()
        self._respond_if_unanswered()

    async def close(self) -> None:
        self._responder.close()
        await self._stages.reply_model.forget(self._session)

    def output_lag_s(self) -> float:
        return max((response.silence_s for response in self._responder.in_progress), default=0.0)

    def checkpoint(self) -> Checkpoint:
        in_progress, history = self._responder.in_progress, self._history
        unfinished = [entry for response in in_progress for entry in response.entries[-1:]]
        # Recordings are large, so they are stored only for a model that listens to them.
        listens = self._stages.reply_model.listens
        recordings = history.recordings if listens else {}
        state = VoiceState(
            CHECKPOINT_VERSION,
            self.setup,
            [response.request for response in in_progress if not response.has_completed_tool_call],
            self._has_unanswered_turn,
            self._quiet_since_ms,
            history.has_lost_last_speech or any(entry.playback for entry in unfinished),
            list(recordings),
            self._responder.interrupted,
            self._responder.playing_reply,
            [*history.lost_item_ids, *(entry.item.id for entry in unfinished)][-_MAX_LOST_ITEMS:],
        )
        items = [entry for entry in history.entries if entry not in unfinished]
        return (
            {"state": msgspec.msgpack.encode(state), "items": msgspec.msgpack.encode(items)}
            | {
                checkpoints.part_name("recording", item_id): pcm
                for item_id, pcm in recordings.items()
            }
            | history.pictures.checkpoint()
            | checkpoints.input_parts(self._turn_detector, self._transcriber, self.setup, listens)
        )

    async def restore(self, checkpoint: Checkpoint) -> None:
        state = read_versioned(checkpoint["state"], VoiceState, CHECKPOINT_VERSION)
        self.setup, _ = self._stages.resolve_setup(Change.of(model=""), state.setup)
        self._has_unanswered_turn = state.has_unanswered_turn
        self._quiet_since_ms = state.quiet_since_ms
        self._history.entries = msgspec.msgpack.decode(checkpoint["items"], type=list[HistoryEntry])
        self._history.has_lost_last_speech = state.has_lost_last_speech
        self._history.lost_item_ids = state.lost_item_ids
        for item_id in state.recorded_item_ids:
            self._history.record(item_id, checkpoint[checkpoints.part_name("recording", item_id)])
        self._responder.interrupted = state.interrupted_request
        if state.playing_reply:
            self._responder.restore_playing(state.playing_reply, self.setup)
        self._history.pictures.restore(checkpoint)
        checkpoints.restore_input(self._turn_detector, self._transcriber, checkpoint)
        for request in state.pending_requests:
            self._start_automatic_response(request)
            # The restarted response sees the whole history, so it answers the later turn too.
            self._has_unanswered_turn &= request.is_aside
        self._respond_if_unanswered()

    # The caller's audio.

    def _is_reply_playing(self) -> bool:
        return self._responder.is_speaking

    async def _handle_audio(self, data: bytes) -> None:
        setup = self.setup
        async for event in self._turn_detector.feed(data, setup):
            self._on_turn_event(event)
        if self._is_idle_timeout_due():
            await self._commit_idle_turn()
        length_ms = setup.input_format.duration_ms(len(data))
        self._expect_more_audio(length_ms)
        self._count_if_late(length_ms)

    def _count_if_late(self, length_ms: float) -> None:
        """The worker has as long for an append as its audio lasts.

        That counts from the append's arrival or, in a fast upload, from the end of the one before.
        """
        session = self._session
        if (input_at_us := session.input_at_us) is not None:
            now_us = input_at_us + round(1e6 * session.seconds_since(input_at_us))
            due_us = max(self._audio_due_us, input_at_us) + round(1000 * length_ms)
            session.report_late(int(now_us - due_us > 1e6 * _LATE_S))
            # Time that is left over is not saved up, or one burst would hide any later backlog.
            self._audio_due_us = min(due_us, now_us)

    def _expect_more_audio(self, last_append_ms: float) -> None:
        if self.setup.detects_turns and self._turn_detector.is_speech_active:
            silence_s = self.setup.silence_duration_ms / 1000
            self._turn_timeout.expect_audio(silence_s, last_append_ms / 1000)
        else:
            self._turn_timeout.expect_nothing()

    async def _end_open_turn(self) -> None:
        if self.setup.detects_turns and self._turn_detector.is_speech_active:
            for event in await self._turn_detector.end_without_silence(self.setup):
                self._on_turn_event(event)

    def _on_turn_event(self, event: events.SpeechStarted | UserTurn) -> None:
        setup = self.setup
        if isinstance(event, UserTurn):
            self._add_turn(event)
            self._respond_to_turn(event)
            return
        if setup.detects_turns:
            self._session.announce(event)
            if setup.interrupts_response:
                # The response to the new turn will answer the earlier one too.
                self._has_unanswered_turn = False
                since_ms = self._turn_detector.now_ms - event.audio_start_ms
                since_ms -= setup.prefix_padding_ms
                with self._session.answering(event.input_at_us):
                    self._responder.interrupt(setup, monotonic() - max(since_ms, 0) / 1000)
        self._responder.on_speech_started(setup)

    def _add_turn(self, turn: UserTurn, text: str = "") -> None:
        with self._session.answering(turn.stopwatch.input_at_us):
            if turn.stopped:
                self._session.announce(turn.stopped)
            self._session.announce(events.Committed(turn.item_id, self._history.last_id))
            self._items.add(Message(turn.item_id, "user", text, Speech()), turn.pcm)
        self._responder.on_turn_ended()
        self._quiet_since_ms = self._turn_detector.now_ms

    def _is_idle_timeout_due(self) -> bool:
        timeout_ms = self.setup.idle_timeout_ms if self.setup.detects_turns else None
        if timeout_ms is None or self._turn_detector.is_speech_active or self._responder.is_busy:
            return False
        return self._turn_detector.now_ms - self._quiet_since_ms >= timeout_ms

    async def _commit_idle_turn(self) -> None:
        turn = await self._turn_detector.commit(self.setup)
        span_ms = self._quiet_since_ms, self._turn_detector.now_ms
        self._session.announce(events.SilenceTimedOut(turn.item_id, *span_ms))
        self._add_turn(turn, _IDLE_TURN_TEXT)
        self._respond_to_turn(turn)

    # Responding.

    def _update_guess(self, has_changed: bool = False) -> None:
        turn = self._turn_detector.paused_turn(self.setup)
        self._responder.update_guess(self.setup, turn, has_changed)

    def _respond_to_turn(self, turn: UserTurn) -> None:
        self._stopwatch = turn.stopwatch
        self._has_unanswered_turn |= self.setup.creates_response and not self.setup.transcribes_only
        self._respond_if_unanswered()

    def _respond_if_unanswered(self) -> None:
        if self._has_unanswered_turn and not self._responder.is_busy:
            self._has_unanswered_turn = False
            self._start_automatic_response(Respond())

    def _start_automatic_response(self, request: Respond) -> None:
        try:
            self._responder.start(request, self.setup, self._stopwatch)
        except FleetError as error:
            self._session.announce(events.Error.of(error))

    def _response_ended(self, response: ResponseTracker) -> None:
        # This method runs before the response's `ResponseEnded` is sent. The next response is
        # started from a task, so that its first event comes after that one.
        async def respond_later() -> None:
            self._respond_if_unanswered()

        if not response.request.is_aside:
            self._quiet_since_ms = self._turn_detector.now_ms + round(response.audio_ms)
            if self._has_unanswered_turn:
                self._session.spawn(respond_later())
