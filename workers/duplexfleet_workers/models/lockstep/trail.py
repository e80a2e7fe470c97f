"""What a call has been through, in enough detail to rebuild it on another worker."""

from collections import deque
from collections.abc import Mapping

import numpy as np

from duplexfleet.formats import PCM_24K
from duplexfleet.lockstep import FRAME_SAMPLES
from duplexfleet.media import audio
from duplexfleet.media.audio import NO_SAMPLES, Samples
from duplexfleet_workers.models.lockstep.engine.calls import Frame, Past
from duplexfleet_workers.models.lockstep.engine.prefill import CODEC_REPLAY_FRAMES

# Only the newest page changes, so a store writes little however long the call is.
_PAGE_FRAMES = 125


class Trail:
    def __init__(self, history_frames: int) -> None:
        self.frames = 0
        self._history_frames = history_frames
        self._pages: dict[int, bytes] = {}  # Of token records, by page number.
        self._recent_audio: deque[Samples] = deque(maxlen=CODEC_REPLAY_FRAMES)

    def add(self, heard: Samples, answer: Frame) -> None:
        page = self.frames // _PAGE_FRAMES
        self._pages[page] = self._pages.get(page, b"") + answer.tokens.astype("<i2").tobytes()
        self.frames += 1
        self._pages.pop((self.frames - self._history_frames) // _PAGE_FRAMES - 1, None)
        self._recent_audio.append(heard)

    def parts(self) -> dict[str, bytes]:
        recent = audio.encode(np.concatenate([NO_SAMPLES, *self._recent_audio]), PCM_24K)
        return {f"tokens-{page}": data for page, data in self._pages.items()} | {"audio": recent}

    def restore(self, frames: int, parts: Mapping[str, bytes]) -> None:
        pages = {int(name[7:]): data for name, data in parts.items() if name.startswith("tokens-")}
        self.frames, self._pages = frames, dict(sorted(pages.items()))
        self._recent_audio.extend(audio.decode(parts["audio"], PCM_24K).reshape(-1, FRAME_SAMPLES))

    def past(self, codec: bytes | None) -> Past | None:
        if not self.frames:
            return None
        kept_frames = self.frames - min(self._pages) * _PAGE_FRAMES
        records = np.frombuffer(b"".join(self._pages.values()), "<i2").reshape(kept_frames, -1)
        recent = np.concatenate(self._recent_audio)
        return Past(records[-self._history_frames :].copy(), self.frames, codec, recent)
