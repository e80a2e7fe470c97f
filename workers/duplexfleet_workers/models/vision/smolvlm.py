"""The SmolVLM2 backend, which speaks up when the scene changes."""

import contextlib
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import dataclass

import msgspec
from PIL import Image

from duplexfleet.events import Content, Visual
from duplexfleet.media.clips import open_clip
from duplexfleet.media.pictures import decode_picture
from duplexfleet_workers.models.text.speaker import Speaker
from duplexfleet_workers.models.vision.scenes import Frame, novelty
from duplexfleet_workers.models.vision.settings import VisionSettings
from duplexfleet_workers.models.vision.smolvlm_network import SmolVLMNetwork, gist
from duplexfleet_workers.models.vision.viewer import Backend, Decision, Viewer, media_of
from duplexfleet_workers.runtime.batching import ModelThread
from duplexfleet_workers.runtime.session import Session

REMARK_PROMPT = "Describe what you see in one short sentence."


@dataclass(eq=False)
class SceneWindow:
    number: int
    frames: list[Frame]  # Where one looks like an earlier frame, that frame stands in for it.
    present: Frame  # The last frame as it really is.
    segment_id: str | None


class SmolVLMBackend(Backend):
    description = "SmolVLM2, with a gate that opens when the scene changes."

    def __init__(
        self, model_id: str, network: SmolVLMNetwork, settings: VisionSettings, thread: ModelThread
    ) -> None:
        self.model_id = model_id
        self.network = network
        self.settings = settings
        self.speaker = Speaker(network.decoder, network.vocabulary, thread, settings.max_new_tokens)
        on_cpu = network.device.type == "cpu"
        self.default_slots = 8 if on_cpu else 32
        # A CPU encodes no faster in a batch, and everyone's text would wait for the longer step.
        self._frames_per_job, jobs_per_step = (1, 1) if on_cpu else (8, 8)
        self._encoder = thread.mapper(self._encode_jobs, jobs_per_step)

    async def warm_up(self) -> None:
        frame = Frame(Image.new("RGB", (8, 8)), self.network.side_px)
        await self.encode([frame])
        async for _ in self.speaker.speak(self.network.prompt([frame.embedding], "?"), 2):
            pass

    async def open(self, session: Session) -> Viewer[SceneWindow]:
        return SceneViewer(session, self)

    async def encode(self, frames: Iterable[Frame]) -> None:
        """One job at a time, so that a session with many frames takes turns with the others."""
        frames = list(frames)
        while missing := [frame for frame in frames if frame.embedding is None]:
            await self._encoder.call(missing[: self._frames_per_job])

    def _encode_jobs(self, jobs: Sequence[list[Frame]]) -> list[None]:
        # Results go on the frames, so they are kept even if whoever asked has been cancelled.
        frames = list(dict.fromkeys(f for job in jobs for f in job if f.embedding is None))
        if frames:
            embeddings = self.network.encode([frame.pixels for frame in frames])
            for frame, embedding in zip(frames, embeddings, strict=True):
                frame.gist = gist(embedding)
                frame.embedding = embedding
        return [None] * len(jobs)


class _Memory(msgspec.Struct):
    known_scene_rgb: bytes
    side_px: int
    unexamined_windows: int
    news: list[int] = []


class SceneViewer(Viewer[SceneWindow]):
    """Compares the video with the scene that was last spoken about, or else the first one."""

    waits_its_turn = True

    def __init__(self, session: Session, backend: SmolVLMBackend) -> None:
        self.window_size = backend.settings.window_size
        self._session = session
        self._backend = backend
        self._known_scene: Frame | None = None
        self._recent: list[SceneWindow] = []
        self._received = 0
        self._examined = 0  # The newest window that the gate or an answer has dealt with.
        self._news: list[int] = []  # What last opened the gate, among the frames of its windows.

    async def prepare(self, visual: Visual) -> SceneWindow:
        known = [self._known_scene] if self._known_scene else []
        known += [frame for window in self._recent for frame in window.frames]
        frames, present = await self._session.run_blocking(self._read, visual, known)
        self._received += 1
        window = SceneWindow(self._received, frames, present, visual.segment_id)
        self._recent = [*self._recent, window][-self.window_size :]
        self._known_scene = self._known_scene or frames[0]
        return window

    def _read(self, visual: Visual, known: list[Frame]) -> tuple[list[Frame], Frame]:
        settings, side_px = self._backend.settings, self._backend.network.side_px
        if visual.modality == "image":
            decoded = [Frame(decode_picture(media_of(visual)), side_px)]
        else:
            with open_clip(media_of(visual)) as clip:
                pictures = clip.frames(clip.sample(settings.num_frames, settings.target_fps))
                decoded = [Frame(picture, side_px) for picture in pictures]
        frames: list[Frame] = []
        for frame in decoded:
            candidates = dict.fromkeys(known + frames)
            frames.append(next((old for old in candidates if frame.looks_like(old)), frame))
        return frames, frames[-1] if frames[-1].is_same_as(decoded[-1]) else decoded[-1]

    async def gate(self, windows: Sequence[SceneWindow]) -> Decision:
        known, newest = self._known_scene, windows[-1]
        frames = [frame for w in windows if w.number > self._examined for frame in w.frames]
        if known is None or not frames:
            return Decision(False)
        # One frame stands for all, so a window costs one encoding however much moves in it.
        unlike = max(reversed(frames), key=known.changed_cells)
        score = 0.0
        if not unlike.looks_like(known):
            await self._backend.encode([known, unlike])
            score = novelty(known, unlike)
        if newest.number <= self._examined:  # An answer began meanwhile: this is old news.
            return Decision(False)
        self._examined = newest.number
        opens = score >= self._backend.settings.gate_threshold
        if opens:
            # The present too, unless the change has come and gone.
            present = newest.frames[-1]
            news = [unlike] if present in (unlike, known) else [present, unlike]
            self._news = list(map(_frames_of(windows).index, news))
            self._known_scene = present
        return Decision(opens, event_id=newest.segment_id, score=score, reason="scene_change")

    async def generate(
        self, windows: Sequence[SceneWindow], question: str | None, decision: Decision | None
    ) -> AsyncGenerator[Content, None]:
        if question is None:
            frames = _frames_of(windows)
            # After a move, this worker may have taken fewer frames from the same clips.
            frames = [frames[min(position, len(frames) - 1)] for position in self._news]
        else:
            self._known_scene, self._examined = windows[-1].present, windows[-1].number
            limit = self._backend.settings.num_frames
            frames = await self._session.run_blocking(_frames_to_ask_about, windows, limit)
        await self._backend.encode(frames)
        prompt = await self._session.run_blocking(
            self._backend.network.prompt, [f.embedding for f in frames], question or REMARK_PROMPT
        )
        speech = self._backend.speaker.speak(prompt, session=self._session)
        async with contextlib.aclosing(speech) as pieces:
            async for piece in pieces:
                yield piece

    def checkpoint(self) -> bytes:
        if self._known_scene is None:
            return b""
        unexamined = self._received - self._examined
        scene = self._known_scene.pixels
        return msgspec.msgpack.encode(_Memory(scene.tobytes(), len(scene), unexamined, self._news))

    async def restore(self, state: bytes) -> None:
        if not state:
            return
        memory = msgspec.msgpack.decode(state, type=_Memory)
        picture = Image.frombytes("RGB", (memory.side_px, memory.side_px), memory.known_scene_rgb)
        side_px = self._backend.network.side_px
        self._known_scene = await self._session.run_blocking(Frame, picture, side_px)
        self._examined = self._received - memory.unexamined_windows
        self._news = memory.news


def _frames_of(windows: Sequence[SceneWindow]) -> list[Frame]:
    return [frame for window in windows for frame in window.frames]


def _frames_to_ask_about(windows: Sequence[SceneWindow], limit: int) -> list[Frame]:
    """The newest window comes first, because the model leans on its first picture and "here"
    means the present. Within a window the frames keep their order."""
    present = windows[-1].present
    chosen: list[Frame] = []
    for window in reversed(windows):
        for frame in window.frames:
            if len(chosen) < limit and not any(map(frame.looks_like, chosen)):
                chosen.append(present if frame.looks_like(present) else frame)
    return chosen
