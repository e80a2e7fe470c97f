"""One viewer's video: chunk after chunk, paced by its playback, steered between chunks."""

import asyncio
import math
from collections.abc import Generator
from time import monotonic, time

import msgspec
from PIL import Image

from duplexfleet import events
from duplexfleet.media import fragments
from duplexfleet.tasks import first_of
from duplexfleet.video import VideoSetup
from duplexfleet_workers.models.video.interaction.coordinator import Coordinator, Cue
from duplexfleet_workers.models.video.pipeline import Frames, VideoPipeline
from duplexfleet_workers.models.video.turns import Turns
from duplexfleet_workers.runtime.response import Response
from duplexfleet_workers.runtime.seam import Adapter, Checkpoint, read_versioned
from duplexfleet_workers.runtime.session import Session

CHECKPOINT_VERSION = 1


class _State(msgspec.Struct):
    version: int
    frames_sent: int
    chunks_sent: int
    clock_s: float
    dry_at_s: float
    dry_at_unix_s: float = math.inf
    is_over: bool = False


class VideoAdapter(Adapter):
    setup: VideoSetup

    def __init__(
        self,
        session: Session,
        pipeline: VideoPipeline,
        turns: Turns,
        setup: VideoSetup,
        picture: Image.Image | None,
    ) -> None:
        """This opens the clip, so it belongs on the model's thread."""
        self._session = session
        self._pipeline = pipeline
        self._turns = turns
        self._open(setup, picture)
        self._clip_state = self._clip.checkpoint()
        self._frames_sent = self._chunks_sent = 0
        self._clock_began_at = monotonic()
        self._dry_at_s = 0.0  # When a viewer who plays all that was sent will have run out.
        self._response: Response | None = None
        self._ended_elsewhere = False

    async def run(self) -> None:
        if not self._is_over:
            self._response = response = self._response or self._session.begin_response(goes_on=True)
            await first_of(self._stream(response), response.ended())

    async def handle(self, event: events.Input) -> None:
        if not isinstance(event, events.Interact):
            return
        arrived_at_s = self._now_s()
        plan = self._coordinator.plan(event)
        prepared = await self._turns.call(plan.prepare) if plan.uses_model else plan.prepare()
        chunk = self._coordinator.accept(prepared, arrived_at_s)
        self._session.announce(events.InteractionQueued(event.event_id, arrived_at_s, chunk))

    def checkpoint(self) -> Checkpoint:
        now_s = self._now_s()
        state = _State(
            CHECKPOINT_VERSION,
            self._frames_sent,
            self._chunks_sent,
            clock_s=now_s,
            dry_at_s=self._dry_at_s,
            dry_at_unix_s=time() + self._dry_at_s - now_s,
            is_over=self._is_over,
        )
        return self._coordinator.checkpoint() | {
            "state": msgspec.msgpack.encode(state),
            "setup": msgspec.msgpack.encode(self.setup),
            "clip": self._clip_state,
        }

    async def restore(self, checkpoint: Checkpoint) -> None:
        state = read_versioned(checkpoint["state"], _State, CHECKPOINT_VERSION)

        def reopen() -> None:
            self._open(msgspec.msgpack.decode(checkpoint["setup"], type=VideoSetup), None)
            self._clip.restore(checkpoint["clip"])
            self._coordinator.restore(checkpoint)

        await self._turns.call(reopen)
        self._clip_state = checkpoint["clip"]
        self._frames_sent, self._chunks_sent = state.frames_sent, state.chunks_sent
        self._response, self._ended_elsewhere = self._session.continued, state.is_over
        # The session's clock stands still during a move, so no two machines need agree on the time.
        self._clock_began_at = monotonic() - state.clock_s
        # The viewer has played on. Wall clocks that differ misjudge only how much it has left.
        self._dry_at_s = min(state.dry_at_s, state.clock_s + state.dry_at_unix_s - time())

    @property
    def _is_over(self) -> bool:
        return self._ended_elsewhere or (self._response is not None and not self._response.is_open)

    def _open(self, setup: VideoSetup, picture: Image.Image | None) -> None:
        assert setup.fps is not None
        self.setup, self._fps, self._ahead_s = setup, setup.fps, setup.ahead_s or 0.0
        self._clip = self._pipeline.open(setup, picture)
        self._coordinator = Coordinator(self._pipeline.id, self._pipeline.handlers, setup)

    def _now_s(self) -> float:
        return monotonic() - self._clock_began_at

    async def _stream(self, response: Response) -> None:
        while self.setup.num_frames is None or self._frames_sent < self.setup.num_frames:
            await asyncio.sleep(self._dry_at_s - self._ahead_s - self._now_s())
            await self._send_next_chunk(response)
        await response.send(events.VideoChunk(self._chunks_sent, fragments.TRAILER))
        response.end()  # At once, or a checkpoint in between would send the trailer again.

    async def _send_next_chunk(self, response: Response) -> None:
        pipeline, now_s = self._pipeline, self._now_s()
        cue = self._coordinator.begin_chunk(
            now_s, pipeline.chunk_frames, pipeline.latent_frames, self._fps
        )
        self._session.checkpoint_first()  # The boundary decides which interactions shape the chunk.
        # Neither a newcomer nor a caller who asks for a high frame rate gets ahead of the others.
        usual_chunk_s = pipeline.chunk_frames / (pipeline.defaults.fps or self._fps)
        due_s = max(self._dry_at_s, now_s + usual_chunk_s)
        frames, clip_state = await self._turns.run(
            self._generate(cue), self._clock_began_at + due_s
        )
        if self.setup.num_frames is not None:
            frames = frames[: self.setup.num_frames - self._frames_sent]
        data = await self._session.run_blocking(
            fragments.encode, frames, self._frames_sent, self._fps
        )
        ids = cue.started, cue.active, cue.completed
        # After a move, the viewer may have this chunk already, and have begun to play it.
        is_repeat = response.repeats is not None and response.repeats.media > 0
        if self._chunks_sent and not is_repeat and self._now_s() > self._dry_at_s:
            self._session.report_late(len(frames))
        await response.send(
            events.VideoChunk(cue.index, data, len(frames), cue.boundary_at_s, *ids)
        )
        # With no wait from here on, a checkpoint holds exactly the chunks that have been sent.
        self._coordinator.end_chunk(cue)
        self._clip_state = clip_state
        self._frames_sent += len(frames)
        self._chunks_sent += 1
        plays_at_s = self._dry_at_s if is_repeat else max(self._dry_at_s, self._now_s())
        self._dry_at_s = plays_at_s + len(frames) / self._fps

    def _generate(self, cue: Cue) -> Generator[None, None, tuple[Frames, bytes]]:
        frames = yield from self._clip.generate(cue.conditions)
        expected = self._pipeline.chunk_frames, self.setup.height, self.setup.width, 3
        if frames.shape != expected:
            raise ValueError(f"the pipeline made frames of {frames.shape}, not {expected}")
        return frames, self._clip.checkpoint()
