"""A lockstep call: a frame out for each frame in."""

import asyncio
from time import monotonic

import msgspec
import numpy as np

from duplexfleet import events
from duplexfleet.lockstep import FLOAT_24K, FRAME_S, LockstepSetup
from duplexfleet.media import audio
from duplexfleet.media.audio import Samples
from duplexfleet.tasks import stop, wait_up_to
from duplexfleet_workers.models.lockstep.bundle import Bundle, sampling_of
from duplexfleet_workers.models.lockstep.engine.calls import Priming
from duplexfleet_workers.models.lockstep.framing import SILENT_FRAME, Framer
from duplexfleet_workers.models.lockstep.line import QUEUE_FRAMES, Line
from duplexfleet_workers.models.lockstep.ticker import Ticker
from duplexfleet_workers.models.lockstep.trail import Trail
from duplexfleet_workers.models.lockstep.words import Speller
from duplexfleet_workers.runtime.response import Response
from duplexfleet_workers.runtime.seam import Adapter, Checkpoint, read_versioned
from duplexfleet_workers.runtime.session import Session

CHECKPOINT_VERSION = 1

_PROGRESS_S = 1.0
_LATE_S = 0.5  # With its audio this far overdue, a caller has stopped sending.
_REPLY_OVER_FRAMES = 25  # The model has no word for the end of a reply: it just says nothing.
_SMALL_BYTES = 32_768  # Decoding this much is quicker than handing it to a thread.


class _State(msgspec.Struct):
    version: int
    setup: LockstepSetup
    frames: int
    wordless_frames: int
    is_primed: bool


class LockstepAdapter(Adapter):
    setup: LockstepSetup
    _line: Line
    _ending_replies: asyncio.Task[None]
    _codec_state: bytes | None  # Only once it has been paused.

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
        self._response: Response | None = None
        self._heard = asyncio.Event()
        self._heard_until = 0.0  # When the audio so far would end, if it were played.
        self._join(setup, priming, Trail(bundle.engine.history_frames))

    async def handle(self, event: events.Input) -> None:
        match event:
            case events.Audio(data, layout):
                layout = layout or FLOAT_24K
                if len(data) <= _SMALL_BYTES:
                    frames = self._framer.feed(audio.decode(data, layout), layout.rate_hz)
                else:
                    samples = await self._session.run_blocking(audio.decode, data, layout)
                    frames = await self._session.run_blocking(
                        self._framer.feed, samples, layout.rate_hz
                    )
                await self._queue(frames)
            case events.Prime(voice, persona):
                given = {"voice": voice, "persona": persona}
                setup = self.setup.but(**{k: v for k, v in given.items() if v is not None})
                await self._prime_again(self._bundle.complete(setup))
            case events.Cancel():
                self._line.cancel()
                self._framer, self._wordless_frames = Framer(), _REPLY_OVER_FRAMES

    async def finish(self) -> None:
        await stop([self._ending_replies])
        await self._answer_everything()

    async def close(self) -> None:
        self._ticker.leave(self._line)

    async def pause(self) -> None:
        line = self._line
        await self._queue(self._framer.drain())
        line.is_paused = True
        await line.until(lambda: not line.taken)
        if line.is_primed:
            self._codec_state = await self._ticker.codec_state(line)

    def checkpoint(self) -> Checkpoint:
        line = self._line
        state = _State(
            CHECKPOINT_VERSION,
            self.setup,
            line.trail.frames,
            self._wordless_frames,
            self._has_greeted,
        )
        unheard = np.concatenate([*line.unanswered, self._framer.rest])
        parts = {"state": msgspec.msgpack.encode(state), "input": audio.encode(unheard, FLOAT_24K)}
        return (
            parts | line.trail.parts() | ({"codec": self._codec_state} if self._codec_state else {})
        )

    async def restore(self, checkpoint: Checkpoint) -> None:
        state = read_versioned(checkpoint["state"], _State, CHECKPOINT_VERSION)
        await self._hang_up()
        priming = await self._session.run_blocking(self._bundle.priming, state.setup)
        trail = Trail(self._bundle.engine.history_frames)
        trail.restore(state.frames, checkpoint)
        self._join(state.setup, priming, trail, checkpoint.get("codec"))
        self._wordless_frames, self._has_greeted = state.wordless_frames, state.is_primed
        await self._queue(self._framer.feed(audio.decode(checkpoint["input"], FLOAT_24K)))

    def _join(
        self, setup: LockstepSetup, priming: Priming, trail: Trail, codec: bytes | None = None
    ) -> None:
        self.setup = setup
        self._has_greeted = False
        self._wordless_frames = _REPLY_OVER_FRAMES
        self._codec_state = None
        past = trail.past(codec)
        self._line = line = self._ticker.join(
            priming, sampling_of(setup), past, setup.is_live, trail
        )
        self._passing_on = self._session.spawn(self._pass_on_answers(line))
        self._ending_replies = self._session.spawn(self._end_replies(line))

    async def _prime_again(self, setup: LockstepSetup) -> None:
        priming = await self._session.run_blocking(self._bundle.priming, setup)
        old = self._line
        await old.until(lambda: self._has_greeted)  # Else a flood of these could hold the engine.
        if not setup.is_live:  # Every frame of a file is answered, by the persona it was sent to.
            await self._answer_everything()
        await self._hang_up()
        self._end_response()
        self._join(setup, priming, Trail(self._bundle.engine.history_frames))
        await self._queue(old.unanswered)

    async def _answer_everything(self) -> None:
        await self._queue(self._framer.flush())
        await self._line.until(lambda: self._has_greeted and self._line.is_idle)

    async def _hang_up(self) -> None:
        await stop([self._passing_on, self._ending_replies])
        self._ticker.leave(self._line)

    async def _queue(self, frames: list[Samples]) -> None:
        line, dropped = self._line, 0
        self._heard.set()
        now = monotonic()
        ahead_s = max(self._heard_until - now, 0) + len(frames) * FRAME_S
        self._heard_until = now + min(ahead_s, QUEUE_FRAMES * FRAME_S)
        for frame in frames:
            if not line.is_live:
                await line.until(lambda: len(line.waiting) < QUEUE_FRAMES)
            dropped += line.offer(frame)
        if dropped:
            self._session.report_dropped("audio", dropped)

    async def _pass_on_answers(self, line: Line) -> None:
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
        spell = Speller(self._bundle.tokenizer)
        while True:
            await line.until(lambda: line.answers)
            if not line.unwanted_answers:
                await self._send(line.answers[0].audio, spell(line.answers[0].text_token))
            line.delivered()

    async def _send(self, samples: Samples, text: str) -> None:
        if self._response is None or not self._response.is_open:
            self._response = self._session.begin_response()
        layout = self.setup.output_format
        await self._response.send(events.Audio(audio.encode(samples, layout), layout))
        if text:
            await self._response.send(events.Text(text))
        self._wordless_frames = 0 if text else self._wordless_frames + 1

    async def _end_replies(self, line: Line) -> None:
        """End the response once the caller has stopped sending, so that the call can fall idle."""
        while True:
            await self._heard.wait()
            while (early_s := self._heard_until + _LATE_S - monotonic()) > 0:
                await asyncio.sleep(early_s)
            self._heard.clear()
            await line.until(lambda: line.is_idle or self._heard.is_set())
            if line.is_live:
                await self._let_reply_finish(line)
            if not self._heard.is_set():
                self._end_response()

    async def _let_reply_finish(self, line: Line) -> None:
        """The model moves only when it is fed, so a caller who stops sending would cut it off."""
        due_at = monotonic()
        for _ in range(round(self._bundle.settings.finish_timeout_s / FRAME_S)):
            if self._heard.is_set() or self._wordless_frames >= _REPLY_OVER_FRAMES:
                return
            line.offer(SILENT_FRAME)
            await line.until(lambda: line.is_idle or self._heard.is_set())
            due_at += FRAME_S
            await wait_up_to(self._heard, due_at - monotonic())

    def _end_response(self) -> None:
        if self._response is not None:
            self._response.end()
