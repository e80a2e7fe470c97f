"""The Mage-VL backend, which speaks up when the checkpoint's own gate says so."""

import contextlib
import hashlib
import logging
import math
import tempfile
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image
from torch import Tensor

from duplexfleet.errors import Code, FleetError, SetupError
from duplexfleet.events import Content, Visual
from duplexfleet.media.decoders.pool import DecoderClient, DecoderPool
from duplexfleet.media.decoders.process import is_transient
from duplexfleet.media.encoding import encode_mp4
from duplexfleet_workers.models.common.cores import cpu_slots
from duplexfleet_workers.models.common.text.streaming import TextStreamer
from duplexfleet_workers.models.common.thread_calls import ModelThreadCalls
from duplexfleet_workers.models.vision import decoding
from duplexfleet_workers.models.vision.backend import (
    BackendSession,
    Decision,
    FramePosition,
    VisionBackend,
    require_media,
)
from duplexfleet_workers.models.vision.mage_network import (
    MIN_CODEC_FRAMES,
    MageNetwork,
    MageSegment,
)
from duplexfleet_workers.models.vision.settings import VisionSettings
from duplexfleet_workers.sdk.batching import ModelThread
from duplexfleet_workers.sdk.session import Session

log = logging.getLogger(__name__)

# The prompt that the checkpoint's streaming mode is used with.
REMARK_PROMPT = "Please describe the video content in detail based on the provided information."

_VIDEO_TOKENS_PER_ANSWER = 16_384  # Older windows join the newest while they fit.
_GATE_TOLERANCE = 0.02
# The processor works in the worker's own memory, so larger frames are shrunk before it gets them.
_MAX_SIDE_PX = 2048


@dataclass(eq=False)
class MageMedia:
    """One clip or picture, with its segment and encodings, each made once when first needed.

    Consecutive windows that have the same bytes share one of these.
    """

    digest: bytes
    source: bytes | Image.Image  # A clip's file, or a still picture.
    failure: FleetError | None = None  # Why it cannot be read.
    segment: MageSegment | None = None
    encodings: dict[Callable[[MageSegment], Tensor], Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class MageWindow:
    media: MageMedia
    segment_id: str | None


class MageBackend(VisionBackend):
    """Owns the Mage-VL network, and reads clips into the segments that it takes."""

    description = "Mage-VL, with its own StreamMind gate."

    def __init__(
        self,
        model_id: str,
        network: MageNetwork,
        settings: VisionSettings,
        thread: ModelThread,
        decoders: DecoderPool,
    ) -> None:
        self.model_id = model_id
        self.default_slots = (
            cpu_slots(sessions_per_core=0.25) if network.device.type == "cpu" else 8
        )
        self.network = network
        self.settings = settings
        self.decoders = decoders
        self.streamer = TextStreamer(
            network.decoder, network.vocabulary, thread, settings.max_new_tokens
        )
        # Clips are not batched: one clip is thousands of patches, which fills a GPU by itself.
        self.on_thread = ModelThreadCalls(thread).run

    async def warm_up(self) -> None:
        """Also check our cached gate against the checkpoint's public one.

        Raises `SetupError` if they differ, since ours rests on the checkpoint's private methods,
        or if its processor lacks a package.
        """
        files, decoder = await self.on_thread(_test_clips), DecoderClient(self.decoders)
        clips = [await self.rewrite(file, decoder) for file in files]
        try:
            segments = [await self.on_thread(self.read, clip) for clip in clips]
        except ImportError as error:  # It imports its video reader only when it is given a file.
            raise SetupError(
                f"{self.model_id} cannot read a clip ({error}): install the `mage` extra as "
                "docs/deploy.md says"
            ) from error
        features = [await self.on_thread(self.network.gate_features, s) for s in segments]
        cached_score = await self.on_thread(self.network.gate_score, features)
        public_score = await self.on_thread(self.network.public_gate_score, segments)
        if not abs(cached_score - public_score) <= _GATE_TOLERANCE:
            raise SetupError(
                f"the gate of {self.model_id} scores {public_score:.3f} where the cached one "
                f"scores {cached_score:.3f}: its code has changed, so use an earlier revision "
                "from a folder"
            )
        embeddings = await self.on_thread(self.network.embed, segments[0])
        async for _ in self.streamer.stream(self.network.prompt([embeddings], "?"), 2):
            pass

    async def open(self, session: Session) -> BackendSession[MageWindow]:
        return MageSession(session, self)

    async def rewrite(self, file: bytes, decoder: DecoderClient) -> decoding.RewrittenClip:
        """Make a caller's clip fit for `read`. It is long if the codec backend is to read it."""
        long_frames = MIN_CODEC_FRAMES if self.settings.video_backend == "codec" else math.inf
        limits = _MAX_SIDE_PX, self.settings.num_frames, long_frames
        return await decoder.run(decoding.rewrite_clip, file, *limits)

    def read(self, source: decoding.RewrittenClip | Image.Image) -> MageSegment:
        """Run a clip or a picture through the checkpoint's processor. This blocks."""
        sampling = self.settings.num_frames, self.settings.target_fps
        if isinstance(source, Image.Image):
            return self.network.read_frames([source], *sampling)
        # Only from a file does the checkpoint's processor learn the frames' times.
        with tempfile.TemporaryDirectory(prefix="duplexfleet-") as folder:
            path = Path(folder, "window.mp4")
            path.write_bytes(source.mp4)
            if source.is_long:
                return self.network.read_codec(path)
            return self.network.read_frames(str(path), *sampling)


def _test_clips() -> list[bytes]:
    ramp = Image.linear_gradient("L").convert("RGB")
    clips = ([ramp.rotate(step * degrees) for step in range(32)] for degrees in (3, -7))
    return [encode_mp4(frames, fps=8) for frames in clips]


class MageSession(BackendSession[MageWindow]):
    """Scores the windows with the checkpoint's gate. It has only caches, so it stores nothing.

    A window that the processor cannot read is left out. If that is the newest window, the gate
    stays shut and a question fails with `FleetError`.
    """

    def __init__(self, session: Session, backend: MageBackend) -> None:
        self.window_size = backend.settings.window_size
        self._session = session
        self._backend = backend
        self._network = backend.network
        self._decoder = DecoderClient(backend.decoders)
        self._latest_media: MageMedia | None = None
        self._last_scored: tuple[list[MageMedia], float] = [], 0.0

    async def prepare(self, visual: Visual) -> MageWindow:
        digest = (await self._session.run_blocking(hashlib.sha256, require_media(visual))).digest()
        if self._latest_media is None or self._latest_media.digest != digest:
            self._latest_media = MageMedia(digest, await self._checked_source(visual))
        return MageWindow(self._latest_media, visual.segment_id)

    async def _checked_source(self, visual: Visual) -> bytes | Image.Image:
        """Decode a picture, or check only a clip's first frame.

        The rest of a clip is read when it is needed, so a window that the gate skips costs little.
        """
        file = require_media(visual)
        if visual.modality == "image":
            return await self._decoder.run(decoding.shrunk_picture, file, _MAX_SIDE_PX)
        await self._decoder.run(decoding.check_first_frame, file)
        return file

    async def gate(self, windows: Sequence[MageWindow]) -> Decision:
        readable = [w.media for w in windows if not await self._read_failure(w.media)]
        if windows[-1].media.failure:
            return Decision(False)
        if readable != self._last_scored[0]:
            features = [await self._encoding_of(m, self._network.gate_features) for m in readable]
            score = await self._backend.on_thread(self._network.gate_score, features)
            self._last_scored = readable, score
        score = self._last_scored[1]
        opens = score >= self._backend.settings.gate_threshold
        return Decision(opens, "", windows[-1].segment_id, score, "streammind_gate")

    def frames_for(
        self, windows: Sequence[MageWindow], question: str | None
    ) -> list[FramePosition]:
        positions = super().frames_for(windows, question)
        return positions if question else positions[-1:]

    async def generate(
        self, windows: Sequence[MageWindow], question: str | None, decision: Decision | None
    ) -> AsyncGenerator[Content, None]:
        if failure := await self._read_failure(windows[-1].media):
            raise FleetError(failure.code, f"the model cannot read the newest clip: {failure}")
        relevant = [windows[at.window_index] for at in self.frames_for(windows, question)]
        embeddings: list[Tensor] = []
        tokens_left = min(_VIDEO_TOKENS_PER_ANSWER, self._backend.streamer.max_prompt_tokens // 2)
        for media in dict.fromkeys(window.media for window in reversed(relevant)):
            if await self._read_failure(media):
                continue
            tokens_left -= len((await self._segment_of(media)).token_ids)
            if embeddings and tokens_left < 0:
                break
            embeddings.insert(0, await self._encoding_of(media, self._network.embed))
        prompt = await self._session.run_blocking(
            self._network.prompt, embeddings, question or REMARK_PROMPT
        )
        answer = self._backend.streamer.stream(prompt, session=self._session)
        async with contextlib.aclosing(answer) as pieces:
            async for piece in pieces:
                yield piece

    async def _read_failure(self, media: MageMedia) -> FleetError | None:
        """Read all of `media` unless that has been done, and return why it cannot be read, if so.

        `prepare` checked only the first frame. Damage further in must not fail the other windows.
        A failure that is not the clip's own is raised instead, and the next use tries again.
        """
        if media.failure is None:
            try:
                await self._segment_of(media)
            except Exception as error:
                if isinstance(error, FleetError) and is_transient(error.code, error.message):
                    raise
                detail = {"detail": repr(error)}
                log.warning("session %s: cannot read a window", self._session.log_id, extra=detail)
                # The error itself is not kept, since its traceback holds the decoded frames.
                media.failure = FleetError(Code.INVALID_MEDIA, "its processor failed")
                if isinstance(error, FleetError):
                    media.failure = FleetError(error.code, error.message)
        return media.failure

    async def _segment_of(self, media: MageMedia) -> MageSegment:
        if media.segment is None:
            source: decoding.RewrittenClip | Image.Image
            if isinstance(media.source, bytes):
                source = await self._backend.rewrite(media.source, self._decoder)
            else:
                source = media.source
            media.segment = await self._session.run_blocking(self._backend.read, source)
        return media.segment

    async def _encoding_of(
        self, media: MageMedia, encode: Callable[[MageSegment], Tensor]
    ) -> Tensor:
        segment = await self._segment_of(media)

        # The result is stored on the model's thread, so it is kept even if the caller is cancelled.
        def encode_and_cache() -> None:
            if encode not in media.encodings:
                media.encodings[encode] = encode(segment)

        if encode not in media.encodings:
            await self._backend.on_thread(encode_and_cache)
        return media.encodings[encode]
