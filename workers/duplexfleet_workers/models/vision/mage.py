"""The Mage-VL backend, which speaks up when the checkpoint's own gate says so."""

import contextlib
import hashlib
import logging
import tempfile
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image
from torch import Tensor

from duplexfleet.errors import Code, FleetError, SetupError
from duplexfleet.events import Content, Visual
from duplexfleet.media.clips import open_clip
from duplexfleet.media.encoding import encode_mp4
from duplexfleet.media.pictures import decode_picture
from duplexfleet_workers.models.errands import Errands
from duplexfleet_workers.models.text.speaker import Speaker
from duplexfleet_workers.models.vision.mage_network import MIN_CODEC_FRAMES, MageNetwork, Segment
from duplexfleet_workers.models.vision.settings import VisionSettings
from duplexfleet_workers.models.vision.viewer import Backend, Decision, Viewer, media_of
from duplexfleet_workers.runtime.batching import ModelThread
from duplexfleet_workers.runtime.session import Session

log = logging.getLogger(__name__)

# The prompt that the checkpoint's streaming mode is used with.
REMARK_PROMPT = "Please describe the video content in detail based on the provided information."

_VIDEO_TOKENS_PER_ANSWER = 16_384  # Older windows join the newest while they fit.
_GATE_TOLERANCE = 0.02
_ANY_FPS = 1000  # Given a number of frames, the processor takes that many from even a short clip.


@dataclass(eq=False)
class Footage:
    """One file's way through the model. Each stage is made at most once, when first needed."""

    digest: bytes
    source: bytes | Image.Image  # A clip's file, or a still picture.
    is_unreadable: bool = False
    segment: Segment | None = None
    encodings: dict[Callable[[Segment], Tensor], Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class MageWindow:
    footage: Footage
    segment_id: str | None


class MageBackend(Backend):
    description = "Mage-VL, with its own StreamMind gate."

    def __init__(
        self, model_id: str, network: MageNetwork, settings: VisionSettings, thread: ModelThread
    ) -> None:
        self.model_id = model_id
        self.default_slots = 8
        self.network = network
        self.settings = settings
        self.speaker = Speaker(network.decoder, network.vocabulary, thread, settings.max_new_tokens)
        # One clip is thousands of patches, which fills a GPU by itself.
        self.on_thread = Errands(thread).run

    async def warm_up(self) -> None:
        """Also proves that our short cut through the gate agrees with the checkpoint's own way."""
        segments = await self.on_thread(self._test_segments)
        features = [await self.on_thread(self.network.gate_features, s) for s in segments]
        ours = await self.on_thread(self.network.gate_score, features)
        theirs = await self.on_thread(self.network.public_gate_score, segments)
        if not abs(ours - theirs) <= _GATE_TOLERANCE:
            raise SetupError(
                f"the gate of {self.model_id} scores {theirs:.3f} where the cached one scores "
                f"{ours:.3f}: its code has changed, so use an earlier revision from a folder"
            )
        embeddings = await self.on_thread(self.network.embed, segments[0])
        async for _ in self.speaker.speak(self.network.prompt([embeddings], "?"), 2):
            pass

    def _test_segments(self) -> list[Segment]:
        ramp = Image.linear_gradient("L").convert("RGB")
        clips = ([ramp.rotate(step * degrees) for step in range(32)] for degrees in (3, -7))
        return [self.read(encode_mp4(frames, fps=8)) for frames in clips]

    async def open(self, session: Session) -> Viewer[MageWindow]:
        return MageViewer(session, self)

    def read(self, source: bytes | Image.Image) -> Segment:
        sampling = self.settings.num_frames, self.settings.target_fps
        if isinstance(source, Image.Image):
            return self.network.read_frames([source], *sampling)
        with open_clip(source) as clip:
            by_codec = self.settings.video_backend == "codec" and len(clip) >= MIN_CODEC_FRAMES
            next(clip.frames([0]))
            # An upright H.264 MP4 passes untouched, as it would reach the original server.
            if clip.was_reshaped or not clip.is_h264_mp4:
                kept = range(len(clip)) if by_codec else clip.sample(sampling[0], _ANY_FPS)
                source = encode_mp4(
                    clip.frames(kept), max(len(kept) - 1, 1) / (clip.duration_s or 1)
                )
        # The checkpoint's processor reads only files. The name is ours, and the content is checked.
        with tempfile.TemporaryDirectory(prefix="duplexfleet-") as folder:
            path = Path(folder, "window.mp4")
            path.write_bytes(source)
            if by_codec:
                return self.network.read_codec(path)
            return self.network.read_frames(str(path), *sampling)


def _checked_source(visual: Visual) -> bytes | Image.Image:
    """Only what is quick: a window that the gate skips should cost next to nothing."""
    if visual.modality == "image":
        return decode_picture(media_of(visual))
    with open_clip(media_of(visual)) as clip:
        next(clip.frames([0]))
    return media_of(visual)


class MageViewer(Viewer[MageWindow]):
    def __init__(self, session: Session, backend: MageBackend) -> None:
        self.window_size = backend.settings.window_size
        self._session = session
        self._backend = backend
        self._network = backend.network
        self._latest: Footage | None = None
        self._scored: tuple[list[Footage], float] = [], 0.0

    async def prepare(self, visual: Visual) -> MageWindow:
        self._latest = await self._session.run_blocking(self._footage_of, visual)
        return MageWindow(self._latest, visual.segment_id)

    def _footage_of(self, visual: Visual) -> Footage:
        digest = hashlib.sha256(media_of(visual)).digest()
        if self._latest is not None and self._latest.digest == digest:
            return self._latest
        return Footage(digest, _checked_source(visual))

    async def gate(self, windows: Sequence[MageWindow]) -> Decision:
        footages = [w.footage for w in windows if await self._is_readable(w.footage)]
        if windows[-1].footage.is_unreadable:
            return Decision(False)
        if footages != self._scored[0]:
            features = [await self._encoded(f, self._network.gate_features) for f in footages]
            score = await self._backend.on_thread(self._network.gate_score, features)
            self._scored = footages, score
        score = self._scored[1]
        opens = score >= self._backend.settings.gate_threshold
        return Decision(opens, "", windows[-1].segment_id, score, "streammind_gate")

    async def generate(
        self, windows: Sequence[MageWindow], question: str | None, decision: Decision | None
    ) -> AsyncGenerator[Content, None]:
        if not await self._is_readable(windows[-1].footage):
            raise FleetError(Code.INVALID_MEDIA, "the model cannot read the newest clip")
        relevant = windows if question else windows[-1:]
        shown: list[Tensor] = []
        room = min(_VIDEO_TOKENS_PER_ANSWER, self._backend.speaker.max_prompt_tokens // 2)
        for footage in dict.fromkeys(window.footage for window in reversed(relevant)):
            if not await self._is_readable(footage):
                continue
            room -= len((await self._segment(footage)).token_ids)
            if shown and room < 0:
                break
            shown.insert(0, await self._encoded(footage, self._network.embed))
        prompt = await self._session.run_blocking(
            self._network.prompt, shown, question or REMARK_PROMPT
        )
        speech = self._backend.speaker.speak(prompt, session=self._session)
        async with contextlib.aclosing(speech) as pieces:
            async for piece in pieces:
                yield piece

    async def _is_readable(self, footage: Footage) -> bool:
        """A clip that is damaged further in must not spoil the windows around it."""
        if not footage.is_unreadable:
            try:
                await self._segment(footage)
            except Exception as error:
                detail = {"detail": repr(error)}
                log.warning("session %s: cannot read a window", self._session.id, extra=detail)
                footage.is_unreadable = True
        return not footage.is_unreadable

    async def _segment(self, footage: Footage) -> Segment:
        if footage.segment is None:
            footage.segment = await self._session.run_blocking(self._backend.read, footage.source)
        return footage.segment

    async def _encoded(self, footage: Footage, encode: Callable[[Segment], Tensor]) -> Tensor:
        segment = await self._segment(footage)

        def keep() -> None:  # On the model's thread, so the result outlives a cancelled caller.
            if encode not in footage.encodings:
                footage.encodings[encode] = encode(segment)

        if encode not in footage.encodings:
            await self._backend.on_thread(keep)
        return footage.encodings[encode]
