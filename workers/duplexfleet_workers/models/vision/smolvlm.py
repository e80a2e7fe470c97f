"""The SmolVLM2 backend, which speaks up when the scene changes."""

import contextlib
import itertools
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import dataclass

import msgspec
from PIL import Image

from duplexfleet.events import Content, Text, Visual
from duplexfleet.media.decoders.pool import DecoderClient, DecoderPool
from duplexfleet.media.encoding import encode_jpeg
from duplexfleet_workers.models.common.cores import cpu_slots
from duplexfleet_workers.models.common.text.decoder import Chooser
from duplexfleet_workers.models.common.text.streaming import TextStreamer
from duplexfleet_workers.models.vision.backend import (
    BackendSession,
    Decision,
    FramePosition,
    VisionBackend,
    require_media,
)
from duplexfleet_workers.models.vision.decoding import square_frames
from duplexfleet_workers.models.vision.questions import (
    asks_about_a_clip,
    asks_about_earlier,
    asks_about_now,
)
from duplexfleet_workers.models.vision.remarks import (
    REMARK_END,
    REMARK_PROMPT,
    remark_biases,
    remark_chooser,
)
from duplexfleet_workers.models.vision.scenes import (
    SceneFrame,
    change_score,
    changed_cells,
    light_score,
    most_changed_from,
    object_score,
)
from duplexfleet_workers.models.vision.settings import VisionSettings
from duplexfleet_workers.models.vision.smolvlm_network import SmolVLMNetwork, mean_embedding
from duplexfleet_workers.sdk.batching import ModelThread
from duplexfleet_workers.sdk.session import Session

_PASSED_CHANGE_PREFIX = "A moment ago: "
_LONGEST_LIVE_CLIP_MS = 5000


@dataclass(eq=False)
class SmolVLMWindow:
    number: int
    # A frame that looks like an earlier one is replaced by that one, to share its embedding.
    frames: list[SceneFrame]
    offsets_ms: list[int]  # Each frame's time in the clip.
    # The last frame, replaced only if every pixel matches, so that a question sees small changes.
    last_frame: SceneFrame
    segment_id: str | None

    def is_whole_subject_of(self, question: str) -> bool:
        """Whether `question` is about all of this clip, and not about the latest of live video."""
        if self.number == 1:  # This is how `watch --ask` and jobs send a file.
            return True
        is_long = self.offsets_ms[-1] > _LONGEST_LIVE_CLIP_MS
        return (is_long or asks_about_a_clip(question)) and not asks_about_now(question)


class SmolVLMBackend(VisionBackend):
    """Owns the SmolVLM2 network, and the batchers that encode frames and decode text with it."""

    description = "SmolVLM2, with a gate that opens when the scene changes."

    def __init__(
        self,
        model_id: str,
        network: SmolVLMNetwork,
        settings: VisionSettings,
        thread: ModelThread,
        decoders: DecoderPool,
    ) -> None:
        self.model_id = model_id
        self.network = network
        self.settings = settings
        self.decoders = decoders
        self.streamer = TextStreamer(
            network.decoder, network.vocabulary, thread, settings.max_new_tokens
        )
        self._remark_biases = remark_biases(network.vocabulary)
        on_cpu = network.device.type == "cpu"
        # Two cores take about a second over a new scene, and most windows show nothing new.
        self.default_slots = cpu_slots(sessions_per_core=2) if on_cpu else 32
        # A CPU encodes no faster in a batch, and everyone's text would wait for the longer step.
        self._frames_per_job, jobs_per_step = (1, 1) if on_cpu else (8, 8)
        self._encoder = thread.mapper(self._encode_jobs, jobs_per_step)

    async def warm_up(self) -> None:
        visual = Visual("image", encode_jpeg(Image.new("RGB", (8, 8))))
        (picture,) = (await self.decode(visual, DecoderClient(self.decoders))).values()
        frame = SceneFrame(picture, self.network.size_px)
        await self.encode([frame])
        async for _ in self.streamer.stream(self.network.prompt([frame.embedding], "?"), 2):
            pass

    async def open(self, session: Session) -> BackendSession[SmolVLMWindow]:
        return SmolVLMSession(session, self)

    def new_remark_chooser(self) -> Chooser:
        return remark_chooser(self.network.vocabulary, self._remark_biases)

    async def decode(self, visual: Visual, decoder: DecoderClient) -> dict[int, Image.Image]:
        sampling = self.network.size_px, self.settings.num_frames, self.settings.target_fps
        return await decoder.run(square_frames, require_media(visual), visual.modality, *sampling)

    async def encode(self, frames: Iterable[SceneFrame]) -> None:
        """Give an embedding to each frame that lacks one.

        A caller has one job queued at a time, so a session with many frames cannot keep the other
        sessions waiting.
        """
        frames = list(frames)
        while missing := [frame for frame in frames if frame.embedding is None]:
            await self._encoder.call(missing[: self._frames_per_job])

    def _encode_jobs(self, jobs: Sequence[list[SceneFrame]]) -> list[None]:
        # Results go on the frames, so they are kept even if whoever asked has been cancelled.
        frames = list(dict.fromkeys(f for job in jobs for f in job if f.embedding is None))
        if frames:
            embeddings = self.network.encode([frame.pixels for frame in frames])
            for frame, embedding in zip(frames, embeddings, strict=True):
                frame.mean_embedding = mean_embedding(embedding)
                frame.embedding = embedding
        return [None] * len(jobs)


class _SceneGateState(msgspec.Struct):
    """The "gate" part of a checkpoint."""

    known_scene_rgb: bytes
    size_px: int = msgspec.field(name="side_px")
    unexamined_windows: int
    # Only the first is used. Earlier releases stored a second frame for the remark.
    remark_frame_indexes: list[int] = msgspec.field(default_factory=list, name="news")


class SmolVLMSession(BackendSession[SmolVLMWindow]):
    """Opens the gate when the video differs enough from the *known scene*.

    The known scene is the one that was last spoken about, or else the first frame. Checkpoints
    hold its pixels, so a successor does not remark on the same scene again.
    """

    gate_waits_for_silence = True

    def __init__(self, session: Session, backend: SmolVLMBackend) -> None:
        self.window_size = backend.settings.window_size
        self._session = session
        self._backend = backend
        self._decoder = DecoderClient(backend.decoders)
        self._known_scene: SceneFrame | None = None
        self._recent_windows: list[SmolVLMWindow] = []
        self._windows_received = 0
        self._last_examined = 0  # The newest window that the gate or an answer has dealt with.
        self._remark_frame_index = 0  # Among all the frames of the windows that opened the gate.

    async def prepare(self, visual: Visual) -> SmolVLMWindow:
        pictures = await self._backend.decode(visual, self._decoder)
        known = [self._known_scene] if self._known_scene else []
        known += [frame for window in self._recent_windows for frame in window.frames]
        frames, last_frame = await self._session.run_blocking(self._match, pictures.values(), known)
        self._windows_received += 1
        window = SmolVLMWindow(
            self._windows_received, frames, list(pictures), last_frame, visual.segment_id
        )
        self._recent_windows = [*self._recent_windows, window][-self.window_size :]
        self._known_scene = self._known_scene or frames[0]
        return window

    def _match(
        self, pictures: Iterable[Image.Image], known: list[SceneFrame]
    ) -> tuple[list[SceneFrame], SceneFrame]:
        """Return a window's `frames` and `last_frame`, made of `known` ones where those match."""
        decoded = [SceneFrame(picture, self._backend.network.size_px) for picture in pictures]
        frames: list[SceneFrame] = []
        for frame in decoded:
            candidates = dict.fromkeys(known + frames)
            frames.append(next((old for old in candidates if frame.looks_like(old)), frame))
        return frames, frames[-1] if frames[-1].is_same_as(decoded[-1]) else decoded[-1]

    async def gate(self, windows: Sequence[SmolVLMWindow]) -> Decision:
        known, newest = self._known_scene, windows[-1]
        unexamined = _frames_of([w for w in windows if w.number > self._last_examined])
        if known is None or not unexamined:
            return Decision(False)
        subject, score = await self._find_change(known, unexamined)
        # A question may have come during the encoding. Its answer covers these windows already.
        if newest.number <= self._last_examined:
            return Decision(False)
        self._last_examined = newest.number
        opens = score >= self._backend.settings.gate_threshold
        if opens:
            frames = _frames_of(windows)
            self._remark_frame_index = len(frames) - 1 - frames[::-1].index(subject)
            self._known_scene = frames[-1]
        return Decision(opens, event_id=newest.segment_id, score=score, reason="scene_change")

    async def _find_change(
        self, known: SceneFrame, frames: list[SceneFrame]
    ) -> tuple[SceneFrame, float]:
        """Return the frame to remark on and its score: the newest, unless a change has passed."""
        newest, threshold = frames[-1], self._backend.settings.gate_threshold
        if (score := object_score(known, newest)) >= threshold:
            return newest, score
        # Only the frame that differs most is scored, so a window in which nothing is found costs
        # one encoding however much moves in it.
        most_changed = await self._session.run_blocking(most_changed_from, known, frames)
        score = await self._score(known, most_changed)
        if score >= threshold and (newest_score := await self._score(known, newest)) >= threshold:
            return newest, newest_score
        return most_changed, score

    async def _score(self, known: SceneFrame, frame: SceneFrame) -> float:
        if not changed_cells(known, frame).any():
            return light_score(known, frame)
        await self._backend.encode([known, frame])
        return change_score(known, frame)

    def frames_for(
        self, windows: Sequence[SmolVLMWindow], question: str | None
    ) -> list[FramePosition]:
        frames = _positions_of(windows)
        positions = list(frames)
        if question is None:
            # After a move, this worker may have taken fewer frames from the same clips.
            return [positions[min(self._remark_frame_index, len(positions) - 1)]]
        if not asks_about_earlier(question):
            if not windows[-1].is_whole_subject_of(question):
                return positions[-1:]
            positions = positions[-len(windows[-1].frames) :]
        # Frames that look alike are one object, and a run of them is shown once.
        changes = [list(run)[-1] for _, run in itertools.groupby(positions, frames.get)]
        return changes[-self._backend.settings.num_frames :]

    async def generate(
        self, windows: Sequence[SmolVLMWindow], question: str | None, decision: Decision | None
    ) -> AsyncGenerator[Content, None]:
        newest, by_position = windows[-1], _positions_of(windows)
        frames = [by_position[position] for position in self.frames_for(windows, question)]
        has_passed = not frames[-1].looks_like(newest.frames[-1])
        if question is not None:
            frames[-1] = newest.last_frame
            # The gate must leave the older frames alone, even if the answer does not show them:
            # beside the new known scene, the old one would look like a change that has passed.
            self._known_scene, self._last_examined = newest.last_frame, newest.number
        await self._backend.encode(frames)
        prompt = await self._session.run_blocking(
            self._backend.network.prompt, [f.embedding for f in frames], question or REMARK_PROMPT
        )
        if has_passed:
            yield Text(_PASSED_CHANGE_PREFIX)
        choose = self._backend.new_remark_chooser() if question is None else None
        answer = self._backend.streamer.stream(prompt, session=self._session, choose=choose)
        async with contextlib.aclosing(answer) as pieces:
            is_at_full_stop = False
            async for piece in pieces:
                assert isinstance(piece, Text)
                # Only a space after it tells a sentence's end from the point in "3.50".
                if question is None and is_at_full_stop and piece.text[0].isspace():
                    break
                is_at_full_stop = piece.text.rstrip('"').endswith(REMARK_END)
                yield piece

    def checkpoint(self) -> bytes:
        if self._known_scene is None:
            return b""
        unexamined = self._windows_received - self._last_examined
        scene = self._known_scene.pixels
        return msgspec.msgpack.encode(
            _SceneGateState(scene.tobytes(), len(scene), unexamined, [self._remark_frame_index])
        )

    async def restore(self, state: bytes) -> None:
        if not state:
            return
        stored = msgspec.msgpack.decode(state, type=_SceneGateState)
        picture = Image.frombytes("RGB", (stored.size_px, stored.size_px), stored.known_scene_rgb)
        size_px = self._backend.network.size_px
        self._known_scene = await self._session.run_blocking(SceneFrame, picture, size_px)
        self._last_examined = self._windows_received - stored.unexamined_windows
        self._remark_frame_index = next(iter(stored.remark_frame_indexes), 0)


def _frames_of(windows: Sequence[SmolVLMWindow]) -> list[SceneFrame]:
    return [frame for window in windows for frame in window.frames]


def _positions_of(windows: Sequence[SmolVLMWindow]) -> dict[FramePosition, SceneFrame]:
    return {
        FramePosition(index, offset_ms): frame
        for index, window in enumerate(windows)
        for offset_ms, frame in zip(window.offsets_ms, window.frames, strict=True)
    }
