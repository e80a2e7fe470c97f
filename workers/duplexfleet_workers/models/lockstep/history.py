"""A call's recent tokens and audio, from which another worker can rebuild its row."""

from collections import deque
from collections.abc import Mapping

import numpy as np

from duplexfleet.lockstep import FRAME_SAMPLES
from duplexfleet.media import audio
from duplexfleet.media.audio import NO_SAMPLES, Samples
from duplexfleet.media.formats import PCM_24K
from duplexfleet_workers.models.lockstep.engine.codec_replay import CODEC_REPLAY_FRAMES
from duplexfleet_workers.models.lockstep.engine.datatypes import CallSnapshot, OutputFrame

# Tokens are stored in pages of this many frames, each a part of the checkpoint. Only the newest
# page changes, so a checkpoint writes little however long the call is.
_PAGE_FRAMES = 125


class CallHistory:
    """A call's tokens and input audio, for the frames whose output has been sent or discarded.

    It keeps the tokens of at least the last `max_frames` frames, and the caller's last two
    seconds of audio, so its size is bounded.
    """

    def __init__(self, max_frames: int) -> None:
        self.total_frames = 0  # Of the whole call, including those no longer kept.
        self._max_frames = max_frames
        self._pages: dict[int, bytes] = {}  # Each step's tokens as int16, by page number.
        self._recent_audio: deque[Samples] = deque(maxlen=CODEC_REPLAY_FRAMES)

    def add(self, input_audio: Samples, output: OutputFrame) -> None:
        page = self.total_frames // _PAGE_FRAMES
        self._pages[page] = self._pages.get(page, b"") + output.tokens.astype("<i2").tobytes()
        self.total_frames += 1
        self._pages.pop((self.total_frames - self._max_frames) // _PAGE_FRAMES - 1, None)
        self._recent_audio.append(input_audio)

    def parts(self) -> dict[str, bytes]:
        """Return this history's parts of a checkpoint."""
        recent = audio.encode(np.concatenate([NO_SAMPLES, *self._recent_audio]), PCM_24K)
        return {f"tokens-{page}": data for page, data in self._pages.items()} | {"audio": recent}

    def restore(self, total_frames: int, parts: Mapping[str, bytes]) -> None:
        pages = {
            int(name.removeprefix("tokens-")): data
            for name, data in parts.items()
            if name.startswith("tokens-")
        }
        self.total_frames, self._pages = total_frames, dict(sorted(pages.items()))
        self._recent_audio.extend(audio.decode(parts["audio"], PCM_24K).reshape(-1, FRAME_SAMPLES))

    def snapshot(self, codec: bytes | None) -> CallSnapshot | None:
        """Return what `Engine.start` needs to go on with the call, or None for a new call."""
        if not self.total_frames:
            return None
        kept_frames = self.total_frames - min(self._pages) * _PAGE_FRAMES
        steps = np.frombuffer(b"".join(self._pages.values()), "<i2").reshape(kept_frames, -1)
        recent = np.concatenate(self._recent_audio)
        return CallSnapshot(steps[-self._max_frames :].copy(), self.total_frames, codec, recent)
