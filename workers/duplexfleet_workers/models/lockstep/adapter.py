"""One lockstep call: it answers each frame of the caller's audio with a frame of the model's."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator
from time import monotonic

import msgspec
import numpy as np

from duplexfleet import events
from duplexfleet.lockstep import FLOAT_24K, FRAME_S, LockstepSetup
from duplexfleet.media import audio
from duplexfleet.media.audio import Samples
from duplexfleet.media.formats import AudioFormat
from duplexfleet.media.resampling import ResamplerTail
from duplexfleet.process.tasks import wait_up_to
from duplexfleet.timing.turn import FIRST_AUDIO
from duplexfleet_workers.models.lockstep.engine.datatypes import SystemPrompt
from duplexfleet_workers.models.lockstep.framing import SILENT_FRAME, Framer
from duplexfleet_workers.models.lockstep.history import CallHistory
from duplexfleet_workers.models.lockstep.input_clock import InputClock
from duplexfleet_workers.models.lockstep.loaded_model import LoadedModel, sampling_of
from duplexfleet_workers.models.lockstep.queues import QUEUE_FRAMES, CallQueues, InputFrame
from duplexfleet_workers.models.lockstep.scheduler import Scheduler
from duplexfleet_workers.models.lockstep.tokenizer import Detokenizer
from duplexfleet_workers.sdk.model import Adapter, Checkpoint, read_versioned
from duplexfleet_workers.sdk.response import Response
from duplexfleet_workers.sdk.session import Session
from duplexfleet_workers.sdk.stopwatch import Stopwatch

CHECKPOINT_VERSION = 1

_PRIMING_NOTICE_INTERVAL_S = 1.0
# After a move, how long to wait for the input to be replayed.
_REPLAYED_INPUT_TIMEOUT_S = 5.0
_DROP_BURST_S = 1.0
# The model has no end-of-reply token. This many frames without text count as the end.
_REPLY_OVER_FRAMES = 25
# Up to this size, decoding audio is quicker than handing it to a thread.
_MAX_INLINE_DECODE_BYTES = 32_768


class _LockstepState(msgspec.Struct):
    """The `state` part of a checkpoint. Its field names, or their `name=`, are a stored format."""

    version: int
    setup: LockstepSetup
    frames: int  # Of the whole call, including those that the history no longer keeps.
    # How many output frames in a row have had no text, which tells when a reply is over.
    frames_since_text: int = msgspec.field(name="wordless_frames")
    # Whether `Primed` has been sent. A successor fills its row again, but does not send it twice.
    has_announced_primed: bool = msgspec.field(name="is_primed")
    # The start of a UTF-8 character of the model's text, which a later token completes.
    pending_bytes: bytes = msgspec.field(default=b"", name="unspelt")
    is_feeding_silence: bool = False
    tail: ResamplerTail = ResamplerTail()


class LockstepAdapter(Adapter):
    """Joins one call, which is a lockstep session, to one row of the engine's batch.

    It owns the call's queues and two tasks: one sends the engine's outputs, and the other ends the
    response when the caller stops sending. A change of voice or persona, or a restore, replaces all
    three.

    Bad input raises `FleetError`, and the call goes on. If the engine fails on this call's row, the
    tasks raise its error, which ends the session.
    """

    setup: LockstepSetup
    _queues: CallQueues
    _sending_task: asyncio.Task[None]
    _watching_task: asyncio.Task[None]

    def __init__(
        self,
        session: Session,
        model: LoadedModel,
        scheduler: Scheduler,
        setup: LockstepSetup,
        prompt: SystemPrompt,
    ) -> None:
        self._session = session
        self._model = model
        self._scheduler = scheduler
        self._framer = Framer()
        self._input_clock = InputClock()
        self._last_drop_at = self._drops_began_at = -math.inf
        self._response: Response | None = None
        # Nothing is sent before `run`, because until then another worker may serve the caller.
        self._running = asyncio.Event()
        # The row must not be replaced while `paused` exports its state.
        self._row_lock = asyncio.Lock()
        self._codec_state: bytes | None = None  # Set only inside `paused`.
        self._take_row(setup, prompt, CallHistory(model.engine.history_frames))

    async def run(self) -> None:
        self._catch_up_on_silence_after_move()
        if self._response is not None or not self._queues.is_idle:
            # A restored call may get no more audio. Start the clock, so that its response ends.
            self._input_clock.start()
        self._running.set()
        await super().run()

    async def handle(self, event: events.Input) -> None:
        match event:
            case events.Audio(data, audio_format):
                # A lockstep setup declares no input format. Audio that names none of its own is
                # read as the model's native format: 32-bit floats at 24 kHz.
                await self._receive_audio(data, audio_format or FLOAT_24K)
            case events.Prime(voice, persona):
                given = {"voice": voice, "persona": persona}
                setup = self.setup.but(**{k: v for k, v in given.items() if v is not None})
                await self._restart_with(self._model.complete(setup))
            case events.Cancel():
                self._queues.cancel()
                self._framer, self._frames_since_text = Framer(), _REPLY_OVER_FRAMES

    async def finish(self) -> None:
        self._watching_task.cancel()
        await self._answer_all_input()

    async def close(self) -> None:
        self._scheduler.leave(self._queues)

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Stop this call's ticks, and export the codec's state for an exact checkpoint.

        The codec's state matches the token history only when every output of the engine has been
        sent. So this waits for that, and a client that reads slowly delays it.
        """
        async with self._row_lock:
            queues = self._queues
            with queues.paused():
                await queues.wait_until(lambda: not queues.in_flight)
                if queues.is_row_ready:
                    self._codec_state = await self._scheduler.codec_state(queues)
                try:
                    yield
                finally:
                    self._codec_state = None

    def output_lag_s(self) -> float:
        queues = self._queues
        if not (queues.is_live and queues.can_tick) or self._is_feeding_silence:
            return 0.0
        return self._input_clock.waited_s(len(queues.in_flight) + len(queues.waiting))

    def checkpoint(self) -> Checkpoint:
        queues = self._queues
        state = _LockstepState(
            CHECKPOINT_VERSION,
            self.setup,
            queues.history.total_frames,
            self._frames_since_text,
            self._has_announced_primed,
            self._pending_bytes,
            self._is_feeding_silence,
            self._framer.resampler.tail,
        )
        input_samples = np.concatenate([*queues.not_in_history, self._framer.rest])
        # The input is stored as raw floats. Resampling may overshoot full scale, and `audio.encode`
        # would clip it.
        parts = {
            "state": msgspec.msgpack.encode(state),
            "input": input_samples.astype("<f4").tobytes(),
        }
        if self._codec_state:
            parts["codec"] = self._codec_state
        return parts | queues.history.parts()

    async def restore(self, checkpoint: Checkpoint) -> None:
        state = read_versioned(checkpoint["state"], _LockstepState, CHECKPOINT_VERSION)
        self._free_row()
        prompt = await self._session.run_blocking(self._model.prompt_for, state.setup)
        history = CallHistory(self._model.engine.history_frames)
        history.restore(state.frames, checkpoint)
        self._take_row(state.setup, prompt, history, checkpoint.get("codec"))
        self._frames_since_text = state.frames_since_text
        self._has_announced_primed = state.has_announced_primed
        self._pending_bytes = state.pending_bytes
        self._is_feeding_silence = state.is_feeding_silence
        self._response = self._session.continued
        self._framer, queues = Framer(state.tail), self._queues
        queues.enqueue_unbounded(self._framer.cut(np.frombuffer(checkpoint["input"], "<f4")))
        await queues.wait_until(lambda: queues.is_row_ready)

    @property
    def _outputs_to_skip(self) -> int:
        """How many of the next outputs the previous worker had sent after its last checkpoint."""
        response = self._response
        return response.deltas_to_skip.media_count if response and response.is_open else 0

    def _take_row(
        self,
        setup: LockstepSetup,
        prompt: SystemPrompt,
        history: CallHistory,
        codec: bytes | None = None,
    ) -> None:
        """Take a row of the engine, and start the tasks that serve it."""
        self.setup = setup
        self._has_announced_primed = self._is_feeding_silence = False
        self._frames_since_text = _REPLY_OVER_FRAMES
        self._pending_bytes = b""
        snapshot = history.snapshot(codec)
        self._queues = queues = self._scheduler.join(
            prompt, sampling_of(setup), snapshot, setup.is_live, history
        )
        self._sending_task = self._session.spawn(self._send_outputs(queues))
        self._watching_task = self._session.spawn(self._watch_for_caller_stop(queues))

    def _free_row(self) -> None:
        self._sending_task.cancel()
        self._watching_task.cancel()
        self._scheduler.leave(self._queues)

    async def _restart_with(self, setup: LockstepSetup) -> None:
        """Start afresh with another voice or persona, keeping the input that has no answer yet."""
        prompt = await self._session.run_blocking(self._model.prompt_for, setup)
        old = self._queues
        # Each restart waits for the prefill of the one before. Otherwise a flood of `Prime` events
        # would keep the scheduler restarting this row, which goes ahead of every call's ticks.
        await old.wait_until(lambda: self._has_announced_primed)
        if not setup.is_live:  # Every frame of a file is answered, by the persona it was sent to.
            await self._answer_all_input()
        async with self._row_lock:
            unanswered = old.not_in_history[self._outputs_to_skip :]
            self._free_row()
            self._end_response()
            self._take_row(setup, prompt, CallHistory(self._model.engine.history_frames))
            self._enqueue(unanswered, None)

    async def _answer_all_input(self) -> None:
        self._enqueue(self._framer.flush(), self._session.input_at_us)
        await self._queues.wait_until(lambda: self._has_announced_primed and self._queues.is_idle)

    async def _receive_audio(self, data: bytes, audio_format: AudioFormat) -> None:
        # The whole message is decoded before any of it is queued, so a bad one changes nothing.
        if len(data) <= _MAX_INLINE_DECODE_BYTES:
            samples = audio.decode(data, audio_format)
        else:
            samples = await self._session.run_blocking(audio.decode, data, audio_format)
        queues = self._queues
        for piece in self._session.pieces(len(samples), audio_format.rate_hz):
            if piece.start:
                await asyncio.sleep(0)  # Resampling a long message must not hold the loop.
            if not queues.is_live:
                await queues.wait_until(lambda: len(queues.waiting) < QUEUE_FRAMES)
            frames = self._framer.feed(samples[piece], audio_format.rate_hz)
            self._enqueue(frames, self._session.input_at_us)

    def _enqueue(self, frames: list[Samples], input_at_us: int | None) -> None:
        # The silence came before these frames, and catching up reads the flag that is cleared next.
        self._catch_up_on_silence_after_move()
        self._set_feeding_silence(False)
        self._input_clock.add_frames(len(frames))
        to_skip = self._outputs_to_skip
        timed_frames = (InputFrame(frame, input_at_us) for frame in frames)
        if dropped := sum(self._queues.enqueue(frame, to_skip) for frame in timed_frames):
            self._report_dropped(dropped)

    def _report_dropped(self, frames: int) -> None:
        """Report a drop, and at the start of a run of drops, have a checkpoint record it first.

        A successor cannot tell from the replayed input which frames were dropped, and would answer
        later ones a second time. But such a checkpoint has the whole queue of input in it, and one
        for every tick of an overloaded worker would swamp Redis. So only the first drops wait for
        one, which covers the burst that follows a pause.
        """
        now = monotonic()
        if now - self._last_drop_at > _DROP_BURST_S:
            self._drops_began_at = now
        self._last_drop_at = now
        if now - self._drops_began_at < _DROP_BURST_S:
            self._session.checkpoint_first()
        self._session.report_dropped("audio", frames)

    def _set_feeding_silence(self, is_feeding: bool) -> None:
        """Record whether the model is being fed silence in place of the caller's audio.

        The wall clock decides where silence begins and ends, so a successor could not work that out
        from the replayed input. Later output therefore waits for a checkpoint that records it.
        """
        if is_feeding != self._is_feeding_silence:
            self._is_feeding_silence = is_feeding
            self._session.checkpoint_first()

    def _catch_up_on_silence_after_move(self) -> None:
        """Feed as much silence as the previous worker did after its checkpoint.

        Silence is not in the replayed input, so its length is worked out from the outputs that were
        sent for it. Without a move there are no outputs to skip, and this adds nothing.
        """
        if self._is_feeding_silence:
            missing = self._outputs_to_skip - len(self._queues.not_in_history)
            self._queues.enqueue_unbounded([SILENT_FRAME] * max(missing, 0))

    async def _send_outputs(self, queues: CallQueues) -> None:
        """Announce the progress of the prefill, and then send each output of the engine."""
        await self._running.wait()
        while not queues.is_row_ready:
            try:
                async with asyncio.timeout(_PRIMING_NOTICE_INTERVAL_S):
                    await queues.wait_until(lambda: queues.is_row_ready)
            except TimeoutError:
                self._session.announce(events.Priming())
        if not self._has_announced_primed:
            self._session.announce(events.Primed(self.setup))
        self._has_announced_primed = True
        queues.notify()
        detokenize = Detokenizer(self._model.tokenizer, self._pending_bytes)
        while True:
            await queues.wait_until(lambda: queues.outputs)
            if not queues.cancelled_outputs:
                output, input_at_us = queues.outputs[0], queues.in_flight[0].input_at_us
                await self._send(output.audio, detokenize(output.text_token), input_at_us)
                self._pending_bytes = detokenize.pending_bytes
                if queues.is_live and not self._is_feeding_silence:
                    is_late = self._input_clock.is_late(len(queues.in_flight) + len(queues.waiting))
                    self._session.report_late(int(is_late))
            queues.pop_output()

    async def _send(self, samples: Samples, text: str, input_at_us: int | None) -> None:
        if self._response is None or not self._response.is_open:
            stopwatch = self._session.stopwatch(input_at_us) if input_at_us else Stopwatch()
            stopwatch.stage = FIRST_AUDIO
            self._response = self._session.begin_response(goes_on=True, stopwatch=stopwatch)
        audio_format = self.setup.output_format
        audio_event = events.Audio(audio.encode(samples, audio_format), audio_format)
        with self._session.answering(input_at_us):
            await self._response.send(audio_event, *([events.Text(text)] if text else []))
        self._session.count_tokens(output_tokens=int(bool(text)))
        self._frames_since_text = 0 if text else self._frames_since_text + 1

    async def _watch_for_caller_stop(self, queues: CallQueues) -> None:
        """End the response once the caller has stopped sending, so that the call can fall idle."""
        await self._running.wait()
        caller_is_sending = self._input_clock.caller_is_sending
        while True:
            await self._input_clock.wait_until_stopped()
            await queues.wait_until(lambda: queues.is_idle or caller_is_sending.is_set())
            if self._outputs_to_skip:
                # The input for these outputs has yet to be replayed. Only this response knows to
                # skip them, so if it ended now, the next one would send them a second time.
                await wait_up_to(caller_is_sending, _REPLAYED_INPUT_TIMEOUT_S)
            if queues.is_live:
                await self._let_reply_finish(queues)
            if not caller_is_sending.is_set():
                self._end_response()

    async def _let_reply_finish(self, queues: CallQueues) -> None:
        """Feed silence in real time until the reply is over, or the caller sends again.

        The model makes a frame only when it is given one, so without this a caller who stops
        sending would cut its reply short.
        """
        caller_is_sending, due_at = self._input_clock.caller_is_sending, monotonic()
        for _ in range(round(self._model.settings.finish_timeout_s / FRAME_S)):
            if caller_is_sending.is_set() or self._frames_since_text >= _REPLY_OVER_FRAMES:
                return
            self._set_feeding_silence(True)
            queues.enqueue(InputFrame(SILENT_FRAME))
            await queues.wait_until(lambda: queues.is_idle or caller_is_sending.is_set())
            due_at += FRAME_S
            await wait_up_to(caller_is_sending, due_at - monotonic())

    def _end_response(self) -> None:
        if self._response is not None:
            self._response.end()
