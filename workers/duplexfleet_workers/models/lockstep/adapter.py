"""A lockstep call: a frame out for each frame in."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from time import monotonic

import msgspec
import numpy as np

from duplexfleet import events
from duplexfleet.formats import AudioFormat
from duplexfleet.lockstep import FLOAT_24K, FRAME_S, LockstepSetup
from duplexfleet.media import audio
from duplexfleet.media.audio import Samples
from duplexfleet.tasks import wait_up_to
from duplexfleet_workers.models.lockstep.bundle import Bundle, sampling_of
from duplexfleet_workers.models.lockstep.engine.calls import Priming
from duplexfleet_workers.models.lockstep.framing import SILENT_FRAME, Framer
from duplexfleet_workers.models.lockstep.line import QUEUE_FRAMES, Line
from duplexfleet_workers.models.lockstep.pace import Pace
from duplexfleet_workers.models.lockstep.ticker import Ticker
from duplexfleet_workers.models.lockstep.trail import Trail
from duplexfleet_workers.models.lockstep.words import Speller
from duplexfleet_workers.models.resampling import Tail
from duplexfleet_workers.runtime.response import Response
from duplexfleet_workers.runtime.seam import Adapter, Checkpoint, read_versioned
from duplexfleet_workers.runtime.session import Session

CHECKPOINT_VERSION = 1

_PROGRESS_S = 1.0
_REPLAY_LATE_S = 5.0  # How long to wait for audio that is on its way again after a move.
_REPLY_OVER_FRAMES = 25  # The model has no word for the end of a reply: it just says nothing.
_SMALL_BYTES = 32_768  # Decoding this much is quicker than handing it to a thread.


class _State(msgspec.Struct):
    version: int
    setup: LockstepSetup
    frames: int
    wordless_frames: int
    is_primed: bool
    unspelt: bytes = b""
    is_feeding_silence: bool = False
    tail: Tail = Tail()


class LockstepAdapter(Adapter):
    setup: LockstepSetup
    _line: Line
    _passing_on: asyncio.Task[None]
    _ending_replies: asyncio.Task[None]

    def __init__(
        self,
        session: Session,
        bundle: Bundle,
        ticker: Ticker,
        setup: LockstepSetup,
        priming: Priming,
    ) -> None:
        self._session = session
        self._bundle = bundle
        self._ticker = ticker
        self._framer = Framer()
        self._pace = Pace()
        self._response: Response | None = None
        self._running = asyncio.Event()  # Until then, another worker may be serving the caller.
        self._keeping_row = asyncio.Lock()
        self._codec_state: bytes | None = None  # Only while it is paused.
        self._join(setup, priming, Trail(bundle.engine.history_frames))

    async def run(self) -> None:
        self._repeat_silence()
        if self._response is not None or not self._line.is_idle:
            self._pace.note(0)  # No more audio may come, and the response must end all the same.
        self._running.set()
        await super().run()

    async def handle(self, event: events.Input) -> None:
        match event:
            case events.Audio(data, layout):
                await self._hear(data, layout or FLOAT_24K)
            case events.Prime(voice, persona):
                given = {"voice": voice, "persona": persona}
                setup = self.setup.but(**{k: v for k, v in given.items() if v is not None})
                await self._prime_again(self._bundle.complete(setup))
            case events.Cancel():
                self._line.cancel()
                self._framer, self._wordless_frames = Framer(), _REPLY_OVER_FRAMES

    async def finish(self) -> None:
        self._ending_replies.cancel()
        await self._answer_everything()

    async def close(self) -> None:
        self._ticker.leave(self._line)

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """It waits until all that the engine has answered is sent, so a slow reader delays it."""
        async with self._keeping_row:
            line = self._line
            with line.paused():
                await line.until(lambda: not line.taken)
                if line.is_primed:
                    self._codec_state = await self._ticker.codec_state(line)
                try:
                    yield
                finally:
                    self._codec_state = None

    def checkpoint(self) -> Checkpoint:
        line = self._line
        state = _State(
            CHECKPOINT_VERSION,
            self.setup,
            line.trail.frames,
            self._wordless_frames,
            self._has_greeted,
            self._unspelt,
            self._is_feeding_silence,
            self._framer.resampler.tail,
        )
        unheard = np.concatenate([*line.unanswered, self._framer.rest])
        # Not clipped, as `audio.encode` would: resampling may overshoot.
        parts = {"state": msgspec.msgpack.encode(state), "input": unheard.astype("<f4").tobytes()}
        if self._codec_state:
            parts["codec"] = self._codec_state
        return parts | line.trail.parts()

    async def restore(self, checkpoint: Checkpoint) -> None:
        state = read_versioned(checkpoint["state"], _State, CHECKPOINT_VERSION)
        self._hang_up()
        priming = await self._session.run_blocking(self._bundle.priming, state.setup)
        trail = Trail(self._bundle.engine.history_frames)
        trail.restore(state.frames, checkpoint)
        self._join(state.setup, priming, trail, checkpoint.get("codec"))
        self._wordless_frames, self._has_greeted = state.wordless_frames, state.is_primed
        self._unspelt, self._is_feeding_silence = state.unspelt, state.is_feeding_silence
        self._response = self._session.continued
        self._framer, line = Framer(state.tail), self._line
        line.take_over(self._framer.cut(np.frombuffer(checkpoint["input"], "<f4")))
        await line.until(lambda: line.is_primed)

    @property
    def _repeats(self) -> int:
        """How many of the next answers the caller has had from the last worker."""
        response = self._response
        return response.repeats.media if response and response.is_open and response.repeats else 0

    def _join(
        self, setup: LockstepSetup, priming: Priming, trail: Trail, codec: bytes | None = None
    ) -> None:
        self.setup = setup
        self._has_greeted = self._is_feeding_silence = False
        self._wordless_frames = _REPLY_OVER_FRAMES
        self._unspelt = b""
        past = trail.past(codec)
        self._line = line = self._ticker.join(
            priming, sampling_of(setup), past, setup.is_live, trail
        )
        self._passing_on = self._session.spawn(self._pass_on_answers(line))
        self._ending_replies = self._session.spawn(self._end_replies(line))

    def _hang_up(self) -> None:
        self._passing_on.cancel()
        self._ending_replies.cancel()
        self._ticker.leave(self._line)

    async def _prime_again(self, setup: LockstepSetup) -> None:
        priming = await self._session.run_blocking(self._bundle.priming, setup)
        old = self._line
        await old.until(lambda: self._has_greeted)  # Else a flood of these could hold the engine.
        if not setup.is_live:  # Every frame of a file is answered, by the persona it was sent to.
            await self._answer_everything()
        async with self._keeping_row:
            unanswered = old.unanswered[self._repeats :]
            self._hang_up()
            self._end_response()
            self._join(setup, priming, Trail(self._bundle.engine.history_frames))
            self._queue(unanswered)

    async def _answer_everything(self) -> None:
        self._queue(self._framer.flush())
        await self._line.until(lambda: self._has_greeted and self._line.is_idle)

    async def _hear(self, data: bytes, layout: AudioFormat) -> None:
        # All of it at once, so that a bad message is refused whole.
        if len(data) <= _SMALL_BYTES:
            samples = audio.decode(data, layout)
        else:
            samples = await self._session.run_blocking(audio.decode, data, layout)
        line = self._line
        for second in self._session.pieces(len(samples), layout.rate_hz):
            if second.start:
                await asyncio.sleep(0)  # Resampling a long message must not hold the loop.
            if not line.is_live:
                await line.until(lambda: len(line.waiting) < QUEUE_FRAMES)
            self._queue(self._framer.feed(samples[second], layout.rate_hz))

    def _queue(self, frames: list[Samples]) -> None:
        self._repeat_silence()
        self._note_feeding_silence(False)
        self._pace.note(len(frames))
        repeats = self._repeats
        if dropped := sum(self._line.offer(frame, repeats) for frame in frames):
            self._session.report_dropped("audio", dropped)

    def _note_feeding_silence(self, is_feeding: bool) -> None:
        """The clock decides where silence begins and ends, and no replay of the input can tell."""
        if is_feeding != self._is_feeding_silence:
            self._is_feeding_silence = is_feeding
            self._session.checkpoint_first()

    def _repeat_silence(self) -> None:
        """Feed as much as the last worker did after its checkpoint."""
        if self._is_feeding_silence:
            self._line.take_over([SILENT_FRAME] * (self._repeats - len(self._line.unanswered)))

    async def _pass_on_answers(self, line: Line) -> None:
        await self._running.wait()
        while not line.is_primed:
            try:
                async with asyncio.timeout(_PROGRESS_S):
                    await line.until(lambda: line.is_primed)
            except TimeoutError:
                self._session.announce(events.Priming())
        if not self._has_greeted:
            self._session.announce(events.Primed(self.setup))
        self._has_greeted = True
        line.notify()
        spell = Speller(self._bundle.tokenizer, self._unspelt)
        while True:
            await line.until(lambda: line.answers)
            if not line.unwanted_answers:
                await self._send(line.answers[0].audio, spell(line.answers[0].text_token))
                self._unspelt = spell.unspelt
                if line.is_live and not self._is_feeding_silence:
                    is_late = self._pace.is_late(len(line.taken) + len(line.waiting))
                    self._session.report_late(int(is_late))
            line.delivered()

    async def _send(self, samples: Samples, text: str) -> None:
        if self._response is None or not self._response.is_open:
            self._response = self._session.begin_response(goes_on=True)
        layout = self.setup.output_format
        sound = events.Audio(audio.encode(samples, layout), layout)
        await self._response.send(sound, *([events.Text(text)] if text else []))
        self._session.count_tokens(output_tokens=int(bool(text)))
        self._wordless_frames = 0 if text else self._wordless_frames + 1

    async def _end_replies(self, line: Line) -> None:
        """End the response once the caller has stopped sending, so that the call can fall idle."""
        await self._running.wait()
        heard = self._pace.heard
        while True:
            await self._pace.stopped()
            await line.until(lambda: line.is_idle or heard.is_set())
            if self._repeats:
                await wait_up_to(heard, _REPLAY_LATE_S)
            if line.is_live:
                await self._let_reply_finish(line)
            if not heard.is_set():
                self._end_response()

    async def _let_reply_finish(self, line: Line) -> None:
        """The model moves only when it is fed, so a caller who stops sending would cut it off."""
        heard, due_at = self._pace.heard, monotonic()
        for _ in range(round(self._bundle.settings.finish_timeout_s / FRAME_S)):
            if heard.is_set() or self._wordless_frames >= _REPLY_OVER_FRAMES:
                return
            self._note_feeding_silence(True)
            line.offer(SILENT_FRAME)
            await line.until(lambda: line.is_idle or heard.is_set())
            due_at += FRAME_S
            await wait_up_to(heard, due_at - monotonic())

    def _end_response(self) -> None:
        if self._response is not None:
            self._response.end()
